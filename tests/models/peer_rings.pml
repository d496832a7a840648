/* The cells that a sender's ShmPeerChannels share. Receiver 0 takes nothing until receiver 1 has
 * all its messages, as when it waits for that rank. shm_peer_channel.pml checks the ring of one
 * channel. ci/model-check takes LINES from the source. */

#define CELLS 2
#define NO_CELL CELLS
#define MESSAGES (LINES + 2)
/* Whether a message travels in its FlagLine when no cell is free. */
#ifndef FALLS_BACK
#define FALLS_BACK true
#endif
/* Whether a cell is freed only once its message is known to be taken. */
#ifndef WAITS_FOR_TAKE
#define WAITS_FOR_TAKE true
#endif

#define line(peer, number) ((peer) * LINES + (number) % LINES)
#define content(peer, number) ((peer) * MESSAGES + (number))

byte cells[CELLS + 1];
byte cell_of[2 * LINES];
byte posted[2], taken[2];

active [2] proctype receiver() {
  byte cell;
  _pid == 1 || taken[1] == MESSAGES;
  do
  :: taken[_pid] == MESSAGES -> break
  :: atomic { taken[_pid] < posted[_pid] -> cell = cell_of[line(_pid, taken[_pid] + 1)] }
    atomic { assert(cell == NO_CELL || cells[cell] == content(_pid, taken[_pid] + 1)); cell = 0 }
    taken[_pid]++
  od
}

#define has_room(peer) (posted[peer] < MESSAGES && posted[peer] - known_taken[peer] < LINES)

inline send(peer) {
  atomic {
    has_room(peer) &&
        (!is_held[0] || !is_held[1] || (FALLS_BACK && posted[peer] == known_taken[peer]));
    cell = (!is_held[0] -> 0 : (!is_held[1] -> 1 : NO_CELL));
    is_held[cell] = WAITS_FOR_TAKE;
    cells[cell] = (cell == NO_CELL -> 0 : content(peer, posted[peer] + 1));
    cell_of[line(peer, posted[peer] + 1)] = cell;
    cell = 0;
    posted[peer]++
  }
}

inline free_taken(peer) {
  atomic {
    known_taken[peer] < taken[peer];
    known_taken[peer]++;
    is_held[cell_of[line(peer, known_taken[peer])]] = false
  }
}

active proctype sender() {
  byte known_taken[2], cell;
  bool is_held[CELLS + 1];
  do
  :: posted[0] == MESSAGES && posted[1] == MESSAGES -> break
  :: send(0)
  :: send(1)
  :: free_taken(0)
  :: free_taken(1)
  od
}
