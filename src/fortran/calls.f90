!> The views, lists and options of one collective or message, as the C API takes them.
module meshard_calls
  use meshard_arguments
  use meshard_c_async_api
  use meshard_group_base
  use meshard_reductions
  use meshard_streams
  implicit none
  private
  public :: give_back_counts, is_list_for

  !> For a receive or a probe on the host: any other rank of the group, and any tag.
  integer, parameter, public :: meshard_any_source = -2147483647, meshard_any_tag = -2147483646

  !> A message that was received, or that is waiting.
  type, public, bind(c) :: meshard_message_info
    integer(c_int) :: source = 0, tag = 0
    integer(c_size_t) :: count = 0
    integer(c_int) :: dtype = 0, reserved = 0
  end type

  type :: number_list
    integer(c_int64_t), allocatable :: values(:)
  end type

  !> It points into itself, so it needs the TARGET attribute. Once an argument is refused,
  !> `is_valid` is false, and the later steps do nothing.
  type, public :: group_call
    type(c_call_options) :: options
    type(c_view) :: input, output
    type(c_ptr) :: input_counts = c_null_ptr, output_counts = c_null_ptr
    integer(c_int) :: op = 0
    logical :: is_valid = .true.
    real(c_double), private :: factor = 1
    type(number_list), private :: lists(4)
    integer, private :: lists_used = 0
  contains
    procedure :: start, reduce, slice_input, slice_output, count_records
  end type

contains

  subroutine start(this, input, output, device, stream, send_tag, recv_tag)
    class(group_call), intent(inout) :: this
    type(c_view), intent(in), optional :: input, output
    integer, intent(in), optional :: device, send_tag, recv_tag
    type(meshard_stream), intent(in), optional :: stream

    if (present(input)) this%input = input
    if (present(output)) this%output = output
    this%input%device = or_else(device, meshard_host)
    this%output%device = this%input%device
    this%options = options_after(stream)
    this%options%send_tag = or_else(send_tag, 0)
    this%options%recv_tag = or_else(recv_tag, 0)
  end subroutine

  subroutine reduce(this, input, op, factor, stat)
    class(group_call), intent(inout), target :: this
    type(described), intent(in) :: input
    type(meshard_op), intent(in), optional :: op
    real(c_double), intent(in), optional :: factor
    integer, intent(out), optional :: stat

    this%is_valid = is_reducible(input, op, stat)
    this%op = code_for(input, op)
    this%options%custom = custom_of(op)
    if (present(factor)) then
      this%factor = factor
      this%options%factor = c_loc(this%factor)
    end if
    if (.not. (this%is_valid .and. located_dtype(op) /= 0)) return
    call see_locations(this%input)
    call see_locations(this%output)
  contains
    subroutine see_locations(view)
      type(c_view), intent(inout) :: view

      if (view%dtype /= meshard_bytes) return
      view%dtype = located_dtype(op)
      view%count = view%count / input%element_bytes
    end subroutine
  end subroutine

  !> Counts are in records of `record_size` elements of the array, which may be of a derived type.
  subroutine count_records(this, array, record_size, stat)
    class(group_call), intent(inout) :: this
    type(described), intent(in) :: array
    integer, intent(in), optional :: record_size
    integer, intent(inout), optional :: stat
    character(100) :: message

    if (.not. this%is_valid) return
    this%options%record_size = or_else(record_size, 1)
    ! C takes 0 for its default, which for a derived type would count single bytes.
    if (this%options%record_size < 1) then
      write (message, '("record_size is ", i0, ", but must be 1 or more")') record_size
      call refuse(trim(message), stat)
      this%is_valid = .false.
      return
    end if
    if (array%view%dtype /= meshard_bytes) return
    if (any([this%input%dtype, this%output%dtype] == meshard_bytes)) then
      this%options%record_size = this%options%record_size * array%element_bytes
    end if
  end subroutine

  subroutine slice_input(this, group, counts, displacements, stat)
    class(group_call), intent(inout), target :: this
    class(group_base), intent(in) :: group
    type(*), dimension(..), intent(in), target :: counts
    type(*), dimension(..), intent(in), target, optional :: displacements
    integer, intent(inout), optional :: stat

    this%input_counts = listed(this, group, counts, "counts", stat)
    if (.not. present(displacements)) return
    this%options%input_displacements = listed(this, group, displacements, "displacements", stat)
  end subroutine

  subroutine slice_output(this, group, counts, displacements, stat)
    class(group_call), intent(inout), target :: this
    class(group_base), intent(in) :: group
    type(*), dimension(..), intent(in), target :: counts
    type(*), dimension(..), intent(in), target, optional :: displacements
    integer, intent(inout), optional :: stat

    this%output_counts = listed(this, group, counts, "counts", stat)
    if (.not. present(displacements)) return
    this%options%output_displacements = listed(this, group, displacements, "displacements", stat)
  end subroutine

  !> Whether it has an integer for each rank.
  logical function is_list_for(group, list, what, stat)
    class(group_base), intent(in) :: group
    type(dense_array), intent(in) :: list
    character(*), intent(in) :: what
    integer, intent(inout), optional :: stat
    character(100) :: message

    is_list_for = .false.
    if (all(list%view%dtype /= [meshard_i32, meshard_i64]) .or. list%array%is_logical /= 0) then
      call refuse("the " // what // " must be integers of 32 or 64 bits", stat)
    else if (list%view%count /= group%size()) then
      write (message, '("a list has ", i0, 1x, a, ", but the group has ", i0, " ranks")') &
        list%view%count, what, group%size()
      call refuse(trim(message), stat)
    else
      is_list_for = .true.
    end if
  end function

  !> The address of a copy in 64 bits, which lives as long as the call.
  type(c_ptr) function listed(this, group, numbers, what, stat)
    class(group_call), intent(inout), target :: this
    class(group_base), intent(in) :: group
    type(*), dimension(..), intent(in), target :: numbers
    character(*), intent(in) :: what
    integer, intent(inout), optional :: stat
    type(dense_array) :: list
    integer(c_int32_t), pointer :: narrow(:)
    integer(c_int64_t), pointer :: wide(:)

    listed = c_null_ptr
    if (.not. this%is_valid) return
    call list%take(numbers)
    this%is_valid = is_list_for(group, list, what, stat)
    if (.not. this%is_valid) return
    this%lists_used = this%lists_used + 1
    call c_f_pointer(list%view%data, narrow, [list%view%count])
    call c_f_pointer(list%view%data, wide, [list%view%count])
    if (list%view%dtype == meshard_i32) then
      this%lists(this%lists_used)%values = narrow
    else
      this%lists(this%lists_used)%values = wide
    end if
    listed = c_loc(this%lists(this%lists_used)%values)
  end function

  !> Writes counts into a list of either width.
  subroutine give_back_counts(counts, list, stat)
    integer(c_int64_t), intent(in) :: counts(:)
    type(dense_array), intent(inout) :: list
    integer, intent(inout), optional :: stat
    integer(c_int32_t), pointer :: narrow(:)
    integer(c_int64_t), pointer :: wide(:)

    call c_f_pointer(list%view%data, narrow, [size(counts)])
    call c_f_pointer(list%view%data, wide, [size(counts)])
    if (list%view%dtype == meshard_i64) then
      wide = counts
    else if (all(counts <= huge(narrow))) then
      narrow = int(counts, c_int32_t)
    else
      call refuse("a count that has arrived needs more than 32 bits; use integers of 64", stat)
    end if
    call list%write_back()
  end subroutine
end module
