!> The C API's own structs and functions for streams, requests and non-blocking calls.
module meshard_c_async_api
  use meshard_c_api
  implicit none

  type, bind(c) :: c_stream_options
    integer(c_size_t) :: struct_size = 0
    integer(c_int) :: device = 0, high_priority = 0
  end type

  type, bind(c) :: c_call_options
    integer(c_size_t) :: struct_size = 0
    type(c_ptr) :: stream = c_null_ptr
    integer(c_int) :: order = 0, accumulate = 0
  end type

  interface
    integer(c_int) function c_stream_create(context, name, options, stream) &
        bind(c, name="meshard_stream_create")
      import
      type(c_ptr), value :: context
      character(kind=c_char), intent(in) :: name(*)
      type(c_stream_options), intent(in) :: options
      type(c_ptr), intent(inout) :: stream
    end function
    integer(c_int) function c_stream_wrap_cuda(context, cuda_stream, name, stream) &
        bind(c, name="meshard_stream_wrap_cuda")
      import
      type(c_ptr), value :: context, cuda_stream
      character(kind=c_char), intent(in) :: name(*)
      type(c_ptr), intent(inout) :: stream
    end function
    subroutine c_stream_destroy(stream) bind(c, name="meshard_stream_destroy")
      import
      type(c_ptr), value :: stream
    end subroutine
    integer(c_int) function c_stream_wait(stream, event) bind(c, name="meshard_stream_wait")
      import
      type(c_ptr), value :: stream, event
    end function
    integer(c_int) function c_stream_synchronize(stream) bind(c, name="meshard_stream_synchronize")
      import
      type(c_ptr), value :: stream
    end function
    integer(c_int) function c_stream_cancel(stream) bind(c, name="meshard_stream_cancel")
      import
      type(c_ptr), value :: stream
    end function
    subroutine c_event_destroy(event) bind(c, name="meshard_event_destroy")
      import
      type(c_ptr), value :: event
    end subroutine
    integer(c_int) function c_request_test(request, complete) bind(c, name="meshard_request_test")
      import
      type(c_ptr), value :: request
      integer(c_int), intent(inout) :: complete
    end function
    integer(c_int) function c_request_wait(request) bind(c, name="meshard_request_wait")
      import
      type(c_ptr), value :: request
    end function
    integer(c_int) function c_request_event(request, event) bind(c, name="meshard_request_event")
      import
      type(c_ptr), value :: request
      type(c_ptr), intent(inout) :: event
    end function
    integer(c_int) function c_request_then(request, callback, user) &
        bind(c, name="meshard_request_then")
      import
      type(c_ptr), value :: request, user
      type(c_funptr), value :: callback
    end function
    integer(c_int) function c_request_keep(request, release, owner) &
        bind(c, name="meshard_request_keep")
      import
      type(c_ptr), value :: request, owner
      type(c_funptr), value :: release
    end function
    integer(c_int) function c_request_detach(request) bind(c, name="meshard_request_detach")
      import
      type(c_ptr), value :: request
    end function
    integer(c_int) function c_request_cancel(request) bind(c, name="meshard_request_cancel")
      import
      type(c_ptr), value :: request
    end function
    subroutine c_request_destroy(request) bind(c, name="meshard_request_destroy")
      import
      type(c_ptr), value :: request
    end subroutine
    integer(c_int) function c_iall_reduce(group, input, output, op, options, request) &
        bind(c, name="meshard_iall_reduce")
      import
      type(c_ptr), value :: group
      type(c_view), value :: input, output
      integer(c_int), value :: op
      type(c_call_options), intent(in) :: options
      type(c_ptr), intent(inout) :: request
    end function
    integer(c_int) function c_ireduce(group, input, output, op, root, options, request) &
        bind(c, name="meshard_ireduce")
      import
      type(c_ptr), value :: group
      type(c_view), value :: input, output
      integer(c_int), value :: op, root
      type(c_call_options), intent(in) :: options
      type(c_ptr), intent(inout) :: request
    end function
    integer(c_int) function c_ireduce_scatter(group, input, output, op, options, request) &
        bind(c, name="meshard_ireduce_scatter")
      import
      type(c_ptr), value :: group
      type(c_view), value :: input, output
      integer(c_int), value :: op
      type(c_call_options), intent(in) :: options
      type(c_ptr), intent(inout) :: request
    end function
    integer(c_int) function c_ireduce_scatter_v(group, input, output, counts, op, options, &
        request) bind(c, name="meshard_ireduce_scatter_v")
      import
      type(c_ptr), value :: group
      type(c_view), value :: input, output
      integer(c_size_t), intent(in) :: counts(*)
      integer(c_int), value :: op
      type(c_call_options), intent(in) :: options
      type(c_ptr), intent(inout) :: request
    end function
    integer(c_int) function c_iall_gather(group, input, output, options, request) &
        bind(c, name="meshard_iall_gather")
      import
      type(c_ptr), value :: group
      type(c_view), value :: input, output
      type(c_call_options), intent(in) :: options
      type(c_ptr), intent(inout) :: request
    end function
    integer(c_int) function c_iall_gather_v(group, input, output, counts, options, request) &
        bind(c, name="meshard_iall_gather_v")
      import
      type(c_ptr), value :: group
      type(c_view), value :: input, output
      integer(c_size_t), intent(in) :: counts(*)
      type(c_call_options), intent(in) :: options
      type(c_ptr), intent(inout) :: request
    end function
    integer(c_int) function c_igather(group, input, output, root, options, request) &
        bind(c, name="meshard_igather")
      import
      type(c_ptr), value :: group
      type(c_view), value :: input, output
      integer(c_int), value :: root
      type(c_call_options), intent(in) :: options
      type(c_ptr), intent(inout) :: request
    end function
    integer(c_int) function c_ibroadcast(group, input, output, root, options, request) &
        bind(c, name="meshard_ibroadcast")
      import
      type(c_ptr), value :: group
      type(c_view), value :: input, output
      integer(c_int), value :: root
      type(c_call_options), intent(in) :: options
      type(c_ptr), intent(inout) :: request
    end function
    integer(c_int) function c_iscatter(group, input, output, root, options, request) &
        bind(c, name="meshard_iscatter")
      import
      type(c_ptr), value :: group
      type(c_view), value :: input, output
      integer(c_int), value :: root
      type(c_call_options), intent(in) :: options
      type(c_ptr), intent(inout) :: request
    end function
    integer(c_int) function c_iall_to_all(group, input, output, options, request) &
        bind(c, name="meshard_iall_to_all")
      import
      type(c_ptr), value :: group
      type(c_view), value :: input, output
      type(c_call_options), intent(in) :: options
      type(c_ptr), intent(inout) :: request
    end function
    integer(c_int) function c_iall_to_all_v(group, input, output, input_counts, output_counts, &
        options, request) bind(c, name="meshard_iall_to_all_v")
      import
      type(c_ptr), value :: group
      type(c_view), value :: input, output
      integer(c_size_t), intent(in) :: input_counts(*), output_counts(*)
      type(c_call_options), intent(in) :: options
      type(c_ptr), intent(inout) :: request
    end function
    integer(c_int) function c_ibarrier(group, options, request) bind(c, name="meshard_ibarrier")
      import
      type(c_ptr), value :: group
      type(c_call_options), intent(in) :: options
      type(c_ptr), intent(inout) :: request
    end function
    integer(c_int) function c_isend(group, input, to, options, request) &
        bind(c, name="meshard_isend")
      import
      type(c_ptr), value :: group
      type(c_view), value :: input
      integer(c_int), value :: to
      type(c_call_options), intent(in) :: options
      type(c_ptr), intent(inout) :: request
    end function
    integer(c_int) function c_irecv(group, output, from, options, request) &
        bind(c, name="meshard_irecv")
      import
      type(c_ptr), value :: group
      type(c_view), value :: output
      integer(c_int), value :: from
      type(c_call_options), intent(in) :: options
      type(c_ptr), intent(inout) :: request
    end function
    integer(c_int) function c_iexchange(group, input, to, output, from, options, request) &
        bind(c, name="meshard_iexchange")
      import
      type(c_ptr), value :: group
      type(c_view), value :: input, output
      integer(c_int), value :: to, from
      type(c_call_options), intent(in) :: options
      type(c_ptr), intent(inout) :: request
    end function
    integer(c_int) function c_redistribution_irun(plan, source, into, options, request) &
        bind(c, name="meshard_redistribution_irun")
      import
      type(c_ptr), value :: plan, source, into
      type(c_call_options), intent(in) :: options
      type(c_ptr), intent(inout) :: request
    end function
  end interface
end module
