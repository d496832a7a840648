!> Sharded tensors, with the contracts of meshard/dist_tensor.hpp.
!>
!> Shapes, splits and bounds are in Fortran's order of dimensions, and indices count from 1. C, C++,
!> checkpoints and the library's messages have the same memory with the dimensions reversed.
module meshard_tensors
  use meshard_arguments
  use meshard_c_async_api
  use meshard_meshes
  use meshard_requests
  use meshard_streams
  use meshard_views
  implicit none
  private
  public :: meshard_box_of

  !> A rank's part: whole(lower(1):upper(1), lower(2):upper(2), ...).
  type, public :: meshard_box
    integer(c_int64_t), allocatable :: lower(:), upper(:)
  end type

  type, public :: meshard_tensor
    type(c_ptr) :: handle = c_null_ptr
    integer(c_int64_t), allocatable, private :: shape(:)
  contains
    procedure, private :: create32, create64, wrap32, wrap64
    generic :: create => create32, create64
    generic :: wrap => wrap32, wrap64
    procedure :: destroy, box, local, fill_uniform, fill_normal
    procedure :: scatter, gather, all_gather, copy_from
  end type

  !> A plan for doing one copy_from often.
  type, public :: meshard_redistribution
    type(c_ptr) :: handle = c_null_ptr
  contains
    procedure :: create => create_plan, run, irun, destroy => destroy_plan
  end type

  !> Local. The part that this rank, or another, would hold. A split has an entry for each dimension:
  !> "x,-" cuts the first of two by the axis x, and "x:3:7" cuts after the indices 3 and 7.
  interface meshard_box_of
    module procedure box_of32, box_of64
  end interface

contains

  function c_shape(shape)
    integer(c_int64_t), intent(in) :: shape(:)
    integer(c_int64_t) :: c_shape(size(shape))

    c_shape = shape(size(shape):1:-1)
  end function

  recursive function reversed(split) result(text)
    character(*), intent(in) :: split
    character(len(split)) :: text
    integer :: comma

    comma = index(split, ",")
    text = split
    if (comma > 0) text = reversed(split(comma + 1:)) // "," // split(:comma - 1)
  end function

  type(meshard_box) function box_from(part, status) result(bounds)
    type(c_box), intent(in) :: part
    integer(c_int), intent(in) :: status
    integer :: ndim

    ndim = 0
    if (status == meshard_ok) ndim = int(part%ndim)
    allocate(bounds%lower(ndim), bounds%upper(ndim))
    bounds%lower(:) = part%offset(ndim:1:-1) + 1
    bounds%upper(:) = part%offset(ndim:1:-1) + part%shape(ndim:1:-1)
  end function

  type(meshard_box) function box_of64(mesh, shape, split, rank, stat)
    type(meshard_mesh), intent(in) :: mesh
    integer(c_int64_t), intent(in) :: shape(:)
    character(*), intent(in) :: split
    integer, intent(in), optional :: rank
    integer, intent(out), optional :: stat
    type(c_box) :: part
    integer(c_int) :: status

    status = c_box_of(mesh%handle, c_shape(shape), size(shape, kind=c_size_t), &
      c_text(reversed(split)), or_else(rank, own_rank(mesh)), part)
    call report(status, stat)
    box_of64 = box_from(part, status)
  end function

  type(meshard_box) function box_of32(mesh, shape, split, rank, stat)
    type(meshard_mesh), intent(in) :: mesh
    integer(c_int32_t), intent(in) :: shape(:)
    character(*), intent(in) :: split
    integer, intent(in), optional :: rank
    integer, intent(out), optional :: stat

    box_of32 = box_of64(mesh, int(shape, c_int64_t), split, rank, stat)
  end function

  !> Collective. Zeroed storage of its own, on the context's device.
  subroutine create64(self, mesh, shape, dtype, split, stat)
    class(meshard_tensor), intent(out) :: self
    type(meshard_mesh), intent(in) :: mesh
    integer(c_int64_t), intent(in) :: shape(:)
    integer, intent(in) :: dtype
    character(*), intent(in) :: split
    integer, intent(out), optional :: stat

    self%shape = shape
    call report(c_tensor_create(mesh%handle, c_shape(shape), size(shape, kind=c_size_t), dtype, &
      c_text(reversed(split)), c_null_ptr, self%handle), stat)
  end subroutine

  subroutine create32(self, mesh, shape, dtype, split, stat)
    class(meshard_tensor), intent(out) :: self
    type(meshard_mesh), intent(in) :: mesh
    integer(c_int32_t), intent(in) :: shape(:)
    integer, intent(in) :: dtype
    character(*), intent(in) :: split
    integer, intent(out), optional :: stat

    call create64(self, mesh, int(shape, c_int64_t), dtype, split, stat)
  end subroutine

  !> Collective. `part` is the meshard_view of this rank's, which may be a section, as of an array
  !> with ghost cells. One with gaps along its first dimension needs `first`, its first element.
  subroutine wrap64(self, mesh, shape, split, part, first, device, stat)
    class(meshard_tensor), intent(out) :: self
    type(meshard_mesh), intent(in) :: mesh
    integer(c_int64_t), intent(in) :: shape(:)
    character(*), intent(in) :: split
    type(kept_array), intent(in) :: part
    type(*), intent(in), optional, target :: first
    integer, intent(in), optional :: device
    integer, intent(out), optional :: stat
    type(described) :: array
    integer(c_int64_t) :: extents(size(shape)), strides(size(shape))

    array = part%array
    if (array%rank /= size(shape)) then
      call refuse("a wrapped array needs as many dimensions as its tensor's shape", stat)
      return
    end if
    extents = array%extent(array%rank:1:-1)
    strides = array%stride_bytes(array%rank:1:-1)
    if (array%view%count == 0) then
      strides = 1
    else if (array%view%count /= product(extents) .or. any(strides < 0) .or. &
        any(mod(strides, array%element_bytes) /= 0)) then
      call refuse("a wrapped array must hold numbers, and its sections must run forwards", stat)
      return
    else
      strides = strides / array%element_bytes
      array%view%count = sum((extents - 1) * strides) + 1
    end if
    if (may_be_component(part)) then
      if (.not. present(first)) then
        call refuse("an array with gaps along its first dimension needs its first element too, " // &
          "as in meshard_view(cells%x), first=cells(1)%x", stat)
        return
      else if (.not. starts_near(part, c_loc(first))) then
        call refuse("first is not the first element of the wrapped array", stat)
        return
      end if
      array%view%data = c_loc(first)
    end if
    array%view%device = or_else(device, meshard_host)
    self%shape = shape
    call report(c_tensor_wrap(mesh%handle, c_shape(shape), size(shape, kind=c_size_t), &
      c_text(reversed(split)), array%view, extents, strides, c_null_ptr, self%handle), stat)
  end subroutine

  subroutine wrap32(self, mesh, shape, split, part, first, device, stat)
    class(meshard_tensor), intent(out) :: self
    type(meshard_mesh), intent(in) :: mesh
    integer(c_int32_t), intent(in) :: shape(:)
    character(*), intent(in) :: split
    type(kept_array), intent(in) :: part
    type(*), intent(in), optional, target :: first
    integer, intent(in), optional :: device
    integer, intent(out), optional :: stat

    call wrap64(self, mesh, int(shape, c_int64_t), split, part, first, device, stat)
  end subroutine

  subroutine destroy(self)
    class(meshard_tensor), intent(inout) :: self

    call c_tensor_destroy(self%handle)
    self%handle = c_null_ptr
  end subroutine

  type(meshard_box) function box(self, stat)
    class(meshard_tensor), intent(in) :: self
    integer, intent(out), optional :: stat
    type(c_box) :: part
    integer(c_int) :: status

    status = c_tensor_box(self%handle, part)
    call report(status, stat)
    box = box_from(part, status)
  end function

  !> The address of a contiguous part, for c_f_pointer.
  type(c_ptr) function local(self, stat)
    class(meshard_tensor), intent(in) :: self
    integer, intent(out), optional :: stat
    type(c_view) :: view

    call report(c_tensor_local(self%handle, view), stat)
    local = view%data
  end function

  subroutine fill_uniform(self, seed, low, high, stat)
    class(meshard_tensor), intent(in) :: self
    class(*), intent(in) :: seed
    real(c_double), intent(in) :: low, high
    integer, intent(out), optional :: stat

    call report(c_tensor_fill_uniform(self%handle, wide_number(seed), low, high), stat)
  end subroutine

  subroutine fill_normal(self, seed, mean, deviation, stat)
    class(meshard_tensor), intent(in) :: self
    class(*), intent(in) :: seed
    real(c_double), intent(in) :: mean, deviation
    integer, intent(out), optional :: stat

    call report(c_tensor_fill_normal(self%handle, wide_number(seed), mean, deviation), stat)
  end subroutine

  !> The library counts only elements, so it would take the transpose's shape too.
  logical function has_its_shape(self, whole, stat)
    class(meshard_tensor), intent(in) :: self
    type(dense_array), intent(in) :: whole
    integer, intent(out), optional :: stat
    character(800) :: message

    has_its_shape = .true.
    if (.not. allocated(self%shape) .or. whole%array%rank < 2) return
    associate (extents => whole%array%extent(:whole%array%rank))
      if (product(extents) /= product(self%shape) .or. product(extents) == 0) return
      has_its_shape = size(extents) == size(self%shape)
      if (has_its_shape) has_its_shape = all(extents == self%shape)
      if (has_its_shape) return
      write (message, '("the array has the shape", *(1x, i0))') extents
      write (message(len_trim(message) + 1:), '(", but the tensor", *(1x, i0))') self%shape
    end associate
    call refuse(trim(message), stat)
  end function

  !> `whole` is a list or has the tensor's shape, and lies on the host.
  !> Only the root's counts, but for all_gather.
  subroutine scatter(self, whole, root, stat)
    class(meshard_tensor), intent(in) :: self
    type(*), dimension(..), intent(in), target :: whole
    integer, intent(in) :: root
    integer, intent(out), optional :: stat
    type(dense_array) :: given

    call given%take(whole)
    if (.not. has_its_shape(self, given, stat)) return
    call report(c_tensor_scatter(self%handle, given%view, root), stat)
  end subroutine

  subroutine gather(self, whole, root, stat)
    class(meshard_tensor), intent(in) :: self
    type(*), dimension(..), intent(inout), target :: whole
    integer, intent(in) :: root
    integer, intent(out), optional :: stat
    type(dense_array) :: filled

    call filled%take(whole)
    if (.not. has_its_shape(self, filled, stat)) return
    call report(c_tensor_gather(self%handle, filled%view, root), stat)
    call filled%write_back()
  end subroutine

  subroutine all_gather(self, whole, stat)
    class(meshard_tensor), intent(in) :: self
    type(*), dimension(..), intent(inout), target :: whole
    integer, intent(out), optional :: stat
    type(dense_array) :: filled

    call filled%take(whole)
    if (.not. has_its_shape(self, filled, stat)) return
    call report(c_tensor_all_gather(self%handle, filled%view), stat)
    call filled%write_back()
  end subroutine

  !> Collective over both meshes. Takes the value of a tensor of any layout.
  subroutine copy_from(self, source, stat)
    class(meshard_tensor), intent(in) :: self
    type(meshard_tensor), intent(in) :: source
    integer, intent(out), optional :: stat

    call report(c_tensor_copy(source%handle, self%handle), stat)
  end subroutine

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
