!> A tensor's ghost cells, as the C API takes them.
module meshard_ghosts
  use meshard_arguments
  implicit none
  private

  !> It points into itself, so it needs the TARGET attribute.
  type, public :: ghost_options
    type(c_tensor_options) :: options
    integer(c_int64_t), allocatable :: width(:)  !< In C's order of dimensions.
    integer(c_int), allocatable, private :: periodic(:)
  contains
    procedure :: take => take_lists, report_wrap
  end type

contains

  !> A list has an entry for each of `ndim` dimensions, or one for all.
  logical function take_lists(this, ndim, ghosts, periodic, corners, stat)
    class(ghost_options), intent(out), target :: this
    integer, intent(in) :: ndim
    integer, intent(in), optional :: ghosts(:)
    logical, intent(in), optional :: periodic(:), corners
    integer, intent(out), optional :: stat
    integer :: dim

    take_lists = .false.
    this%options%struct_size = c_sizeof(this%options)
    this%options%corners = flag_of(corners)
    this%width = [(0, dim=1, ndim)]
    if (present(ghosts)) then
      if (.not. fits(size(ghosts), "ghost widths")) return
      this%width = [(ghosts(min(dim, size(ghosts))), dim=ndim, 1, -1)]
      if (ndim > 0) this%options%ghost_width = c_loc(this%width)
    end if
    if (present(periodic)) then
      if (.not. fits(size(periodic), "periodic flags")) return
      this%periodic = [(flag_of(periodic(min(dim, size(periodic)))), dim=ndim, 1, -1)]
      if (ndim > 0) this%options%periodic = c_loc(this%periodic)
    end if
    take_lists = .true.
  contains
    logical function fits(entries, what)
      integer, intent(in) :: entries
      character(*), intent(in) :: what
      character(120) :: message

      fits = entries == 1 .or. entries == ndim
      if (fits) return
      write (message, '("there are ", i0, 1x, a, ", but the tensor has ", i0, a)') entries, what, &
        ndim, " dimensions; give one for each, or one for all"
      call refuse(trim(message), stat)
    end function
  end function

  !> The library sees a wrapped array's shape less its ghost cells, so its refusal alone would show
  !> a shape that the program never gave, and not the widths that are the likely mistake.
  subroutine report_wrap(this, status, stat)
    class(ghost_options), intent(in) :: this
    integer(c_int), intent(in) :: status
    integer, intent(out), optional :: stat
    character(200) :: widths

    if (status /= meshard_error_invalid_argument .or. all(this%width <= 0)) then
      call report(status, stat)
      return
    end if
    write (widths, '(*(i0, :, ", "))') this%width(size(this%width):1:-1)
    call refuse(meshard_text(c_last_error()) // "; with ghosts=[" // trim(widths) // &
      "], the array must hold its part and that many ghost cells on each side", stat)
  end subroutine
end module
