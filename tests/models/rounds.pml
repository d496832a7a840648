/* Rounds as the window's protocols see them. node_channel.pml and flag_tree.pml check the rounds
 * themselves. A member has `clock`, the number of its next release store, and `round`. */

#include "transitive.pml"

byte posted[RANKS];
byte passed_on[RANKS * 2];  /* By rank, for its last two rounds. */

inline post() {
  atomic { round++; passed_on[2 * self + round % 2] = released(clock); clock++; posted[self] = round }
}

/* This works for 2 or 3 ranks. A rank that is further ahead passes on more, as its real flag does. */
inline await_all() {
  atomic {
    posted[0] >= round && posted[1] >= round && posted[RANKS - 1] >= round;
    acquire(passed_on[round % 2]);
    acquire(passed_on[2 + round % 2]);
    acquire(passed_on[2 * (RANKS - 1) + round % 2])
  }
}
