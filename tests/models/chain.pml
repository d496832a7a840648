/* A reduction in a Chain: the ranks add to each piece of the window in turn, the window's HALVES
 * take turns, and afterwards the window serves as slots again. */

#define RANKS 3
#define BLOCKS 4
#define PIECES 2
#include "rounds.pml"

#ifndef HALVES
#define HALVES 2
#endif
/* Whether a rank waits for the rank before it. */
#ifndef FOLLOWS
#define FOLLOWS true
#endif
/* Whether Rounds::room waits until all have left the window. */
#ifndef WAITS_FOR_WINDOW
#define WAITS_FOR_WINDOW true
#endif

#define piece_of(block, piece) (1 + ((block) % HALVES) * PIECES + (piece))
/* The content of a piece to which so many ranks have added. */
#define sum(block, terms) ((block) * RANKS + (terms))

byte progress[RANKS];
byte with_progress[RANKS * BLOCKS * PIECES];  /* What each step of a rank passes on. */

proctype member(byte self) {
  byte clock = 1, round, block, piece;
  for (block : 0 .. BLOCKS - 1) {
    for (piece : 0 .. PIECES - 1) {
      atomic {
        if
        :: self > 0 ->
          progress[self - 1] > progress[self] || !FOLLOWS;
          acquire(with_progress[(self - 1) * BLOCKS * PIECES + progress[self]]);
          read(piece_of(block, piece), sum(block, self), clock)
        :: else
        fi;
        write(piece_of(block, piece), sum(block, self + 1), clock);
        with_progress[self * BLOCKS * PIECES + progress[self]] = released(clock);
        clock++;
        progress[self]++
      }
    }
    post();
    if
    :: await_all();
      read(piece_of(block, 0), sum(block, RANKS), clock);
      read(piece_of(block, PIECES - 1), sum(block, RANKS), clock)
    :: block < BLOCKS - 1 -> await_all()
    :: block == BLOCKS - 1
    fi
  }
  post();
  if
  :: WAITS_FOR_WINDOW -> await_all()
  :: else
  fi;
  write((self == 0 -> checked : 0), 0, clock)
}

init {
  atomic {
    select(subject : 0 .. RANKS - 1);
    select(checked : 1 .. HALVES * PIECES);
    run member(0); run member(1); run member(2)
  }
}
