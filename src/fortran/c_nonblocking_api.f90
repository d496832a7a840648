!> The C API's own functions for non-blocking collectives and messages.
module meshard_c_nonblocking_api
  use meshard_c_async_api
  implicit none

  interface
    integer(c_int) function c_iall_reduce(group, input, output, op, options, request) &
        bind(c, name="meshard_iall_reduce")
      import
      type(c_ptr), value :: group
      type(c_view), value :: input, output
      integer(c_int), value :: op
      type(c_call_options), intent(in) :: options
      type(c_ptr), intent(inout) :: request
    end function
    integer(c_int) function c_ireduce(group, input, output, op, root, options, request) &
        bind(c, name="meshard_ireduce")
      import
      type(c_ptr), value :: group
      type(c_view), value :: input, output
      integer(c_int), value :: op, root
      type(c_call_options), intent(in) :: options
      type(c_ptr), intent(inout) :: request
    end function
    integer(c_int) function c_ireduce_scatter(group, input, output, op, options, request) &
        bind(c, name="meshard_ireduce_scatter")
      import
      type(c_ptr), value :: group
      type(c_view), value :: input, output
      integer(c_int), value :: op
      type(c_call_options), intent(in) :: options
      type(c_ptr), intent(inout) :: request
    end function
    integer(c_int) function c_ireduce_scatter_v(group, input, output, counts, op, options, &
        request) bind(c, name="meshard_ireduce_scatter_v")
      import
      type(c_ptr), value :: group, counts
      type(c_view), value :: input, output
      integer(c_int), value :: op
      type(c_call_options), intent(in) :: options
      type(c_ptr), intent(inout) :: request
    end function
    integer(c_int) function c_iscan(group, input, output, op, options, request) &
        bind(c, name="meshard_iscan")
      import
      type(c_ptr), value :: group
      type(c_view), value :: input, output
      integer(c_int), value :: op
      type(c_call_options), intent(in) :: options
      type(c_ptr), intent(inout) :: request
    end function
    integer(c_int) function c_iexclusive_scan(group, input, output, op, options, request) &
        bind(c, name="meshard_iexclusive_scan")
      import
      type(c_ptr), value :: group
      type(c_view), value :: input, output
      integer(c_int), value :: op
      type(c_call_options), intent(in) :: options
      type(c_ptr), intent(inout) :: request
    end function
    integer(c_int) function c_iall_gather(group, input, output, options, request) &
        bind(c, name="meshard_iall_gather")
      import
      type(c_ptr), value :: group
      type(c_view), value :: input, output
      type(c_call_options), intent(in) :: options
      type(c_ptr), intent(inout) :: request
    end function
    integer(c_int) function c_iall_gather_v(group, input, output, counts, options, request) &
        bind(c, name="meshard_iall_gather_v")
      import
      type(c_ptr), value :: group, counts
      type(c_view), value :: input, output
      type(c_call_options), intent(in) :: options
      type(c_ptr), intent(inout) :: request
    end function
    integer(c_int) function c_igather(group, input, output, root, options, request) &
        bind(c, name="meshard_igather")
      import
      type(c_ptr), value :: group
      type(c_view), value :: input, output
      integer(c_int), value :: root
      type(c_call_options), intent(in) :: options
      type(c_ptr), intent(inout) :: request
    end function
    integer(c_int) function c_igather_v(group, input, output, counts, root, options, request) &
        bind(c, name="meshard_igather_v")
      import
      type(c_ptr), value :: group, counts
      type(c_view), value :: input, output
      integer(c_int), value :: root
      type(c_call_options), intent(in) :: options
      type(c_ptr), intent(inout) :: request
    end function
    integer(c_int) function c_ibroadcast(group, input, output, root, options, request) &
        bind(c, name="meshard_ibroadcast")
      import
      type(c_ptr), value :: group
      type(c_view), value :: input, output
      integer(c_int), value :: root
      type(c_call_options), intent(in) :: options
      type(c_ptr), intent(inout) :: request
    end function
    integer(c_int) function c_iscatter(group, input, output, root, options, request) &
        bind(c, name="meshard_iscatter")
      import
      type(c_ptr), value :: group
      type(c_view), value :: input, output
      integer(c_int), value :: root
      type(c_call_options), intent(in) :: options
      type(c_ptr), intent(inout) :: request
    end function
    integer(c_int) function c_iscatter_v(group, input, output, counts, root, options, &
        request) bind(c, name="meshard_iscatter_v")
      import
      type(c_ptr), value :: group, counts
      type(c_view), value :: input, output
      integer(c_int), value :: root
      type(c_call_options), intent(in) :: options
      type(c_ptr), intent(inout) :: request
    end function
    integer(c_int) function c_iall_to_all(group, input, output, options, request) &
        bind(c, name="meshard_iall_to_all")
      import
      type(c_ptr), value :: group
      type(c_view), value :: input, output
      type(c_call_options), intent(in) :: options
      type(c_ptr), intent(inout) :: request
    end function
    integer(c_int) function c_iall_to_all_v(group, input, output, input_counts, output_counts, &
        options, request) bind(c, name="meshard_iall_to_all_v")
      import
      type(c_ptr), value :: group, input_counts, output_counts
      type(c_view), value :: input, output
      type(c_call_options), intent(in) :: options
      type(c_ptr), intent(inout) :: request
    end function
    integer(c_int) function c_ibarrier(group, options, request) bind(c, name="meshard_ibarrier")
      import
      type(c_ptr), value :: group
      type(c_call_options), intent(in) :: options
      type(c_ptr), intent(inout) :: request
    end function
    integer(c_int) function c_isend(group, input, to, options, request) &
        bind(c, name="meshard_isend")
      import
      type(c_ptr), value :: group
      type(c_view), value :: input
      integer(c_int), value :: to
      type(c_call_options), intent(in) :: options
      type(c_ptr), intent(inout) :: request
    end function
    integer(c_int) function c_irecv(group, output, from, options, request) &
        bind(c, name="meshard_irecv")
      import
      type(c_ptr), value :: group
      type(c_view), value :: output
      integer(c_int), value :: from
      type(c_call_options), intent(in) :: options
      type(c_ptr), intent(inout) :: request
    end function
    integer(c_int) function c_iexchange(group, input, to, output, from, options, request) &
        bind(c, name="meshard_iexchange")
      import
      type(c_ptr), value :: group
      type(c_view), value :: input, output
      integer(c_int), value :: to, from
      type(c_call_options), intent(in) :: options
      type(c_ptr), intent(inout) :: request
    end function
    integer(c_int) function c_irecv_up_to(group, output, from, options, info, request) &
        bind(c, name="meshard_irecv_up_to")
      import
      type(c_ptr), value :: group, info
      type(c_view), value :: output
      integer(c_int), value :: from
      type(c_call_options), intent(in) :: options
      type(c_ptr), intent(inout) :: request
    end function
  end interface
end module
