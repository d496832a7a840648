! Runs under mpirun, and takes a folder for its checkpoints and then perhaps "cuda", or
! "assumed-size" for a call that must be refused. A failed check ends the job.
program module_test
  use, intrinsic :: iso_c_binding
  use meshard
  use mpi_f08
  implicit none

  type(meshard_context) :: context
  type(meshard_mesh) :: line
  type(meshard_group) :: world
  character(4096) :: folder, mode
  integer :: me, n, stat, i, device

  call get_command_argument(1, folder)
  call get_command_argument(2, mode)
  device = merge(meshard_cuda, meshard_host, mode == "cuda")
  call context%create(MPI_COMM_WORLD, stat=stat)
  call expect_error(meshard_error_misuse, "MPI_Init")
  call MPI_Init()
  call context%create(MPI_COMM_SELF%MPI_VAL)
  call check(context%size() == 1, "an integer communicator")
  call context%destroy()
  call context%create(MPI_COMM_WORLD, device, timeout=60.0_c_double)
  world = context%world()
  me = world%rank()
  n = world%size()
  call line%create(context, "x", [meshard_rest])

  if (mode == "assumed-size") call reduce_without_bounds()
  call test_meshes()
  call test_reductions()
  call test_moves()
  call test_sections()
  call test_arrays_of_the_root()
  call test_tensors()
  call test_arrays_on_the_device()
  if (device == meshard_host) call test_components()
  call test_checkpoints()
  call test_rows()
  call test_rows_on_the_device()

  call line%destroy()
  call context%destroy()
  call world%barrier(stat)
  call expect_error(meshard_error_misuse, "context has been destroyed")
  call MPI_Finalize()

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

  subroutine reduce_without_bounds()
    integer :: cells(6)

    cells = 1
    call reduce_assumed_size(cells)
  end subroutine

  subroutine reduce_assumed_size(cells)
    integer, intent(inout) :: cells(2, *)

    call world%all_reduce_in_place(cells)
  end subroutine

  subroutine test_meshes()
    type(meshard_mesh) :: grid, part
    type(meshard_group) :: both

    call grid%create(context, " dp , tp ", [meshard_rest, 1], ranks=[(n - i, i=1, n)])
    both = grid%group("dp,tp")
    part = grid%submesh("dp")
    call check(grid%size("tp") == 1, "a size")
    call check(part%coordinate("dp") == n - 1 - me, "a coordinate")
    call check(both%rank() == n - 1 - me, "a group of two axes")
    both = grid%group("pp", stat)
    call expect_error(meshard_error_invalid_argument, '"pp"')
    call part%destroy()
    call grid%destroy()
    call grid%create(context, "dp,tp", [n], stat=stat)
    call expect_error(meshard_error_invalid_argument, "need one size each")
  end subroutine

  subroutine test_reductions()
    integer :: total, each(n), own(1), first(merge(n, 0, me == 0))
    real(c_float) :: narrow(2, 2)
    real(c_double) :: wide(4)
    complex(c_double) :: wave
    logical :: flag

    total = me + 1
    call world%all_reduce_in_place(total)
    call check(total == n * (n + 1) / 2, "a scalar in place")
    narrow = real(reshape([2, 4, 6, 8], [2, 2]) * me)
    call world%all_reduce(narrow, wide, meshard_avg)
    call check(all(nint(wide) == [1, 2, 3, 4] * (n - 1)), "a cast on the way")
    wave = (1, 2)
    call world%all_reduce_in_place(wave)
    call check(nint(wave%re) == n .and. nint(wave%im) == 2 * n, "complex numbers")
    flag = me == n - 1
    call world%all_reduce_in_place(flag, op=meshard_max)
    call check(flag, "logicals")
    call world%all_reduce_in_place(flag, stat=stat)
    call expect_error(meshard_error_invalid_argument, "logicals only by meshard_min")
    call world%all_reduce_in_place(mode, meshard_max, stat=stat)
    call expect_error(meshard_error_invalid_argument, "characters cannot be reduced")
    total = -1
    call world%reduce(me, total, 0, meshard_max)
    call check(total == merge(n - 1, -1, me == 0), "reduce")
    each = [(i, i=1, n)]
    call world%reduce_scatter(each, own)
    call check(own(1) == n * (me + 1), "reduce_scatter")
    call world%reduce_scatter_v(each, first, [n, (0, i=2, n)])
    call check(all(first == n * each(:size(first))), "reduce_scatter_v")
    call world%reduce_scatter_v(each, first, [each, 0], stat=stat)
    call expect_error(meshard_error_invalid_argument, "counts, but the group has")
    call world%all_reduce(narrow, wide(:3), stat=stat)
    call expect_error(meshard_error_invalid_argument, "holds 3 elements")
    call world%barrier()
  end subroutine

  subroutine test_moves()
    integer :: ranks(n), got(n), one
    integer(c_int64_t) :: ones(n)
    character(5) :: word

    ranks = [(i - 1, i=1, n)]
    ones = 1
    call world%all_gather(me, got)
    call check(all(got == ranks), "all_gather")
    call world%all_gather_v(2 * me, got, ones)
    call check(all(got == 2 * ranks), "all_gather_v")
    call world%gather(3 * me, got, n - 1)
    call check(all(got == merge(3, 2, me == n - 1) * ranks), "gather")
    call world%scatter(got, one, n - 1)
    call check(one == 3 * me, "scatter")
    word = merge("hello", "?????", me == 0)
    call world%broadcast(word, 0)
    call check(word == "hello", "a string")
    call world%all_to_all(10 * me + ranks, got)
    call check(all(got == 10 * ranks + me), "all_to_all")
    call world%all_to_all_v(100 * me + ranks, got, ones, ones)
    call check(all(got == 100 * ranks + me), "all_to_all_v")
    one = -1
    if (me == 1) call world%send(42, 0)
    call world%recv(one, merge(1, meshard_nobody, me == 0 .and. n > 1))
    call check(one == merge(42, -1, me == 0 .and. n > 1), "a message")
  end subroutine

  subroutine test_sections()
    integer :: cells(4, 3, 2), expected(4, 3, 2)

    cells = reshape([(i, i=1, 24)], shape(cells))
    expected = cells
    expected(4:1:-2, 2:, :) = n * cells(4:1:-2, 2:, :)
    call world%all_reduce_in_place(cells(4:1:-2, 2:, :))
    call check(all(cells == expected), "a section in place")
    call world%all_reduce(cells(1, :, 1), cells(3, :, 2), meshard_min)
    expected(3, :, 2) = expected(1, :, 1)
    call check(all(cells == expected), "from one section into another")
  end subroutine

  !> The other ranks' descriptors have no address, but keep the bounds of a section with gaps.
  subroutine test_arrays_of_the_root()
    type(meshard_tensor) :: rows
    integer, target :: cells(2, n, 2)
    integer, pointer :: whole(:, :)
    integer :: pair(2)

    cells = 0
    whole => cells(1, :, :)
    if (me /= 0) nullify(whole)
    call world%gather([me, -me], whole, 0)
    call world%scatter(whole, pair, 0)
    call check(all(pair == [me, -me]), "a gather and a scatter with one array")
    call world%reduce([(i, i=1, 2 * n)], whole, 0, meshard_max)
    call rows%create(line, [n, 2], meshard_i32, "x,-")
    call rows%scatter(whole, 0)
    cells = 0
    call rows%gather(whole, 0)
    if (me == 0) call check(all(pack(whole, .true.) == [(i, i=1, 2 * n)]), "a tensor with one array")
    call rows%destroy()
    nullify(whole)
    call world%all_reduce(pair, whole, stat=stat)
    call expect_error(meshard_error_invalid_argument, "holds 0 elements")
  end subroutine

  subroutine test_tensors()
    type(meshard_tensor) :: rows, columns
    type(meshard_redistribution) :: plan
    type(meshard_box) :: mine
    integer, target :: whole(5, 3)
    integer :: got(5, 3), turned(3, 5)
    integer, allocatable, target :: cells(:, :)
    integer, pointer :: part(:, :)

    whole = reshape([(i, i=1, 15)], shape(whole))
    call columns%create(line, shape(whole), meshard_i32, "-,x")
    call columns%scatter(whole, 0)
    call columns%all_gather(got)
    call check(all(got == whole), "a scatter and its reverse")
    call columns%all_gather(turned, stat)
    call expect_error(meshard_error_invalid_argument, "the shape 3 5, but the tensor 5 3")
    mine = columns%box()
    call check(me > 0 .or. all(mine%upper == [5, (3 + n - 1) / n]), "the order of dimensions")
    if (device == meshard_cuda) return
    if (mine%lower(2) <= mine%upper(2)) then
      call c_f_pointer(columns%local(), part, mine%upper - mine%lower + 1)
      call check(all(part == whole(:, mine%lower(2):mine%upper(2))), "a tensor's own storage")
    end if

    if (n == 2) then
      mine = meshard_box_of(line, [10], "x:4")
      call check(mine%lower(1) == merge(1, 5, me == 0) .and. mine%upper(1) == merge(4, 10, me == 0), &
        "a cut point is the last index before the cut")
    end if
    mine = meshard_box_of(line, shape(whole), "x,-")
    allocate(cells(mine%lower(1) - 1:mine%upper(1) + 1, 0:4), source=-1)
    call rows%wrap(line, shape(whole), "x,-", meshard_view(cells(mine%lower(1):mine%upper(1), 1:3)))
    call rows%copy_from(columns)
    call check(all(cells(mine%lower(1):mine%upper(1), 1:3) == whole(mine%lower(1):mine%upper(1), :)), &
      "a wrapped section")
    call check(count(cells /= -1) == 3 * (mine%upper(1) - mine%lower(1) + 1), "ghost cells")
    cells = 2 * cells
    call plan%create(rows, columns)
    call plan%run(rows, columns)
    call columns%gather(got, n - 1)
    call check(all(got == merge(2, 1, me == n - 1) * whole), "a plan")
    call plan%destroy()
    call rows%destroy()
    call columns%destroy()
    call rows%wrap(line, [15], "x", meshard_view(whole), stat=stat)
    call expect_error(meshard_error_invalid_argument, "as many dimensions")
    call rows%wrap(line, shape(whole), "-,-", meshard_view(whole(5:1:-1, :)), stat=stat)
    call expect_error(meshard_error_invalid_argument, "must run forwards")
  end subroutine

  !> A tensor's storage stands in for an array that the user has placed there.
  subroutine test_arrays_on_the_device()
    type(meshard_tensor) :: owner, wrapper
    integer, pointer :: cells(:)
    integer :: got(2 * n)

    call owner%create(line, [2 * n], meshard_i32, "x")
    call owner%scatter([(i, -i, i=1, n)], 0)
    call c_f_pointer(owner%local(), cells, [2])
    call world%all_reduce_in_place(cells, meshard_max, device)
    call wrapper%wrap(line, [2 * n], "x", meshard_view(cells), device=device)
    call wrapper%all_gather(got)
    call check(all(got == [(n, -1, i=1, n)]), "an array on the device, reduced and wrapped")
    call wrapper%destroy()
    call owner%destroy()
  end subroutine

  !> A compiler likes to pass these as temporary copies.
  subroutine test_components()
    type :: particle
      integer :: first, second, count
    end type
    type(particle), allocatable, target :: cells(:, :), others(:, :)
    type(particle) :: ranks(n)
    type(meshard_tensor) :: firsts, seconds
    integer :: got(2, 3), all_ranks(n)
    complex(c_float), target :: waves(2)
    real(c_float) :: parts(2)

    waves = [(1, 2), (3, 4)]
    allocate(cells(2, 3), source=particle(0, 0, 2))
    cells(2, 1)%count = 3
    others = cells
    call seconds%wrap(line, [2, 3], "-,-", meshard_view(cells%second), stat=stat)
    call expect_error(meshard_error_invalid_argument, "needs its first element too")
    call seconds%wrap(line, [2, 3], "-,-", meshard_view(cells%second), cells(2, 1)%second, stat=stat)
    call expect_error(meshard_error_invalid_argument, "not the first element")
    call firsts%wrap(line, cells(:, 1)%count, "-,-", meshard_view(others%first), others(1, 1)%first)
    call seconds%wrap(line, cells(:, 1)%count, "-,-", meshard_view(cells%second), cells(1, 1)%second)
    others%first = reshape([(i, i=1, 6)], [2, 3])
    call seconds%copy_from(firsts)
    call seconds%all_gather(got)
    call check(all(cells%second == others%first) .and. all(got == others%first), "components")
    call check(all(cells%first == 0), "the components beside a wrapped one")
    call firsts%destroy()
    call seconds%destroy()
    call seconds%wrap(line, [2], "-", meshard_view(waves%im), first=waves(1)%im)
    call seconds%all_gather(parts)
    call check(all(nint(parts) == [2, 4]), "imaginary parts")
    call seconds%destroy()
    ranks = particle(-1, -1, 1)
    call world%all_gather_v(me, all_ranks, ranks%count)
    call world%all_gather(me, ranks%second)
    call check(all(ranks%second == all_ranks) .and. all_ranks(n) == n - 1, "a component as a list")
  end subroutine

  subroutine test_checkpoints()
    type(meshard_tensor) :: rows, columns
    type(meshard_state) :: state
    real(c_float) :: saved(4, 7)
    real(c_double) :: loaded(4, 7)
    integer, target :: settings(3)
    integer, allocatable, target :: history(:)
    integer(c_int64_t) :: resumed

    call rows%create(line, shape(saved), meshard_f32, "x,-")
    call rows%fill_normal(3, 100.0_c_double, 10.0_c_double)
    call rows%all_gather(saved)
    settings = [1, 2, 3]
    call state%create(world)
    call state%add("run", "field", rows)
    call state%add_value("run", "settings", meshard_view(settings))
    call state%add_value("run", "odd", meshard_view(settings(::2)), stat)
    call expect_error(meshard_error_invalid_argument, "section with gaps")
    allocate(history(2))
    deallocate(history)
    call state%add_value("run", "history", meshard_view(history), stat)
    call expect_error(meshard_error_invalid_argument, '"history" is not allocated')
    call state%save(folder, background=.true.)
    call state%wait()
    call state%destroy()

    settings = 0
    call columns%create(line, shape(saved), meshard_f64, "-,x")
    call state%create(world)
    call state%add("run", "field", columns)
    call state%load(folder, stat=stat)
    call expect_error(meshard_error_bad_file, "settings")
    call state%load(folder, strict=.false., verify_first=.true.)
    call columns%all_gather(loaded)
    call check(all(saved > 0) .and. .not. any(abs(loaded - saved) > 0), "a load on another layout")
    call state%add_value("run", "settings", meshard_view(settings))
    call state%load(folder)
    call check(all(settings == [1, 2, 3]), "values")

    call state%resume(trim(folder) // "/series", resumed)
    call check(resumed == -1, "a series without steps")
    call state%save_step(trim(folder) // "/series", 7, first_replica=.true.)
    settings = 0
    call state%resume(trim(folder) // "/series", resumed)
    call check(resumed == 7 .and. all(settings == [1, 2, 3]), "a resumed series")
    call state%destroy()
    call rows%destroy()
    call columns%destroy()
  end subroutine

  subroutine test_rows()
    type(meshard_state) :: state
    type(meshard_tensor_info), allocatable :: stored(:)
    real(c_double), allocatable, target :: particles(:, :)
    integer(c_int64_t), target :: ids(40)
    integer, target :: count, time
    real(c_double), allocatable :: saved(:, :)
    character(:), allocatable :: series
    integer(c_int64_t) :: resumed
    integer :: at

    series = trim(folder) // "/rows"
    allocate(particles(3, 40))
    particles(:, :) = reshape([(1000 * me + i, i=1, 120)], [3, 40])
    ids = [(100 * me + i, i=1, 40)]
    count = 2 + me
    time = 5
    allocate(saved, source=particles(:, :count))
    call state%create(world)
    call state%add_value("run", "time", meshard_view(time))
    call state%add_rows("run", "x", meshard_view(particles(:2, :)), meshard_view(count), stat=stat)
    call expect_error(meshard_error_invalid_argument, '"x" must be an array without gaps')
    call state%add_rows("run", "x", meshard_view(particles), meshard_view(count))
    call state%add_rows("run", "ids", meshard_view(ids), meshard_view(count))
    call state%save_step(series, 8)
    count = 41
    call state%save_step(series, 9, stat=stat)
    call expect_error(meshard_error_invalid_argument, "is 41, but must be from 0 to its capacity of 40")

    deallocate(particles)
    allocate(particles(3, 1))
    call state%add_rows("run", "x", meshard_view(particles), meshard_view(count))
    call state%resume(series, resumed, stat=stat)
    call expect_error(meshard_error_invalid_argument, "room for 1 row, but this rank's share is 2")

    call meshard_list_tensors(series, stored, world, step=meshard_newest_step(world, series))
    at = meshard_find_tensor(stored, "run", "x")
    call check(size(stored) == 3 .and. at == 3, "the names in a listing")
    call check(all(stored(at)%shape == [3, n * (n + 3) / 2]), "a listed shape")
    call check(stored(at)%dtype == meshard_f64 .and. stored(at)%dtype_name == "f64", "a listed dtype")
    call check(size(stored(2)%shape) == 0 .and. stored(2)%name == "time", "a listed scalar")
    deallocate(particles)
    allocate(particles(3, stored(at)%local_rows))
    call state%add_rows("run", "x", meshard_view(particles), meshard_view(count))
    ids = 0
    call state%resume(series, resumed)
    call check(count == 2 + me .and. .not. any(abs(particles - saved) > 0), "resumed rows")
    call check(ids(count) == 100 * me + count .and. ids(count + 1) == 0, "rows of one number")
    call state%destroy()

    call meshard_list_tensors(series // "/step-8", stored)
    call check(stored(1)%local_rows == n * (n + 3) / 2, "a local listing")
    call check(meshard_find_tensor(stored, "run", "y") == 0, "a name that a listing lacks")
    call meshard_list_tensors(series, stored, world, step=7, stat=stat)
    call expect_error(meshard_error_io, "step-7")
  end subroutine

  subroutine test_rows_on_the_device()
    type(meshard_tensor) :: owner
    type(meshard_state) :: state
    integer, pointer :: cells(:)
    integer, target :: count
    integer :: got(2 * n)

    call owner%create(line, [2 * n], meshard_i32, "x")
    call owner%scatter([(i, -i, i=1, n)], 0)
    call c_f_pointer(owner%local(), cells, [2])
    count = 1
    call state%create(world)
    call state%add_rows("run", "cells", meshard_view(cells), meshard_view(count), device=device)
    call state%save(trim(folder) // "/device")
    call owner%scatter([(0, 9, i=1, n)], 0)
    count = 0
    call state%load(trim(folder) // "/device")
    call owner%all_gather(got)
    call check(count == 1 .and. all(got == [(i, 9, i=1, n)]), "rows on the device")
    call state%destroy()
    call owner%destroy()
  end subroutine
end program
