/* A Doorbell: no rank stays asleep once the flag has changed and the bell has rung. A store waits
 * in its rank's buffer until a fence or chance makes it visible, so a later load can overtake it.
 * The real sleep also ends by itself, which the model leaves out. */

#ifndef RINGER_FENCES
#define RINGER_FENCES true
#endif
#ifndef SLEEPER_FENCES
#define SLEEPER_FENCES true
#endif
/* Whether a ring changes the futex's word, so that a sleep that comes too late does not start. */
#ifndef COUNTS_RINGS
#define COUNTS_RINGS true
#endif
#define SLEEPERS 2
#define CHANGES 2

byte flag, rings, sleepers;
bool is_asleep[SLEEPERS];

active [SLEEPERS] proctype sleeper() {
  byte wanted, before;
  bool is_counted;
  for (wanted : 1 .. CHANGES) {
    do
    :: flag >= wanted -> break
    :: else ->
      if
      :: atomic { sleepers++; is_counted = true }
      :: !SLEEPER_FENCES
      fi;
      before = rings;
      if
      :: flag < wanted ->
        atomic { sleepers = sleepers + !is_counted; is_counted = true }
        is_asleep[_pid] = rings == before;
        !is_asleep[_pid]
      :: else
      fi;
      atomic { sleepers = sleepers - is_counted; is_counted = false }
    od
  }
}

active proctype ringer() {
  byte change;
  bool has_sleepers;
  for (change : 1 .. CHANGES) {
    if
    :: flag = change
    :: !RINGER_FENCES
    fi;
    has_sleepers = sleepers > 0;
    flag = change;
    if
    :: has_sleepers ->
      rings = rings + COUNTS_RINGS;
      atomic { is_asleep[0] = false; is_asleep[1] = false }
    :: else
    fi
  }
}
