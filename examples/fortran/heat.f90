! Heat spreads over a plate that is cut into strips. Each run takes 50 steps and saves the field, and
! the next goes on from there, on any number of ranks.
!
!   mpirun -np 2 meshard-heat FOLDER
!   mpirun -np 3 meshard-heat FOLDER
program heat
  use, intrinsic :: iso_fortran_env, only: int64, real64
  use meshard
  use mpi_f08
  implicit none

  integer, parameter :: nx = 40, ny = 30
  type(meshard_context) :: context
  type(meshard_mesh) :: mesh
  type(meshard_group) :: strips
  type(meshard_box) :: mine
  type(meshard_tensor) :: field
  type(meshard_state) :: state
  real(real64), allocatable, target :: u(:, :)
  real(real64) :: hottest
  integer(int64), target :: step = 0
  integer(int64) :: first, last, resumed
  integer :: below, above, turn
  character(4096) :: folder

  call MPI_Init()
  call context%create(MPI_COMM_WORLD)
  if (command_argument_count() /= 1) call context%abort("usage: meshard-heat FOLDER")
  call get_command_argument(1, folder)
  call mesh%create(context, "y", [meshard_rest])
  strips = mesh%group("y")

  ! The tensor is this rank's strip without its ghost cells.
  mine = meshard_box_of(mesh, [nx, ny], "-,y")
  first = mine%lower(2)
  last = mine%upper(2)
  allocate(u(0:nx + 1, first - 1:last + 1), source=0.0_real64)
  call field%wrap(mesh, [nx, ny], "-,y", meshard_view(u(1:nx, first:last)))

  call state%create(context%world())
  call state%add("plate", "temperature", field)
  call state%add_value("plate", "step", meshard_view(step))
  call state%resume(folder, resumed)
  if (resumed < 0) call field%fill_uniform(1, 0.0_real64, 100.0_real64)

  ! With many ranks, the last ones have no rows.
  below = merge(strips%rank() - 1, meshard_nobody, first > 1 .and. first <= last)
  above = merge(strips%rank() + 1, meshard_nobody, last < ny)
  do turn = 1, 50
    call strips%exchange(u(:, last), above, u(:, first - 1), below)
    call strips%exchange(u(:, first), below, u(:, last + 1), above)
    u(1:nx, first:last) = ((u(0:nx - 1, first:last) + u(2:nx + 1, first:last)) + &
      (u(1:nx, first - 1:last - 1) + u(1:nx, first + 1:last + 1))) / 4
    step = step + 1
  end do
  call state%save_step(folder, step, keep=2)

  hottest = maxval(u(1:nx, first:last))
  call strips%all_reduce_in_place(hottest, meshard_max)
  if (context%rank() == 0) print '("step ", i0, ": the hottest cell has ", f0.14)', step, hottest

  call state%destroy()
  call field%destroy()
  call mesh%destroy()
  call context%destroy()
  call MPI_Finalize()
end program
