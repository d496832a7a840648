!> Sharded tensors, with the contracts of meshard/dist_tensor.hpp.
!>
!> Shapes, splits and bounds are in Fortran's order of dimensions, and indices count from 1. C, C++,
!> checkpoints and the library's messages have the same memory with the dimensions reversed.
module meshard_tensors
  use meshard_arguments
  use meshard_ghosts
  use meshard_meshes
  use meshard_statistics
  use meshard_views
  implicit none
  private
  public :: meshard_box_of, meshard_choose_grid, meshard_statistic

  !> A rank's part: whole(lower(1):upper(1), lower(2):upper(2), ...).
  type, public :: meshard_box
    integer(c_int64_t), allocatable :: lower(:), upper(:)
  end type

  type, public :: meshard_tensor
    type(c_ptr) :: handle = c_null_ptr
    ! Not allocatable, so that [u, v] allocates nothing.
    integer(c_int64_t), private :: shape(c_max_dims) = 0
    integer, private :: ndim = 0
  contains
    procedure, private :: create32, create64, wrap32, wrap64, owner_of32, owner_of64
    generic :: create => create32, create64
    generic :: wrap => wrap32, wrap64
    generic :: owner_of => owner_of32, owner_of64
    procedure :: destroy, box, local, local_with_ghosts, fill_uniform, fill_normal
    procedure :: fill_ghosts, add_ghosts
    procedure :: sum => sum_of, mean, dot, norm, max_norm, min => min_of, max => max_of
    procedure :: scatter, gather, all_gather, copy_from
  end type

  !> Local. The part that this rank, or another, would hold. A split has an entry for each
  !> dimension: "x,-" cuts the first of two by the axis x, "x:3:7" cuts after the indices 3 and 7,
  !> and "x:balanced" cuts into lengths that differ by at most 1.
  interface meshard_box_of
    module procedure box_of32, box_of64
  end interface

  !> Local. The size of an axis for each dimension, so that all multiply to `ranks` and cut the
  !> least surface. It keeps the entries of `fixed` that are not meshard_rest.
  interface meshard_choose_grid
    module procedure choose_grid32, choose_grid64
  end interface

  interface meshard_statistic
    module procedure statistic_of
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

  function choose_grid64(shape, ranks, fixed, stat) result(sizes)
    integer(c_int64_t), intent(in) :: shape(:)
    integer, intent(in) :: ranks
    integer, intent(in), optional :: fixed(:)
    integer, intent(out), optional :: stat
    integer :: sizes(size(shape))
    integer(c_int) :: chosen(size(shape))

    chosen = meshard_rest
    sizes = meshard_rest
    if (present(fixed)) then
      if (size(fixed) /= size(shape)) then
        call refuse("fixed needs one entry for each dimension of the shape", stat)
        return
      end if
      chosen = fixed(size(shape):1:-1)
    end if
    call report(c_choose_grid(c_shape(shape), size(shape, kind=c_size_t), ranks, chosen), stat)
    sizes = chosen(size(shape):1:-1)
  end function

  function choose_grid32(shape, ranks, fixed, stat) result(sizes)
    integer(c_int32_t), intent(in) :: shape(:)
    integer, intent(in) :: ranks
    integer, intent(in), optional :: fixed(:)
    integer, intent(out), optional :: stat
    integer :: sizes(size(shape))

    sizes = choose_grid64(int(shape, c_int64_t), ranks, fixed, stat)
  end function

  !> Collective. Zeroed storage of its own, on the context's device.
  subroutine create64(self, mesh, shape, dtype, split, stat, ghosts, periodic, corners)
    class(meshard_tensor), intent(out) :: self
    type(meshard_mesh), intent(in) :: mesh
    integer(c_int64_t), intent(in) :: shape(:)
    integer, intent(in) :: dtype
    character(*), intent(in) :: split
    integer, intent(out), optional :: stat
    integer, intent(in), optional :: ghosts(:)
    logical, intent(in), optional :: periodic(:), corners
    type(ghost_options), target :: cells

    if (.not. cells%take(size(shape), ghosts, periodic, corners, stat)) return
    call keep_shape(self, shape)
    call report(c_tensor_create(mesh%handle, c_shape(shape), size(shape, kind=c_size_t), dtype, &
      c_text(reversed(split)), cells%options, self%handle), stat)
  end subroutine

  subroutine create32(self, mesh, shape, dtype, split, stat, ghosts, periodic, corners)
    class(meshard_tensor), intent(out) :: self
    type(meshard_mesh), intent(in) :: mesh
    integer(c_int32_t), intent(in) :: shape(:)
    integer, intent(in) :: dtype
    character(*), intent(in) :: split
    integer, intent(out), optional :: stat
    integer, intent(in), optional :: ghosts(:)
    logical, intent(in), optional :: periodic(:), corners

    call create64(self, mesh, int(shape, c_int64_t), dtype, split, stat, ghosts, periodic, corners)
  end subroutine

  !> Collective. `part` is the meshard_view of this rank's, with its ghost cells if `ghosts` gives
  !> their widths. It may be a section. One with gaps along its first dimension needs `first`, its
  !> first element.
  subroutine wrap64(self, mesh, shape, split, part, first, device, stat, ghosts, periodic, corners)
    class(meshard_tensor), intent(out) :: self
    type(meshard_mesh), intent(in) :: mesh
    integer(c_int64_t), intent(in) :: shape(:)
    character(*), intent(in) :: split
    type(kept_array), intent(in) :: part
    type(*), intent(in), optional, target :: first
    integer, intent(in), optional :: device
    integer, intent(out), optional :: stat
    integer, intent(in), optional :: ghosts(:)
    logical, intent(in), optional :: periodic(:), corners
    type(ghost_options), target :: cells
    type(described) :: array
    integer(c_int64_t) :: extents(size(shape)), strides(size(shape))
    integer(c_int) :: status

    if (.not. cells%take(size(shape), ghosts, periodic, corners, stat)) return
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
        call refuse("an array with gaps along its first dimension needs its first element " // &
          "too, as in meshard_view(cells%x), first=cells(1)%x", stat)
        return
      else if (.not. starts_near(part, c_loc(first))) then
        call refuse("first is not the first element of the wrapped array", stat)
        return
      end if
      array%view%data = c_loc(first)
    end if
    array%view%device = or_else(device, meshard_host)
    call keep_shape(self, shape)
    ! A rank without cells may leave the ghost cells of its empty dimension out too.
    extents = max(extents - (2 * cells%width), 0_c_int64_t)
    status = c_tensor_wrap(mesh%handle, c_shape(shape), size(shape, kind=c_size_t), &
      c_text(reversed(split)), array%view, extents, strides, cells%options, self%handle)
    call cells%report_wrap(status, stat)
  end subroutine

  subroutine wrap32(self, mesh, shape, split, part, first, device, stat, ghosts, periodic, corners)
    class(meshard_tensor), intent(out) :: self
    type(meshard_mesh), intent(in) :: mesh
    integer(c_int32_t), intent(in) :: shape(:)
    character(*), intent(in) :: split
    type(kept_array), intent(in) :: part
    type(*), intent(in), optional, target :: first
    integer, intent(in), optional :: device
    integer, intent(out), optional :: stat
    integer, intent(in), optional :: ghosts(:)
    logical, intent(in), optional :: periodic(:), corners

    call wrap64(self, mesh, int(shape, c_int64_t), split, part, first, device, stat, ghosts, &
      periodic, corners)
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

  !> The address of the first ghost cell of a tensor's own storage, which is contiguous. A part
  !> without cells has no ghost cells either, and so no storage.
  type(c_ptr) function local_with_ghosts(self, stat)
    class(meshard_tensor), intent(in) :: self
    integer, intent(out), optional :: stat
    type(c_view) :: view
    integer(c_int64_t) :: strides(c_max_dims)

    call report(c_tensor_storage(self%handle, view, strides), stat)
    local_with_ghosts = view%data
  end function

  !> Local. The rank that holds an element. Outside a dimension that is not periodic, it is
  !> meshard_nobody.
  integer function owner_of64(self, index, stat) result(owner)
    class(meshard_tensor), intent(in) :: self
    integer(c_int64_t), intent(in) :: index(:)
    integer, intent(out), optional :: stat
    integer(c_int64_t) :: from_zero(c_max_dims)

    owner = -1
    if (size(index) /= self%ndim) then
      call refuse("an index needs one entry for each of the tensor's dimensions", stat)
      return
    end if
    from_zero(:size(index)) = index(size(index):1:-1) - 1
    call report(c_tensor_owner_of(self%handle, from_zero, owner), stat)
  end function

  integer function owner_of32(self, index, stat) result(owner)
    class(meshard_tensor), intent(in) :: self
    integer(c_int32_t), intent(in) :: index(:)
    integer, intent(out), optional :: stat
    ! Of a fixed size, because particle codes ask once for each particle, and gfortran would
    ! allocate a temporary. One entry more than fits lets owner_of64 refuse a longer index.
    integer(c_int64_t) :: wide(c_max_dims + 1)
    integer :: ndim

    ndim = min(size(index), size(wide))
    wide(:ndim) = index(:ndim)
    owner = owner_of64(self, wide(:ndim), stat)
  end function

  !> The library refuses more dimensions than fit.
  subroutine keep_shape(tensor, shape)
    class(meshard_tensor), intent(inout) :: tensor
    integer(c_int64_t), intent(in) :: shape(:)

    tensor%ndim = min(size(shape), c_max_dims)
    tensor%shape(:tensor%ndim) = shape(:tensor%ndim)
  end subroutine

  subroutine fill_ghosts(self, stat)
    class(meshard_tensor), intent(in) :: self
    integer, intent(out), optional :: stat

    call report(c_tensor_fill_ghosts(self%handle), stat)
  end subroutine

  subroutine add_ghosts(self, stat)
    class(meshard_tensor), intent(in) :: self
    integer, intent(out), optional :: stat

    call report(c_tensor_add_ghosts(self%handle), stat)
  end subroutine

  !> `other` is for a dot product.
  type(meshard_statistic) function statistic_of(kind, tensor, other) result(wanted)
    integer, intent(in) :: kind
    class(meshard_tensor), intent(in) :: tensor
    type(meshard_tensor), intent(in), optional :: other

    wanted%of = c_statistic(kind, tensor%handle)
    wanted%ndim = tensor%ndim
    if (present(other)) wanted%of%other = other%handle
  end function

  real(c_double) function sum_of(self, stat)
    class(meshard_tensor), intent(in) :: self
    integer, intent(out), optional :: stat

    sum_of = real_value(statistic_of(meshard_statistic_sum, self), stat=stat)
  end function

  real(c_double) function mean(self, stat)
    class(meshard_tensor), intent(in) :: self
    integer, intent(out), optional :: stat

    mean = real_value(statistic_of(meshard_statistic_mean, self), stat=stat)
  end function

  real(c_double) function dot(self, other, stat)
    class(meshard_tensor), intent(in) :: self
    type(meshard_tensor), intent(in) :: other
    integer, intent(out), optional :: stat

    dot = real_value(statistic_of(meshard_statistic_dot, self, other), stat=stat)
  end function

  real(c_double) function norm(self, stat)
    class(meshard_tensor), intent(in) :: self
    integer, intent(out), optional :: stat

    norm = real_value(statistic_of(meshard_statistic_norm, self), stat=stat)
  end function

  real(c_double) function max_norm(self, place, stat)
    class(meshard_tensor), intent(in) :: self
    integer, intent(out), optional :: place(:)
    integer, intent(out), optional :: stat

    max_norm = real_value(statistic_of(meshard_statistic_max_norm, self), place, stat)
  end function

  real(c_double) function min_of(self, place, stat)
    class(meshard_tensor), intent(in) :: self
    integer, intent(out), optional :: place(:)
    integer, intent(out), optional :: stat

    min_of = real_value(statistic_of(meshard_statistic_min, self), place, stat)
  end function

  real(c_double) function max_of(self, place, stat)
    class(meshard_tensor), intent(in) :: self
    integer, intent(out), optional :: place(:)
    integer, intent(out), optional :: stat

    max_of = real_value(statistic_of(meshard_statistic_max, self), place, stat)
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
    if (.not. c_associated(self%handle) .or. whole%array%rank < 2) return
    associate (extents => whole%array%extent(:whole%array%rank), shape => self%shape(:self%ndim))
      if (product(extents) /= product(shape) .or. product(extents) == 0) return
      has_its_shape = size(extents) == size(shape)
      if (has_its_shape) has_its_shape = all(extents == shape)
      if (has_its_shape) return
      write (message, '("the array has the shape", *(1x, i0))') extents
      write (message(len_trim(message) + 1:), '(", but the tensor", *(1x, i0))') shape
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
end module
