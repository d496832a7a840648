!> The non-blocking forms of the calls in groups.f90. Each gives a request, which you destroy.
!>
!> The library uses an array after the call has returned, so a temporary copy would be freed too
!> early. Arrays therefore come as a meshard_view, for which the compiler cannot make one. Pass the
!> same array twice for a call in place. With `stream`, a call starts after that stream's work.
module meshard_nonblocking
  use meshard_arguments
  use meshard_c_async_api
  use meshard_group_base
  use meshard_reductions
  use meshard_requests
  use meshard_streams
  use meshard_views
  implicit none
  private

  type, public, abstract, extends(group_base) :: nonblocking_group
  contains
    procedure :: iall_reduce, ireduce, ireduce_scatter, iall_gather, igather, ibroadcast, iscatter
    procedure :: iall_to_all, ibarrier, isend, irecv, iexchange
    procedure, private :: ireduce_scatter_v64, iall_gather_v64, iall_to_all_v64
    procedure, private :: ireduce_scatter_v32, iall_gather_v32, iall_to_all_v32
    generic :: ireduce_scatter_v => ireduce_scatter_v64, ireduce_scatter_v32
    generic :: iall_gather_v => iall_gather_v64, iall_gather_v32
    generic :: iall_to_all_v => iall_to_all_v64, iall_to_all_v32
  end type

contains

  logical function are_contiguous(arrays, stat)
    type(kept_array), intent(in) :: arrays(:)
    integer, intent(out), optional :: stat
    integer :: i

    are_contiguous = .not. any([(has_gaps(arrays(i)), i=1, size(arrays))])
    if (are_contiguous) return
    call refuse("a non-blocking call needs contiguous arrays, but got a component or a " // &
      "section with gaps; copy it into an array of its own, or use the blocking call", stat)
  end function

  type(c_view) function view_of(kept, device)
    type(kept_array), intent(in) :: kept
    integer, intent(in), optional :: device

    view_of = kept%array%view
    view_of%device = or_else(device, meshard_host)
  end function

  subroutine iall_reduce(self, input, output, request, op, device, stream, stat)
    class(nonblocking_group), intent(in) :: self
    type(kept_array), intent(in) :: input, output
    type(meshard_request), intent(out) :: request
    type(meshard_op), intent(in), optional :: op
    integer, intent(in), optional :: device
    type(meshard_stream), intent(in), optional :: stream
    integer, intent(out), optional :: stat

    if (.not. are_contiguous([input, output], stat)) return
    if (.not. is_reducible(input%array, op, stat)) return
    call report(c_iall_reduce(self%handle, view_of(input, device), view_of(output, device), &
      code_of(op), options_after(stream), request%handle), stat)
  end subroutine

  subroutine ireduce(self, input, output, root, request, op, device, stream, stat)
    class(nonblocking_group), intent(in) :: self
    type(kept_array), intent(in) :: input, output
    integer, intent(in) :: root
    type(meshard_request), intent(out) :: request
    type(meshard_op), intent(in), optional :: op
    integer, intent(in), optional :: device
    type(meshard_stream), intent(in), optional :: stream
    integer, intent(out), optional :: stat

    if (.not. are_contiguous([input, output], stat)) return
    if (.not. is_reducible(input%array, op, stat)) return
    call report(c_ireduce(self%handle, view_of(input, device), view_of(output, device), &
      code_of(op), root, options_after(stream), request%handle), stat)
  end subroutine

  subroutine ireduce_scatter(self, input, output, request, op, device, stream, stat)
    class(nonblocking_group), intent(in) :: self
    type(kept_array), intent(in) :: input, output
    type(meshard_request), intent(out) :: request
    type(meshard_op), intent(in), optional :: op
    integer, intent(in), optional :: device
    type(meshard_stream), intent(in), optional :: stream
    integer, intent(out), optional :: stat

    if (.not. are_contiguous([input, output], stat)) return
    if (.not. is_reducible(input%array, op, stat)) return
    call report(c_ireduce_scatter(self%handle, view_of(input, device), view_of(output, device), &
      code_of(op), options_after(stream), request%handle), stat)
  end subroutine

  subroutine ireduce_scatter_v64(self, input, output, counts, request, op, device, stream, stat)
    class(nonblocking_group), intent(in) :: self
    type(kept_array), intent(in) :: input, output
    integer(c_int64_t), intent(in) :: counts(:)
    type(meshard_request), intent(out) :: request
    type(meshard_op), intent(in), optional :: op
    integer, intent(in), optional :: device
    type(meshard_stream), intent(in), optional :: stream
    integer, intent(out), optional :: stat

    if (.not. has_one_each(self, counts, stat)) return
    if (.not. are_contiguous([input, output], stat)) return
    if (.not. is_reducible(input%array, op, stat)) return
    call report(c_ireduce_scatter_v(self%handle, view_of(input, device), view_of(output, device), &
      counts, code_of(op), options_after(stream), request%handle), stat)
  end subroutine

  subroutine ireduce_scatter_v32(self, input, output, counts, request, op, device, stream, stat)
    class(nonblocking_group), intent(in) :: self
    type(kept_array), intent(in) :: input, output
    integer(c_int32_t), intent(in) :: counts(:)
    type(meshard_request), intent(out) :: request
    type(meshard_op), intent(in), optional :: op
    integer, intent(in), optional :: device
    type(meshard_stream), intent(in), optional :: stream
    integer, intent(out), optional :: stat

    call ireduce_scatter_v64(self, input, output, int(counts, c_int64_t), request, op, device, &
      stream, stat)
  end subroutine

  subroutine iall_gather(self, input, output, request, device, stream, stat)
    class(nonblocking_group), intent(in) :: self
    type(kept_array), intent(in) :: input, output
    type(meshard_request), intent(out) :: request
    integer, intent(in), optional :: device
    type(meshard_stream), intent(in), optional :: stream
    integer, intent(out), optional :: stat

    if (.not. are_contiguous([input, output], stat)) return
    call report(c_iall_gather(self%handle, view_of(input, device), view_of(output, device), &
      options_after(stream), request%handle), stat)
  end subroutine

  subroutine iall_gather_v64(self, input, output, counts, request, device, stream, stat)
    class(nonblocking_group), intent(in) :: self
    type(kept_array), intent(in) :: input, output
    integer(c_int64_t), intent(in) :: counts(:)
    type(meshard_request), intent(out) :: request
    integer, intent(in), optional :: device
    type(meshard_stream), intent(in), optional :: stream
    integer, intent(out), optional :: stat

    if (.not. has_one_each(self, counts, stat)) return
    if (.not. are_contiguous([input, output], stat)) return
    call report(c_iall_gather_v(self%handle, view_of(input, device), view_of(output, device), &
      counts, options_after(stream), request%handle), stat)
  end subroutine

  subroutine iall_gather_v32(self, input, output, counts, request, device, stream, stat)
    class(nonblocking_group), intent(in) :: self
    type(kept_array), intent(in) :: input, output
    integer(c_int32_t), intent(in) :: counts(:)
    type(meshard_request), intent(out) :: request
    integer, intent(in), optional :: device
    type(meshard_stream), intent(in), optional :: stream
    integer, intent(out), optional :: stat

    call iall_gather_v64(self, input, output, int(counts, c_int64_t), request, device, stream, stat)
  end subroutine

  subroutine igather(self, input, output, root, request, device, stream, stat)
    class(nonblocking_group), intent(in) :: self
    type(kept_array), intent(in) :: input, output
    integer, intent(in) :: root
    type(meshard_request), intent(out) :: request
    integer, intent(in), optional :: device
    type(meshard_stream), intent(in), optional :: stream
    integer, intent(out), optional :: stat

    if (.not. are_contiguous([input, output], stat)) return
    call report(c_igather(self%handle, view_of(input, device), view_of(output, device), root, &
      options_after(stream), request%handle), stat)
  end subroutine

  subroutine ibroadcast(self, array, root, request, device, stream, stat)
    class(nonblocking_group), intent(in) :: self
    type(kept_array), intent(in) :: array
    integer, intent(in) :: root
    type(meshard_request), intent(out) :: request
    integer, intent(in), optional :: device
    type(meshard_stream), intent(in), optional :: stream
    integer, intent(out), optional :: stat

    if (.not. are_contiguous([array], stat)) return
    call report(c_ibroadcast(self%handle, view_of(array, device), view_of(array, device), root, &
      options_after(stream), request%handle), stat)
  end subroutine

  subroutine iscatter(self, input, output, root, request, device, stream, stat)
    class(nonblocking_group), intent(in) :: self
    type(kept_array), intent(in) :: input, output
    integer, intent(in) :: root
    type(meshard_request), intent(out) :: request
    integer, intent(in), optional :: device
    type(meshard_stream), intent(in), optional :: stream
    integer, intent(out), optional :: stat

    if (.not. are_contiguous([input, output], stat)) return
    call report(c_iscatter(self%handle, view_of(input, device), view_of(output, device), root, &
      options_after(stream), request%handle), stat)
  end subroutine

  subroutine iall_to_all(self, input, output, request, device, stream, stat)
    class(nonblocking_group), intent(in) :: self
    type(kept_array), intent(in) :: input, output
    type(meshard_request), intent(out) :: request
    integer, intent(in), optional :: device
    type(meshard_stream), intent(in), optional :: stream
    integer, intent(out), optional :: stat

    if (.not. are_contiguous([input, output], stat)) return
    call report(c_iall_to_all(self%handle, view_of(input, device), view_of(output, device), &
      options_after(stream), request%handle), stat)
  end subroutine

  subroutine iall_to_all_v64(self, input, output, input_counts, output_counts, request, device, &
      stream, stat)
    class(nonblocking_group), intent(in) :: self
    type(kept_array), intent(in) :: input, output
    integer(c_int64_t), intent(in) :: input_counts(:), output_counts(:)
    type(meshard_request), intent(out) :: request
    integer, intent(in), optional :: device
    type(meshard_stream), intent(in), optional :: stream
    integer, intent(out), optional :: stat

    if (.not. has_one_each(self, input_counts, stat)) return
    if (.not. has_one_each(self, output_counts, stat)) return
    if (.not. are_contiguous([input, output], stat)) return
    call report(c_iall_to_all_v(self%handle, view_of(input, device), view_of(output, device), &
      input_counts, output_counts, options_after(stream), request%handle), stat)
  end subroutine

  subroutine iall_to_all_v32(self, input, output, input_counts, output_counts, request, device, &
      stream, stat)
    class(nonblocking_group), intent(in) :: self
    type(kept_array), intent(in) :: input, output
    integer(c_int32_t), intent(in) :: input_counts(:), output_counts(:)
    type(meshard_request), intent(out) :: request
    integer, intent(in), optional :: device
    type(meshard_stream), intent(in), optional :: stream
    integer, intent(out), optional :: stat

    call iall_to_all_v64(self, input, output, int(input_counts, c_int64_t), &
      int(output_counts, c_int64_t), request, device, stream, stat)
  end subroutine

  subroutine ibarrier(self, request, stream, stat)
    class(nonblocking_group), intent(in) :: self
    type(meshard_request), intent(out) :: request
    type(meshard_stream), intent(in), optional :: stream
    integer, intent(out), optional :: stat

    call report(c_ibarrier(self%handle, options_after(stream), request%handle), stat)
  end subroutine

  subroutine isend(self, input, to, request, device, stream, stat)
    class(nonblocking_group), intent(in) :: self
    type(kept_array), intent(in) :: input
    integer, intent(in) :: to
    type(meshard_request), intent(out) :: request
    integer, intent(in), optional :: device
    type(meshard_stream), intent(in), optional :: stream
    integer, intent(out), optional :: stat

    if (.not. are_contiguous([input], stat)) return
    call report(c_isend(self%handle, view_of(input, device), to, options_after(stream), &
      request%handle), stat)
  end subroutine

  subroutine irecv(self, output, from, request, device, stream, stat)
    class(nonblocking_group), intent(in) :: self
    type(kept_array), intent(in) :: output
    integer, intent(in) :: from
    type(meshard_request), intent(out) :: request
    integer, intent(in), optional :: device
    type(meshard_stream), intent(in), optional :: stream
    integer, intent(out), optional :: stat

    if (.not. are_contiguous([output], stat)) return
    call report(c_irecv(self%handle, view_of(output, device), from, options_after(stream), &
      request%handle), stat)
  end subroutine

  subroutine iexchange(self, input, to, output, from, request, device, stream, stat)
    class(nonblocking_group), intent(in) :: self
    type(kept_array), intent(in) :: input, output
    integer, intent(in) :: to, from
    type(meshard_request), intent(out) :: request
    integer, intent(in), optional :: device
    type(meshard_stream), intent(in), optional :: stream
    integer, intent(out), optional :: stat

    if (.not. are_contiguous([input, output], stat)) return
    call report(c_iexchange(self%handle, view_of(input, device), to, view_of(output, device), &
      from, options_after(stream), request%handle), stat)
  end subroutine
end module
