/* DirectMessages: a blocking send offers its buffer, and the receiver accepts or declines. Either
 * call may fail at any time. MPI can cancel a receive, but gives a sent buffer back only once it has
 * been received. So the sender must never be left with a lent buffer by a receiver that has gone.
 *
 * The model has no clock. A failed call goes on, so it gives up only on a peer that has gone. */

/* Whether the sender waits for the answer before it lends its buffer. */
#ifndef ASKS
#define ASKS true
#endif
/* Whether a failed receiver that has accepted goes on while the sender does. */
#ifndef FINISHES
#define FINISHES true
#endif

mtype = { accepted, declined };
mtype answer;
bool offered, lent, received, sender_gone, receiver_gone;

active proctype sender() {
  offered = true;
  if
  :: answer == accepted || !ASKS ->
     lent = true;
     received || receiver_gone;
     assert(received)
  :: answer == declined  /* The message is staged. */
  :: skip                /* The call fails before it has lent anything. */
  fi;
  sender_gone = true
}

active proctype receiver() {
  if
  :: offered -> answer = declined
  :: offered ->
     answer = accepted;
     if
     :: lent -> received = true
     :: sender_gone || !FINISHES
     fi
  :: skip  /* The call fails before the offer, and answers nothing. */
  fi;
  receiver_gone = true
}
