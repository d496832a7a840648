!> The operations of a reduction.
module meshard_reductions
  use meshard_arguments
  implicit none
  private
  public :: meshard_custom_op, meshard_combine, code_for, custom_of, located_dtype, is_reducible
  public :: meshard_min_loc, meshard_max_loc

  integer(c_int), parameter :: no_op = -1

  !> A type, so that it cannot be taken for a root.
  type, public :: meshard_op
    integer(c_int), private :: code = 0
    integer(c_int), private :: located = 0, located_bytes = 0
    type(c_ptr), private :: custom = c_null_ptr
  contains
    procedure :: destroy
  end type
  type(meshard_op), parameter, public :: meshard_sum = meshard_op(0), &
    meshard_avg = meshard_op(1), meshard_prod = meshard_op(2), meshard_min = meshard_op(3), &
    meshard_max = meshard_op(4)
  type(meshard_op), parameter, public :: meshard_logical_and = meshard_op(5), &
    meshard_logical_or = meshard_op(6), meshard_logical_xor = meshard_op(7), &
    meshard_bit_and = meshard_op(8), meshard_bit_or = meshard_op(9), &
    meshard_bit_xor = meshard_op(10)

  !> These take the values, or any of their type: a call sees only the size of a derived type, and
  !> could not tell a pair of integers from a real with its index.
  interface meshard_min_loc
    module procedure min_of_f64, min_of_f32, min_of_i64, min_of_i32
  end interface
  interface meshard_max_loc
    module procedure max_of_f64, max_of_f32, max_of_i64, max_of_i32
  end interface

  !> Who adds, on GPUs: meshard's kernel in a fixed order, or NCCL.
  integer, parameter, public :: meshard_order_automatic = 0, meshard_order_ordered = 1, &
    meshard_order_native = 2

  abstract interface
    !> Sets each of `count` records of `right` to its combination with that of `left`.
    subroutine meshard_combine(left, right, count, user) bind(c)
      import
      type(c_ptr), value :: left, right, user
      integer(c_size_t), value :: count
    end subroutine
  end interface

  interface
    integer(c_int) function c_custom_op_create(combine, record_bytes, user, op) &
        bind(c, name="meshard_custom_op_create")
      import
      type(c_funptr), value :: combine
      integer(c_size_t), value :: record_bytes
      type(c_ptr), value :: user
      type(c_ptr), intent(inout) :: op
    end function
    subroutine c_custom_op_destroy(handle) bind(c, name="meshard_custom_op_destroy")
      import
      type(c_ptr), value :: handle
    end subroutine
  end interface

contains

  type(meshard_op) function min_of_f64(values) result(op)
    type(meshard_located_f64), intent(in) :: values(..)
    op = meshard_op(meshard_min%code, c_located_f64, storage_size(values) / 8)
  end function

  type(meshard_op) function min_of_f32(values) result(op)
    type(meshard_located_f32), intent(in) :: values(..)
    op = meshard_op(meshard_min%code, c_located_f32, storage_size(values) / 8)
  end function

  type(meshard_op) function min_of_i64(values) result(op)
    type(meshard_located_i64), intent(in) :: values(..)
    op = meshard_op(meshard_min%code, c_located_i64, storage_size(values) / 8)
  end function

  type(meshard_op) function min_of_i32(values) result(op)
    type(meshard_located_i32), intent(in) :: values(..)
    op = meshard_op(meshard_min%code, c_located_i32, storage_size(values) / 8)
  end function

  type(meshard_op) function max_of_f64(values) result(op)
    type(meshard_located_f64), intent(in) :: values(..)
    op = meshard_op(meshard_max%code, c_located_f64, storage_size(values) / 8)
  end function

  type(meshard_op) function max_of_f32(values) result(op)
    type(meshard_located_f32), intent(in) :: values(..)
    op = meshard_op(meshard_max%code, c_located_f32, storage_size(values) / 8)
  end function

  type(meshard_op) function max_of_i64(values) result(op)
    type(meshard_located_i64), intent(in) :: values(..)
    op = meshard_op(meshard_max%code, c_located_i64, storage_size(values) / 8)
  end function

  type(meshard_op) function max_of_i32(values) result(op)
    type(meshard_located_i32), intent(in) :: values(..)
    op = meshard_op(meshard_max%code, c_located_i32, storage_size(values) / 8)
  end function

  !> Your own reduction, for host memory, which you destroy.
  type(meshard_op) function meshard_custom_op(combine, record_bytes, user, stat) result(op)
    procedure(meshard_combine) :: combine
    integer, intent(in) :: record_bytes
    type(c_ptr), intent(in), optional :: user
    integer, intent(out), optional :: stat
    type(c_ptr) :: given

    given = c_null_ptr
    if (present(user)) given = user
    call report(c_custom_op_create(c_funloc(combine), int(record_bytes, c_size_t), given, &
      op%custom), stat)
    ! An op that was not made must not pass for a sum.
    if (.not. c_associated(op%custom)) op%code = no_op
  end function

  subroutine destroy(self)
    class(meshard_op), intent(inout) :: self

    call c_custom_op_destroy(self%custom)
    self%custom = c_null_ptr
    self%code = no_op
  end subroutine

  integer(c_int) function code_of(op)
    type(meshard_op), intent(in), optional :: op

    code_of = meshard_sum%code
    if (present(op)) code_of = op%code
  end function

  !> Logicals get the logical op of the same meaning. They travel as integers, and the identity of
  !> an integer min, max or bit_and, which an exclusive scan gives to rank 0, is no valid logical.
  integer(c_int) function code_for(array, op)
    type(described), intent(in) :: array
    type(meshard_op), intent(in), optional :: op

    code_for = code_of(op)
    if (array%is_logical == 0) return
    select case (code_for)
    case (meshard_min%code, meshard_bit_and%code)
      code_for = meshard_logical_and%code
    case (meshard_max%code)
      code_for = meshard_logical_or%code
    end select
  end function

  type(c_ptr) function custom_of(op)
    type(meshard_op), intent(in), optional :: op

    custom_of = c_null_ptr
    if (present(op)) custom_of = op%custom
  end function

  !> 0 unless the op comes from meshard_min_loc or meshard_max_loc.
  integer(c_int) function located_dtype(op)
    type(meshard_op), intent(in), optional :: op

    located_dtype = 0
    if (present(op)) located_dtype = op%located
  end function

  !> The library sees logicals and characters as integers, and would add them.
  logical function is_reducible(array, op, stat)
    type(described), intent(in) :: array
    type(meshard_op), intent(in), optional :: op
    integer, intent(out), optional :: stat

    is_reducible = code_of(op) /= no_op
    if (.not. is_reducible) then
      call refuse("the op has been destroyed, or meshard_custom_op failed to make it", stat)
      return
    end if
    if (c_associated(custom_of(op))) return
    if (located_dtype(op) /= 0) then
      is_reducible = array%view%dtype == meshard_bytes .and. array%element_bytes == op%located_bytes
      if (is_reducible) return
      call refuse("the input lacks the type that meshard_min_loc or meshard_max_loc " // &
        "was given", stat)
      return
    end if
    is_reducible = array%is_text == 0 .and. &
      (array%is_logical == 0 .or. code_of(op) >= meshard_min%code)
    if (is_reducible) return
    call refuse("characters cannot be reduced, and logicals only by meshard_min (all), " // &
      "meshard_max (any) or a logical op", stat)
  end function
end module
