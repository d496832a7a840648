!> Particles drift through a periodic square, move to the rank that owns their cell, and deposit
!> their charge on a grid. Each run goes on from the last one's checkpoint, on any number of ranks.
!>
!>   mpirun -np 4 meshard-particles run
program particles
  use, intrinsic :: iso_c_binding, only: dp => c_double, c_int64_t
  use meshard
  implicit none
  integer, parameter :: n = 24, total = 3000
  character(*), parameter :: split = "x:balanced,y:balanced"
  type(meshard_context) :: context
  type(meshard_group) :: world
  type(meshard_mesh) :: mesh
  type(meshard_box) :: box
  type(meshard_tensor) :: density
  type(meshard_state) :: state
  real(dp), allocatable, target :: charge(:, :)
  real(dp), target :: p(4, total)  ! x, y, and the velocity. A rank has room for all of them.
  integer, target :: live
  integer(c_int64_t) :: saved
  integer :: me, ranks, i, step, peak(2)
  real(dp) :: all_charge, most
  character(4096) :: folder

  call context%start()
  call get_command_argument(1, folder)
  if (folder == "") call context%abort("usage: meshard-particles FOLDER")
  world = context%world()
  me = world%rank()
  ranks = world%size()
  call mesh%create(context, "x,y", meshard_choose_grid([n, n], ranks))
  box = meshard_box_of(mesh, [n, n], split)
  allocate(charge(box%lower(1) - 1:box%upper(1) + 1, box%lower(2) - 1:box%upper(2) + 1))
  call density%wrap(mesh, [n, n], split, meshard_view(charge), ghosts=[1], periodic=[.true.], &
    corners=.true.)

  call state%create(world)
  call state%add_rows("ions", "particles", meshard_view(p), meshard_view(live))
  live = 0
  call state%resume(folder, saved)
  if (saved < 0 .and. me == 0) then
    ! Multiples of 1/64, so that the deposits are exact in any order.
    live = total
    do i = 1, total
      p(:, i) = mod(i * [37, 101, 53, 89], [1531, 1523, 67, 61]) / 64.0_dp
    end do
  end if

  do step = int(max(saved, 0_c_int64_t)) + 1, int(max(saved, 0_c_int64_t)) + 10
    p(1:2, :live) = modulo(p(1:2, :live) + p(3:4, :live), real(n, dp))
    call migrate()
    call deposit()
    all_charge = density%sum()
    most = density%max(peak)
    if (me > 0) cycle
    print '("step ", i0, ": charge ", f0.1, ", at most ", f0.6, " in cell", 2(1x, i0))', step, &
      all_charge, most, peak
  end do
  call state%save_step(folder, step - 1, keep=2)
  call state%destroy()
  call density%destroy()
  call mesh%destroy()
  call context%destroy()

contains

  !> Sorts the particles by their owners, and sends them there.
  subroutine migrate()
    integer :: owner(live), sent(0:ranks - 1), received(0:ranks - 1), next(0:ranks - 1), k, rank
    real(dp) :: sorted(4, live)

    owner = [(density%owner_of(int(p(1:2, k)) + 1), k=1, live)]
    sent = [(count(owner == rank), rank=0, ranks - 1)]
    next = [(sum(sent(:rank - 1)) + 1, rank=0, ranks - 1)]
    do k = 1, live
      sorted(:, next(owner(k))) = p(:, k)
      next(owner(k)) = next(owner(k)) + 1
    end do
    call world%all_to_all_v_up_to(sorted, p, sent, received, record_size=4)
    live = sum(received)
  end subroutine

  !> Each particle shares its charge among four cells, of which up to three are ghost cells.
  subroutine deposit()
    integer :: k, c(2)
    real(dp) :: w(2)

    charge = 0
    do k = 1, live
      c = int(p(1:2, k)) + 1
      w = p(1:2, k) - (c - 1)
      charge(c(1):c(1) + 1, c(2)) = charge(c(1):c(1) + 1, c(2)) + [1 - w(1), w(1)] * (1 - w(2))
      charge(c(1):c(1) + 1, c(2) + 1) = charge(c(1):c(1) + 1, c(2) + 1) + [1 - w(1), w(1)] * w(2)
    end do
    call density%add_ghosts()
  end subroutine
end program
