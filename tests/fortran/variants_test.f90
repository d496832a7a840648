! Scans, the ops beyond sums, slices of any length, derived types and messages with tags. Runs under
! mpirun, and takes perhaps "cuda". A failed check ends the job.
module digit_strings
  use, intrinsic :: iso_c_binding
  implicit none

  !> A number, and the power of the base that is one digit longer.
  type, bind(c) :: digit_string
    integer(c_int64_t) :: number, scale
  end type

contains

  !> Writes two strings one after the other, which is associative but does not commute.
  subroutine append(left, right, count, user) bind(c)
    type(c_ptr), value :: left, right, user
    integer(c_size_t), value :: count
    type(digit_string), pointer :: first(:), second(:)
    integer, pointer :: calls

    call c_f_pointer(left, first, [count])
    call c_f_pointer(right, second, [count])
    second%number = first%number * second%scale + second%number
    second%scale = first%scale * second%scale
    if (.not. c_associated(user)) return
    call c_f_pointer(user, calls)
    calls = calls + 1
  end subroutine
end module

program variants_test
  use digit_strings
  use meshard
  implicit none

  integer, parameter :: dp = c_double, long = c_int64_t
  type :: particle
    real(dp) :: x(2)
    integer(long) :: id
  end type
  type(meshard_context) :: context
  type(meshard_group) :: world
  type(meshard_request) :: request
  character(8) :: mode
  ! Rank r has a slice of r elements, so that one is empty. `backwards` puts the slices in reverse
  ! order with a gap before each, and `placed` is the result for slices that hold their rank.
  integer, allocatable :: counts(:), backwards(:), packed(:), placed(:)
  integer :: me, n, last, next, previous, stat, i, j, device

  call get_command_argument(1, mode)
  device = merge(meshard_cuda, meshard_host, mode == "cuda")
  call context%start(device, 60.0_dp)
  world = context%world()
  me = world%rank()
  n = world%size()
  last = n - 1
  next = modulo(me + 1, n)
  previous = modulo(me - 1, n)
  counts = [(i, i=0, last)]
  backwards = [(sum(counts(i + 1:) + 1) + 1, i=1, n)]
  packed = [((i, j=1, i), i=0, last)]
  placed = [(-1, (i, j=1, i), i=last, 0, -1)]

  call test_scans()
  call test_factors()
  call test_locations()
  call test_logicals()
  call test_bits()
  call test_custom_ops()
  call test_gathers()
  call test_scatters()
  call test_all_to_all()
  call test_unknown_counts()
  call test_derived_types()
  call test_nonblocking_reductions()
  call test_nonblocking_moves()
  call test_refused_lists()
  call test_device_arrays()
  call test_tags()
  if (n > 1) call test_unknown_senders()
  if (n > 1) call test_unknown_lengths()

  call context%destroy()

contains

  subroutine check(holds, what)
    logical, intent(in) :: holds
    character(*), intent(in) :: what

    if (.not. holds) call context%abort("failed: " // what)
  end subroutine

  subroutine expect_refusal(part)
    character(*), intent(in) :: part

    call check(stat == meshard_error_invalid_argument, "the code of: " // part)
    call check(index(meshard_last_error(), part) > 0, part // ", in: " // meshard_last_error())
  end subroutine

  subroutine finish()
    call request%wait()
    call request%destroy()
  end subroutine

  !> 1 + 2 + ... + k
  pure integer function triangle(k)
    integer, intent(in) :: k

    triangle = k * (k + 1) / 2
  end function

  !> Each entry twice, as in records of two elements.
  pure function doubled(list)
    integer, intent(in) :: list(:)
    integer :: doubled(2 * size(list))

    doubled(1::2) = list
    doubled(2::2) = list
  end function

  subroutine test_scans()
    integer :: total, rows(2, 3)

    call world%scan(me + 1, total, stat=stat)
    call check(stat == meshard_ok .and. total == triangle(me + 1), "a scan")
    call world%exclusive_scan(me + 1, total)
    call check(total == triangle(me), "an exclusive scan")
    call world%exclusive_scan(2, total, meshard_prod)
    call check(total == 2**me, "an exclusive product")
    rows(1, :) = [me, -me, 5]
    rows(2, :) = 9
    call world%scan(rows(1, :), rows(2, 3:1:-1), meshard_max)
    call check(all(rows(2, :) == [5, 0, me]), "a scan of sections")
    call world%scan(me, total, meshard_avg, stat=stat)
    call expect_refusal("a scan has no avg")
  end subroutine

  subroutine test_factors()
    real(dp) :: ones(n), each(n), own(1), mine(me), many(size(packed)), weight
    integer :: total

    ones = 1
    many = 1
    weight = me + 1
    call world%all_reduce(ones, each, factor=weight)
    call check(all(nint(each) == triangle(n)), "the factor of an all_reduce")
    call world%all_reduce_in_place(each, factor=2.0_dp)
    call check(all(nint(each) == 2 * n * triangle(n)), "a factor in place")
    call world%reduce(ones, each, last, factor=weight)
    if (me == last) call check(all(nint(each) == triangle(n)), "the factor of a reduce")
    call world%reduce_scatter(ones, own, meshard_avg, factor=2 * weight)
    call check(nint(own(1)) == n + 1, "the factor of a reduce_scatter")
    call world%reduce_scatter_v(many, mine, counts, factor=weight)
    call check(all(nint(mine) == triangle(n)), "the factor of a reduce_scatter_v")
    call world%scan(ones, each, factor=weight)
    call check(all(nint(each) == triangle(me + 1)), "the factor of a scan")
    call world%exclusive_scan(ones, each, factor=weight)
    call check(all(nint(each) == triangle(me)), "the factor of an exclusive scan")
    call world%all_reduce(me, total, stat=stat, factor=weight)
    call expect_refusal("a factor is for a sum or an average of floats")
  end subroutine

  subroutine test_locations()
    type(meshard_located_f64) :: wide(2), best(2), many(size(packed)), mine(me)
    type(meshard_located_f32) :: narrow
    type(meshard_located_i64) :: long
    type(meshard_located_i32) :: short
    real(dp) :: pair(2)

    ! As reals, the bits of negative integers would be in the opposite order.
    long = meshard_located_i64(-1000000000 - me, me)
    short = meshard_located_i32(-1000000000 - me, me)
    call world%all_reduce_in_place(long, meshard_min_loc(long))
    call world%all_reduce_in_place(short, meshard_max_loc(short))
    call check(long%index == last .and. short%index == 0, "located integers")
    wide = [meshard_located_f64(-me, 10 + me), meshard_located_f64(3, 20 - me)]
    call world%all_reduce(wide, best, meshard_min_loc(wide))
    call check(all(nint(best%value) == [-last, 3]), "the values of min_loc")
    call check(all(best%index == [10 + last, 20 - last]), "min_loc, and the lowest of equals")
    call world%scan(wide, best, meshard_max_loc(wide))
    call check(all(best%index == [10, 20 - me]), "a scan by max_loc")
    narrow = meshard_located_f32(real(me), 7 * me)
    call world%all_reduce_in_place(narrow, meshard_max_loc(narrow))
    call check(nint(narrow%value) == last .and. narrow%index == 7 * last, "max_loc in 32 bits")
    many = meshard_located_f64(me, me)
    call world%reduce_scatter_v(many, mine, counts, meshard_max_loc(many))
    call check(all(mine%index == last), "counts of located values")
    pair = 0
    call world%all_reduce_in_place(pair, meshard_min_loc(wide), stat=stat)
    call expect_refusal("lacks the type that meshard_min_loc")
    call world%all_reduce_in_place(wide, meshard_min, stat=stat)
    call expect_refusal("can be moved, but not reduced")
  end subroutine

  subroutine test_logicals()
    logical :: flags(3), got(3)
    logical(c_bool) :: short(3)
    logical(2) :: medium(3)
    logical(8) :: wide(3)
    type(meshard_op) :: ops(6)

    flags = [.true., me == last, .false.]
    call world%all_reduce(flags, got, meshard_logical_and)
    call check(all(got .eqv. [.true., n == 1, .false.]), "logical_and")
    call world%all_reduce(flags, got, meshard_logical_xor)
    call check(all(got .eqv. [mod(n, 2) == 1, .true., .false.]), "logical_xor")
    short = flags
    medium = flags
    wide = flags
    call world%all_reduce_in_place(short, meshard_logical_or)
    call world%all_reduce_in_place(medium, meshard_logical_or)
    call world%all_reduce_in_place(wide, meshard_logical_or)
    call check(all(logical(short) .eqv. [.true., .true., .false.]), "logicals of 8 bits")
    call check(all(logical(medium) .eqv. [.true., .true., .false.]), "logicals of 16 bits")
    call check(all(logical(wide) .eqv. [.true., .true., .false.]), "logicals of 64 bits")

    ! By their bits, since a logical of any other value may count as both true and false.
    ops = [meshard_min, meshard_bit_and, meshard_logical_and, meshard_max, meshard_bit_or, &
      meshard_logical_or]
    do i = 1, size(ops)
      call world%exclusive_scan(flags, got, ops(i))
      if (me > 0) cycle
      call check(all(transfer(got, [0]) == transfer(i <= 3, 0)), "the identity of logicals")
    end do
    call world%all_reduce(flags, got, stat=stat)
    call expect_refusal("logicals only by")
  end subroutine

  subroutine test_bits()
    integer :: bits
    integer(c_int16_t) :: short(2)
    real(dp) :: number

    call world%all_reduce(ibset(0, me), bits, meshard_bit_or)
    call check(bits == 2**n - 1, "bit_or")
    call world%all_reduce(ibclr(-1, me), bits, meshard_bit_and)
    call check(bits == -2**n, "bit_and")
    call world%all_reduce(3 * 2**me, bits, meshard_bit_xor)
    call check(bits == 2**n + 1, "bit_xor")
    call world%all_reduce(2**me, bits, meshard_logical_and)
    call check(bits == 1, "a logical op on integers")
    short = int([1000, -me], c_int16_t)
    call world%all_reduce_in_place(short)
    call check(all(short == [1000 * n, -triangle(last)]), "integers of 16 bits")
    call world%all_reduce(1.0_dp, number, meshard_bit_or, stat=stat)
    call expect_refusal("bit_or takes integers or bool")
  end subroutine

  !> 1, 12, 123, ...
  pure integer(long) function digits_to(k)
    integer, intent(in) :: k
    integer :: digit

    digits_to = sum([(digit * 10_long**(k - digit), digit=1, k)])
  end function

  subroutine test_custom_ops()
    type(digit_string) :: own, got, many(size(packed)), mine(me)
    integer(long) :: plain(2)
    integer, target :: calls
    type(meshard_op) :: op

    own = digit_string(me + 1, 10)
    calls = 0
    op = meshard_custom_op(append, 16, c_loc(calls))
    call world%all_reduce(own, got, op)
    call check(got%number == digits_to(n), "a custom op")
    call world%scan(own, got, op)
    call check(got%number == digits_to(me + 1), "a scan by a custom op")
    many = own
    call world%reduce_scatter_v(many, mine, counts, op)
    call check(all(mine%number == digits_to(n)), "counts with a custom op")
    call world%all_reduce_in_place(calls)
    call check(calls > 0 .or. n == 1, "the user's pointer")
    call op%destroy()
    call world%all_reduce(own, got, op, stat=stat)
    call expect_refusal("the op has been destroyed")

    op = meshard_custom_op(append, 16)
    plain = [me + 1, 10]
    call world%all_reduce_in_place(plain, op)
    call check(plain(1) == digits_to(n), "a custom op on records of integers")
    call world%all_reduce_in_place(plain(1), op, stat=stat)
    call expect_refusal("records have 16 bytes")
    call op%destroy()
    op = meshard_custom_op(append, 0, stat=stat)
    call expect_refusal("records have 0 bytes")
  end subroutine

  subroutine test_gathers()
    integer :: own(me), spaced(size(placed)), pairs(2, size(placed)), table(2, n)
    ! Without SAVE, gfortran warns of the bounds of an array that only the root allocates.
    integer, allocatable, save :: all_slices(:), roots_counts(:)

    own = me
    if (me == last) then
      allocate(all_slices(size(packed)))
      roots_counts = counts
    end if
    call world%gather_v(own, all_slices, roots_counts, last)
    if (me == last) call check(all(all_slices == packed), "a gather_v into the root's own arrays")
    pairs = -1
    call world%gather_v(doubled(own), pairs, int(counts, long), 0, displacements=backwards, &
      record_size=2)
    if (me == 0) call check(all(pairs == spread(placed, 1, 2)), "a displaced gather_v of records")
    spaced = -1
    call world%all_gather_v(own, spaced, counts, displacements=int(backwards, long))
    call check(all(spaced == placed), "a displaced all_gather_v")
    pairs = -1
    table(1, :) = counts
    table(2, :) = backwards
    call world%all_gather_v(own, pairs(2, :), table(1, :), displacements=table(2, :))
    call check(all(pairs(1, :) == -1 .and. pairs(2, :) == placed), "sections as array and lists")
    call world%all_gather_v(doubled(own), pairs(:, :size(packed)), counts, record_size=2)
    call check(all(pairs(:, :size(packed)) == spread(packed, 1, 2)), "an all_gather_v of records")
  end subroutine

  subroutine test_scatters()
    integer :: own(me), pairs(2, me)
    integer, allocatable, save :: all_slices(:)

    if (me == last) all_slices = packed
    own = -1
    call world%scatter_v(all_slices, own, counts, last)
    call check(all(own == me), "a scatter_v from the root's own array")
    pairs = -1
    call world%scatter_v(doubled(placed), pairs, int(counts, long), 0, displacements=backwards, &
      record_size=2)
    call check(all(pairs == me), "a displaced scatter_v of records")
    call world%scatter_v(packed + 5, pairs(2, :), counts, 0)
    call check(all(pairs(1, :) == me .and. pairs(2, :) == me + 5), "a scatter_v into a section")
    call world%reduce_scatter_v(doubled(packed), pairs, int(counts, long), record_size=2)
    call check(all(pairs == n * me), "a reduce_scatter_v of records")
  end subroutine

  subroutine test_all_to_all()
    integer :: rows(2, n), pairs(2, size(placed))

    rows(1, :) = [(10 * me + i, i=0, last)]
    rows(2, :) = -rows(1, :)
    call world%all_to_all_in_place(rows)
    call check(all(rows(1, :) == 10 * counts + me .and. rows(2, :) == -rows(1, :)), "in place")
    call world%all_to_all_in_place(rows(1, :))
    call check(all(rows(1, :) == 10 * me + counts .and. rows(2, :) == -10 * counts - me), &
      "a section in place")
    ! Every rank gets the same records, which follow one that nobody gets.
    pairs = -1
    call world%all_to_all_v(doubled([99, (me, i=1, me)]), pairs, [(me, i=1, n)], &
      int(counts, long), input_displacements=[(1_long, i=1, n)], output_displacements=backwards, &
      record_size=2)
    call check(all(pairs == spread(placed, 1, 2)), "a displaced all_to_all_v of records")
  end subroutine

  subroutine test_unknown_counts()
    integer :: narrow(n), table(2, n), room(size(packed) + 2), pairs(2, size(packed) + 1)
    integer(long) :: wide(n)

    call world%receive_counts(10 * me + counts, wide)
    call check(all(wide == 10 * counts + me), "received counts")
    table = -1
    call world%receive_counts(wide, table(2, :))
    call check(all(table(1, :) == -1 .and. table(2, :) == 10 * me + counts), "counts in a section")
    wide = 2_long**32
    call world%receive_counts(wide, narrow, stat)
    call expect_refusal("needs more than 32 bits")

    room = -1
    call world%all_to_all_v_up_to([(me, i=1, me * n)], room, [(me, i=1, n)], narrow)
    call check(all(narrow == counts) .and. all(room == [packed, -1, -1]), "unknown counts")
    pairs = -1
    call world%all_to_all_v_up_to(doubled([99, (me, i=1, me)]), pairs, [(me, i=1, n)], wide, &
      input_displacements=[(1, i=1, n)], record_size=2)
    call check(all(wide == counts) .and. all(pairs == spread([packed, -1], 1, 2)), "with records")
    call world%all_to_all_v_up_to(counts, room(:last), [(1, i=1, n)], narrow, stat=stat)
    call expect_refusal("but the output has room for")
  end subroutine

  subroutine test_derived_types()
    type(particle) :: own(me), one, each(n), room(size(placed)), pairs(2, size(packed))
    type(particle), allocatable, save :: at_root(:)
    integer :: got(n)

    one = particle([0.5_dp, 1.5_dp], me)
    own = one
    call world%all_gather(one, each)
    call check(all(each%id == counts .and. nint(2 * each%x(2)) == 3), "a derived type")
    if (n == 2) then
      call world%all_to_all_in_place(one, stat=stat)
      call expect_refusal("equal slices of whole records")
    end if
    room%id = -1
    call world%all_gather_v(own, room, counts, displacements=backwards)
    call check(all(room%id == placed), "counts and displacements in whole structs")
    if (me == last) allocate(at_root(size(packed)))
    call world%gather_v(own, at_root, counts, last)
    if (me == last) call check(all(at_root%id == packed), "a gather_v of structs")
    own%id = -1
    call world%scatter_v(at_root, own, counts, last)
    call check(all(own%id == me), "a scatter_v of structs")
    call world%all_gather_v([own, own], pairs, counts, record_size=2)
    call check(all(pairs%id == spread(packed, 1, 2)), "records of two structs")
    pairs%id = -1
    call world%all_to_all_v_up_to([(own, i=1, n)], pairs(2, :), [(me, i=1, n)], got)
    call check(all(got == counts) .and. all(pairs(2, :)%id == packed .and. pairs(1, :)%id == -1), &
      "structs of unknown counts, into a section")
    call world%all_reduce_in_place(one, stat=stat)
    call expect_refusal("except by a custom op")
  end subroutine

  subroutine test_nonblocking_reductions()
    real(dp), target, asynchronous :: ones(n), each(n), own(1), many(2, size(packed)), mine(2, me)
    type(meshard_located_f64), target, asynchronous :: wide
    type(meshard_located_f32), target, asynchronous :: narrow(2)
    type(digit_string), target, asynchronous :: string
    logical, target, asynchronous :: flag
    integer(c_int16_t), target, asynchronous :: short
    type(meshard_op) :: op
    real(dp) :: weight

    ones = 1
    many = 1
    weight = me + 1
    call world%iscan(meshard_view(ones), meshard_view(each), request, factor=weight)
    call finish()
    call check(all(nint(each) == triangle(me + 1)), "iscan")
    call world%iexclusive_scan(meshard_view(ones), meshard_view(each), request, factor=weight)
    call finish()
    call check(all(nint(each) == triangle(me)), "iexclusive_scan")
    call world%iall_reduce(meshard_view(ones), meshard_view(each), request, factor=weight)
    call finish()
    call check(all(nint(each) == triangle(n)), "the factor of iall_reduce")
    call world%ireduce(meshard_view(ones), meshard_view(each), last, request, factor=-weight)
    call finish()
    if (me == last) call check(all(nint(each) == -triangle(n)), "the factor of ireduce")
    call world%ireduce_scatter(meshard_view(ones), meshard_view(own), request, factor=weight)
    call finish()
    call check(nint(own(1)) == triangle(n), "the factor of ireduce_scatter")
    call world%ireduce_scatter_v(meshard_view(many), meshard_view(mine), counts, request, &
      factor=weight, record_size=2)
    call finish()
    call check(all(nint(mine) == triangle(n)), "the factor and records of ireduce_scatter_v")

    wide = meshard_located_f64(me, me)
    call world%iall_reduce(meshard_view(wide), meshard_view(wide), request, meshard_max_loc(wide))
    call finish()
    narrow = meshard_located_f32(real(-me), me)
    call world%iscan(meshard_view(narrow(1)), meshard_view(narrow(2)), request, &
      meshard_max_loc(narrow))
    call finish()
    call check(wide%index == last .and. narrow(2)%index == 0, "views of located values")
    flag = .true.
    call world%iexclusive_scan(meshard_view(flag), meshard_view(flag), request, meshard_max)
    call finish()
    call check(transfer(flag, 0) == transfer(me > 0, 0), "a view of a logical")
    short = 300
    call world%iscan(meshard_view(short), meshard_view(short), request)
    call finish()
    call check(short == 300 * (me + 1), "a view of 16 bits")

    ! The call keeps the op.
    string = digit_string(me + 1, 10)
    op = meshard_custom_op(append, 16)
    call world%iall_reduce(meshard_view(c_loc(string), 1, 16), meshard_view(c_loc(string), 1, 16), &
      request, op)
    call op%destroy()
    call finish()
    call check(string%number == digits_to(n), "a non-blocking custom op")
    call world%iscan(meshard_view(ones(1)), meshard_view(each(1)), request, meshard_min_loc(wide), &
      stat=stat)
    call expect_refusal("lacks the type that meshard_min_loc")
  end subroutine

  subroutine test_nonblocking_moves()
    integer, target, asynchronous :: own(2, me), spaced(2, size(placed)), rows(2, n)
    type(particle), target, asynchronous :: one(1), each(n)
    type(meshard_stream) :: stream

    call context%make_stream("moves", stream, meshard_host)
    own = me
    spaced = -1
    call world%igather_v(meshard_view(own), meshard_view(spaced), counts, last, request, &
      stream=stream, displacements=backwards, record_size=2)
    call finish()
    if (me == last) call check(all(spaced == spread(placed, 1, 2)), "igather_v")
    own = -1
    call world%iscatter_v(meshard_view(spaced), meshard_view(own), counts, last, request, &
      stream=stream, displacements=backwards, record_size=2)
    call finish()
    call check(all(own == me), "iscatter_v")
    spaced = -1
    call world%iall_gather_v(meshard_view(own), meshard_view(spaced), int(counts, long), request, &
      displacements=backwards, record_size=2)
    call finish()
    call check(all(spaced == spread(placed, 1, 2)), "iall_gather_v")
    spaced = -1
    call world%iall_to_all_v(meshard_view(own), meshard_view(spaced), [(me, i=1, n)], counts, &
      request, input_displacements=0 * counts, output_displacements=backwards, record_size=2)
    call finish()
    call check(all(spaced == spread(placed, 1, 2)), "iall_to_all_v")
    rows = me
    call world%iall_to_all(meshard_view(rows), meshard_view(rows), request)
    call finish()
    call check(all(rows == spread(counts, 1, 2)), "iall_to_all in place")
    one = particle(0, me)
    call world%iall_gather_v(meshard_view(c_loc(one), 1, storage_size(one) / 8), &
      meshard_view(c_loc(each), n, storage_size(each) / 8), [(1, i=1, n)], request)
    call finish()
    call check(all(each%id == counts), "views of structs")
    call world%igather_v(meshard_view(own), meshard_view(rows(1, :)), counts, 0, request, stat=stat)
    call expect_refusal("needs contiguous arrays")
    call stream%destroy()
  end subroutine

  subroutine test_refused_lists()
    integer :: each(n), ones(n)

    ones = 1
    call world%all_gather_v(me, each, real(ones), stat=stat)
    call expect_refusal("the counts must be integers of 32 or 64 bits")
    call world%all_gather_v(me, each, ones > 0, stat=stat)
    call expect_refusal("the counts must be integers of 32 or 64 bits")
    call world%all_gather_v(me, each, ones, stat=stat, displacements=[counts, 0])
    call expect_refusal("displacements, but the group has")
    call world%all_gather_v(me, each, -ones, stat=stat)
    call expect_refusal("was its count negative?")
    call world%all_gather_v(me, each, ones, stat=stat, displacements=counts - 1)
    call expect_refusal("slice 0 of the output has the displacement -1")
    call world%all_gather_v(me, each, ones, stat=stat, displacements=counts + 1)
    call expect_refusal("and the count 1, but the output holds")
    call world%all_gather_v(me, each, ones, stat=stat, record_size=0)
    call expect_refusal("record_size is 0")
    call world%receive_counts(ones, each(2:), stat)
    call expect_refusal("counts, but the group has")
  end subroutine

  !> A tensor provides memory on the context's device, and shows what arrives there.
  subroutine test_device_arrays()
    type(meshard_mesh) :: line
    type(meshard_tensor) :: owner
    integer, pointer :: cells(:)
    integer :: got(2 * n, n), found(n)

    call line%create(context, "x", [n])
    call owner%create(line, [2 * n, n], meshard_i32, "-,x")
    call owner%scatter([((1, j=1, 2 * n), i=1, n)], 0)
    call c_f_pointer(owner%local(), cells, [2 * n])
    call world%scan(cells(:n), cells(n + 1:), device=device)
    call world%all_to_all_in_place(cells(n + 1:), device)
    call owner%all_gather(got)
    call check(all(got(n + 1:, me + 1) == counts + 1), "a scan and a swap on the device")
    call world%scatter_v(cells(n + 1:), cells(1), [(1, i=1, n)], 0, device)
    call world%gather_v(cells(1), cells(n + 1:), [(1, i=1, n)], 0, device, &
      displacements=last - counts)
    call owner%all_gather(got)
    call check(all(got(n + 1:, 1) == n - counts), "a scatter_v and a gather_v on the device")
    call world%all_to_all_v_up_to(cells(1), cells(2:), merge(1, 0, counts == next), found, device)
    call owner%all_gather(got)
    call check(got(2, me + 1) == previous + 1 .and. all(found == merge(1, 0, counts == previous)), &
      "unknown counts on the device")
    call owner%destroy()
    call line%destroy()
  end subroutine

  subroutine test_tags()
    integer, target, asynchronous :: sent(2), got(2)
    type(meshard_request) :: first, second

    sent = [me, 100 + me]
    call world%exchange(sent(1), next, got(1), previous, send_tag=3, recv_tag=3)
    call world%iexchange(meshard_view(sent(2)), next, meshard_view(got(2)), previous, request, &
      send_tag=4, recv_tag=meshard_any_tag)
    call finish()
    call check(all(got == [previous, 100 + previous]), "exchanges with tags")
    call world%exchange(sent, me, got, me, stat=stat, send_tag=1, recv_tag=2)
    call expect_refusal("sends itself the tag 1, but receives the tag 2")
    if (n == 1) return

    ! The later message is received first.
    call world%isend(meshard_view(sent(1)), next, first, tag=1)
    call world%isend(meshard_view(sent(2)), next, second, tag=2)
    call world%recv(got(1), previous, tag=2)
    call world%irecv(meshard_view(got(2)), previous, request, tag=1)
    call finish()
    call first%destroy()
    call second%destroy()
    call check(all(got == [100 + previous, previous]), "messages by their tags")
    call world%send(sent, next, stat=stat, tag=-5)
    call expect_refusal("the tag of a send is -5")
    call world%barrier()
  end subroutine

  subroutine test_unknown_senders()
    type(meshard_message_info) :: info, waiting
    integer :: room(n), seen(last)

    call world%try_probe(meshard_any_source, info, tag=meshard_any_tag)
    call check(info%source == meshard_nobody, "try_probe without a message")
    call world%barrier()
    if (me > 0) call world%send([(me, i=1, me)], 0, tag=10 + me)
    if (me == 0) then
      seen = 0
      do i = 1, last
        call world%probe(meshard_any_source, waiting, tag=meshard_any_tag)
        call check(waiting%tag == 10 + waiting%source .and. waiting%count == waiting%source .and. &
          waiting%dtype == meshard_i32, "a probe")
        call world%try_probe(waiting%source, info, tag=waiting%tag)
        call check(info%source == waiting%source, "try_probe with a message")
        room = -1
        call world%recv_up_to(room, meshard_any_source, info, tag=waiting%tag)
        call check(info%source == waiting%source .and. info%count == info%source, "recv_up_to")
        call check(all(room == merge(info%source, -1, counts < info%source)), "its elements")
        seen(info%source) = seen(info%source) + 1
      end do
      call check(all(seen == 1), "one message from each rank")
    end if
    call world%barrier()
  end subroutine

  subroutine test_unknown_lengths()
    type(meshard_message_info), target, asynchronous :: info
    type(particle) :: room(2, 4)
    integer, target, asynchronous :: triples(3, 4)

    if (me == 1) then
      call world%send([(particle(0, i), i=1, 3)], 0)
      call world%send([(i, i=1, 6)], 0, tag=8)
      call world%send([(-i, i=1, 9)], 0, tag=9)
    else if (me == 0) then
      room%id = -1
      call world%recv_up_to(room(2, :), 1, info)
      call check(info%count == 3 .and. all(room(2, :)%id == [1, 2, 3, -1]), "structs in a section")
      call world%recv_up_to(triples, 1, info, tag=8, record_size=3)
      call check(info%count == 2 .and. all(triples(:, 2) == [4, 5, 6]), "a length in records")
      call world%irecv_up_to(meshard_view(triples), meshard_any_source, info, request, tag=9, &
        record_size=3)
      call finish()
      call check(info%source == 1 .and. info%tag == 9 .and. info%count == 3 .and. &
        all(triples(:, 3) == [-7, -8, -9]), "irecv_up_to")
    end if
    call world%recv_up_to(room, 0, info, stat, record_size=-1)
    call expect_refusal("record_size is -1")
  end subroutine
end program
