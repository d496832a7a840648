!> The C API's own functions for blocking collectives and messages.
module meshard_c_collectives_api
  use meshard_c_async_api
  implicit none

  interface
    integer(c_int) function c_all_reduce(group, input, output, op, options) &
        bind(c, name="meshard_all_reduce")
      import
      type(c_ptr), value :: group
      type(c_view), value :: input, output
      integer(c_int), value :: op
      type(c_call_options), intent(in) :: options
    end function
    integer(c_int) function c_reduce(group, input, output, op, root, options) &
        bind(c, name="meshard_reduce")
      import
      type(c_ptr), value :: group
      type(c_view), value :: input, output
      integer(c_int), value :: op, root
      type(c_call_options), intent(in) :: options
    end function
    integer(c_int) function c_reduce_scatter(group, input, output, op, options) &
        bind(c, name="meshard_reduce_scatter")
      import
      type(c_ptr), value :: group
      type(c_view), value :: input, output
      integer(c_int), value :: op
      type(c_call_options), intent(in) :: options
    end function
    integer(c_int) function c_reduce_scatter_v(group, input, output, counts, op, options) &
        bind(c, name="meshard_reduce_scatter_v")
      import
      type(c_ptr), value :: group, counts
      type(c_view), value :: input, output
      integer(c_int), value :: op
      type(c_call_options), intent(in) :: options
    end function
    integer(c_int) function c_scan(group, input, output, op, options) bind(c, name="meshard_scan")
      import
      type(c_ptr), value :: group
      type(c_view), value :: input, output
      integer(c_int), value :: op
      type(c_call_options), intent(in) :: options
    end function
    integer(c_int) function c_exclusive_scan(group, input, output, op, options) &
        bind(c, name="meshard_exclusive_scan")
      import
      type(c_ptr), value :: group
      type(c_view), value :: input, output
      integer(c_int), value :: op
      type(c_call_options), intent(in) :: options
    end function
    integer(c_int) function c_all_gather(group, input, output, options) &
        bind(c, name="meshard_all_gather")
      import
      type(c_ptr), value :: group
      type(c_view), value :: input, output
      type(c_call_options), intent(in) :: options
    end function
    integer(c_int) function c_all_gather_v(group, input, output, counts, options) &
        bind(c, name="meshard_all_gather_v")
      import
      type(c_ptr), value :: group, counts
      type(c_view), value :: input, output
      type(c_call_options), intent(in) :: options
    end function
    integer(c_int) function c_gather(group, input, output, root, options) &
        bind(c, name="meshard_gather")
      import
      type(c_ptr), value :: group
      type(c_view), value :: input, output
      integer(c_int), value :: root
      type(c_call_options), intent(in) :: options
    end function
    integer(c_int) function c_gather_v(group, input, output, counts, root, options) &
        bind(c, name="meshard_gather_v")
      import
      type(c_ptr), value :: group, counts
      type(c_view), value :: input, output
      integer(c_int), value :: root
      type(c_call_options), intent(in) :: options
    end function
    integer(c_int) function c_broadcast(group, input, output, root, options) &
        bind(c, name="meshard_broadcast")
      import
      type(c_ptr), value :: group
      type(c_view), value :: input, output
      integer(c_int), value :: root
      type(c_call_options), intent(in) :: options
    end function
    integer(c_int) function c_scatter(group, input, output, root, options) &
        bind(c, name="meshard_scatter")
      import
      type(c_ptr), value :: group
      type(c_view), value :: input, output
      integer(c_int), value :: root
      type(c_call_options), intent(in) :: options
    end function
    integer(c_int) function c_scatter_v(group, input, output, counts, root, options) &
        bind(c, name="meshard_scatter_v")
      import
      type(c_ptr), value :: group, counts
      type(c_view), value :: input, output
      integer(c_int), value :: root
      type(c_call_options), intent(in) :: options
    end function
    integer(c_int) function c_all_to_all(group, input, output, options) &
        bind(c, name="meshard_all_to_all")
      import
      type(c_ptr), value :: group
      type(c_view), value :: input, output
      type(c_call_options), intent(in) :: options
    end function
    integer(c_int) function c_all_to_all_v(group, input, output, input_counts, output_counts, &
        options) bind(c, name="meshard_all_to_all_v")
      import
      type(c_ptr), value :: group, input_counts, output_counts
      type(c_view), value :: input, output
      type(c_call_options), intent(in) :: options
    end function
    integer(c_int) function c_barrier(group, options) bind(c, name="meshard_barrier")
      import
      type(c_ptr), value :: group
      type(c_call_options), intent(in) :: options
    end function
    integer(c_int) function c_send(group, input, to, options) bind(c, name="meshard_send")
      import
      type(c_ptr), value :: group
      type(c_view), value :: input
      integer(c_int), value :: to
      type(c_call_options), intent(in) :: options
    end function
    integer(c_int) function c_recv(group, output, from, options) bind(c, name="meshard_recv")
      import
      type(c_ptr), value :: group
      type(c_view), value :: output
      integer(c_int), value :: from
      type(c_call_options), intent(in) :: options
    end function
    integer(c_int) function c_exchange(group, input, to, output, from, options) &
        bind(c, name="meshard_exchange")
      import
      type(c_ptr), value :: group
      type(c_view), value :: input, output
      integer(c_int), value :: to, from
      type(c_call_options), intent(in) :: options
    end function
    integer(c_int) function c_receive_counts(group, input_counts, output_counts) &
        bind(c, name="meshard_receive_counts")
      import
      type(c_ptr), value :: group, input_counts, output_counts
    end function
    integer(c_int) function c_all_to_all_v_up_to(group, input, output, input_counts, &
        output_counts, options) bind(c, name="meshard_all_to_all_v_up_to")
      import
      type(c_ptr), value :: group, input_counts, output_counts
      type(c_view), value :: input, output
      type(c_call_options), intent(in) :: options
    end function
    integer(c_int) function c_recv_up_to(group, output, from, options, info) &
        bind(c, name="meshard_recv_up_to")
      import
      type(c_ptr), value :: group, info
      type(c_view), value :: output
      integer(c_int), value :: from
      type(c_call_options), intent(in) :: options
    end function
    integer(c_int) function c_probe(group, from, tag, info) bind(c, name="meshard_probe")
      import
      type(c_ptr), value :: group, info
      integer(c_int), value :: from, tag
    end function
    integer(c_int) function c_try_probe(group, from, tag, info) bind(c, name="meshard_try_probe")
      import
      type(c_ptr), value :: group, info
      integer(c_int), value :: from, tag
    end function
  end interface
end module
