!> Checkpoints, with the contracts of meshard/save.hpp and meshard/load.hpp.
module meshard_checkpoints
  use meshard_arguments
  use meshard_groups
  use meshard_tensors
  use meshard_views
  implicit none
  private
  public :: meshard_newest_step

  !> What a checkpoint holds, in sections. Adding is local; saving and loading are collective.
  type, public :: meshard_state
    type(c_ptr) :: handle = c_null_ptr
  contains
    procedure :: create, destroy, add, add_value, wait
    procedure :: save => save_state, load => load_state, save_step, load_step, resume
  end type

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
end module
