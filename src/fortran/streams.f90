!> Streams and events, with the contracts of meshard/stream.hpp. They order non-blocking calls
!> against other work, such as kernels on a CUDA stream.
module meshard_streams
  use meshard_arguments
  use meshard_c_async_api
  implicit none
  private
  public :: options_after

  !> Made by a context's `make_stream` or `wrap_cuda_stream`.
  type, public :: meshard_stream
    type(c_ptr) :: handle = c_null_ptr
  contains
    procedure :: wait, synchronize, cancel, destroy => destroy_stream
  end type

  !> The end of a non-blocking call. Made by a request's `event`.
  type, public :: meshard_event
    type(c_ptr) :: handle = c_null_ptr
  contains
    procedure :: destroy => destroy_event
  end type

contains

  !> For a non-blocking call that starts after the work on `stream`.
  type(c_call_options) function options_after(stream) result(options)
    type(meshard_stream), intent(in), optional :: stream

    options%struct_size = c_sizeof(options)
    if (present(stream)) options%stream = stream%handle
  end function

  !> Holds the stream's later work back until the event is reached. Does not block.
  subroutine wait(self, event, stat)
    class(meshard_stream), intent(in) :: self
    type(meshard_event), intent(in) :: event
    integer, intent(out), optional :: stat

    call report(c_stream_wait(self%handle, event%handle), stat)
  end subroutine

  subroutine synchronize(self, stat)
    class(meshard_stream), intent(in) :: self
    integer, intent(out), optional :: stat

    call report(c_stream_synchronize(self%handle), stat)
  end subroutine

  !> Drops the pending work without waiting for other ranks. If there is any, the stream fails.
  subroutine cancel(self, stat)
    class(meshard_stream), intent(in) :: self
    integer, intent(out), optional :: stat

    call report(c_stream_cancel(self%handle), stat)
  end subroutine

  !> Waits for its work, unless it is wrapped.
  subroutine destroy_stream(self)
    class(meshard_stream), intent(inout) :: self

    call c_stream_destroy(self%handle)
    self%handle = c_null_ptr
  end subroutine

  subroutine destroy_event(self)
    class(meshard_event), intent(inout) :: self

    call c_event_destroy(self%handle)
    self%handle = c_null_ptr
  end subroutine
end module
