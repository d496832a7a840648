!> Arrays whose address the library keeps.
module meshard_views
  use meshard_arguments
  implicit none
  private
  public :: meshard_view, has_gaps, are_contiguous, may_be_component, starts_near

  type, public :: kept_array
    type(described) :: array
  end type

  !> Takes a variable with the TARGET attribute, or a section of one. The argument is a pointer, so
  !> that the compiler checks this, and cannot pass a temporary copy. Pointers need a type.
  interface meshard_view
    module procedure of_f32, of_f64, of_c64, of_c128, of_i8, of_i16, of_i32, of_i64, of_bool, &
      of_logical, of_text, of_located_f64, of_located_f32, of_located_i64, of_located_i32, &
      of_records
  end interface

contains

  !> For cells%x and z%im, gfortran 12 gives the address of the whole first cell. Nothing tells them
  !> from a section with a stride, so no array with gaps along its first dimension is trusted.
  logical function may_be_component(kept)
    type(kept_array), intent(in) :: kept

    may_be_component = kept%array%rank > 0 .and. kept%array%view%count > 0 .and. &
      kept%array%stride_bytes(1) /= kept%array%element_bytes
  end function

  logical function has_gaps(kept)
    type(kept_array), intent(in) :: kept

    has_gaps = kept%array%contiguous == 0 .or. may_be_component(kept)
  end function

  !> For a non-blocking call.
  logical function are_contiguous(arrays, stat)
    type(kept_array), intent(in) :: arrays(:)
    integer, intent(out), optional :: stat
    integer :: i

    are_contiguous = .not. any([(has_gaps(arrays(i)), i=1, size(arrays))])
    if (are_contiguous) return
    call refuse("a non-blocking call needs contiguous arrays, but got a component or a " // &
      "section with gaps; copy it into an array of its own, or use the blocking call", stat)
  end function

  !> Whether an address lies in the first cell.
  logical function starts_near(kept, address)
    type(kept_array), intent(in) :: kept
    type(c_ptr), intent(in) :: address
    integer(c_intptr_t) :: offset

    offset = transfer(address, offset) - transfer(kept%array%view%data, offset)
    starts_near = offset >= 0 .and. offset < kept%array%stride_bytes(1)
  end function

  type(kept_array) function of_f32(array) result(kept)
    real(c_float), pointer, asynchronous, intent(in) :: array(..)
    call check_bounded(c_describe(array, kept%array))
  end function

  type(kept_array) function of_f64(array) result(kept)
    real(c_double), pointer, asynchronous, intent(in) :: array(..)
    call check_bounded(c_describe(array, kept%array))
  end function

  type(kept_array) function of_c64(array) result(kept)
    complex(c_float), pointer, asynchronous, intent(in) :: array(..)
    call check_bounded(c_describe(array, kept%array))
  end function

  type(kept_array) function of_c128(array) result(kept)
    complex(c_double), pointer, asynchronous, intent(in) :: array(..)
    call check_bounded(c_describe(array, kept%array))
  end function

  type(kept_array) function of_i8(array) result(kept)
    integer(c_int8_t), pointer, asynchronous, intent(in) :: array(..)
    call check_bounded(c_describe(array, kept%array))
  end function

  type(kept_array) function of_i16(array) result(kept)
    integer(c_int16_t), pointer, asynchronous, intent(in) :: array(..)
    call check_bounded(c_describe(array, kept%array))
  end function

  type(kept_array) function of_i32(array) result(kept)
    integer(c_int32_t), pointer, asynchronous, intent(in) :: array(..)
    call check_bounded(c_describe(array, kept%array))
  end function

  type(kept_array) function of_i64(array) result(kept)
    integer(c_int64_t), pointer, asynchronous, intent(in) :: array(..)
    call check_bounded(c_describe(array, kept%array))
  end function

  type(kept_array) function of_bool(array) result(kept)
    logical(c_bool), pointer, asynchronous, intent(in) :: array(..)
    call check_bounded(c_describe(array, kept%array))
  end function

  type(kept_array) function of_logical(array) result(kept)
    logical, pointer, asynchronous, intent(in) :: array(..)
    call check_bounded(c_describe(array, kept%array))
  end function

  type(kept_array) function of_text(array) result(kept)
    character(*), pointer, asynchronous, intent(in) :: array(..)
    call check_bounded(c_describe(array, kept%array))
  end function

  type(kept_array) function of_located_f64(array) result(kept)
    type(meshard_located_f64), pointer, asynchronous, intent(in) :: array(..)
    call check_bounded(c_describe(array, kept%array))
  end function

  type(kept_array) function of_located_f32(array) result(kept)
    type(meshard_located_f32), pointer, asynchronous, intent(in) :: array(..)
    call check_bounded(c_describe(array, kept%array))
  end function

  type(kept_array) function of_located_i64(array) result(kept)
    type(meshard_located_i64), pointer, asynchronous, intent(in) :: array(..)
    call check_bounded(c_describe(array, kept%array))
  end function

  type(kept_array) function of_located_i32(array) result(kept)
    type(meshard_located_i32), pointer, asynchronous, intent(in) :: array(..)
    call check_bounded(c_describe(array, kept%array))
  end function

  !> For any other derived type: meshard_view(c_loc(particles), size(particles), bytes_of_one).
  type(kept_array) function of_records(first, count, record_bytes) result(kept)
    type(c_ptr), intent(in) :: first
    integer, intent(in) :: count, record_bytes

    if (count < 0 .or. record_bytes < 1) call refuse("a view of records needs a count and a size")
    kept%array%view = c_view(first, int(count, c_size_t) * record_bytes, meshard_bytes)
    kept%array%element_bytes = record_bytes
    kept%array%rank = 1
    kept%array%is_allocated = 1
    kept%array%extent(1) = count
    kept%array%stride_bytes(1) = record_bytes
  end function
end module
