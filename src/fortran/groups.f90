!> Collectives and messages. They block, and have the contracts of meshard/group.hpp.
!>
!> An array is a scalar, a whole array or a section, in its element order. `device` says where the
!> arrays lie: by default on the host. Ranks count from 0, as in MPI.
module meshard_groups
  use meshard_arguments
  implicit none
  private

  integer, parameter, public :: meshard_sum = 0, meshard_avg = 1, meshard_prod = 2, &
    meshard_min = 3, meshard_max = 4

  !> As a peer: that half of the call is left out. It lies outside Fortran's range of literals.
  integer, parameter, public :: meshard_nobody = ibset(0, 31)

  !> Belongs to its context.
  type, public :: meshard_group
    type(c_ptr) :: handle = c_null_ptr
  contains
    procedure :: rank => group_rank, size => group_size
    procedure :: all_reduce, reduce, reduce_scatter, reduce_scatter_v, all_gather, all_gather_v
    procedure :: gather, broadcast, scatter, all_to_all, all_to_all_v, barrier, send, recv, exchange
  end type

contains

  integer function group_rank(self)
    class(meshard_group), intent(in) :: self

    group_rank = c_group_rank(self%handle)
    if (group_rank < 0) call report(meshard_error_misuse)
  end function

  integer function group_size(self)
    class(meshard_group), intent(in) :: self

    group_size = c_group_size(self%handle)
    if (group_size < 0) call report(meshard_error_misuse)
  end function

  logical function has_one_each(group, counts, stat)
    type(meshard_group), intent(in) :: group
    class(*), intent(in) :: counts(:)
    integer, intent(out), optional :: stat
    character(80) :: message

    has_one_each = size(counts) == group%size()
    if (has_one_each) return
    write (message, '("a list has ", i0, " counts, but the group has ", i0, " ranks")') &
      size(counts), group%size()
    call refuse(trim(message), stat)
  end function

  subroutine barrier(self, stat)
    class(meshard_group), intent(in) :: self
    integer, intent(out), optional :: stat

    call report(c_barrier(self%handle, c_null_ptr), stat)
  end subroutine

  !> Without an output, in place.
  subroutine all_reduce(self, input, output, op, device, stat)
    class(meshard_group), intent(in) :: self
    type(*), dimension(..), target :: input
    type(*), dimension(..), intent(inout), optional, target :: output
    integer, intent(in), optional :: op, device
    integer, intent(out), optional :: stat
    type(dense_array) :: given, filled

    if (present(output)) then
      call given%take(input, device)
      call filled%take(output, device)
    else
      call filled%take(input, device)
      given%view = filled%view
    end if
    call report(c_all_reduce(self%handle, given%view, filled%view, &
      or_else(op, meshard_sum), c_null_ptr), stat)
    call filled%write_back()
  end subroutine

  subroutine reduce(self, input, output, root, op, device, stat)
    class(meshard_group), intent(in) :: self
    type(*), dimension(..), intent(in), target :: input
    type(*), dimension(..), intent(inout), target :: output
    integer, intent(in) :: root
    integer, intent(in), optional :: op, device
    integer, intent(out), optional :: stat
    type(dense_array) :: given, filled

    call given%take(input, device)
    call filled%take(output, device)
    call report(c_reduce(self%handle, given%view, filled%view, &
      or_else(op, meshard_sum), root, c_null_ptr), stat)
    call filled%write_back()
  end subroutine

  subroutine reduce_scatter(self, input, output, op, device, stat)
    class(meshard_group), intent(in) :: self
    type(*), dimension(..), intent(in), target :: input
    type(*), dimension(..), intent(inout), target :: output
    integer, intent(in), optional :: op, device
    integer, intent(out), optional :: stat
    type(dense_array) :: given, filled

    call given%take(input, device)
    call filled%take(output, device)
    call report(c_reduce_scatter(self%handle, given%view, filled%view, &
      or_else(op, meshard_sum), c_null_ptr), stat)
    call filled%write_back()
  end subroutine

  subroutine reduce_scatter_v(self, input, output, counts, op, device, stat)
    class(meshard_group), intent(in) :: self
    type(*), dimension(..), intent(in), target :: input
    type(*), dimension(..), intent(inout), target :: output
    class(*), intent(in) :: counts(:)
    integer, intent(in), optional :: op, device
    integer, intent(out), optional :: stat
    type(dense_array) :: given, filled

    if (.not. has_one_each(self, counts, stat)) return
    call given%take(input, device)
    call filled%take(output, device)
    call report(c_reduce_scatter_v(self%handle, given%view, filled%view, &
      wide_list(counts), or_else(op, meshard_sum), c_null_ptr), stat)
    call filled%write_back()
  end subroutine

  subroutine all_gather(self, input, output, device, stat)
    class(meshard_group), intent(in) :: self
    type(*), dimension(..), intent(in), target :: input
    type(*), dimension(..), intent(inout), target :: output
    integer, intent(in), optional :: device
    integer, intent(out), optional :: stat
    type(dense_array) :: given, filled

    call given%take(input, device)
    call filled%take(output, device)
    call report(c_all_gather(self%handle, given%view, filled%view, c_null_ptr), stat)
    call filled%write_back()
  end subroutine

  subroutine all_gather_v(self, input, output, counts, device, stat)
    class(meshard_group), intent(in) :: self
    type(*), dimension(..), intent(in), target :: input
    type(*), dimension(..), intent(inout), target :: output
    class(*), intent(in) :: counts(:)
    integer, intent(in), optional :: device
    integer, intent(out), optional :: stat
    type(dense_array) :: given, filled

    if (.not. has_one_each(self, counts, stat)) return
    call given%take(input, device)
    call filled%take(output, device)
    call report(c_all_gather_v(self%handle, given%view, filled%view, &
      wide_list(counts), c_null_ptr), stat)
    call filled%write_back()
  end subroutine

  subroutine gather(self, input, output, root, device, stat)
    class(meshard_group), intent(in) :: self
    type(*), dimension(..), intent(in), target :: input
    type(*), dimension(..), intent(inout), target :: output
    integer, intent(in) :: root
    integer, intent(in), optional :: device
    integer, intent(out), optional :: stat
    type(dense_array) :: given, filled

    call given%take(input, device)
    call filled%take(output, device)
    call report(c_gather(self%handle, given%view, filled%view, root, c_null_ptr), stat)
    call filled%write_back()
  end subroutine

  subroutine broadcast(self, array, root, device, stat)
    class(meshard_group), intent(in) :: self
    type(*), dimension(..), intent(inout), target :: array
    integer, intent(in) :: root
    integer, intent(in), optional :: device
    integer, intent(out), optional :: stat
    type(dense_array) :: filled

    call filled%take(array, device)
    call report(c_broadcast(self%handle, filled%view, filled%view, root, c_null_ptr), stat)
    call filled%write_back()
  end subroutine

  subroutine scatter(self, input, output, root, device, stat)
    class(meshard_group), intent(in) :: self
    type(*), dimension(..), intent(in), target :: input
    type(*), dimension(..), intent(inout), target :: output
    integer, intent(in) :: root
    integer, intent(in), optional :: device
    integer, intent(out), optional :: stat
    type(dense_array) :: given, filled

    call given%take(input, device)
    call filled%take(output, device)
    call report(c_scatter(self%handle, given%view, filled%view, root, c_null_ptr), stat)
    call filled%write_back()
  end subroutine

  subroutine all_to_all(self, input, output, device, stat)
    class(meshard_group), intent(in) :: self
    type(*), dimension(..), intent(in), target :: input
    type(*), dimension(..), intent(inout), target :: output
    integer, intent(in), optional :: device
    integer, intent(out), optional :: stat
    type(dense_array) :: given, filled

    call given%take(input, device)
    call filled%take(output, device)
    call report(c_all_to_all(self%handle, given%view, filled%view, c_null_ptr), stat)
    call filled%write_back()
  end subroutine

  subroutine all_to_all_v(self, input, output, input_counts, output_counts, device, stat)
    class(meshard_group), intent(in) :: self
    type(*), dimension(..), intent(in), target :: input
    type(*), dimension(..), intent(inout), target :: output
    class(*), intent(in) :: input_counts(:), output_counts(:)
    integer, intent(in), optional :: device
    integer, intent(out), optional :: stat
    type(dense_array) :: given, filled

    if (.not. has_one_each(self, input_counts, stat)) return
    if (.not. has_one_each(self, output_counts, stat)) return
    call given%take(input, device)
    call filled%take(output, device)
    call report(c_all_to_all_v(self%handle, given%view, filled%view, &
      wide_list(input_counts), wide_list(output_counts), c_null_ptr), stat)
    call filled%write_back()
  end subroutine

  subroutine send(self, input, to, device, stat)
    class(meshard_group), intent(in) :: self
    type(*), dimension(..), intent(in), target :: input
    integer, intent(in) :: to
    integer, intent(in), optional :: device
    integer, intent(out), optional :: stat
    type(dense_array) :: given

    call given%take(input, device)
    call report(c_send(self%handle, given%view, to, c_null_ptr), stat)
  end subroutine

  subroutine recv(self, output, from, device, stat)
    class(meshard_group), intent(in) :: self
    type(*), dimension(..), intent(inout), target :: output
    integer, intent(in) :: from
    integer, intent(in), optional :: device
    integer, intent(out), optional :: stat
    type(dense_array) :: filled

    call filled%take(output, device)
    call report(c_recv(self%handle, filled%view, from, c_null_ptr), stat)
    call filled%write_back()
  end subroutine

  subroutine exchange(self, input, to, output, from, device, stat)
    class(meshard_group), intent(in) :: self
    type(*), dimension(..), intent(in), target :: input
    type(*), dimension(..), intent(inout), target :: output
    integer, intent(in) :: to, from
    integer, intent(in), optional :: device
    integer, intent(out), optional :: stat
    type(dense_array) :: given, filled

    call given%take(input, device)
    call filled%take(output, device)
    call report(c_exchange(self%handle, given%view, to, filled%view, from, c_null_ptr), stat)
    call filled%write_back()
  end subroutine
end module
