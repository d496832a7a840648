!> Collectives and messages. They block, and have the contracts of meshard/group.hpp.
!>
!> An array is a scalar, a whole array or a section, in its element order. `device` says where the
!> arrays lie: by default on the host. Ranks count from 0, as in MPI.
module meshard_groups
  use meshard_arguments
  use meshard_group_base
  use meshard_nonblocking
  use meshard_reductions
  implicit none
  private

  !> As a peer: that half of the call is left out. As the color of a split: no group.
  !> It lies outside Fortran's range of literals.
  integer, parameter, public :: meshard_nobody = ibset(0, 31)

  !> It inherits its handle and its life cycle from group_base.f90, and its non-blocking calls from
  !> nonblocking.f90.
  type, public, extends(nonblocking_group) :: meshard_group
  contains
    procedure :: all_reduce, all_reduce_in_place, reduce, reduce_scatter, all_gather
    procedure :: gather, broadcast, scatter, all_to_all, barrier, send, recv, exchange
    procedure, private :: reduce_scatter_v64, all_gather_v64, all_to_all_v64
    procedure, private :: reduce_scatter_v32, all_gather_v32, all_to_all_v32
    generic :: reduce_scatter_v => reduce_scatter_v64, reduce_scatter_v32
    generic :: all_gather_v => all_gather_v64, all_gather_v32
    generic :: all_to_all_v => all_to_all_v64, all_to_all_v32
  end type

contains

  subroutine barrier(self, stat)
    class(meshard_group), intent(in) :: self
    integer, intent(out), optional :: stat

    call report(c_barrier(self%handle, c_null_ptr), stat)
  end subroutine

  subroutine all_reduce(self, input, output, op, device, stat)
    class(meshard_group), intent(in) :: self
    type(*), dimension(..), intent(in), target :: input
    type(*), dimension(..), intent(inout), target :: output
    type(meshard_op), intent(in), optional :: op
    integer, intent(in), optional :: device
    integer, intent(out), optional :: stat
    type(dense_array) :: given, filled

    call given%take(input, device)
    call filled%take(output, device)
    if (.not. is_reducible(given%array, op, stat)) return
    call report(c_all_reduce(self%handle, given%view, filled%view, &
      code_of(op), c_null_ptr), stat)
    call filled%write_back()
  end subroutine

  subroutine all_reduce_in_place(self, array, op, device, stat)
    class(meshard_group), intent(in) :: self
    type(*), dimension(..), intent(inout), target :: array
    type(meshard_op), intent(in), optional :: op
    integer, intent(in), optional :: device
    integer, intent(out), optional :: stat
    type(dense_array) :: filled

    call filled%take(array, device)
    if (.not. is_reducible(filled%array, op, stat)) return
    call report(c_all_reduce(self%handle, filled%view, filled%view, code_of(op), c_null_ptr), stat)
    call filled%write_back()
  end subroutine

  subroutine reduce(self, input, output, root, op, device, stat)
    class(meshard_group), intent(in) :: self
    type(*), dimension(..), intent(in), target :: input
    type(*), dimension(..), intent(inout), target :: output
    integer, intent(in) :: root
    type(meshard_op), intent(in), optional :: op
    integer, intent(in), optional :: device
    integer, intent(out), optional :: stat
    type(dense_array) :: given, filled

    call given%take(input, device)
    call filled%take(output, device)
    if (.not. is_reducible(given%array, op, stat)) return
    call report(c_reduce(self%handle, given%view, filled%view, &
      code_of(op), root, c_null_ptr), stat)
    call filled%write_back()
  end subroutine

  subroutine reduce_scatter(self, input, output, op, device, stat)
    class(meshard_group), intent(in) :: self
    type(*), dimension(..), intent(in), target :: input
    type(*), dimension(..), intent(inout), target :: output
    type(meshard_op), intent(in), optional :: op
    integer, intent(in), optional :: device
    integer, intent(out), optional :: stat
    type(dense_array) :: given, filled

    call given%take(input, device)
    call filled%take(output, device)
    if (.not. is_reducible(given%array, op, stat)) return
    call report(c_reduce_scatter(self%handle, given%view, filled%view, &
      code_of(op), c_null_ptr), stat)
    call filled%write_back()
  end subroutine

  subroutine reduce_scatter_v64(self, input, output, counts, op, device, stat)
    class(meshard_group), intent(in) :: self
    type(*), dimension(..), intent(in), target :: input
    type(*), dimension(..), intent(inout), target :: output
    integer(c_int64_t), intent(in) :: counts(:)
    type(meshard_op), intent(in), optional :: op
    integer, intent(in), optional :: device
    integer, intent(out), optional :: stat
    type(dense_array) :: given, filled

    if (.not. has_one_each(self, counts, stat)) return
    call given%take(input, device)
    call filled%take(output, device)
    if (.not. is_reducible(given%array, op, stat)) return
    call report(c_reduce_scatter_v(self%handle, given%view, filled%view, &
      counts, code_of(op), c_null_ptr), stat)
    call filled%write_back()
  end subroutine

  subroutine reduce_scatter_v32(self, input, output, counts, op, device, stat)
    class(meshard_group), intent(in) :: self
    type(*), dimension(..), intent(in), target :: input
    type(*), dimension(..), intent(inout), target :: output
    integer(c_int32_t), intent(in) :: counts(:)
    type(meshard_op), intent(in), optional :: op
    integer, intent(in), optional :: device
    integer, intent(out), optional :: stat

    call reduce_scatter_v64(self, input, output, int(counts, c_int64_t), op, device, stat)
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

  subroutine all_gather_v64(self, input, output, counts, device, stat)
    class(meshard_group), intent(in) :: self
    type(*), dimension(..), intent(in), target :: input
    type(*), dimension(..), intent(inout), target :: output
    integer(c_int64_t), intent(in) :: counts(:)
    integer, intent(in), optional :: device
    integer, intent(out), optional :: stat
    type(dense_array) :: given, filled

    if (.not. has_one_each(self, counts, stat)) return
    call given%take(input, device)
    call filled%take(output, device)
    call report(c_all_gather_v(self%handle, given%view, filled%view, &
      counts, c_null_ptr), stat)
    call filled%write_back()
  end subroutine

  subroutine all_gather_v32(self, input, output, counts, device, stat)
    class(meshard_group), intent(in) :: self
    type(*), dimension(..), intent(in), target :: input
    type(*), dimension(..), intent(inout), target :: output
    integer(c_int32_t), intent(in) :: counts(:)
    integer, intent(in), optional :: device
    integer, intent(out), optional :: stat

    call all_gather_v64(self, input, output, int(counts, c_int64_t), device, stat)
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

  subroutine all_to_all_v64(self, input, output, input_counts, output_counts, device, stat)
    class(meshard_group), intent(in) :: self
    type(*), dimension(..), intent(in), target :: input
    type(*), dimension(..), intent(inout), target :: output
    integer(c_int64_t), intent(in) :: input_counts(:), output_counts(:)
    integer, intent(in), optional :: device
    integer, intent(out), optional :: stat
    type(dense_array) :: given, filled

    if (.not. has_one_each(self, input_counts, stat)) return
    if (.not. has_one_each(self, output_counts, stat)) return
    call given%take(input, device)
    call filled%take(output, device)
    call report(c_all_to_all_v(self%handle, given%view, filled%view, &
      input_counts, output_counts, c_null_ptr), stat)
    call filled%write_back()
  end subroutine

  subroutine all_to_all_v32(self, input, output, input_counts, output_counts, device, stat)
    class(meshard_group), intent(in) :: self
    type(*), dimension(..), intent(in), target :: input
    type(*), dimension(..), intent(inout), target :: output
    integer(c_int32_t), intent(in) :: input_counts(:), output_counts(:)
    integer, intent(in), optional :: device
    integer, intent(out), optional :: stat

    call all_to_all_v64(self, input, output, int(input_counts, c_int64_t), &
      int(output_counts, c_int64_t), device, stat)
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
