!> The blocking collectives that reduce. See groups.f90.
module meshard_reducing
  use meshard_arguments
  use meshard_c_collectives_api
  use meshard_calls
  use meshard_nonblocking
  use meshard_reductions
  implicit none
  private

  type, public, abstract, extends(nonblocking_group) :: reducing_group
  contains
    procedure :: all_reduce, reduce, reduce_scatter, reduce_scatter_v, scan, exclusive_scan
    procedure :: all_reduce_in_place
  end type

contains

  subroutine all_reduce(self, input, output, op, device, stat, factor)
    class(reducing_group), intent(in) :: self
    type(*), dimension(..), intent(in), target :: input
    type(*), dimension(..), intent(inout), target :: output
    type(meshard_op), intent(in), optional :: op
    integer, intent(in), optional :: device
    integer, intent(out), optional :: stat
    real(c_double), intent(in), optional :: factor
    type(dense_array) :: given, filled
    type(group_call), target :: it

    call given%take(input, device)
    call filled%take(output, device)
    call it%start(given%view, filled%view, device)
    call it%reduce(given%array, op, factor, stat)
    if (.not. it%is_valid) return
    call report(c_all_reduce(self%handle, it%input, it%output, it%op, it%options), stat)
    call filled%write_back()
  end subroutine

  subroutine reduce(self, input, output, root, op, device, stat, factor)
    class(reducing_group), intent(in) :: self
    type(*), dimension(..), intent(in), target :: input
    type(*), dimension(..), intent(inout), target :: output
    integer, intent(in) :: root
    type(meshard_op), intent(in), optional :: op
    integer, intent(in), optional :: device
    integer, intent(out), optional :: stat
    real(c_double), intent(in), optional :: factor
    type(dense_array) :: given, filled
    type(group_call), target :: it

    call given%take(input, device)
    call filled%take(output, device)
    call it%start(given%view, filled%view, device)
    call it%reduce(given%array, op, factor, stat)
    if (.not. it%is_valid) return
    call report(c_reduce(self%handle, it%input, it%output, it%op, root, it%options), stat)
    call filled%write_back()
  end subroutine

  subroutine reduce_scatter(self, input, output, op, device, stat, factor)
    class(reducing_group), intent(in) :: self
    type(*), dimension(..), intent(in), target :: input
    type(*), dimension(..), intent(inout), target :: output
    type(meshard_op), intent(in), optional :: op
    integer, intent(in), optional :: device
    integer, intent(out), optional :: stat
    real(c_double), intent(in), optional :: factor
    type(dense_array) :: given, filled
    type(group_call), target :: it

    call given%take(input, device)
    call filled%take(output, device)
    call it%start(given%view, filled%view, device)
    call it%reduce(given%array, op, factor, stat)
    if (.not. it%is_valid) return
    call report(c_reduce_scatter(self%handle, it%input, it%output, it%op, it%options), stat)
    call filled%write_back()
  end subroutine

  subroutine reduce_scatter_v(self, input, output, counts, op, device, stat, factor, record_size)
    class(reducing_group), intent(in) :: self
    type(*), dimension(..), intent(in), target :: input, counts
    type(*), dimension(..), intent(inout), target :: output
    type(meshard_op), intent(in), optional :: op
    integer, intent(in), optional :: device, record_size
    integer, intent(out), optional :: stat
    real(c_double), intent(in), optional :: factor
    type(dense_array) :: given, filled
    type(group_call), target :: it

    call given%take(input, device)
    call filled%take(output, device)
    call it%start(given%view, filled%view, device)
    call it%reduce(given%array, op, factor, stat)
    call it%count_records(given%array, record_size, stat)
    call it%slice_input(self, counts, stat=stat)
    if (.not. it%is_valid) return
    call report(c_reduce_scatter_v(self%handle, it%input, it%output, it%input_counts, &
      it%op, it%options), stat)
    call filled%write_back()
  end subroutine

  subroutine scan(self, input, output, op, device, stat, factor)
    class(reducing_group), intent(in) :: self
    type(*), dimension(..), intent(in), target :: input
    type(*), dimension(..), intent(inout), target :: output
    type(meshard_op), intent(in), optional :: op
    integer, intent(in), optional :: device
    integer, intent(out), optional :: stat
    real(c_double), intent(in), optional :: factor
    type(dense_array) :: given, filled
    type(group_call), target :: it

    call given%take(input, device)
    call filled%take(output, device)
    call it%start(given%view, filled%view, device)
    call it%reduce(given%array, op, factor, stat)
    if (.not. it%is_valid) return
    call report(c_scan(self%handle, it%input, it%output, it%op, it%options), stat)
    call filled%write_back()
  end subroutine

  subroutine exclusive_scan(self, input, output, op, device, stat, factor)
    class(reducing_group), intent(in) :: self
    type(*), dimension(..), intent(in), target :: input
    type(*), dimension(..), intent(inout), target :: output
    type(meshard_op), intent(in), optional :: op
    integer, intent(in), optional :: device
    integer, intent(out), optional :: stat
    real(c_double), intent(in), optional :: factor
    type(dense_array) :: given, filled
    type(group_call), target :: it

    call given%take(input, device)
    call filled%take(output, device)
    call it%start(given%view, filled%view, device)
    call it%reduce(given%array, op, factor, stat)
    if (.not. it%is_valid) return
    call report(c_exclusive_scan(self%handle, it%input, it%output, it%op, it%options), stat)
    call filled%write_back()
  end subroutine

  subroutine all_reduce_in_place(self, array, op, device, stat, factor)
    class(reducing_group), intent(in) :: self
    type(*), dimension(..), intent(inout), target :: array
    type(meshard_op), intent(in), optional :: op
    integer, intent(in), optional :: device
    integer, intent(out), optional :: stat
    real(c_double), intent(in), optional :: factor
    type(dense_array) :: filled
    type(group_call), target :: it

    call filled%take(array, device)
    call it%start(filled%view, filled%view, device)
    call it%reduce(filled%array, op, factor, stat)
    if (.not. it%is_valid) return
    call report(c_all_reduce(self%handle, it%input, it%output, it%op, it%options), stat)
    call filled%write_back()
  end subroutine
end module
