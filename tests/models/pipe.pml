/* One direction of ShmPipe: a ring of cells, and the receiver's count of those it has taken.
 * ci/model-check defines MESSAGES, and takes CELLS from the source. */

#include "ordering.pml"

/* The same for the store and the load of that count. */
#ifndef TAKE_SYNCHRONIZES
#define TAKE_SYNCHRONIZES true
#endif
#ifndef AHEAD
#define AHEAD CELLS
#endif

byte written[CELLS];  /* The message in a cell, which is also its stamp. */
byte read[CELLS];
byte turn[CELLS];
byte taken;

active proctype sender() {
  byte posted, known_taken;
  do
  :: posted == MESSAGES -> break
  :: known_taken < taken ->
    /* Any value that the count has had since the last look. */
    known_taken++
  :: posted < MESSAGES && posted - known_taken < AHEAD ->
    posted++;
    assert(ordered(read[posted % CELLS], (TAKE_SYNCHRONIZES -> known_taken : 0)));
    written[posted % CELLS] = posted;
    turn[posted % CELLS] = posted
  od
}

active proctype receiver() {
  do
  :: taken == MESSAGES -> break
  :: turn[(taken + 1) % CELLS] == taken + 1 ->
    assert(written[(taken + 1) % CELLS] == taken + 1);
    assert(ordered(written[(taken + 1) % CELLS], (SYNCHRONIZES -> taken + 1 : 0)));
    read[(taken + 1) % CELLS] = taken + 1;
    taken++
  od
}
