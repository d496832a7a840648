/* The rows of the Pipeline in a node's window, for the flows that go inward and outward: a
 * broadcast among many nodes, and with COMBINES=1 an all_reduce. Rank 0 fills a row, and ranks 1
 * and 2 give it to MPI for LAG steps each. Between those two, rank 0 writes a sum's results over
 * the row. All drain it.
 * MPI may touch a row at any time from a message's start to its wait, so the
 * model has it do so at both ends. ci/model-check takes LAG from the source. */

#define RANKS 3
#include "rounds.pml"

#define OUTWARD (LAG + COMBINES)
#define DRAIN (OUTWARD + LAG + 1)
#ifndef ROWS
#define ROWS (DRAIN + 1)
#endif
/* Whether each iteration has a round. */
#ifndef MEETS
#define MEETS true
#endif
#define STEPS (2 * ROWS + 1)

/* The row of the step that is so many iterations old, or 0 if there is no such step. */
#define row(lag) (iteration >= (lag) && iteration - (lag) < STEPS -> 1 + (iteration - (lag)) % ROWS : 0)
#define of_rank(rank, location) (self == (rank) -> location : 0)

proctype member(byte self) {
  byte clock = 1, round, iteration;
  for (iteration : 0 .. STEPS + DRAIN - 1) {
    write(of_rank(0, row(0)), iteration, clock);
    read(row(DRAIN), iteration - DRAIN, clock);
    write(of_rank(1, row(LAG)), iteration - LAG, clock);
    write(of_rank(2, row(OUTWARD + LAG)), iteration - OUTWARD - LAG, clock);
    write(of_rank(0, COMBINES * row(OUTWARD)), iteration - OUTWARD, clock);
    if
    :: MEETS -> post(); await_all()
    :: else
    fi;
    write(of_rank(1, row(0)), iteration, clock);
    write(of_rank(2, row(OUTWARD)), iteration - OUTWARD, clock)
  }
}

init {
  atomic {
    select(subject : 0 .. RANKS - 1);
    select(checked : 1 .. ROWS);
    run member(0); run member(1); run member(2)
  }
}
