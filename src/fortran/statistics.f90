!> Exact sums and extremes of tensors, with the contracts of meshard/statistics.hpp.
module meshard_statistics
  use meshard_arguments
  implicit none
  private
  public :: meshard_evaluate, real_value

  integer, parameter, public :: meshard_statistic_sum = 0, meshard_statistic_mean = 1, &
    meshard_statistic_dot = 2, meshard_statistic_norm = 3, meshard_statistic_max_norm = 4, &
    meshard_statistic_min = 5, meshard_statistic_max = 6

  type, public, bind(c) :: c_statistic
    integer(c_int) :: kind
    type(c_ptr) :: tensor, other = c_null_ptr
  end type

  type, bind(c) :: c_statistic_value
    real(c_double) :: value = 0, imaginary = 0
    integer(c_int64_t) :: place(c_max_dims) = -1
  end type

  !> An entry of the list that meshard_evaluate takes. The function of this name makes one.
  type, public :: meshard_statistic
    type(c_statistic) :: of
    integer :: ndim
  end type

  type, public :: meshard_statistic_value
    real(c_double) :: value = 0
    real(c_double) :: imaginary = 0  !< Of a complex result.
    !> Of a min, a max or a max norm: the first such element, as MINLOC finds it. Where there is
    !> none, as for a sum, it holds zeros.
    integer(c_int64_t), allocatable :: place(:)
  end type

  interface
    integer(c_int) function c_evaluate(statistics, count, values) bind(c, name="meshard_evaluate")
      import
      type(c_statistic), intent(in) :: statistics(*)
      integer(c_size_t), value :: count
      type(c_statistic_value), intent(inout) :: values(*)
    end function
  end interface

contains

  !> Collective. Computes them all with one collective.
  subroutine meshard_evaluate(statistics, values, stat)
    type(meshard_statistic), intent(in) :: statistics(:)
    type(meshard_statistic_value), intent(out) :: values(:)
    integer, intent(out), optional :: stat
    type(c_statistic) :: wanted(size(statistics))
    type(c_statistic_value) :: results(size(statistics))
    integer :: i

    if (size(values) /= size(statistics)) then
      call refuse("meshard_evaluate needs one value for each statistic", stat)
      return
    end if
    wanted = statistics%of
    call report(c_evaluate(wanted, size(wanted, kind=c_size_t), results), stat)
    do i = 1, size(values)
      values(i)%value = results(i)%value
      values(i)%imaginary = results(i)%imaginary
      values(i)%place = results(i)%place(statistics(i)%ndim:1:-1) + 1
    end do
  end subroutine

  real(c_double) function real_value(wanted, place, stat)
    type(meshard_statistic), intent(in) :: wanted
    integer, intent(out), optional :: place(:), stat
    type(meshard_statistic_value) :: values(1)

    call meshard_evaluate([wanted], values, stat)
    real_value = values(1)%value
    if (present(stat)) then
      if (stat /= meshard_ok) return
    end if
    if (.not. abs(values(1)%imaginary) <= 0) then
      call refuse("the result is complex; get it from meshard_evaluate", stat)
    else if (present(place)) then
      if (size(place) == wanted%ndim .and. all(values(1)%place <= huge(place))) then
        place = int(values(1)%place)
      else
        call refuse("a place needs one entry for each dimension; beyond 2^31, get it from " // &
          "meshard_evaluate", stat)
      end if
    end if
  end function
end module
