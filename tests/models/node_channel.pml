/* NodeChannel as Rounds uses it: slots, FlagLines and zero-copy buffers are reused without
 * acknowledgements. All ranks run the same code, so it is enough to check the memory of rank 0, and
 * each run of the model checks one location in it. ci/model-check defines RANKS and ROUNDS, and
 * takes SLOTS, LINES and LEAD from the source. */

#include "ordering.pml"

/* Whether a rank that exposes a buffer waits for its readers before it writes the buffer again. */
#ifndef OWNER_WAITS
#define OWNER_WAITS true
#endif

/* Rank 0's plain memory: its slots, its FlagLines, and the buffer that it exposes for zero-copy. */
#define slot(round) ((round) % SLOTS)
#define line(round) (SLOTS + (round) % LINES)
#define BUFFER (SLOTS + LINES)

byte checked;      /* The location that this run checks. */
byte written;      /* The round in which it was last written, which is also that write's stamp. */
byte read[RANKS];  /* By reader: the stamp of its last read. */

byte posted[RANKS];
byte seen[RANKS * RANKS];  /* By rank, then by peer: the last round whose header it has loaded. */
#define seen_of(peer) seen[self * RANKS + (peer)]
#define acquired(peer) (SYNCHRONIZES -> seen_of(peer) : 0)

inline write(location) {
  if
  :: location == checked ->
    for (each : 1 .. RANKS - 1) { assert(ordered(read[each], acquired(each))); read[each] = 0 }
    written = round + 1
  :: else
  fi
}

inline read_from(location, of_round) {
  if
  :: location == checked ->
    assert(written == of_round && ordered(of_round, acquired(0)));
    read[self] = round + 1
  :: else
  fi
}

/* Rounds::has_posted: loads and compares each of the peer's headers up to the wanted round. */
inline load_headers(peer, wanted) {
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

/* Waits until all ranks have posted the wanted round. A load earlier in the wait would have the
 * same stamp, so the model makes all loads at the end. This works for 2 or 3 ranks. */
inline await_all(wanted) {
  posted[0] >= wanted && posted[1] >= wanted && posted[RANKS - 1] >= wanted;
  load_headers(0, wanted);
  load_headers(1, wanted);
  load_headers(RANKS - 1, wanted)
}

proctype member(byte self) {
  byte round, each;
  byte exposed;  /* The round in which rank 0 exposed its buffer, or 0 once it may reuse it. */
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
        :: exposed == 0 && checked == BUFFER && round < SLOTS -> write(BUFFER); exposed = round + 1
        :: true
        fi
      :: else
      fi;
      each = 0;
      round++;
      posted[self] = round
    }

    /* The choices are Rounds::all, Rounds::from, the loads in Rounds::sent, and no wait. A rank
     * that has exposed its buffer must wait for all peers in the next round. */
    atomic {
      if
      :: await_all(round)
      :: self != 0 && posted[0] >= round -> load_headers(0, round)
      :: self != 0 && posted[0] >= round - 1 -> load_headers(0, round - 1)
      :: exposed == 0 || exposed == round || !OWNER_WAITS
      fi;
      exposed = (exposed == round -> exposed : 0);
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
    /* The first round's slot and FlagLine are reused soonest, and the others behave alike. */
    if
    :: checked = slot(1)
    :: checked = line(1)
    :: checked = BUFFER
    fi;
    for (rank : 0 .. RANKS - 1) { run member(rank) }
  }
}
