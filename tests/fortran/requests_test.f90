! Groups that a program makes, requests, and ending work. Runs under mpirun, and takes perhaps
! "cuda". A failed check ends the job.
module request_callbacks
  use, intrinsic :: iso_c_binding
  use meshard
  implicit none

  type :: outcome
    integer :: status = -1
    character(200) :: message = "none"
    logical :: is_released = .false.
  end type

contains

  subroutine note_status(status, message, user) bind(c)
    integer(c_int), value :: status
    type(c_ptr), value :: message, user
    type(outcome), pointer :: seen

    call c_f_pointer(user, seen)
    seen%status = status
    seen%message = meshard_text(message)
  end subroutine

  subroutine note_release(owner) bind(c)
    type(c_ptr), value :: owner
    type(outcome), pointer :: seen

    call c_f_pointer(owner, seen)
    seen%is_released = .true.
  end subroutine
end module

program requests_test
  use request_callbacks
  use mpi_f08
  implicit none

  type(meshard_context) :: context
  type(meshard_group) :: world
  type(meshard_request) :: request
  character(8) :: mode
  integer :: me, n, stat, i, device, level

  call get_command_argument(1, mode)
  device = merge(meshard_cuda, meshard_host, mode == "cuda")
  call context%start(device, 60.0_c_double, name="main", thread_level=meshard_thread_serialized)
  call MPI_Query_thread(level)
  call check(level == MPI_THREAD_SERIALIZED, "the thread level")
  call check(context%name() == "main", "the context's name")
  world = context%world()
  me = world%rank()
  n = world%size()

  call test_groups()
  call test_references()
  call test_reductions()
  call test_moves()
  call test_refusals()
  call test_tensors_and_streams()
  call test_callbacks()
  if (n > 1) call test_ending_work()

  call context%destroy()
  call world%release()

contains

  subroutine check(holds, what)
    logical, intent(in) :: holds
    character(*), intent(in) :: what

    if (.not. holds) call context%abort("failed: " // what)
  end subroutine

  subroutine expect_error(code, part)
    integer, intent(in) :: code
    character(*), intent(in) :: part

    call check(index(meshard_last_error(), part) > 0, part // ", in: " // meshard_last_error())
    call check(stat == code, "the code of: " // part)
  end subroutine

  subroutine finish()
    call request%wait()
    call request%destroy()
  end subroutine

  subroutine test_groups()
    type(meshard_group) :: backwards, part, copy
    type(MPI_Comm) :: comm
    integer :: got(n), number

    call context%make_group([(n - i, i=1, n)], backwards, name="backwards", timeout=30.0_c_double)
    call backwards%connect(meshard_f32, meshard_order_ordered)
    call backwards%all_gather(me, got)
    call check(all(got == [(n - i, i=1, n)]), "a group from a list")
    call check(all(backwards%ranks() == got), "a group's ranks")
    call check(backwards%name() == "backwards", "a group's name")
    call backwards%duplicate(copy)
    call backwards%set_timeout(meshard_no_timeout)
    call check(backwards%timeout() > huge(1.0_c_double), "no timeout")
    call check(nint(copy%timeout()) == 30, "an inherited timeout")
    call copy%set_timeout(-1.0_c_double, stat)
    call expect_error(meshard_error_invalid_argument, "timeout is -1 seconds")
    call backwards%release()

    call copy%split(merge(meshard_nobody, 0, me == 1), part, key=me)
    call check(part%exists() .eqv. me /= 1, "a split that leaves a rank out")
    if (me /= 1) call check(part%rank() == max(me - 1, 0), "the keys of a split")
    call part%release()

    call copy%make_mpi_comm(comm)
    call MPI_Allgather(me, 1, MPI_INTEGER, got, 1, MPI_INTEGER, comm)
    call check(all(got == copy%ranks()), "a communicator")
    call MPI_Comm_free(comm)
    call copy%make_mpi_comm(number)
    call copy%release()
    comm%MPI_VAL = number
    call MPI_Comm_rank(comm, number)
    call check(number == n - 1 - me, "an integer communicator")
    call MPI_Comm_free(comm)
  end subroutine

  subroutine test_references()
    type(meshard_mesh) :: line
    type(meshard_group) :: first, second
    integer :: total

    call line%create(context, "y", [meshard_rest])
    first = line%group("y")
    second = line%group("y")
    call line%destroy()
    call first%release()
    call first%barrier(stat)
    call expect_error(meshard_error_invalid_argument, "`group` is NULL")
    call second%all_reduce(1, total)
    call check(total == n, "a group that outlives its mesh and another reference")
    call second%release()
  end subroutine

  subroutine test_reductions()
    integer, asynchronous, target :: total, each(n), own(1), first(merge(n, 0, me == 0))

    total = me + 1
    call world%iall_reduce(meshard_view(total), meshard_view(total), request)
    call finish()
    call check(total == n * (n + 1) / 2, "iall_reduce in place")
    own = me
    total = -1
    call world%ireduce(meshard_view(own), meshard_view(total), 0, request, meshard_max)
    call finish()
    call check(total == merge(n - 1, -1, me == 0), "ireduce")
    each = [(i, i=1, n)]
    call world%ireduce_scatter(meshard_view(each), meshard_view(own), request)
    call finish()
    call check(own(1) == n * (me + 1), "ireduce_scatter")
    call world%ireduce_scatter_v(meshard_view(each), meshard_view(first), [n, (0, i=2, n)], request)
    call finish()
    call check(all(first == n * each(:size(first))), "ireduce_scatter_v")
  end subroutine

  subroutine test_moves()
    integer, asynchronous, target :: row(n), got(n), one
    type(meshard_request) :: receive
    integer :: ranks(n), left, right

    ranks = [(i - 1, i=1, n)]
    row = 10 * me + ranks
    got = -1
    call world%igather(meshard_view(row(n)), meshard_view(got), 0, request)
    call finish()
    call check(all(got == merge(10 * ranks + n - 1, -1, me == 0)), "igather")
    call world%iall_gather(meshard_view(row(1:1)), meshard_view(got), request)
    call finish()
    call check(all(got == 10 * ranks), "iall_gather")
    call world%iall_to_all(meshard_view(row), meshard_view(got), request)
    call finish()
    call check(all(got == 10 * ranks + me), "iall_to_all")
    call world%iall_gather_v(meshard_view(row(me + 1)), meshard_view(got), [(1, i=1, n)], request)
    call finish()
    call check(all(got == 11 * ranks), "iall_gather_v")
    call world%iall_to_all_v(meshard_view(row(:merge(n, 0, me == 0))), meshard_view(one), &
      [(merge(1, 0, me == 0), i=1, n)], [1, (0, i=2, n)], request)
    call finish()
    call check(one == me, "iall_to_all_v")
    call world%iscatter(meshard_view(row), meshard_view(one), n - 1, request)
    call finish()
    call check(one == 10 * (n - 1) + me, "iscatter")
    call world%ibroadcast(meshard_view(one), n - 1, request)
    call finish()
    call check(one == 11 * (n - 1), "ibroadcast")
    call world%ibarrier(request)
    call finish()

    if (n == 1) return
    left = modulo(me - 1, n)
    right = modulo(me + 1, n)
    call world%iexchange(meshard_view(row(1)), right, meshard_view(one), left, request)
    call finish()
    call check(one == 10 * left, "iexchange")
    call world%irecv(meshard_view(one), right, receive)
    call world%isend(meshard_view(row(2)), left, request)
    call finish()
    call receive%destroy()
    call check(one == 10 * right + 1, "isend and irecv")
  end subroutine

  subroutine test_refusals()
    type :: particle
      integer :: first, second
    end type
    type(particle), asynchronous, target :: cells(1)
    integer, asynchronous, target :: grid(3, 2)
    logical, asynchronous, target :: flag

    call world%ibroadcast(meshard_view(grid(1:2, :)), 0, request, stat=stat)
    call expect_error(meshard_error_invalid_argument, "needs contiguous arrays")
    call world%ibroadcast(meshard_view(cells%second), 0, request, stat=stat)
    call expect_error(meshard_error_invalid_argument, "got a component")
    call world%iall_reduce(meshard_view(flag), meshard_view(flag), request, stat=stat)
    call expect_error(meshard_error_invalid_argument, "logicals only by meshard_min")
    call world%iall_gather_v(meshard_view(flag), meshard_view(flag), [(1, i=0, n)], request, &
      stat=stat)
    call expect_error(meshard_error_invalid_argument, "counts, but the group has")
    call request%test(flag)
    call check(flag, "a request that was not started is complete")
  end subroutine

  !> A tensor's storage stands in for an array on the device.
  subroutine test_tensors_and_streams()
    type(meshard_mesh) :: line
    type(meshard_tensor) :: parts, whole
    type(meshard_redistribution) :: plan
    type(meshard_request) :: reduction
    type(meshard_stream) :: stream
    type(meshard_event) :: reduced
    integer, pointer, asynchronous :: cells(:)
    integer :: got(2 * n)

    call line%create(context, "x", [meshard_rest])
    call parts%create(line, [2 * n], meshard_i32, "x")
    call whole%create(line, [2 * n], meshard_i32, "-")
    call plan%create(parts, whole)
    call parts%scatter([(i, -i, i=1, n)], 0)
    call c_f_pointer(parts%local(), cells, [2])
    call context%make_stream("side", stream)
    call world%iall_reduce(meshard_view(cells), meshard_view(cells), reduction, meshard_max, device)
    call reduction%event(reduced)
    call stream%wait(reduced)
    call plan%irun(parts, whole, request, stream)
    call plan%destroy()
    call finish()
    call whole%all_gather(got)
    call check(all(got == [(n, -1, i=1, n)]), "a redistribution after a reduction")
    call reduction%destroy()
    call reduced%destroy()
    call stream%destroy()
    call whole%destroy()
    call parts%destroy()
    call line%destroy()
  end subroutine

  !> Rank 0 starts late, so that the others' calls are pending while they are detached.
  subroutine test_callbacks()
    type(outcome), asynchronous, target :: seen
    integer, asynchronous, target :: total
    type(meshard_context) :: inner
    type(meshard_group) :: everyone
    logical :: complete

    call inner%create(MPI_COMM_WORLD, timeout=60.0_c_double)
    everyone = inner%world()
    total = 1
    if (me == 0) call world%barrier()
    call everyone%iall_reduce(meshard_view(total), meshard_view(total), request)
    call request%then(note_status, c_loc(seen))
    call request%keep(note_release, c_loc(seen))
    call request%test(complete)
    if (me /= 0) call check(.not. (complete .or. seen%is_released), "a pending request")
    call request%detach()
    call request%destroy()
    if (me /= 0) call world%barrier()
    call everyone%release()
    call inner%destroy()
    call check(total == n .and. seen%is_released, "a detached request")
    call check(seen%status == meshard_ok .and. seen%message == "", "a callback")
  end subroutine

  subroutine test_ending_work()
    type(outcome), asynchronous, target :: seen
    integer, asynchronous, target :: one
    type(meshard_context) :: member
    type(meshard_group) :: everyone, copy
    type(meshard_stream) :: stream
    type(meshard_event) :: received

    call member%create(MPI_COMM_WORLD, timeout=60.0_c_double, name="member 3")
    everyone = member%world()
    call everyone%duplicate(copy)
    call world%barrier()
    if (me == 0) then
      call copy%irecv(meshard_view(one), 1, request)
      call request%then(note_status, c_loc(seen))
      call request%event(received)
      call member%make_stream("side", stream)
      call stream%wait(received)
      call stream%cancel()
      call stream%synchronize(stat)
      call expect_error(meshard_error_cancelled, 'stream "side" was cancelled')
      call request%cancel()
      call request%wait(stat)
      call expect_error(meshard_error_cancelled, "request was cancelled")
      call check(seen%status == stat .and. index(seen%message, "request was cancelled") > 0, &
        "the callback of a cancelled request")
      call request%destroy()
      call received%destroy()
      call stream%destroy()
      call member%fail("the solver has diverged")
    else
      call everyone%barrier(stat)
      call expect_error(meshard_error_peer_failed, "the solver has diverged")
      call expect_error(meshard_error_peer_failed, 'context "member 3"')
      call member%fail("a peer has failed")
    end if
    call member%destroy()
  end subroutine
end program
