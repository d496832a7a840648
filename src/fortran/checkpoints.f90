!> Checkpoints, with the contracts of meshard/save.hpp and meshard/load.hpp.
module meshard_checkpoints
  use meshard_arguments
  use meshard_groups
  use meshard_tensors
  use meshard_views
  implicit none
  private
  public :: meshard_newest_step, meshard_list_tensors, meshard_find_tensor

  !> What a checkpoint holds, in sections. Adding is local; saving and loading are collective.
  type, public :: meshard_state
    type(c_ptr) :: handle = c_null_ptr
  contains
    procedure :: create, destroy, add, add_value, add_rows, wait
    procedure :: save => save_state, load => load_state, save_step, load_step, resume
  end type

  !> A stored tensor. Its shape is in Fortran's order, so the number of rows comes last.
  type, public :: meshard_tensor_info
    character(:), allocatable :: section, name, dtype_name
    integer(c_int64_t), allocatable :: shape(:)
    integer :: dtype = 0 !< 0 if it cannot be loaded.
    logical :: is_alias = .false.
    !> This rank's share, if all ranks of the group load it through add_rows.
    integer(c_int64_t) :: local_rows = 0
  end type

  type, bind(c) :: c_tensor_info
    type(c_ptr) :: section, name, shape
    integer(c_size_t) :: ndim
    type(c_ptr) :: dtype_name
    integer(c_int) :: dtype, is_alias
    integer(c_int64_t) :: local_rows
  end type

  interface
    integer(c_int) function c_state_add_row_buffer(state, section, name, storage, row_shape, &
        row_ndim, count) bind(c, name="meshard_state_add_row_buffer")
      import
      type(c_ptr), value :: state
      character(kind=c_char), intent(in) :: section(*), name(*)
      type(c_view), value :: storage, count
      integer(c_int64_t), intent(in) :: row_shape(*)
      integer(c_size_t), value :: row_ndim
    end function
    integer(c_int) function c_listing_create(group, path, listing) &
        bind(c, name="meshard_listing_create")
      import
      type(c_ptr), value :: group
      character(kind=c_char), intent(in) :: path(*)
      type(c_ptr), intent(inout) :: listing
    end function
    integer(c_int) function c_series_list(group, folder, step, listing) &
        bind(c, name="meshard_series_list")
      import
      type(c_ptr), value :: group
      character(kind=c_char), intent(in) :: folder(*)
      integer(c_int64_t), value :: step
      type(c_ptr), intent(inout) :: listing
    end function
    subroutine c_listing_destroy(listing) bind(c, name="meshard_listing_destroy")
      import
      type(c_ptr), value :: listing
    end subroutine
    integer(c_size_t) function c_listing_count(listing) bind(c, name="meshard_listing_count")
      import
      type(c_ptr), value :: listing
    end function
    type(c_ptr) function c_listing_at(listing, index) bind(c, name="meshard_listing_at")
      import
      type(c_ptr), value :: listing
      integer(c_size_t), value :: index
    end function
  end interface

contains

  type(c_save_options) function save_options(background, first_replica) result(options)
    logical, intent(in), optional :: background, first_replica

    options%struct_size = c_sizeof(options)
    if (present(background)) options%background = merge(1, 0, background)
    if (present(first_replica)) options%first_replica = merge(1, 0, first_replica)
  end function

  type(c_load_options) function load_options(strict, verify_first) result(options)
    logical, intent(in), optional :: strict, verify_first

    options%struct_size = c_sizeof(options)
    if (present(strict)) options%strict = merge(1, 0, strict)
    if (present(verify_first)) options%verify_first = merge(1, 0, verify_first)
  end function

  !> `group` holds the ranks that save and load together.
  subroutine create(self, group, stat)
    class(meshard_state), intent(out) :: self
    type(meshard_group), intent(in) :: group
    integer, intent(out), optional :: stat

    call report(c_state_create(group%handle, self%handle), stat)
  end subroutine

  subroutine destroy(self)
    class(meshard_state), intent(inout) :: self

    call c_state_destroy(self%handle)
    self%handle = c_null_ptr
  end subroutine

  subroutine add(self, section, name, tensor, stat)
    class(meshard_state), intent(in) :: self
    character(*), intent(in) :: section, name
    type(meshard_tensor), intent(in) :: tensor
    integer, intent(out), optional :: stat

    call report(c_state_add_tensor(self%handle, c_text(section), c_text(name), tensor%handle), stat)
  end subroutine

  !> The meshard_view of a number or a short array that is the same on all ranks.
  subroutine add_value(self, section, name, value, stat)
    class(meshard_state), intent(in) :: self
    character(*), intent(in) :: section, name
    type(kept_array), intent(in) :: value
    integer, intent(out), optional :: stat
    type(described) :: array

    array = value%array
    if (array%is_allocated == 0) then
      call refuse('the value "' // trim(name) // '" is not allocated', stat)
    else if (has_gaps(value)) then
      call refuse('the value "' // trim(name) // '" is a section with gaps; wrap it in a tensor', &
        stat)
    else if (array%rank == 0 .and. array%view%count == 1) then
      call report(c_state_add_value(self%handle, c_text(section), c_text(name), array%view%data, &
        array%view%dtype), stat)
    else
      call report(c_state_add_values(self%handle, c_text(section), c_text(name), array%view), stat)
    end if
  end subroutine

  !> Takes the meshard_view of an array such as particles(6, capacity), and that of the integer that
  !> says how many of them this rank has: particles(:, :count). A save reads the count, and a load
  !> sets it. After you reallocate the array, add it again under the same name.
  subroutine add_rows(self, section, name, rows, count, device, stat)
    class(meshard_state), intent(in) :: self
    character(*), intent(in) :: section, name
    type(kept_array), intent(in) :: rows, count
    integer, intent(in), optional :: device
    integer, intent(out), optional :: stat
    type(described) :: array
    integer(c_int64_t), allocatable :: row_shape(:)

    array = rows%array
    array%view%device = or_else(device, meshard_host)
    if (array%is_allocated == 0) then
      call refuse('the rows "' // trim(name) // '" are not allocated', stat)
    else if (array%rank == 0 .or. has_gaps(rows)) then
      call refuse('the rows "' // trim(name) // '" must be an array without gaps', stat)
    else if (count%array%is_logical /= 0) then
      call refuse('the count of "' // trim(name) // '" must be an integer', stat)
    else
      if (array%view%dtype == meshard_bytes) array%is_text = 1
      allocate(row_shape(array%rank - 1 + array%is_text))
      row_shape(:array%rank - 1) = array%extent(array%rank - 1:1:-1)
      ! The letters of a text, or the bytes of a derived type, are one more dimension.
      row_shape(array%rank:) = array%element_bytes
      call report(c_state_add_row_buffer(self%handle, c_text(section), c_text(name), array%view, &
        row_shape, size(row_shape, kind=c_size_t), count%array%view), stat)
    end if
  end subroutine

  !> In the background, it returns once the state is copied. Replicas that differ are an error,
  !> unless `first_replica` asks for the first one alone.
  subroutine save_state(self, path, background, stat, first_replica)
    class(meshard_state), intent(in) :: self
    character(*), intent(in) :: path
    logical, intent(in), optional :: background, first_replica
    integer, intent(out), optional :: stat

    call report(c_save(self%handle, c_text(path), save_options(background, first_replica)), stat)
  end subroutine

  !> Returns once a save in the background is committed.
  subroutine wait(self, stat)
    class(meshard_state), intent(in) :: self
    integer, intent(out), optional :: stat

    call report(c_state_wait(self%handle), stat)
  end subroutine

  subroutine load_state(self, path, strict, verify_first, stat)
    class(meshard_state), intent(in) :: self
    character(*), intent(in) :: path
    logical, intent(in), optional :: strict, verify_first
    integer, intent(out), optional :: stat

    call report(c_load(self%handle, c_text(path), load_options(strict, verify_first)), stat)
  end subroutine

  !> Into folder/step-N. It sets later steps aside, and deletes all but `keep`; by default none.
  subroutine save_step(self, folder, step, keep, background, stat, first_replica)
    class(meshard_state), intent(in) :: self
    character(*), intent(in) :: folder
    class(*), intent(in) :: step
    integer, intent(in), optional :: keep
    logical, intent(in), optional :: background, first_replica
    integer, intent(out), optional :: stat

    call report(c_series_save(self%handle, c_text(folder), wide_number(step), or_else(keep, 0), &
      save_options(background, first_replica)), stat)
  end subroutine

  subroutine load_step(self, folder, step, strict, verify_first, stat)
    class(meshard_state), intent(in) :: self
    character(*), intent(in) :: folder
    class(*), intent(in) :: step
    logical, intent(in), optional :: strict, verify_first
    integer, intent(out), optional :: stat

    call report(c_series_load(self%handle, c_text(folder), wide_number(step), &
      load_options(strict, verify_first)), stat)
  end subroutine

  !> Loads the highest sound step in the folder. `step` is its number, or -1 if there are no steps.
  subroutine resume(self, folder, step, strict, verify_first, stat)
    class(meshard_state), intent(in) :: self
    character(*), intent(in) :: folder
    integer(c_int64_t), intent(out) :: step
    logical, intent(in), optional :: strict, verify_first
    integer, intent(out), optional :: stat

    call report(c_series_resume(self%handle, c_text(folder), load_options(strict, verify_first), &
      step), stat)
  end subroutine

  !> Collective. The step that `resume` would try first, or -1.
  integer(c_int64_t) function meshard_newest_step(group, folder, stat) result(step)
    type(meshard_group), intent(in) :: group
    character(*), intent(in) :: folder
    integer, intent(out), optional :: stat

    call report(c_series_newest(group%handle, c_text(folder), step), stat)
  end function

  subroutine copy_info(address, info)
    type(c_ptr), intent(in) :: address
    type(meshard_tensor_info), intent(out) :: info
    type(c_tensor_info), pointer :: given
    integer(c_int64_t), pointer :: sizes(:)

    call c_f_pointer(address, given)
    info%section = meshard_text(given%section)
    info%name = meshard_text(given%name)
    info%dtype_name = meshard_text(given%dtype_name)
    info%dtype = given%dtype
    info%is_alias = given%is_alias /= 0
    info%local_rows = given%local_rows
    allocate(info%shape(given%ndim))
    if (given%ndim == 0) return
    call c_f_pointer(given%shape, sizes, [given%ndim])
    info%shape(:) = sizes(given%ndim:1:-1)
  end subroutine

  !> What a path holds, or with `step` that step of a series. With `group` it is collective, and
  !> only rank 0 opens files. After a failure, `tensors` is empty.
  subroutine meshard_list_tensors(path, tensors, group, step, stat)
    character(*), intent(in) :: path
    type(meshard_tensor_info), allocatable, intent(out) :: tensors(:)
    type(meshard_group), intent(in), optional :: group
    class(*), intent(in), optional :: step
    integer, intent(out), optional :: stat
    type(c_ptr) :: ranks, listing
    integer(c_int) :: status
    integer(c_size_t) :: number

    allocate(tensors(0))
    ranks = c_null_ptr
    listing = c_null_ptr
    if (present(group)) then
      ranks = group%handle
      ! To C, no handle would mean a local call.
      if (.not. c_associated(ranks)) then
        call refuse("the group of meshard_list_tensors has not been made", stat)
        return
      end if
    end if
    if (present(step)) then
      status = c_series_list(ranks, c_text(path), wide_number(step), listing)
    else
      status = c_listing_create(ranks, c_text(path), listing)
    end if
    call report(status, stat)
    if (status /= meshard_ok) return
    deallocate(tensors)
    allocate(tensors(c_listing_count(listing)))
    do number = 1, size(tensors, kind=c_size_t)
      call copy_info(c_listing_at(listing, number - 1), tensors(number))
    end do
    call c_listing_destroy(listing)
  end subroutine

  !> The index of a name in a listing, or 0.
  pure integer function meshard_find_tensor(tensors, section, name) result(number)
    type(meshard_tensor_info), intent(in) :: tensors(:)
    character(*), intent(in) :: section, name

    do number = 1, size(tensors)
      if (tensors(number)%section == section .and. tensors(number)%name == name) return
    end do
    number = 0
  end function
end module
