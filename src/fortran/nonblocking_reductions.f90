!> The non-blocking forms of the calls in reducing.f90. See nonblocking.f90.
module meshard_nonblocking_reductions
  use meshard_arguments
  use meshard_c_nonblocking_api
  use meshard_calls
  use meshard_group_base
  use meshard_reductions
  use meshard_requests
  use meshard_streams
  use meshard_views
  implicit none
  private

  type, public, abstract, extends(group_base) :: nonblocking_reducer
  contains
    procedure :: iall_reduce, ireduce, ireduce_scatter, ireduce_scatter_v, iscan, iexclusive_scan
  end type

contains

  subroutine iall_reduce(self, input, output, request, op, device, stream, stat, factor)
    class(nonblocking_reducer), intent(in) :: self
    type(kept_array), intent(in) :: input, output
    type(meshard_request), intent(out) :: request
    type(meshard_op), intent(in), optional :: op
    integer, intent(in), optional :: device
    type(meshard_stream), intent(in), optional :: stream
    integer, intent(out), optional :: stat
    real(c_double), intent(in), optional :: factor
    type(group_call), target :: it

    if (.not. are_contiguous([input, output], stat)) return
    call it%start(input%array%view, output%array%view, device, stream)
    call it%reduce(input%array, op, factor, stat)
    if (.not. it%is_valid) return
    call report(c_iall_reduce(self%handle, it%input, it%output, it%op, it%options, &
      request%handle), stat)
  end subroutine

  subroutine ireduce(self, input, output, root, request, op, device, stream, stat, factor)
    class(nonblocking_reducer), intent(in) :: self
    type(kept_array), intent(in) :: input, output
    integer, intent(in) :: root
    type(meshard_request), intent(out) :: request
    type(meshard_op), intent(in), optional :: op
    integer, intent(in), optional :: device
    type(meshard_stream), intent(in), optional :: stream
    integer, intent(out), optional :: stat
    real(c_double), intent(in), optional :: factor
    type(group_call), target :: it

    if (.not. are_contiguous([input, output], stat)) return
    call it%start(input%array%view, output%array%view, device, stream)
    call it%reduce(input%array, op, factor, stat)
    if (.not. it%is_valid) return
    call report(c_ireduce(self%handle, it%input, it%output, it%op, root, it%options, &
      request%handle), stat)
  end subroutine

  subroutine ireduce_scatter(self, input, output, request, op, device, stream, stat, factor)
    class(nonblocking_reducer), intent(in) :: self
    type(kept_array), intent(in) :: input, output
    type(meshard_request), intent(out) :: request
    type(meshard_op), intent(in), optional :: op
    integer, intent(in), optional :: device
    type(meshard_stream), intent(in), optional :: stream
    integer, intent(out), optional :: stat
    real(c_double), intent(in), optional :: factor
    type(group_call), target :: it

    if (.not. are_contiguous([input, output], stat)) return
    call it%start(input%array%view, output%array%view, device, stream)
    call it%reduce(input%array, op, factor, stat)
    if (.not. it%is_valid) return
    call report(c_ireduce_scatter(self%handle, it%input, it%output, it%op, it%options, &
      request%handle), stat)
  end subroutine

  subroutine ireduce_scatter_v(self, input, output, counts, request, op, device, stream, stat, &
      factor, record_size)
    class(nonblocking_reducer), intent(in) :: self
    type(kept_array), intent(in) :: input, output
    type(*), dimension(..), intent(in), target :: counts
    type(meshard_request), intent(out) :: request
    type(meshard_op), intent(in), optional :: op
    integer, intent(in), optional :: device, record_size
    type(meshard_stream), intent(in), optional :: stream
    integer, intent(out), optional :: stat
    real(c_double), intent(in), optional :: factor
    type(group_call), target :: it

    if (.not. are_contiguous([input, output], stat)) return
    call it%start(input%array%view, output%array%view, device, stream)
    call it%reduce(input%array, op, factor, stat)
    call it%count_records(input%array, record_size, stat)
    call it%slice_input(self, counts, stat=stat)
    if (.not. it%is_valid) return
    call report(c_ireduce_scatter_v(self%handle, it%input, it%output, it%input_counts, &
      it%op, it%options, request%handle), stat)
  end subroutine

  subroutine iscan(self, input, output, request, op, device, stream, stat, factor)
    class(nonblocking_reducer), intent(in) :: self
    type(kept_array), intent(in) :: input, output
    type(meshard_request), intent(out) :: request
    type(meshard_op), intent(in), optional :: op
    integer, intent(in), optional :: device
    type(meshard_stream), intent(in), optional :: stream
    integer, intent(out), optional :: stat
    real(c_double), intent(in), optional :: factor
    type(group_call), target :: it

    if (.not. are_contiguous([input, output], stat)) return
    call it%start(input%array%view, output%array%view, device, stream)
    call it%reduce(input%array, op, factor, stat)
    if (.not. it%is_valid) return
    call report(c_iscan(self%handle, it%input, it%output, it%op, it%options, &
      request%handle), stat)
  end subroutine

  subroutine iexclusive_scan(self, input, output, request, op, device, stream, stat, factor)
    class(nonblocking_reducer), intent(in) :: self
    type(kept_array), intent(in) :: input, output
    type(meshard_request), intent(out) :: request
    type(meshard_op), intent(in), optional :: op
    integer, intent(in), optional :: device
    type(meshard_stream), intent(in), optional :: stream
    integer, intent(out), optional :: stat
    real(c_double), intent(in), optional :: factor
    type(group_call), target :: it

    if (.not. are_contiguous([input, output], stat)) return
    call it%start(input%array%view, output%array%view, device, stream)
    call it%reduce(input%array, op, factor, stat)
    if (.not. it%is_valid) return
    call report(c_iexclusive_scan(self%handle, it%input, it%output, it%op, it%options, &
      request%handle), stat)
  end subroutine
end module
