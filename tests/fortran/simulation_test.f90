! Decompositions, halos and exact sums. Runs under mpirun, and takes perhaps "cuda". A failed check
! ends the job.
program simulation_test
  use, intrinsic :: iso_c_binding, dp => c_double
  use meshard
  implicit none

  ! No two dimensions are alike, so that a list in the wrong order shows.
  integer, parameter :: nx = 7, ny = 5
  character(*), parameter :: split = "x:balanced,y:balanced"
  ! What a ghost cell holds until an exchange writes to it.
  real(dp), parameter :: unset = -1
  type(meshard_context) :: context
  type(meshard_group) :: world
  type(meshard_mesh) :: grid, line
  type(meshard_box) :: box
  character(8) :: mode
  integer :: me, n, stat, device, lower(2), upper(2)

  call get_command_argument(1, mode)
  device = merge(meshard_cuda, meshard_host, mode == "cuda")
  call context%start(device, 60.0_dp)
  world = context%world()
  me = world%rank()
  n = world%size()
  call grid%create(context, "x,y", meshard_choose_grid([nx, ny], n))
  call line%create(context, "x", [n])
  box = meshard_box_of(grid, [nx, ny], split)
  lower = int(box%lower)
  upper = int(box%upper)

  call test_grids()
  call test_neighbors()
  call test_owners()
  call test_fill([2, 1], [.true., .false.], .false.)
  call test_fill([1, 3], [.false., .true.], .true.)
  call test_fill([6, 0], [.true., .true.], .true.)
  call test_add()
  call test_plans()
  call test_own_storage()
  call test_sections()
  call test_empty_ranks()
  call test_ghost_refusals()
  call test_statistics()
  call test_other_statistics()

  call grid%destroy()
  call line%destroy()
  call context%destroy()

contains

  subroutine check(holds, what)
    logical, intent(in) :: holds
    character(*), intent(in) :: what

    if (.not. holds) call context%abort("failed: " // what)
  end subroutine

  subroutine expect_error(code, part)
    integer, intent(in) :: code
    character(*), intent(in) :: part

    call check(stat == code, "the code of: " // part)
    call check(index(meshard_last_error(), part) > 0, part // ", in: " // meshard_last_error())
  end subroutine

  subroutine expect_refusal(part)
    character(*), intent(in) :: part

    call expect_error(meshard_error_invalid_argument, part)
  end subroutine

  !> Exact equality, in a form that -Wcompare-reals accepts.
  elemental logical function same(first, second)
    real(dp), intent(in) :: first, second

    same = abs(first - second) <= 0
  end function

  pure real(dp) function value_at(cell)
    integer, intent(in) :: cell(2)

    value_at = 100 * cell(1) + cell(2)
  end function

  pure function wrapped(cell)
    integer, intent(in) :: cell(2)
    integer :: wrapped(2)

    wrapped = modulo(cell - 1, [nx, ny]) + 1
  end function

  !> This rank's part with ghost cells that are unset, by its indices in the whole tensor.
  subroutine make_field(u, width)
    real(dp), allocatable, intent(out) :: u(:, :)
    integer, intent(in) :: width(2)
    integer :: i, j

    allocate(u(lower(1) - width(1):upper(1) + width(1), lower(2) - width(2):upper(2) + width(2)))
    u = unset
    do concurrent (i=lower(1):upper(1), j=lower(2):upper(2))
      u(i, j) = value_at([i, j])
    end do
  end subroutine

  logical function is_filled(u, width, periodic, corners)
    integer, intent(in) :: width(2)
    real(dp), intent(in) :: u(lower(1) - width(1):, lower(2) - width(2):)
    logical, intent(in) :: periodic(2), corners
    integer :: i, j
    real(dp) :: expected

    is_filled = .true.
    do j = lbound(u, 2), ubound(u, 2)
      do i = lbound(u, 1), ubound(u, 1)
        expected = value_at(wrapped([i, j]))
        if (any(wrapped([i, j]) /= [i, j] .and. .not. periodic)) expected = unset
        if (all([i, j] < lower .or. [i, j] > upper) .and. .not. corners) expected = unset
        is_filled = is_filled .and. same(u(i, j), expected)
      end do
    end do
  end function

  !> For each cell, how many ranks' cells and periodic ghost cells stand for it.
  function copies_of_cells(width) result(copies)
    integer, intent(in) :: width(2)
    real(dp) :: copies(nx, ny)
    type(meshard_box) :: part
    integer :: rank, i, j, cell(2)

    copies = 0
    do rank = 0, n - 1
      part = meshard_box_of(grid, [nx, ny], split, rank)
      do j = int(part%lower(2)) - width(2), int(part%upper(2)) + width(2)
        do i = int(part%lower(1)) - width(1), int(part%upper(1)) + width(1)
          cell = wrapped([i, j])
          copies(cell(1), cell(2)) = copies(cell(1), cell(2)) + 1
        end do
      end do
    end do
  end function

  subroutine test_grids()
    integer :: sizes(2)

    call check(all(meshard_choose_grid([400, 100, 10], 16) == [8, 2, 1]), "the least surface")
    call check(all(meshard_choose_grid([64, 64], 2) == [1, 2]), "a cut with contiguous faces")
    call check(all(meshard_choose_grid([400, 100, 10], 16, [2, meshard_rest, meshard_rest]) == &
      [2, 8, 1]), "a fixed size")
    call check(all(meshard_choose_grid([2_c_int64_t**33, 4_c_int64_t], 6) == [6, 1]), &
      "a shape of 64 bits")
    sizes = meshard_choose_grid([8, 8], 6, [4, meshard_rest], stat)
    call expect_refusal("has 6 ranks")
    sizes = meshard_choose_grid([8, 8], 6, [2], stat)
    call expect_refusal("fixed needs one entry for each dimension")
  end subroutine

  subroutine test_neighbors()
    integer :: rank

    call check(line%neighbor("x", 1) == merge(me + 1, meshard_nobody, me < n - 1), "the next rank")
    call check(line%neighbor("x", -2, periodic=.true.) == modulo(me - 2, n), "a periodic axis")
    call check(grid%neighbor("x", 1, .true.) == modulo(me + grid%size("y"), n), "the slow axis")
    rank = line%neighbor("z", 1, stat=stat)
    call expect_refusal('"z"')
  end subroutine

  subroutine test_owners()
    type(meshard_tensor) :: field
    type(meshard_box) :: part
    integer :: rank, i

    call field%create(grid, [nx, ny], meshard_f64, split, ghosts=[1], periodic=[.true., .false.])
    do rank = 0, n - 1
      part = meshard_box_of(grid, [nx, ny], split, rank)
      call check(field%owner_of(part%lower) == rank, "the owner of a first cell")
      call check(field%owner_of(int(part%upper)) == rank, "the owner of a last cell")
    end do
    call check(field%owner_of([0, ny]) == n - 1, "an owner across a periodic edge")
    call check(field%owner_of([1, 0]) == meshard_nobody, "an owner outside")
    rank = field%owner_of([1], stat)
    call expect_refusal("one entry for each")
    rank = field%owner_of([(1, i=1, 20)], stat)
    call expect_refusal("one entry for each")
    call field%destroy()
    part = meshard_box_of(line, [2 * n + 1], "x:balanced")
    call check(part%upper(1) - part%lower(1) + 1 == merge(3, 2, me == 0), "a balanced cut")
  end subroutine

  subroutine test_fill(width, periodic, corners)
    integer, intent(in) :: width(2)
    logical, intent(in) :: periodic(2), corners
    real(dp), allocatable, target :: u(:, :)
    type(meshard_tensor) :: field

    call make_field(u, width)
    call field%wrap(grid, [nx, ny], split, meshard_view(u), ghosts=width, periodic=periodic, &
      corners=corners)
    call field%fill_ghosts(stat)
    call check(stat == meshard_ok .and. is_filled(u, width, periodic, corners), "a fill")
    call field%destroy()
  end subroutine

  subroutine test_add()
    real(dp), allocatable, target :: u(:, :)
    real(dp) :: whole(nx, ny)
    type(meshard_tensor) :: field

    call make_field(u, [2, 1])
    u = 1
    call field%wrap(grid, int([nx, ny], c_int64_t), split, meshard_view(u), ghosts=[2, 1], &
      periodic=[.true.], corners=.true.)
    call field%add_ghosts()
    call field%all_gather(whole)
    call check(all(same(whole, copies_of_cells([2, 1]))), "ghost cells added to their owners")
    call field%destroy()
  end subroutine

  subroutine test_plans()
    logical, parameter :: both(2) = .true.
    real(dp), allocatable, target, asynchronous :: u(:, :), v(:, :)
    real(dp) :: whole(nx, ny)
    type(meshard_tensor) :: fields(2)
    type(meshard_halo) :: halo
    type(meshard_stream) :: stream
    integer :: way

    call make_field(u, [1, 1])
    call make_field(v, [1, 2])
    call fields(1)%wrap(grid, [nx, ny], split, meshard_view(u), ghosts=[1], periodic=both, &
      corners=.true.)
    call fields(2)%wrap(grid, [nx, ny], split, meshard_view(v), ghosts=[1, 2], periodic=both, &
      corners=.true.)
    call halo%create(fields)
    call context%make_stream("halos", stream, meshard_host)
    do way = 1, 4
      call halo_fill(halo, fields, way, stream)
      call check(is_filled(u, [1, 1], both, .true.), "the first field of a plan")
      call check(is_filled(v, [1, 2], both, .true.), "the second field of a plan")
      u = 1
      v = 2
      call halo_add(halo, fields, way, stream)
      call fields(1)%all_gather(whole)
      call check(all(same(whole, copies_of_cells([1, 1]))), "the first sum of a plan")
      call fields(2)%all_gather(whole)
      call check(all(same(whole, 2 * copies_of_cells([1, 2]))), "the second sum of a plan")
      call reset(u, [1, 1])
      call reset(v, [1, 2])
    end do

    call halo%finish(stat=stat)
    call expect_error(meshard_error_misuse, "no run to finish")
    call halo%fill(fields(1:1), stat=stat)
    call expect_refusal("given 1 tensor, but the plan is for 2")
    call halo%destroy()
    call halo%add(fields, stat=stat)
    call expect_refusal("`plan` is NULL")
    call stream%destroy()
    call fields(1)%destroy()
    call fields(2)%destroy()
  end subroutine

  !> In place, because a tensor wraps the array.
  subroutine reset(u, width)
    real(dp), intent(out) :: u(:, :)
    integer, intent(in) :: width(2)
    real(dp), allocatable :: fresh(:, :)

    call make_field(fresh, width)
    u = fresh
  end subroutine

  !> The four ways are whole or in halves, and blocking or on a stream.
  subroutine halo_fill(halo, fields, way, stream)
    type(meshard_halo), intent(in) :: halo
    type(meshard_tensor), intent(in) :: fields(:)
    integer, intent(in) :: way
    type(meshard_stream), intent(in) :: stream

    if (way == 1) call halo%fill(fields)
    if (way == 2) call halo%fill([fields(1), fields(2)], stream)
    if (way == 3) call halo%begin_fill(fields)
    if (way == 3) call halo%finish()
    if (way == 4) call halo%begin_fill(fields, stream)
    if (way == 4) call halo%finish(stream)
    call stream%synchronize()
  end subroutine

  subroutine halo_add(halo, fields, way, stream)
    type(meshard_halo), intent(in) :: halo
    type(meshard_tensor), intent(in) :: fields(:)
    integer, intent(in) :: way
    type(meshard_stream), intent(in) :: stream

    if (way == 1) call halo%add(fields)
    if (way == 2) call halo%add(fields, stream)
    if (way == 3) call halo%begin_add(fields)
    if (way == 3) call halo%finish()
    if (way == 4) call halo%begin_add(fields, stream)
    if (way == 4) call halo%finish(stream)
    call stream%synchronize()
  end subroutine

  !> On the context's device, so it is read through a second tensor that owns the ghost cells too.
  subroutine test_own_storage()
    type(meshard_tensor) :: field, padded
    type(meshard_halo) :: halo
    integer, pointer :: cells(:, :)
    integer :: got(4, 5 * n), expected(4, 5 * n), rank, i, j

    call field%create(line, [2, n], meshard_i32, "-,x", ghosts=[1, 2], periodic=[.false., .true.])
    call field%scatter([(j, -j, j=1, n)], 0)
    call halo%create([field])
    call halo%fill([field])
    call c_f_pointer(field%local_with_ghosts(), cells, [4, 5])
    call padded%wrap(line, [4, 5 * n], "-,x", meshard_view(cells), device=device)
    call padded%all_gather(got)
    expected = 0
    do concurrent (rank=0:n - 1, j=-2:2)
      expected(2:3, 5 * rank + j + 3) = [1, -1] * (modulo(rank + j, n) + 1)
    end do
    call check(all(got == expected), "the ghost cells of a tensor's own storage")
    associate (listed => halo%neighbors(), distance => modulo([(i, i=0, n - 1)] - me, n))
      associate (near => distance > 0 .and. min(distance, n - distance) <= 2)
        call check(size(listed) == count(near), "the number of neighbors")
        call check(all(listed == pack([(i, i=0, n - 1)], near)), "the neighbors")
      end associate
    end associate
    call halo%destroy()
    call padded%destroy()
    call field%destroy()
  end subroutine

  !> One component of several, which lie along the first dimension or along the last.
  subroutine test_sections()
    real(dp), allocatable :: plain(:, :)
    real(dp), allocatable, target :: inner(:, :, :), outer(:, :, :)
    type(meshard_tensor) :: field

    call make_field(plain, [1, 1])
    allocate(inner, source=spread(plain, 1, 3))
    allocate(outer, source=spread(plain, 3, 3))
    call field%wrap(grid, [nx, ny], split, meshard_view(inner(2, :, :)), first=inner(2, 1, 1), &
      ghosts=[1], periodic=[.true.])
    call field%fill_ghosts()
    call field%destroy()
    call check(is_filled(inner(2, :, :), [1, 1], [.true., .true.], .false.), "a section with gaps")
    call check(all(same(inner(1, :, :), plain) .and. same(inner(3, :, :), plain)), "its gaps")
    call field%wrap(grid, [nx, ny], split, meshard_view(outer(:, :, 2)), ghosts=[1])
    call field%fill_ghosts()
    call field%destroy()
    call check(is_filled(outer(:, :, 2), [1, 1], [.false., .false.], .false.), "a plane")
  end subroutine

  !> Only rank 0 has a cell. The others pass their ghost cells alone, or nothing.
  subroutine test_empty_ranks()
    integer, allocatable, target :: u(:, :)
    type(meshard_tensor) :: field

    allocate(u(merge(3, 2 * mod(me, 2), me == 0), 4), source=0)
    if (me == 0) u(2, 2:3) = [8, 9]
    call field%wrap(line, [1, 2], "x,-", meshard_view(u), ghosts=[1], periodic=[.true.], &
      corners=.true.)
    call field%fill_ghosts()
    if (me == 0) call check(all(u == spread([9, 8, 9, 8], 1, 3)), "a rank as its own neighbor")
    if (me > 0) call check(all(u == 0), "an empty rank")
    call check(same(field%sum(), 17.0_dp), "a sum with empty ranks")
    call field%destroy()
  end subroutine

  subroutine test_ghost_refusals()
    real(dp), allocatable, target :: u(:, :)
    type(meshard_tensor) :: field
    type(meshard_halo) :: halo

    call field%create(grid, [nx, ny], meshard_f64, split, stat, ghosts=[1, 1, 1])
    call expect_refusal("there are 3 ghost widths, but the tensor has 2 dimensions")
    call field%create(grid, [nx, ny], meshard_f64, split, stat, [1], [.true., .true., .true.])
    call expect_refusal("there are 3 periodic flags")
    call field%create(grid, [nx, ny], meshard_f64, split, stat, ghosts=[-3, 1])
    call expect_refusal("is -3, but with 7 cells")
    call field%create(grid, [nx, ny], meshard_f64, split, stat, periodic=[.true.])
    call expect_refusal("have no width")
    call make_field(u, [1, 1])
    call field%wrap(grid, [nx, ny], split, meshard_view(u), stat=stat, ghosts=[2, 1])
    call expect_refusal("with ghosts=[2, 1], the array must hold")
    call field%create(grid, [nx, ny], meshard_f64, split)
    call halo%create([field], stat)
    call expect_refusal("has no ghost cells")
    call field%destroy()
  end subroutine

  subroutine test_statistics()
    real(dp) :: whole(nx, ny), number
    type(meshard_tensor) :: field, twos
    type(meshard_statistic) :: wanted(7)
    type(meshard_statistic_value) :: values(7)
    integer :: place(2), too_short(1)

    ! Of the two largest, (6, 2) comes first in Fortran's order, and (2, 4) would in C's.
    whole = 0
    whole(6, 2) = 4
    whole(2, 4) = 4
    whole(3, 5) = -7
    call field%create(grid, [nx, ny], meshard_f64, split, ghosts=[1], periodic=[.true.])
    call field%scatter(whole, 0)
    call field%fill_ghosts()
    call twos%create(grid, [nx, ny], meshard_f64, split)
    call twos%scatter(0 * whole + 2, 0)
    call check(same(field%sum(), 1.0_dp), "a sum")
    call check(same(field%mean(), 1.0_dp / (nx * ny)), "a mean")
    call check(same(field%dot(twos), 2.0_dp), "a dot product")
    call check(same(field%norm(), 9.0_dp), "a norm")
    number = field%max(place)
    call check(same(number, 4.0_dp) .and. all(place == maxloc(whole)), "a max")
    number = field%min(place)
    call check(same(number, -7.0_dp) .and. all(place == [3, 5]), "a min")
    place = 0
    number = field%max_norm(place)
    call check(same(number, 7.0_dp) .and. all(place == [3, 5]), "a max norm")
    call check(same(field%min(), -7.0_dp), "a min without its place")

    wanted = [meshard_statistic(meshard_statistic_sum, field), &
      meshard_statistic(meshard_statistic_mean, twos), &
      meshard_statistic(meshard_statistic_dot, twos, field), &
      meshard_statistic(meshard_statistic_norm, field), &
      meshard_statistic(meshard_statistic_max_norm, field), &
      meshard_statistic(meshard_statistic_min, field), &
      meshard_statistic(meshard_statistic_max, field)]
    call meshard_evaluate(wanted, values)
    call check(all(same(values%value, real([1, 2, 2, 9, 7, -7, 4], dp))), "several statistics")
    call check(all(values(7)%place == [6, 2]), "a place among several statistics")
    call check(all(values(1)%place == 0), "a sum has no place")

    whole(1, 1) = 1e300_dp
    whole(nx, ny) = -1e300_dp
    call field%scatter(whole, 0)
    call check(same(field%sum(), 1.0_dp), "a sum with cancellation")

    call meshard_evaluate(wanted, values(:2), stat)
    call expect_refusal("one value for each statistic")
    call meshard_evaluate([meshard_statistic(meshard_statistic_dot, field)], values(:1), stat)
    call expect_refusal("`other` is NULL")
    number = field%max(too_short, stat)
    call expect_refusal("a place needs one entry for each dimension")
    call twos%destroy()
    call field%destroy()
    number = field%max(too_short, stat)
    call expect_refusal("`tensor` is NULL")
  end subroutine

  subroutine test_other_statistics()
    type(meshard_tensor) :: waves, alone
    type(meshard_mesh) :: first
    type(meshard_statistic_value) :: values(1)
    real(dp) :: number
    integer :: place(1)

    call waves%create(line, [2], meshard_c128, "x")
    call waves%scatter([(1.0_dp, 2.0_dp), (2.0_dp, 4.0_dp)], 0)
    call meshard_evaluate([meshard_statistic(meshard_statistic_sum, waves)], values)
    call check(same(values(1)%value, 3.0_dp) .and. same(values(1)%imaginary, 6.0_dp), "complex")
    call check(same(waves%norm(), 5.0_dp), "the norm of complex numbers")
    number = waves%sum(stat)
    call expect_refusal("the result is complex")
    call waves%destroy()

    call first%create(context, "x", [1], ranks=[0])
    call alone%create(first, [3], meshard_f32, "x")
    number = alone%max(place)
    call check(place(1) == merge(1, 0, me == 0), "no place for a rank outside the mesh")
    call alone%destroy()
    call first%destroy()
  end subroutine
end program
