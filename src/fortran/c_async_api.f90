!> The C API's own structs and functions for streams and requests.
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
    type(c_ptr) :: factor = c_null_ptr, custom = c_null_ptr
    type(c_ptr) :: input_displacements = c_null_ptr, output_displacements = c_null_ptr
    integer(c_size_t) :: record_size = 0
    integer(c_int) :: send_tag = 0, recv_tag = 0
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
    integer(c_int) function c_redistribution_irun(plan, source, into, options, request) &
        bind(c, name="meshard_redistribution_irun")
      import
      type(c_ptr), value :: plan, source, into
      type(c_call_options), intent(in) :: options
      type(c_ptr), intent(inout) :: request
    end function
  end interface
end module
