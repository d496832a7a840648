/* The rules of DirectBuffers, by which two ranks lend MPI their inputs in a long call. Neither rank
 * stops for good, but either may be late, and either may fail. A lent buffer comes back only when
 * the peer has received it. No blocking call may be left with a buffer in MPI, and no call may
 * succeed with data that was read after its owner had returned.
 *
 * The model has no clock. A failed blocking call goes on, so it gives up a wait only if the peer
 * has not begun the call or has left it. A rank that begins after that knows that it may be late. */

/* Whether a rank that may be late makes both agree twice before they lend. */
#ifndef GUARDS
#define GUARDS true
#endif
/* Whether a failed blocking call goes on while its peer does. */
#ifndef FINISHES
#define FINISHES true
#endif
/* Whether a call with an enqueued member ends with an agreement. */
#ifndef CLOSES
#define CLOSES true
#endif

#define peer (1 - self)
#define all_block (blocks[0] && blocks[1])

bool blocks[2], may_be_late[2], begun[2], returned[2], lent[2], received[2];
byte agreements[2];

/* An enqueued call can be dropped at any time. */
#define may_give_up (!blocks[self] || !FINISHES || !begun[peer] || returned[peer])

inline await(condition) {
  if
  :: condition
  :: atomic { may_give_up && (!(condition) || !blocks[self]) ->
       assert(!(all_block && lent[self] && !received[peer]));
       returned[self] = true;
       goto done
     }
  fi
}

inline agree() {
  agreements[self]++;
  await(agreements[peer] >= agreements[self])
}

proctype member(byte self) {
  bool is_stale;
  atomic {
    if
    :: may_be_late[self] = true
    :: !returned[peer]
    fi;
    begun[self] = true
  }
  agree();
  if
  :: GUARDS && all_block && (may_be_late[0] || may_be_late[1]) -> agree()
  :: else
  fi;
  lent[self] = true;
  await(lent[peer]);
  atomic { is_stale = returned[peer]; received[self] = true }
  await(received[peer]);
  if
  :: CLOSES && !all_block -> agree()
  :: else
  fi;
  assert(!is_stale);
  returned[self] = true;
done:
  skip
}

init {
  atomic {
    if :: blocks[0] = true :: skip fi;
    if :: blocks[1] = true :: skip fi;
    run member(0); run member(1)
  }
}
