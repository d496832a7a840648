/* One direction of ShmPeerChannel: a ring of FlagLines, and the receiver's count of the messages that
 * it has taken. ci/model-check defines MESSAGES, and takes LINES from the source. */

#include "ordering.pml"

/* Whether that count is stored with release and loaded with acquire. */
#ifndef TAKE_SYNCHRONIZES
#define TAKE_SYNCHRONIZES true
#endif
/* How many messages the sender may post beyond those that it knows to be taken. */
#ifndef AHEAD
#define AHEAD LINES
#endif

byte written[LINES];  /* The number of the message in a line, which is also the write's stamp. */
byte read[LINES];
byte turn[LINES];
byte taken;

active proctype sender() {
  byte posted, known_taken;
  do
  :: posted == MESSAGES -> break
  :: known_taken < taken ->
    /* A load may return any value that the count has had since the last load. */
    known_taken++
  :: posted < MESSAGES && posted - known_taken < AHEAD ->
    posted++;
    assert(ordered(read[posted % LINES], (TAKE_SYNCHRONIZES -> known_taken : 0)));
    written[posted % LINES] = posted;
    turn[posted % LINES] = posted
  od
}

active proctype receiver() {
  do
  :: taken == MESSAGES -> break
  :: turn[(taken + 1) % LINES] == taken + 1 ->
    assert(written[(taken + 1) % LINES] == taken + 1);
    assert(ordered(written[(taken + 1) % LINES], (SYNCHRONIZES -> taken + 1 : 0)));
    read[(taken + 1) % LINES] = taken + 1;
    taken++
  od
}
