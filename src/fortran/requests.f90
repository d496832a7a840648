!> Non-blocking calls that are under way, with the contracts of meshard/request.hpp.
module meshard_requests
  use meshard_arguments
  use meshard_c_async_api
  use meshard_streams
  implicit none
  private
  public :: meshard_callback, meshard_release_procedure

  !> One that was never started, or is destroyed, counts as complete.
  type, public :: meshard_request
    type(c_ptr) :: handle = c_null_ptr
  contains
    procedure :: test, wait, event => end_event, then => add_callback, keep, detach, cancel, destroy
  end type

  !> Both may run on the progress thread, and must not block or communicate.
  abstract interface
    !> `status` is meshard_ok or the call's error, and meshard_text(message) is its message.
    subroutine meshard_callback(status, message, user) bind(c)
      import
      integer(c_int), value :: status
      type(c_ptr), value :: message, user
    end subroutine
    subroutine meshard_release_procedure(owner) bind(c)
      import
      type(c_ptr), value :: owner
    end subroutine
  end interface

contains

  !> Does not block. A call that has failed is complete too, and sets `stat`.
  subroutine test(self, complete, stat)
    class(meshard_request), intent(in) :: self
    logical, intent(out) :: complete
    integer, intent(out), optional :: stat
    integer(c_int) :: flag

    flag = 1
    call report(c_request_test(self%handle, flag), stat)
    complete = flag /= 0
  end subroutine

  !> Unlike MPI_Wait, it does not free the request.
  subroutine wait(self, stat)
    class(meshard_request), intent(in) :: self
    integer, intent(out), optional :: stat

    call report(c_request_wait(self%handle), stat)
  end subroutine

  !> A new event for a stream to wait on, which you destroy.
  subroutine end_event(self, event, stat)
    class(meshard_request), intent(in) :: self
    type(meshard_event), intent(out) :: event
    integer, intent(out), optional :: stat

    call report(c_request_event(self%handle, event%handle), stat)
  end subroutine

  !> Runs the callback once, when the call is complete or has failed.
  subroutine add_callback(self, callback, user, stat)
    class(meshard_request), intent(in) :: self
    procedure(meshard_callback) :: callback
    type(c_ptr), intent(in), optional :: user
    integer, intent(out), optional :: stat
    type(c_ptr) :: passed

    passed = c_null_ptr
    if (present(user)) passed = user
    call report(c_request_then(self%handle, c_funloc(callback), passed), stat)
  end subroutine

  !> Runs release(owner) once after the callbacks, so that it can deallocate the call's arrays.
  subroutine keep(self, release, owner, stat)
    class(meshard_request), intent(in) :: self
    procedure(meshard_release_procedure) :: release
    type(c_ptr), intent(in) :: owner
    integer, intent(out), optional :: stat

    call report(c_request_keep(self%handle, c_funloc(release), owner), stat)
  end subroutine

  !> Lets the call go on after `destroy`. The context's end waits for it.
  subroutine detach(self, stat)
    class(meshard_request), intent(in) :: self
    integer, intent(out), optional :: stat

    call report(c_request_detach(self%handle), stat)
  end subroutine

  !> Drops the call unless it is complete. Its group then fails, and on a GPU the whole context.
  subroutine cancel(self, stat)
    class(meshard_request), intent(in) :: self
    integer, intent(out), optional :: stat

    call report(c_request_cancel(self%handle), stat)
  end subroutine

  !> Waits for the call, unless it is detached. Wait first to hear of a failure.
  subroutine destroy(self)
    class(meshard_request), intent(inout) :: self

    call c_request_destroy(self%handle)
    self%handle = c_null_ptr
  end subroutine
end module
