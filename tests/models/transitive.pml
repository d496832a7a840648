/* Stamps as in ordering.pml, for protocols whose order passes through third ranks.
 *
 * A run follows the accesses of one rank, the subject, to one location. Each rank knows the last of
 * the subject's release stores that happens before its present step, and a release store passes
 * that number on. The runs of all subjects and locations together cover every pair of accesses. */

#include "ordering.pml"

byte subject;
byte checked;
byte knows[RANKS];

byte content;     /* What the location holds, so that a read also finds stale or early data. */
byte write_stamp; /* Of the subject's last write, or 0 if another rank has written since. */
byte read_stamp;  /* Of the subject's last read since that write. */

#define is_after(stamp) (self == subject || ordered(stamp, knows[self]))
#define higher(one, other) ((one) > (other) -> (one) : (other))
/* The number that a release store passes on. `stamp` is the store's own number. */
#define released(stamp) (RELEASES -> (self == subject -> (stamp) : knows[self]) : 0)

inline acquire(number) {
  knows[self] = (ACQUIRES && self != subject -> higher(knows[self], number) : knows[self])
}

/* Macros, because spin misreads an inline's argument that starts with a bracket. */
#define write(location, value, stamp)                        \
  if                                                         \
  :: (location) == checked ->                                \
    assert(is_after(write_stamp) && is_after(read_stamp));   \
    content = value;                                         \
    write_stamp = (self == subject -> (stamp) : 0);          \
    read_stamp = 0                                           \
  :: else                                                    \
  fi

#define read(location, value, stamp)                         \
  if                                                         \
  :: (location) == checked ->                                \
    assert(content == (value) && is_after(write_stamp));     \
    read_stamp = (self == subject -> (stamp) : read_stamp)   \
  :: else                                                    \
  fi
