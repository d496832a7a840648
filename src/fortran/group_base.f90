!> Making, describing and releasing groups, with the contracts of meshard/c/group.h.
module meshard_group_base
  use meshard_arguments
  use meshard_reductions
  use mpi_f08, only: MPI_Comm
  implicit none
  private
  public :: group_options

  !> What a meshard_group has besides its collectives and messages.
  type, public, abstract :: group_base
    type(c_ptr) :: handle = c_null_ptr
  contains
    procedure :: exists, name => group_name, rank => group_rank, size => group_size, ranks
    procedure :: split, duplicate, release, connect, set_timeout, timeout => group_timeout
    procedure, private :: make_typed_comm, make_integer_comm
    generic :: make_mpi_comm => make_typed_comm, make_integer_comm
  end type

  interface
    integer(c_int) function c_make_mpi_comm(group, comm) &
        bind(c, name="meshard_fortran_make_mpi_comm")
      import
      type(c_ptr), value :: group
      integer(c_int), intent(out) :: comm
    end function
  end interface

contains

  !> The options point into `letters`, which must outlive them.
  subroutine group_options(name, timeout, letters, options)
    character(*), intent(in), optional :: name
    real(c_double), intent(in), optional :: timeout
    character(kind=c_char), allocatable, target, intent(out) :: letters(:)
    type(c_group_options), intent(out) :: options

    options%struct_size = c_sizeof(options)
    if (present(timeout)) options%timeout = timeout
    if (.not. present(name)) return
    letters = transfer(c_text(name), c_null_char, len_trim(name) + 1)
    options%name = c_loc(letters)
  end subroutine

  !> False after `release`, and after a split with meshard_nobody.
  logical function exists(self)
    class(group_base), intent(in) :: self

    exists = c_associated(self%handle)
  end function

  function group_name(self) result(name)
    class(group_base), intent(in) :: self
    character(:), allocatable :: name
    type(c_ptr) :: text

    text = c_group_name(self%handle)
    if (.not. c_associated(text)) call report(meshard_error_misuse)
    name = meshard_text(text)
  end function

  integer function group_rank(self)
    class(group_base), intent(in) :: self

    group_rank = c_group_rank(self%handle)
    if (group_rank < 0) call report(meshard_error_misuse)
  end function

  integer function group_size(self)
    class(group_base), intent(in) :: self

    group_size = c_group_size(self%handle)
    if (group_size < 0) call report(meshard_error_misuse)
  end function

  !> The context rank of each member, in group order.
  function ranks(self)
    class(group_base), intent(in) :: self
    integer, allocatable :: ranks(:)

    allocate(ranks(self%size()))
    call report(c_group_ranks(self%handle, ranks))
  end function

  !> Collective. The ranks that give the same color form a new group, in the order of their keys,
  !> and then of their ranks here. A rank that gives meshard_nobody gets none.
  subroutine split(self, color, part, key, name, timeout, stat)
    class(group_base), intent(in) :: self
    integer, intent(in) :: color
    class(group_base), intent(out) :: part
    integer, intent(in), optional :: key
    character(*), intent(in), optional :: name
    real(c_double), intent(in), optional :: timeout
    integer, intent(out), optional :: stat
    character(kind=c_char), allocatable, target :: letters(:)
    type(c_group_options) :: options

    call group_options(name, timeout, letters, options)
    call report(c_group_split(self%handle, color, or_else(key, 0), options, part%handle), stat)
  end subroutine

  !> Collective. A new group of the same ranks, whose calls never meet this one's.
  subroutine duplicate(self, copy, name, timeout, stat)
    class(group_base), intent(in) :: self
    class(group_base), intent(out) :: copy
    character(*), intent(in), optional :: name
    real(c_double), intent(in), optional :: timeout
    integer, intent(out), optional :: stat
    character(kind=c_char), allocatable, target :: letters(:)
    type(c_group_options) :: options

    call group_options(name, timeout, letters, options)
    call report(c_group_duplicate(self%handle, options, copy%handle), stat)
  end subroutine

  !> Local. Gives back one reference. Each call that gives you a group takes one, but assigning a
  !> group to another variable does not.
  subroutine release(self)
    class(group_base), intent(inout) :: self

    call c_group_release(self%handle)
    self%handle = c_null_ptr
  end subroutine

  !> Collective. The communicator outlives the group, and you free it with MPI_Comm_free.
  subroutine make_integer_comm(self, comm, stat)
    class(group_base), intent(in) :: self
    integer, intent(out) :: comm
    integer, intent(out), optional :: stat

    call report(c_make_mpi_comm(self%handle, comm), stat)
  end subroutine

  subroutine make_typed_comm(self, comm, stat)
    class(group_base), intent(in) :: self
    type(MPI_Comm), intent(out) :: comm
    integer, intent(out), optional :: stat

    call make_integer_comm(self, comm%MPI_VAL, stat)
  end subroutine

  !> Collective. Has NCCL connect the ranks now instead of during their first call, for gathers and
  !> for sums of that dtype in that order.
  subroutine connect(self, dtype, order, stat)
    class(group_base), intent(in) :: self
    integer, intent(in), optional :: dtype, order
    integer, intent(out), optional :: stat

    call report(c_group_connect(self%handle, or_else(dtype, meshard_bf16), &
      or_else(order, meshard_order_automatic)), stat)
  end subroutine

  !> Local. In seconds, or meshard_no_timeout.
  subroutine set_timeout(self, timeout, stat)
    class(group_base), intent(in) :: self
    real(c_double), intent(in) :: timeout
    integer, intent(out), optional :: stat

    call report(c_group_set_timeout(self%handle, timeout), stat)
  end subroutine

  real(c_double) function group_timeout(self)
    class(group_base), intent(in) :: self

    group_timeout = c_group_timeout(self%handle)
    if (group_timeout < 0) call report(meshard_error_misuse)
  end function
end module
