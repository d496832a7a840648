!> The operations of a reduction, and which arrays they take.
module meshard_reductions
  use meshard_arguments
  implicit none
  private
  public :: code_of, is_reducible

  !> A type, so that it cannot be taken for a root.
  type, public :: meshard_op
    integer(c_int), private :: code = 0
  end type
  type(meshard_op), parameter, public :: meshard_sum = meshard_op(0), meshard_avg = meshard_op(1), &
    meshard_prod = meshard_op(2), meshard_min = meshard_op(3), meshard_max = meshard_op(4)

  !> Who adds, on GPUs: meshard's kernel in a fixed order, or NCCL.
  integer, parameter, public :: meshard_order_automatic = 0, meshard_order_ordered = 1, &
    meshard_order_native = 2

contains

  integer(c_int) function code_of(op)
    type(meshard_op), intent(in), optional :: op

    code_of = meshard_sum%code
    if (present(op)) code_of = op%code
  end function

  !> The library sees logicals and characters as integers, and would add them.
  logical function is_reducible(array, op, stat)
    type(described), intent(in) :: array
    type(meshard_op), intent(in), optional :: op
    integer, intent(out), optional :: stat

    is_reducible = array%is_text == 0 .and. &
      (array%is_logical == 0 .or. any(code_of(op) == [meshard_min%code, meshard_max%code]))
    if (is_reducible) return
    call refuse("characters cannot be reduced, and logicals only by meshard_min (all) or " // &
      "meshard_max (any)", stat)
  end function
end module
