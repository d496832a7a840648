!> The non-blocking forms of the calls in groups.f90 and messages.f90.
!> Each gives a request, which you destroy.
!>
!> The library uses an array after the call has returned, so a temporary copy would be freed too
!> early. Arrays therefore come as a meshard_view, for which the compiler cannot make one. Pass the
!> same array twice for a call in place. With `stream`, a call starts after that stream's work.
module meshard_nonblocking
  use meshard_arguments
  use meshard_c_nonblocking_api
  use meshard_calls
  use meshard_nonblocking_reductions
  use meshard_requests
  use meshard_streams
  use meshard_views
  implicit none
  private

  type, public, abstract, extends(nonblocking_reducer) :: nonblocking_group
  contains
    procedure :: iall_gather, iall_gather_v, igather, igather_v, ibroadcast, iscatter, iscatter_v
    procedure :: iall_to_all, iall_to_all_v, ibarrier, isend, irecv, iexchange, irecv_up_to
  end type

contains

  subroutine iall_gather(self, input, output, request, device, stream, stat)
    class(nonblocking_group), intent(in) :: self
    type(kept_array), intent(in) :: input, output
    type(meshard_request), intent(out) :: request
    integer, intent(in), optional :: device
    type(meshard_stream), intent(in), optional :: stream
    integer, intent(out), optional :: stat
    type(group_call), target :: it

    if (.not. are_contiguous([input, output], stat)) return
    call it%start(input%array%view, output%array%view, device, stream)
    call report(c_iall_gather(self%handle, it%input, it%output, it%options, request%handle), stat)
  end subroutine

  subroutine iall_gather_v(self, input, output, counts, request, device, stream, stat, &
      displacements, record_size)
    class(nonblocking_group), intent(in) :: self
    type(kept_array), intent(in) :: input, output
    type(*), dimension(..), intent(in), target :: counts
    type(meshard_request), intent(out) :: request
    integer, intent(in), optional :: device, record_size
    type(meshard_stream), intent(in), optional :: stream
    integer, intent(out), optional :: stat
    type(*), dimension(..), intent(in), target, optional :: displacements
    type(group_call), target :: it

    if (.not. are_contiguous([input, output], stat)) return
    call it%start(input%array%view, output%array%view, device, stream)
    call it%count_records(input%array, record_size, stat)
    call it%slice_output(self, counts, displacements, stat)
    if (.not. it%is_valid) return
    call report(c_iall_gather_v(self%handle, it%input, it%output, it%output_counts, it%options, &
      request%handle), stat)
  end subroutine

  subroutine igather(self, input, output, root, request, device, stream, stat)
    class(nonblocking_group), intent(in) :: self
    type(kept_array), intent(in) :: input, output
    integer, intent(in) :: root
    type(meshard_request), intent(out) :: request
    integer, intent(in), optional :: device
    type(meshard_stream), intent(in), optional :: stream
    integer, intent(out), optional :: stat
    type(group_call), target :: it

    if (.not. are_contiguous([input, output], stat)) return
    call it%start(input%array%view, output%array%view, device, stream)
    call report(c_igather(self%handle, it%input, it%output, root, it%options, request%handle), stat)
  end subroutine

  subroutine igather_v(self, input, output, counts, root, request, device, stream, stat, &
      displacements, record_size)
    class(nonblocking_group), intent(in) :: self
    type(kept_array), intent(in) :: input, output
    type(*), dimension(..), intent(in), target :: counts
    integer, intent(in) :: root
    type(meshard_request), intent(out) :: request
    integer, intent(in), optional :: device, record_size
    type(meshard_stream), intent(in), optional :: stream
    integer, intent(out), optional :: stat
    type(*), dimension(..), intent(in), target, optional :: displacements
    type(group_call), target :: it

    if (.not. are_contiguous([input, output], stat)) return
    call it%start(input%array%view, output%array%view, device, stream)
    call it%count_records(input%array, record_size, stat)
    if (self%rank() == root) call it%slice_output(self, counts, displacements, stat)
    if (.not. it%is_valid) return
    call report(c_igather_v(self%handle, it%input, it%output, it%output_counts, root, it%options, &
      request%handle), stat)
  end subroutine

  subroutine ibroadcast(self, array, root, request, device, stream, stat)
    class(nonblocking_group), intent(in) :: self
    type(kept_array), intent(in) :: array
    integer, intent(in) :: root
    type(meshard_request), intent(out) :: request
    integer, intent(in), optional :: device
    type(meshard_stream), intent(in), optional :: stream
    integer, intent(out), optional :: stat
    type(group_call), target :: it

    if (.not. are_contiguous([array], stat)) return
    call it%start(array%array%view, array%array%view, device, stream)
    call report(c_ibroadcast(self%handle, it%input, it%output, root, it%options, request%handle), &
      stat)
  end subroutine

  subroutine iscatter(self, input, output, root, request, device, stream, stat)
    class(nonblocking_group), intent(in) :: self
    type(kept_array), intent(in) :: input, output
    integer, intent(in) :: root
    type(meshard_request), intent(out) :: request
    integer, intent(in), optional :: device
    type(meshard_stream), intent(in), optional :: stream
    integer, intent(out), optional :: stat
    type(group_call), target :: it

    if (.not. are_contiguous([input, output], stat)) return
    call it%start(input%array%view, output%array%view, device, stream)
    call report(c_iscatter(self%handle, it%input, it%output, root, it%options, request%handle), &
      stat)
  end subroutine

  subroutine iscatter_v(self, input, output, counts, root, request, device, stream, stat, &
      displacements, record_size)
    class(nonblocking_group), intent(in) :: self
    type(kept_array), intent(in) :: input, output
    type(*), dimension(..), intent(in), target :: counts
    integer, intent(in) :: root
    type(meshard_request), intent(out) :: request
    integer, intent(in), optional :: device, record_size
    type(meshard_stream), intent(in), optional :: stream
    integer, intent(out), optional :: stat
    type(*), dimension(..), intent(in), target, optional :: displacements
    type(group_call), target :: it

    if (.not. are_contiguous([input, output], stat)) return
    call it%start(input%array%view, output%array%view, device, stream)
    call it%count_records(output%array, record_size, stat)
    if (self%rank() == root) call it%slice_input(self, counts, displacements, stat)
    if (.not. it%is_valid) return
    call report(c_iscatter_v(self%handle, it%input, it%output, it%input_counts, root, it%options, &
      request%handle), stat)
  end subroutine

  subroutine iall_to_all(self, input, output, request, device, stream, stat)
    class(nonblocking_group), intent(in) :: self
    type(kept_array), intent(in) :: input, output
    type(meshard_request), intent(out) :: request
    integer, intent(in), optional :: device
    type(meshard_stream), intent(in), optional :: stream
    integer, intent(out), optional :: stat
    type(group_call), target :: it

    if (.not. are_contiguous([input, output], stat)) return
    call it%start(input%array%view, output%array%view, device, stream)
    call it%count_records(input%array)
    call report(c_iall_to_all(self%handle, it%input, it%output, it%options, request%handle), stat)
  end subroutine

  subroutine iall_to_all_v(self, input, output, input_counts, output_counts, request, device, &
      stream, stat, input_displacements, output_displacements, record_size)
    class(nonblocking_group), intent(in) :: self
    type(kept_array), intent(in) :: input, output
    type(*), dimension(..), intent(in), target :: input_counts, output_counts
    type(meshard_request), intent(out) :: request
    integer, intent(in), optional :: device, record_size
    type(meshard_stream), intent(in), optional :: stream
    integer, intent(out), optional :: stat
    type(*), dimension(..), intent(in), target, optional :: input_displacements, &
      output_displacements
    type(group_call), target :: it

    if (.not. are_contiguous([input, output], stat)) return
    call it%start(input%array%view, output%array%view, device, stream)
    call it%count_records(input%array, record_size, stat)
    call it%slice_input(self, input_counts, input_displacements, stat)
    call it%slice_output(self, output_counts, output_displacements, stat)
    if (.not. it%is_valid) return
    call report(c_iall_to_all_v(self%handle, it%input, it%output, it%input_counts, &
      it%output_counts, it%options, request%handle), stat)
  end subroutine

  subroutine ibarrier(self, request, stream, stat)
    class(nonblocking_group), intent(in) :: self
    type(meshard_request), intent(out) :: request
    type(meshard_stream), intent(in), optional :: stream
    integer, intent(out), optional :: stat
    type(group_call), target :: it

    call it%start(stream=stream)
    call report(c_ibarrier(self%handle, it%options, request%handle), stat)
  end subroutine

  subroutine isend(self, input, to, request, device, stream, stat, tag)
    class(nonblocking_group), intent(in) :: self
    type(kept_array), intent(in) :: input
    integer, intent(in) :: to
    type(meshard_request), intent(out) :: request
    integer, intent(in), optional :: device, tag
    type(meshard_stream), intent(in), optional :: stream
    integer, intent(out), optional :: stat
    type(group_call), target :: it

    if (.not. are_contiguous([input], stat)) return
    call it%start(input%array%view, device=device, stream=stream, send_tag=tag)
    call report(c_isend(self%handle, it%input, to, it%options, request%handle), stat)
  end subroutine

  subroutine irecv(self, output, from, request, device, stream, stat, tag)
    class(nonblocking_group), intent(in) :: self
    type(kept_array), intent(in) :: output
    integer, intent(in) :: from
    type(meshard_request), intent(out) :: request
    integer, intent(in), optional :: device, tag
    type(meshard_stream), intent(in), optional :: stream
    integer, intent(out), optional :: stat
    type(group_call), target :: it

    if (.not. are_contiguous([output], stat)) return
    call it%start(output=output%array%view, device=device, stream=stream, recv_tag=tag)
    call report(c_irecv(self%handle, it%output, from, it%options, request%handle), stat)
  end subroutine

  subroutine iexchange(self, input, to, output, from, request, device, stream, stat, send_tag, &
      recv_tag)
    class(nonblocking_group), intent(in) :: self
    type(kept_array), intent(in) :: input, output
    integer, intent(in) :: to, from
    type(meshard_request), intent(out) :: request
    integer, intent(in), optional :: device, send_tag, recv_tag
    type(meshard_stream), intent(in), optional :: stream
    integer, intent(out), optional :: stat
    type(group_call), target :: it

    if (.not. are_contiguous([input, output], stat)) return
    call it%start(input%array%view, output%array%view, device, stream, send_tag=send_tag, &
      recv_tag=recv_tag)
    call report(c_iexchange(self%handle, it%input, to, it%output, from, it%options, &
      request%handle), stat)
  end subroutine

  !> `info` is written when the request is complete, so it needs the TARGET attribute too.
  subroutine irecv_up_to(self, output, from, info, request, stream, stat, tag, record_size)
    class(nonblocking_group), intent(in) :: self
    type(kept_array), intent(in) :: output
    integer, intent(in) :: from
    type(meshard_message_info), pointer, asynchronous, intent(in) :: info
    type(meshard_request), intent(out) :: request
    type(meshard_stream), intent(in), optional :: stream
    integer, intent(out), optional :: stat
    integer, intent(in), optional :: tag, record_size
    type(group_call), target :: it

    if (.not. are_contiguous([output], stat)) return
    call it%start(output=output%array%view, stream=stream, recv_tag=tag)
    call it%count_records(output%array, record_size, stat)
    if (.not. it%is_valid) return
    call report(c_irecv_up_to(self%handle, it%output, from, it%options, c_loc(info), &
      request%handle), stat)
  end subroutine
end module
