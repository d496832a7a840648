/* The C++ memory model, as far as the shared-memory protocols use it.
 *
 * If every two conflicting plain accesses are ordered by happens-before, a program behaves the same
 * on every CPU, Arm and POWER included. So the models look for a pair of accesses that lacks this
 * order, whichever of the two came first in the run at hand.
 *
 * Each rank numbers its release stores, and an access is stamped with the number of the rank's next
 * one. The access happens before another rank's access if that rank has acquired this store, or a
 * later one. Order that passes through a third rank is left out, which can only add races.
 * A real load may also return an old value. The protocols read that as "not posted yet", so it is
 * the same as a load that was made earlier. */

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
