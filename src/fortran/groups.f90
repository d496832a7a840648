!> A group, and its collectives that only move. They block, and have the contracts of
!> meshard/group.hpp.
!>
!> An array is a scalar, a whole array or a section, in its element order. `device` says where the
!> arrays lie: by default on the host. Ranks count from 0, as in MPI. Lists of counts and of
!> displacements are integers of 32 or 64 bits, and displacements count from 0.
module meshard_groups
  use meshard_arguments
  use meshard_c_collectives_api
  use meshard_calls
  use meshard_messages
  implicit none
  private

  !> As a peer: that half of the call is left out. As the color of a split: no group.
  !> It lies outside Fortran's range of literals.
  integer, parameter, public :: meshard_nobody = ibset(0, 31)

  !> It inherits its other calls from messages.f90, reducing.f90, the two files of non-blocking
  !> calls, and group_base.f90.
  type, public, extends(messaging_group) :: meshard_group
  contains
    procedure :: all_gather, all_gather_v, gather, gather_v, broadcast, scatter, scatter_v
    procedure :: all_to_all, all_to_all_v, barrier, all_to_all_in_place, receive_counts
    procedure :: all_to_all_v_up_to
  end type

contains

  subroutine all_gather(self, input, output, device, stat)
    class(meshard_group), intent(in) :: self
    type(*), dimension(..), intent(in), target :: input
    type(*), dimension(..), intent(inout), target :: output
    integer, intent(in), optional :: device
    integer, intent(out), optional :: stat
    type(dense_array) :: given, filled
    type(group_call), target :: it

    call given%take(input, device)
    call filled%take(output, device)
    call it%start(given%view, filled%view, device)
    call report(c_all_gather(self%handle, it%input, it%output, it%options), stat)
    call filled%write_back()
  end subroutine

  subroutine all_gather_v(self, input, output, counts, device, stat, displacements, record_size)
    class(meshard_group), intent(in) :: self
    type(*), dimension(..), intent(in), target :: input, counts
    type(*), dimension(..), intent(inout), target :: output
    integer, intent(in), optional :: device, record_size
    integer, intent(out), optional :: stat
    type(*), dimension(..), intent(in), target, optional :: displacements
    type(dense_array) :: given, filled
    type(group_call), target :: it

    call given%take(input, device)
    call filled%take(output, device)
    call it%start(given%view, filled%view, device)
    call it%count_records(given%array, record_size, stat)
    call it%slice_output(self, counts, displacements, stat)
    if (.not. it%is_valid) return
    call report(c_all_gather_v(self%handle, it%input, it%output, it%output_counts, it%options), &
      stat)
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
    type(group_call), target :: it

    call given%take(input, device)
    call filled%take(output, device)
    call it%start(given%view, filled%view, device)
    call report(c_gather(self%handle, it%input, it%output, root, it%options), stat)
    call filled%write_back()
  end subroutine

  subroutine gather_v(self, input, output, counts, root, device, stat, displacements, record_size)
    class(meshard_group), intent(in) :: self
    type(*), dimension(..), intent(in), target :: input, counts
    type(*), dimension(..), intent(inout), target :: output
    integer, intent(in) :: root
    integer, intent(in), optional :: device, record_size
    integer, intent(out), optional :: stat
    type(*), dimension(..), intent(in), target, optional :: displacements
    type(dense_array) :: given, filled
    type(group_call), target :: it

    call given%take(input, device)
    call filled%take(output, device)
    call it%start(given%view, filled%view, device)
    call it%count_records(given%array, record_size, stat)
    if (self%rank() == root) call it%slice_output(self, counts, displacements, stat)
    if (.not. it%is_valid) return
    call report(c_gather_v(self%handle, it%input, it%output, it%output_counts, root, it%options), &
      stat)
    call filled%write_back()
  end subroutine

  subroutine broadcast(self, array, root, device, stat)
    class(meshard_group), intent(in) :: self
    type(*), dimension(..), intent(inout), target :: array
    integer, intent(in) :: root
    integer, intent(in), optional :: device
    integer, intent(out), optional :: stat
    type(dense_array) :: filled
    type(group_call), target :: it

    call filled%take(array, device)
    call it%start(filled%view, filled%view, device)
    call report(c_broadcast(self%handle, it%input, it%output, root, it%options), stat)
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
    type(group_call), target :: it

    call given%take(input, device)
    call filled%take(output, device)
    call it%start(given%view, filled%view, device)
    call report(c_scatter(self%handle, it%input, it%output, root, it%options), stat)
    call filled%write_back()
  end subroutine

  subroutine scatter_v(self, input, output, counts, root, device, stat, displacements, record_size)
    class(meshard_group), intent(in) :: self
    type(*), dimension(..), intent(in), target :: input, counts
    type(*), dimension(..), intent(inout), target :: output
    integer, intent(in) :: root
    integer, intent(in), optional :: device, record_size
    integer, intent(out), optional :: stat
    type(*), dimension(..), intent(in), target, optional :: displacements
    type(dense_array) :: given, filled
    type(group_call), target :: it

    call given%take(input, device)
    call filled%take(output, device)
    call it%start(given%view, filled%view, device)
    call it%count_records(filled%array, record_size, stat)
    if (self%rank() == root) call it%slice_input(self, counts, displacements, stat)
    if (.not. it%is_valid) return
    call report(c_scatter_v(self%handle, it%input, it%output, it%input_counts, root, it%options), &
      stat)
    call filled%write_back()
  end subroutine

  subroutine all_to_all(self, input, output, device, stat)
    class(meshard_group), intent(in) :: self
    type(*), dimension(..), intent(in), target :: input
    type(*), dimension(..), intent(inout), target :: output
    integer, intent(in), optional :: device
    integer, intent(out), optional :: stat
    type(dense_array) :: given, filled
    type(group_call), target :: it

    call given%take(input, device)
    call filled%take(output, device)
    call it%start(given%view, filled%view, device)
    call it%count_records(given%array)
    call report(c_all_to_all(self%handle, it%input, it%output, it%options), stat)
    call filled%write_back()
  end subroutine

  subroutine all_to_all_v(self, input, output, input_counts, output_counts, device, stat, &
      input_displacements, output_displacements, record_size)
    class(meshard_group), intent(in) :: self
    type(*), dimension(..), intent(in), target :: input, input_counts, output_counts
    type(*), dimension(..), intent(inout), target :: output
    integer, intent(in), optional :: device, record_size
    integer, intent(out), optional :: stat
    type(*), dimension(..), intent(in), target, optional :: input_displacements, &
      output_displacements
    type(dense_array) :: given, filled
    type(group_call), target :: it

    call given%take(input, device)
    call filled%take(output, device)
    call it%start(given%view, filled%view, device)
    call it%count_records(given%array, record_size, stat)
    call it%slice_input(self, input_counts, input_displacements, stat)
    call it%slice_output(self, output_counts, output_displacements, stat)
    if (.not. it%is_valid) return
    call report(c_all_to_all_v(self%handle, it%input, it%output, it%input_counts, &
      it%output_counts, it%options), stat)
    call filled%write_back()
  end subroutine

  subroutine barrier(self, stat)
    class(meshard_group), intent(in) :: self
    integer, intent(out), optional :: stat
    type(group_call), target :: it

    call it%start()
    call report(c_barrier(self%handle, it%options), stat)
  end subroutine

  subroutine all_to_all_in_place(self, array, device, stat)
    class(meshard_group), intent(in) :: self
    type(*), dimension(..), intent(inout), target :: array
    integer, intent(in), optional :: device
    integer, intent(out), optional :: stat
    type(dense_array) :: filled
    type(group_call), target :: it

    call filled%take(array, device)
    call it%start(filled%view, filled%view, device)
    call it%count_records(filled%array)
    call report(c_all_to_all(self%handle, it%input, it%output, it%options), stat)
    call filled%write_back()
  end subroutine

  !> Gives what each rank has listed for this one.
  subroutine receive_counts(self, send_counts, received_counts, stat)
    class(meshard_group), intent(in) :: self
    type(*), dimension(..), intent(in), target :: send_counts
    type(*), dimension(..), intent(inout), target :: received_counts
    integer, intent(out), optional :: stat
    type(dense_array) :: list
    type(group_call), target :: it
    integer(c_int64_t), allocatable, target :: found(:)
    integer(c_int) :: status

    call list%take(received_counts)
    if (.not. is_list_for(self, list, "counts", stat)) return
    call it%slice_input(self, send_counts, stat=stat)
    if (.not. it%is_valid) return
    allocate(found(self%size()))
    status = c_receive_counts(self%handle, it%input_counts, c_loc(found))
    call report(status, stat)
    if (status == meshard_ok) call give_back_counts(found, list, stat)
  end subroutine

  !> An all_to_all_v that finds `output_counts`, and puts the slices side by side at the start of
  !> the output, which may have room for more.
  subroutine all_to_all_v_up_to(self, input, output, input_counts, output_counts, device, stat, &
      input_displacements, record_size)
    class(meshard_group), intent(in) :: self
    type(*), dimension(..), intent(in), target :: input, input_counts
    type(*), dimension(..), intent(inout), target :: output, output_counts
    integer, intent(in), optional :: device, record_size
    integer, intent(out), optional :: stat
    type(*), dimension(..), intent(in), target, optional :: input_displacements
    type(dense_array) :: given, filled, list
    type(group_call), target :: it
    integer(c_int64_t), allocatable, target :: found(:)
    integer(c_int) :: status

    call list%take(output_counts)
    if (.not. is_list_for(self, list, "counts", stat)) return
    call given%take(input, device)
    call filled%take(output, device)
    call it%start(given%view, filled%view, device)
    call it%count_records(given%array, record_size, stat)
    call it%slice_input(self, input_counts, input_displacements, stat)
    if (.not. it%is_valid) return
    allocate(found(self%size()))
    status = c_all_to_all_v_up_to(self%handle, it%input, it%output, it%input_counts, &
      c_loc(found), it%options)
    call report(status, stat)
    call filled%write_back()
    if (status == meshard_ok) call give_back_counts(found, list, stat)
  end subroutine
end module
