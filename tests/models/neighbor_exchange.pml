/* NeighborExchange between two members of a node: mailboxes are reused without acknowledgements,
 * and two members that both offer their arrays read each other's. Links share no memory, so one is
 * enough. Both members run the same code, so it is enough to check the memory of member 0, and each
 * run of the model checks one location in it.
 *
 * In each run a member offers or not, and then packs, settles and unpacks in any order. That covers
 * a run in two halves and a reversed run, which offer nothing and unpack last. */

#include "ordering.pml"

#define RUNS 5
#define PIECES 2

/* How many mailboxes the runs take turns on. There are always two flags. */
#ifndef MAILBOXES
#define MAILBOXES 2
#endif
/* Whether a member waits for its neighbor's flag even if the message from there is empty. */
#ifndef ALWAYS_WAITS
#define ALWAYS_WAITS true
#endif
/* Whether a member that has read its neighbor's arrays waits until its own have been read. */
#ifndef WAITS_FOR_READER
#define WAITS_FOR_READER true
#endif
/* Whether a member whose neighbor has not offered packs after all. */
#ifndef FALLS_BACK
#define FALLS_BACK true
#endif
/* Whether it then also packs the pieces that it has passed over. */
#ifndef CATCHES_UP
#define CATCHES_UP true
#endif

/* Member 0's plain memory: in each mailbox the pieces and the arrays' locations, and its array. */
#define piece(index) ((round % MAILBOXES) * (PIECES + 1) + (index))
#define LOCATIONS piece(PIECES)
#define ARRAY (MAILBOXES * (PIECES + 1))

typedef Flag { byte of_round; bool offers; byte pieces; byte stamp }
Flag flags[4];
#define peer (1 - self)
#define own_flag flags[2 * self + round % 2]
#define peer_flag flags[2 * peer + round % 2]
#define peer_has_begun (peer_flag.of_round == round)

byte checked;     /* The location that this run of the model checks. */
byte written;     /* The stamp of the last write to it, */
byte written_in;  /* and that write's round. */
byte read;        /* The stamp of member 1's last read. */

mtype = { packed, offered, reading };

inline write(location) {
  if
  :: self == 0 && location == checked ->
    assert(ordered(read, acquired));
    read = 0;
    written = stores + 1;
    written_in = round
  :: else
  fi
}

inline read_from(location) {
  if
  :: self == 1 && location == checked ->
    assert(written_in == round && ordered(written, acquired));
    read = stores + 1
  :: else
  fi
}

inline set_flag(with_offer, count) {
  stores++;
  own_flag.of_round = round;
  own_flag.offers = with_offer;
  own_flag.pieces = count;
  own_flag.stamp = stores
}

inline load_flag() { acquired = (SYNCHRONIZES -> peer_flag.stamp : 0) }

/* A round is one run of the exchange. */
proctype member(byte self) {
  byte round, stores, acquired, done, unpacked, each;
  mtype way;
  for (round : 1 .. RUNS) {
    /* The application computes, and then NeighborExchange::start. */
    atomic {
      write(ARRAY);
      done = 0;
      unpacked = 0;
      if
      :: way = packed
      :: way = offered; write(LOCATIONS); set_flag(true, 0)
      fi
    }
    do
    /* pack_next */
    :: atomic { done < PIECES ->
         if
         :: way == packed -> write(piece(done)); set_flag(false, done + 1)
         :: else
         fi;
         done++
       }
    /* settle_offers. The neighbor may go on between the load and the reads. */
    :: atomic { way == offered && peer_has_begun && peer_flag.offers -> load_flag(); way = reading }
       atomic { read_from(LOCATIONS); read_from(ARRAY); set_flag(true, PIECES) }
    :: atomic { way == offered && peer_has_begun && !peer_flag.offers && FALLS_BACK ->
         load_flag();
         way = packed;
         for (each : 1 .. (CATCHES_UP -> done : 0)) { write(piece(each - 1)) }
         each = 0;
         set_flag(false, done)
       }
    /* unpack_arrived */
    :: atomic { way != offered && unpacked < done && peer_has_begun && unpacked < peer_flag.pieces ->
         load_flag()
       }
       atomic {
         if
         :: way == packed -> read_from(piece(unpacked))
         :: else
         fi;
         unpacked++
       }
    :: unpacked == PIECES -> break
    :: !WAITS_FOR_READER && way == reading && done == PIECES -> break
    :: !ALWAYS_WAITS && self == 0 && way == packed && done == PIECES -> break
    od
  }
}

init {
  atomic {
    select (checked : 0 .. ARRAY);
    run member(0);
    run member(1)
  }
}
