/* ShmWire under Rounds: slots, lines and lent buffers are reused without acknowledgements.
 * All ranks run the same code, so it is enough to watch the memory of rank 0, and each run of the
 * model watches one place of it. ci/model-check defines RANKS and ROUNDS, and takes SLOTS, LINES and
 * LEAD from the source. */

#include "ordering.pml"

#ifndef LENDER_WAITS
#define LENDER_WAITS true
#endif

/* Rank 0's plain memory: its slots, its lines, and the buffer that it lends. */
#define slot(round) ((round) % SLOTS)
#define line(round) (SLOTS + (round) % LINES)
#define BUFFER (SLOTS + LINES)

byte watched;
byte written;      /* The round that its contents belong to, which is also their stamp. */
byte read[RANKS];  /* By reader. */

byte posted[RANKS];
byte seen[RANKS * RANKS];  /* By rank, then by peer. */
#define seen_of(peer) seen[self * RANKS + (peer)]
#define acquired(peer) (SYNCHRONIZES -> seen_of(peer) : 0)

inline write(place) {
  if
  :: place == watched ->
    for (each : 1 .. RANKS - 1) { assert(ordered(read[each], acquired(each))); read[each] = 0 }
    written = round + 1
  :: else
  fi
}

inline read_from(place, of_round) {
  if
  :: place == watched ->
    assert(written == of_round && ordered(of_round, acquired(0)));
    read[self] = round + 1
  :: else
  fi
}

/* Rounds::has_posted: it acquires each of the peer's notes up to that round, and compares it. */
inline look_at(peer, wanted) {
  do
  :: peer != self && seen_of(peer) < wanted ->
    seen_of(peer)++;
    if
    :: peer == 0 -> read_from(line(seen_of(0)), seen_of(0))
    :: else
    fi
  :: else -> break
  od
}

/* A look that comes earlier in a wait has the same stamp, so all come at its end. For 2 or 3 ranks. */
inline await_all(wanted) {
  posted[0] >= wanted && posted[1] >= wanted && posted[RANKS - 1] >= wanted;
  look_at(0, wanted);
  look_at(1, wanted);
  look_at(RANKS - 1, wanted)
}

proctype member(byte self) {
  byte round, each;
  byte loan;  /* The round in which rank 0 has lent its buffer, until it has it back. */
  do
  :: round == ROUNDS -> break
  :: else ->
    atomic {
      await_all(round - LEAD);
      if
      :: self == 0 ->
        write(slot(round + 1));
        write(line(round + 1));
        if
        :: loan == 0 && watched == BUFFER && round < SLOTS -> write(BUFFER); loan = round + 1
        :: true
        fi
      :: else
      fi;
      each = 0;
      round++;
      posted[self] = round
    }

    /* Rounds::all, from and sent, which also looks at what has come. A lender ends its loan with a
     * round in which it waits for all. */
    atomic {
      if
      :: await_all(round)
      :: self != 0 && posted[0] >= round -> look_at(0, round)
      :: self != 0 && posted[0] >= round - 1 -> look_at(0, round - 1)
      :: loan == 0 || loan == round || !LENDER_WAITS
      fi;
      loan = (loan == round -> loan : 0);
      if
      :: self != 0 && seen_of(0) == round ->
        read_from(slot(round), round);
        read_from(line(round), round);
        if
        :: written == round -> read_from(BUFFER, round)
        :: else
        fi
      :: else
      fi
    }
  od
}

init {
  byte rank;
  atomic {
    /* Those of the first round come round again soonest, and the others behave as they do. */
    if
    :: watched = slot(1)
    :: watched = line(1)
    :: watched = BUFFER
    fi;
    for (rank : 0 .. RANKS - 1) { run member(rank) }
  }
}
