!> Arrays whose address the library keeps.
module meshard_views
  use meshard_arguments
  implicit none
  private
  public :: meshard_view

  type, public :: kept_array
    type(described) :: array
  end type

  !> Takes a variable with the TARGET attribute, or a section of one. The argument is a pointer, so
  !> that the compiler checks this, and cannot pass a temporary copy. Pointers need a type.
  interface meshard_view
    module procedure of_f32, of_f64, of_c64, of_c128, of_i8, of_i16, of_i32, of_i64, of_bool, &
      of_logical, of_text
  end interface

contains

  type(kept_array) function of_f32(array) result(kept)
    real(c_float), pointer, intent(in) :: array(..)
    call check_bounded(c_describe(array, kept%array))
  end function

  type(kept_array) function of_f64(array) result(kept)
    real(c_double), pointer, intent(in) :: array(..)
    call check_bounded(c_describe(array, kept%array))
  end function

  type(kept_array) function of_c64(array) result(kept)
    complex(c_float), pointer, intent(in) :: array(..)
    call check_bounded(c_describe(array, kept%array))
  end function

  type(kept_array) function of_c128(array) result(kept)
    complex(c_double), pointer, intent(in) :: array(..)
    call check_bounded(c_describe(array, kept%array))
  end function

  type(kept_array) function of_i8(array) result(kept)
    integer(c_int8_t), pointer, intent(in) :: array(..)
    call check_bounded(c_describe(array, kept%array))
  end function

  type(kept_array) function of_i16(array) result(kept)
    integer(c_int16_t), pointer, intent(in) :: array(..)
    call check_bounded(c_describe(array, kept%array))
  end function

  type(kept_array) function of_i32(array) result(kept)
    integer(c_int32_t), pointer, intent(in) :: array(..)
    call check_bounded(c_describe(array, kept%array))
  end function

  type(kept_array) function of_i64(array) result(kept)
    integer(c_int64_t), pointer, intent(in) :: array(..)
    call check_bounded(c_describe(array, kept%array))
  end function

  type(kept_array) function of_bool(array) result(kept)
    logical(c_bool), pointer, intent(in) :: array(..)
    call check_bounded(c_describe(array, kept%array))
  end function

  type(kept_array) function of_logical(array) result(kept)
    logical, pointer, intent(in) :: array(..)
    call check_bounded(c_describe(array, kept%array))
  end function

  type(kept_array) function of_text(array) result(kept)
    character(*), pointer, intent(in) :: array(..)
    call check_bounded(c_describe(array, kept%array))
  end function
end module
