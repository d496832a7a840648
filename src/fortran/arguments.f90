!> Fortran's arrays, strings and `stat` arguments, as the C API takes and gives them.
module meshard_arguments
  use meshard_c_api
  implicit none

  integer, parameter :: meshard_ok = 0, meshard_error_invalid_argument = 1, &
    meshard_error_misuse = 2, meshard_error_mismatch = 3, meshard_error_timeout = 4, &
    meshard_error_peer_failed = 5, meshard_error_cancelled = 6, meshard_error_out_of_memory = 7, &
    meshard_error_io = 8, meshard_error_bad_file = 9, meshard_error_mpi = 10, &
    meshard_error_unavailable = 11, meshard_error_cuda = 12, meshard_error_nccl = 13, &
    meshard_error_not_finite = 14
  integer, parameter :: meshard_f64 = 1, meshard_f32 = 2, meshard_f16 = 3, meshard_bf16 = 4, &
    meshard_i8 = 5, meshard_i32 = 7, meshard_i64 = 9, meshard_c64 = 11, meshard_c128 = 12, &
    meshard_i16 = 13, meshard_bytes = 22
  integer, parameter :: c_located_f64 = 18, c_located_f32 = 19, c_located_i64 = 20, &
    c_located_i32 = 21
  integer, parameter :: meshard_host = 1, meshard_cuda = 2

  !> As a timeout: wait without limit. It is infinity, for which Fortran has no literal.
  real(c_double), parameter :: meshard_no_timeout = &
    transfer(int(z"7FF0000000000000", c_int64_t), 1.0_c_double)

  !> A value and where it was found, for meshard_min_loc and meshard_max_loc.
  type, bind(c) :: meshard_located_f64
    real(c_double) :: value
    integer(c_int64_t) :: index
  end type
  type, bind(c) :: meshard_located_f32
    real(c_float) :: value
    integer(c_int32_t) :: index
  end type
  type, bind(c) :: meshard_located_i64
    integer(c_int64_t) :: value, index
  end type
  type, bind(c) :: meshard_located_i32
    integer(c_int32_t) :: value, index
  end type

  !> As in descriptors.c.
  type, bind(c) :: described
    type(c_view) :: view
    integer(c_size_t) :: element_bytes = 0
    integer(c_int) :: rank = 0, contiguous = 1, is_logical = 0, is_text = 0, is_allocated = 0
    integer(c_int64_t) :: extent(15) = 0, stride_bytes(15) = 0
  end type

  !> An array for the length of one call. A section with gaps goes through a copy.
  type :: dense_array
    type(c_view) :: view
    type(described) :: array
    character(kind=c_char), pointer, contiguous, private :: copy(:) => null()
  contains
    procedure :: take, write_back
    final :: free_copy
  end type

  !> The last error, if it was this module's and not the library's.
  character(:), allocatable, private :: refusal

  interface
    integer(c_int) function c_describe(array, facts) bind(c, name="meshard_fortran_describe")
      import
      type(*), dimension(..), intent(in) :: array
      type(described), intent(out) :: facts
    end function
    subroutine copy_elements(array, dense, into_dense) bind(c, name="meshard_fortran_copy")
      import
      type(described), intent(in) :: array
      character(kind=c_char), intent(inout) :: dense(*)
      integer(c_int), value :: into_dense
    end subroutine
    pure integer(c_size_t) function c_strlen(text) bind(c, name="strlen")
      import
      type(c_ptr), value :: text
    end function
  end interface

contains

  !> Takes what c_describe returned.
  subroutine check_bounded(is_bounded)
    integer(c_int), intent(in) :: is_bounded

    ! gfortran describes a(5:3) just as it does a(*), which must not pass for an empty array.
    if (is_bounded /= 0) return
    call refuse("an array of assumed size needs bounds, as in a(:n); if this is an empty " // &
      "section, end it just before its start, as in a(5:4)")
  end subroutine

  subroutine take(self, array, device)
    class(dense_array), intent(inout) :: self
    type(*), dimension(..), target :: array
    integer, intent(in), optional :: device

    call check_bounded(c_describe(array, self%array))
    self%view = self%array%view
    self%view%device = or_else(device, meshard_host)
    if (self%array%contiguous /= 0) return
    if (self%view%device /= meshard_host) then
      call refuse("a section of an array on a GPU must be contiguous; wrap it in a tensor")
    end if
    allocate(self%copy(product(self%array%extent(:self%array%rank)) * self%array%element_bytes))
    call copy_elements(self%array, self%copy, 1)
    self%view%data = c_loc(self%copy)
  end subroutine

  subroutine write_back(self)
    class(dense_array), intent(inout) :: self

    if (associated(self%copy)) call copy_elements(self%array, self%copy, 0)
  end subroutine

  subroutine free_copy(self)
    type(dense_array), intent(inout) :: self

    if (associated(self%copy)) deallocate(self%copy)
  end subroutine

  integer function or_else(given, default)
    integer, intent(in), optional :: given
    integer, intent(in) :: default

    or_else = default
    if (present(given)) or_else = given
  end function

  integer(c_int) function flag_of(given)
    logical, intent(in), optional :: given

    flag_of = 0
    if (present(given)) flag_of = merge(1, 0, given)
  end function

  !> Without the blanks that pad it.
  function c_text(text)
    character(*), intent(in) :: text
    character(kind=c_char, len=len_trim(text) + 1) :: c_text

    c_text = trim(text) // c_null_char
  end function

  !> A string of C's, such as the message that a callback gets. Callbacks run on other threads, and
  !> gfortran keeps the length of an allocatable result in a static variable, so this has none.
  recursive function meshard_text(address) result(text)
    type(c_ptr), intent(in) :: address
    character(c_strlen(address)) :: text
    character(kind=c_char), pointer :: letters(:)

    call c_f_pointer(address, letters, [len(text)])
    text = transfer(letters, text)
  end function

  integer(c_int64_t) function wide_number(number)
    class(*), intent(in) :: number

    wide_number = 0
    select type (number)
    type is (integer(c_int32_t))
      wide_number = number
    type is (integer(c_int64_t))
      wide_number = number
    class default
      call refuse("seeds and steps must be integers of 32 or 64 bits")
    end select
  end function

  !> Without `stat`, a failure ends the whole job, as a failed ALLOCATE ends a program.
  subroutine report(status, stat)
    integer(c_int), intent(in) :: status
    integer, intent(out), optional :: stat

    if (present(stat)) stat = status
    if (status == meshard_ok) return
    if (allocated(refusal)) deallocate(refusal)
    if (.not. present(stat)) call c_abort(c_null_ptr, c_text(meshard_last_error()))
  end subroutine

  subroutine refuse(message, stat)
    character(*), intent(in) :: message
    integer, intent(out), optional :: stat

    if (.not. present(stat)) call c_abort(c_null_ptr, c_text(message))
    refusal = message
    stat = meshard_error_invalid_argument
  end subroutine

  !> The message of the latest call that set its `stat` to an error.
  function meshard_last_error() result(message)
    character(:), allocatable :: message

    if (allocated(refusal)) then
      message = refusal
    else
      message = meshard_text(c_last_error())
    end if
  end function
end module
