/* NodeChannel under a FlagTree. Ranks 0 and 1 meet in the low branch, whose last arrival meets rank
 * 2 at the top. Ranks poll only the top's summary, and need not wait for it before they go on.
 * ci/model-check defines ROUNDS, and takes SLOTS, LINES and LEAD from the source. */

#define RANKS 3
#include "transitive.pml"

/* Whether arrivals are counted with acquire and release. */
#ifndef COUNT_SYNCHRONIZES
#define COUNT_SYNCHRONIZES true
#endif

#define LOW 0
#define TOP 1

/* Plain memory. Only the entries that round 1 uses have numbers, since the others behave alike. */
#define in_ring(number, round, length) ((round) % (length) == 1 -> (number) : 0)
#define slot_of_rank_0(round) in_ring(1, round, SLOTS)
#define summary(branch, round) in_ring(2 + (branch), round, LINES)
#define line(rank, round) in_ring(4 + (rank), round, LINES)
#define LOCATIONS 6

/* A round has up to three release stores: two arrivals, and the top's summary. Telling them apart
 * matters only in the rounds that use the checked FlagLines and summaries. */
#define stamp(round, store) (3 * (round) + in_ring(store, round, LINES))

#define meeting(branch) ((branch) * LINES + round % LINES)
bit arrivals[2 * LINES];
byte counted[2 * LINES];  /* What the count passes on. */
byte summarized;          /* The last round whose summary the top has published. */
byte published[LINES];    /* What each of those passes on. */

inline arrive(branch) {
  is_last = arrivals[meeting(branch)];
  arrivals[meeting(branch)] = !is_last;
  if
  :: is_last -> acquire(counted[meeting(branch)]); counted[meeting(branch)] = 0
  :: else ->
    counted[meeting(branch)] = (COUNT_SYNCHRONIZES -> released(stamp(round, branch)) : 0);
    /* Leaving out the order of earlier rounds saves states, and can only add races. */
    counted[meeting(branch)] =
        (counted[meeting(branch)] < stamp(round, 0) -> 0 : counted[meeting(branch)])
  fi
}

/* Rounds::have_all_posted loads each summary in turn. */
inline await_all(wanted) {
  summarized >= wanted;
  do
  :: seen >= wanted -> break
  :: else ->
    seen++;
    acquire(published[seen % LINES]);
    read(summary(TOP, seen), seen, stamp(round + 1, 0))
  od
}

proctype member(byte self) {
  byte round, seen;
  bit is_last;
  do
  :: round == ROUNDS -> break
  :: else ->
    atomic {
      await_all(round - LEAD);
      round++;
      write((self == 0 -> slot_of_rank_0(round) : 0), round, stamp(round, 0));
      write(line(self, round), round, stamp(round, 0));
      if
      :: self < 2 -> arrive(LOW)
      :: else -> is_last = true
      fi
    }
    if
    :: is_last ->
      atomic {
        if
        :: self < 2 ->
          read(line(0, round), round, stamp(round, 1));
          read(line(1, round), round, stamp(round, 1));
          write(summary(LOW, round), round, stamp(round, 1))
        :: else
        fi;
        arrive(TOP)
      }
    :: else
    fi;
    if
    :: is_last ->
      atomic {
        read(summary(LOW, round), round, stamp(round, 2));
        read(line(2, round), round, stamp(round, 2));
        write(summary(TOP, round), round, stamp(round, 2));
        /* Nobody needs what was published a whole lead ago, and forgetting it saves states. */
        published[(round + LINES - LEAD - 2) % LINES] = 0;
        published[round % LINES] = released(stamp(round, 2));
        assert(summarized == round - 1);
        summarized = round;
        is_last = false
      }
    :: else
    fi;
    /* Rounds::all and then the peer's data, or Rounds::sent. In a round whose memory is not checked,
     * a wait could only add order. */
    if
    :: atomic {
        round % SLOTS == 1 && summarized >= round;
        await_all(round);
        read(slot_of_rank_0(round), round, stamp(round + 1, 0));
        read(line(0, round), round, stamp(round + 1, 0))
      }
    :: true
    fi
  od
}

init {
  atomic {
    select(subject : 0 .. RANKS - 1);
    select(checked : 1 .. LOCATIONS);
    run member(0); run member(1); run member(2)
  }
}
