!> Kept redistributions, with the contracts of meshard/redistribution.hpp.
module meshard_redistributions
  use meshard_arguments
  use meshard_c_async_api
  use meshard_requests
  use meshard_streams
  use meshard_tensors
  implicit none
  private

  !> A plan for doing one copy_from often.
  type, public :: meshard_redistribution
    type(c_ptr) :: handle = c_null_ptr
  contains
    procedure :: create => create_plan, run, irun, destroy => destroy_plan
  end type

contains

  subroutine create_plan(self, source, target, stat)
    class(meshard_redistribution), intent(out) :: self
    type(meshard_tensor), intent(in) :: source, target
    integer, intent(out), optional :: stat

    call report(c_redistribution_create(source%handle, target%handle, c_null_ptr, self%handle), &
      stat)
  end subroutine

  subroutine run(self, source, target, stat)
    class(meshard_redistribution), intent(in) :: self
    type(meshard_tensor), intent(in) :: source, target
    integer, intent(out), optional :: stat

    call report(c_redistribution_run(self%handle, source%handle, target%handle, c_null_ptr), stat)
  end subroutine

  !> The non-blocking form. The request keeps the plan and both tensors, but not a wrapped array.
  subroutine irun(self, source, target, request, stream, stat)
    class(meshard_redistribution), intent(in) :: self
    type(meshard_tensor), intent(in) :: source, target
    type(meshard_request), intent(out) :: request
    type(meshard_stream), intent(in), optional :: stream
    integer, intent(out), optional :: stat

    call report(c_redistribution_irun(self%handle, source%handle, target%handle, &
      options_after(stream), request%handle), stat)
  end subroutine

  subroutine destroy_plan(self)
    class(meshard_redistribution), intent(inout) :: self

    call c_redistribution_destroy(self%handle)
    self%handle = c_null_ptr
  end subroutine
end module
