/* The C++ memory model, as far as the shared-memory protocols use it.
 *
 * A program in which every two conflicting plain accesses are ordered by happens-before means the
 * same on every CPU, Arm and POWER included. So the models look for a pair that is not, whatever
 * order the two had in the run at hand.
 *
 * Each rank has one series of releasing stores, and an access is stamped with the number of the
 * next one. It happens before another rank's access if that rank has acquired this store, or a
 * later one. Order that passes through a third rank is left out, which can only add races.
 * A load may also give an old value. That reads as "not yet", and so as a load made earlier. */

/* ci/model-check turns each of these off, to see that the race is found. */
#ifndef RELEASES
#define RELEASES true
#endif
#ifndef ACQUIRES
#define ACQUIRES true
#endif
#define SYNCHRONIZES (RELEASES && ACQUIRES)

/* A stamp of 0 stands for no access, or for one that is known to be ordered. */
#define ordered(stamp, acquired) ((stamp) <= (acquired))
