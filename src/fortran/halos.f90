!> Kept halo exchanges, with the contracts of meshard/halo_exchange.hpp.
module meshard_halos
  use meshard_arguments
  use meshard_c_async_api
  use meshard_streams
  use meshard_tensors
  implicit none
  private

  !> The plan for exchanging the ghost cells of some tensors, in one message for each neighbor.
  type, public :: meshard_halo
    type(c_ptr) :: handle = c_null_ptr
  contains
    procedure :: create, destroy, fill, add, begin_fill, begin_add, finish, neighbors
  end type

  interface
    integer(c_int) function c_halo_create(fields, count, plan) bind(c, name="meshard_halo_create")
      import
      type(c_ptr), intent(in) :: fields(*)
      integer(c_size_t), value :: count
      type(c_ptr), intent(inout) :: plan
    end function
    subroutine c_halo_destroy(handle) bind(c, name="meshard_halo_destroy")
      import
      type(c_ptr), value :: handle
    end subroutine
    integer(c_int) function c_halo_fill(plan, fields, count, options) &
        bind(c, name="meshard_halo_fill")
      import
      type(c_ptr), value :: plan
      type(c_ptr), intent(in) :: fields(*)
      integer(c_size_t), value :: count
      type(c_call_options), intent(in) :: options
    end function
    integer(c_int) function c_halo_add(plan, fields, count, options) &
        bind(c, name="meshard_halo_add")
      import
      type(c_ptr), value :: plan
      type(c_ptr), intent(in) :: fields(*)
      integer(c_size_t), value :: count
      type(c_call_options), intent(in) :: options
    end function
    integer(c_int) function c_halo_begin_fill(plan, fields, count, options) &
        bind(c, name="meshard_halo_begin_fill")
      import
      type(c_ptr), value :: plan
      type(c_ptr), intent(in) :: fields(*)
      integer(c_size_t), value :: count
      type(c_call_options), intent(in) :: options
    end function
    integer(c_int) function c_halo_begin_add(plan, fields, count, options) &
        bind(c, name="meshard_halo_begin_add")
      import
      type(c_ptr), value :: plan
      type(c_ptr), intent(in) :: fields(*)
      integer(c_size_t), value :: count
      type(c_call_options), intent(in) :: options
    end function
    integer(c_int) function c_halo_finish(plan, options) bind(c, name="meshard_halo_finish")
      import
      type(c_ptr), value :: plan
      type(c_call_options), intent(in) :: options
    end function
    integer(c_int) function c_halo_neighbors(plan, ranks, count) &
        bind(c, name="meshard_halo_neighbors")
      import
      type(c_ptr), value :: plan
      type(c_ptr), intent(inout) :: ranks
      integer(c_size_t), intent(inout) :: count
    end function
  end interface

contains

  function handles_of(fields) result(handles)
    type(meshard_tensor), intent(in) :: fields(:)
    type(c_ptr) :: handles(size(fields))

    handles = fields%handle
  end function

  subroutine create(self, fields, stat)
    class(meshard_halo), intent(out) :: self
    type(meshard_tensor), intent(in) :: fields(:)
    integer, intent(out), optional :: stat

    call report(c_halo_create(handles_of(fields), size(fields, kind=c_size_t), self%handle), stat)
  end subroutine

  subroutine destroy(self)
    class(meshard_halo), intent(inout) :: self

    call c_halo_destroy(self%handle)
    self%handle = c_null_ptr
  end subroutine

  subroutine fill(self, fields, stream, stat)
    class(meshard_halo), intent(in) :: self
    type(meshard_tensor), intent(in) :: fields(:)
    type(meshard_stream), intent(in), optional :: stream
    integer, intent(out), optional :: stat

    call report(c_halo_fill(self%handle, handles_of(fields), size(fields, kind=c_size_t), &
      options_after(stream)), stat)
  end subroutine

  subroutine add(self, fields, stream, stat)
    class(meshard_halo), intent(in) :: self
    type(meshard_tensor), intent(in) :: fields(:)
    type(meshard_stream), intent(in), optional :: stream
    integer, intent(out), optional :: stat

    call report(c_halo_add(self%handle, handles_of(fields), size(fields, kind=c_size_t), &
      options_after(stream)), stat)
  end subroutine

  subroutine begin_fill(self, fields, stream, stat)
    class(meshard_halo), intent(in) :: self
    type(meshard_tensor), intent(in) :: fields(:)
    type(meshard_stream), intent(in), optional :: stream
    integer, intent(out), optional :: stat

    call report(c_halo_begin_fill(self%handle, handles_of(fields), size(fields, kind=c_size_t), &
      options_after(stream)), stat)
  end subroutine

  subroutine begin_add(self, fields, stream, stat)
    class(meshard_halo), intent(in) :: self
    type(meshard_tensor), intent(in) :: fields(:)
    type(meshard_stream), intent(in), optional :: stream
    integer, intent(out), optional :: stat

    call report(c_halo_begin_add(self%handle, handles_of(fields), size(fields, kind=c_size_t), &
      options_after(stream)), stat)
  end subroutine

  subroutine finish(self, stream, stat)
    class(meshard_halo), intent(in) :: self
    type(meshard_stream), intent(in), optional :: stream
    integer, intent(out), optional :: stat

    call report(c_halo_finish(self%handle, options_after(stream)), stat)
  end subroutine

  function neighbors(self, stat) result(ranks)
    class(meshard_halo), intent(in) :: self
    integer, intent(out), optional :: stat
    integer, allocatable :: ranks(:)
    integer(c_int), pointer :: listed(:)
    type(c_ptr) :: first
    integer(c_size_t) :: count

    first = c_null_ptr
    count = 0
    call report(c_halo_neighbors(self%handle, first, count), stat)
    allocate(ranks(count))
    if (count == 0) return
    call c_f_pointer(first, listed, [count])
    ranks(:) = listed
  end function
end module
