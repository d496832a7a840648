!> The C API's own structs and functions.
module meshard_c_api
  use, intrinsic :: iso_c_binding
  implicit none

  integer, parameter :: c_max_dims = 8

  type, bind(c) :: c_view
    type(c_ptr) :: data = c_null_ptr
    integer(c_size_t) :: count = 0
    integer(c_int) :: dtype = 2, device = 1
  end type

  type, bind(c) :: c_box
    integer(c_size_t) :: ndim
    integer(c_int64_t) :: offset(c_max_dims), shape(c_max_dims)
  end type

  type, bind(c) :: c_axis
    type(c_ptr) :: name
    integer(c_int) :: size
  end type

  type, bind(c) :: c_mesh_options
    integer(c_size_t) :: struct_size = 0
    type(c_ptr) :: ranks = c_null_ptr
    integer(c_size_t) :: rank_count = 0
  end type

  type, bind(c) :: c_group_options
    integer(c_size_t) :: struct_size = 0
    type(c_ptr) :: name = c_null_ptr
    real(c_double) :: timeout = 0
  end type

  type, bind(c) :: c_tensor_options
    integer(c_size_t) :: struct_size = 0
    type(c_ptr) :: partial = c_null_ptr
    integer(c_int) :: partial_op = 0, device = 0
    type(c_ptr) :: ghost_width = c_null_ptr, periodic = c_null_ptr
    integer(c_int) :: corners = 0, reserved = 0
  end type

  type, bind(c) :: c_save_options
    integer(c_size_t) :: struct_size = 0
    type(c_ptr) :: files = c_null_ptr
    integer(c_size_t) :: file_count = 0
    integer(c_int64_t) :: file_bytes = 0
    integer(c_size_t) :: block_bytes = 0
    integer(c_int) :: show_progress = 1, background = 0, first_replica = 0, reserved = 0
  end type

  type, bind(c) :: c_load_options
    integer(c_size_t) :: struct_size = 0
    type(c_funptr) :: rename = c_null_funptr, filter = c_null_funptr
    type(c_ptr) :: user = c_null_ptr
    integer(c_int) :: strict = 1, verify_first = 0, show_progress = 1, reserved = 0
  end type

  interface
    integer(c_int) function c_context_close(context) bind(c, name="meshard_context_close")
      import
      type(c_ptr), value :: context
    end function
    subroutine c_context_destroy(context) bind(c, name="meshard_context_destroy")
      import
      type(c_ptr), value :: context
    end subroutine
    integer(c_int) function c_context_fail(context, message) bind(c, name="meshard_context_fail")
      import
      type(c_ptr), value :: context
      character(kind=c_char), intent(in) :: message(*)
    end function
    subroutine c_abort(context, message) bind(c, name="meshard_abort")
      import
      type(c_ptr), value :: context
      character(kind=c_char), intent(in) :: message(*)
    end subroutine
    type(c_ptr) function c_last_error() bind(c, name="meshard_last_error")
      import
    end function
    type(c_ptr) function c_context_name(context) bind(c, name="meshard_context_name")
      import
      type(c_ptr), value :: context
    end function
    integer(c_int) function c_context_rank(context) bind(c, name="meshard_context_rank")
      import
      type(c_ptr), value :: context
    end function
    integer(c_int) function c_context_size(context) bind(c, name="meshard_context_size")
      import
      type(c_ptr), value :: context
    end function
    type(c_ptr) function c_context_world(context) bind(c, name="meshard_context_world")
      import
      type(c_ptr), value :: context
    end function
    integer(c_int) function c_mesh_create(context, axes, axis_count, options, mesh) &
        bind(c, name="meshard_mesh_create")
      import
      type(c_ptr), value :: context
      type(c_axis), intent(in) :: axes(*)
      integer(c_size_t), value :: axis_count
      type(c_mesh_options), intent(in) :: options
      type(c_ptr), intent(inout) :: mesh
    end function
    subroutine c_mesh_destroy(mesh) bind(c, name="meshard_mesh_destroy")
      import
      type(c_ptr), value :: mesh
    end subroutine
    integer(c_int) function c_mesh_submesh(mesh, axes, submesh) bind(c, name="meshard_mesh_submesh")
      import
      type(c_ptr), value :: mesh
      character(kind=c_char), intent(in) :: axes(*)
      type(c_ptr), intent(inout) :: submesh
    end function
    integer(c_int) function c_mesh_size(mesh, axis, size) bind(c, name="meshard_mesh_size")
      import
      type(c_ptr), value :: mesh
      character(kind=c_char), intent(in) :: axis(*)
      integer(c_int), intent(out) :: size
    end function
    integer(c_int) function c_mesh_coordinate(mesh, axis, coordinate) &
        bind(c, name="meshard_mesh_coordinate")
      import
      type(c_ptr), value :: mesh
      character(kind=c_char), intent(in) :: axis(*)
      integer(c_int), intent(out) :: coordinate
    end function
    integer(c_int) function c_mesh_neighbor(mesh, axis, steps, periodic, rank) &
        bind(c, name="meshard_mesh_neighbor")
      import
      type(c_ptr), value :: mesh
      character(kind=c_char), intent(in) :: axis(*)
      integer(c_int), value :: steps, periodic
      integer(c_int), intent(out) :: rank
    end function
    integer(c_int) function c_mesh_group(mesh, axes, group) bind(c, name="meshard_mesh_group")
      import
      type(c_ptr), value :: mesh
      character(kind=c_char), intent(in) :: axes(*)
      type(c_ptr), intent(inout) :: group
    end function
    integer(c_int) function c_group_rank(group) bind(c, name="meshard_group_rank")
      import
      type(c_ptr), value :: group
    end function
    integer(c_int) function c_group_size(group) bind(c, name="meshard_group_size")
      import
      type(c_ptr), value :: group
    end function
    type(c_ptr) function c_group_name(group) bind(c, name="meshard_group_name")
      import
      type(c_ptr), value :: group
    end function
    integer(c_int) function c_group_ranks(group, ranks) bind(c, name="meshard_group_ranks")
      import
      type(c_ptr), value :: group
      integer(c_int), intent(inout) :: ranks(*)
    end function
    integer(c_int) function c_context_make_group(context, ranks, rank_count, options, &
        group) bind(c, name="meshard_context_make_group")
      import
      type(c_ptr), value :: context
      integer(c_int), intent(in) :: ranks(*)
      integer(c_size_t), value :: rank_count
      type(c_group_options), intent(in) :: options
      type(c_ptr), intent(inout) :: group
    end function
    integer(c_int) function c_group_split(group, color, key, options, part) &
        bind(c, name="meshard_group_split")
      import
      type(c_ptr), value :: group
      integer(c_int), value :: color, key
      type(c_group_options), intent(in) :: options
      type(c_ptr), intent(inout) :: part
    end function
    integer(c_int) function c_group_duplicate(group, options, copy) &
        bind(c, name="meshard_group_duplicate")
      import
      type(c_ptr), value :: group
      type(c_group_options), intent(in) :: options
      type(c_ptr), intent(inout) :: copy
    end function
    subroutine c_group_release(group) bind(c, name="meshard_group_release")
      import
      type(c_ptr), value :: group
    end subroutine
    integer(c_int) function c_group_connect(group, dtype, order) &
        bind(c, name="meshard_group_connect")
      import
      type(c_ptr), value :: group
      integer(c_int), value :: dtype, order
    end function
    integer(c_int) function c_group_set_timeout(group, timeout) &
        bind(c, name="meshard_group_set_timeout")
      import
      type(c_ptr), value :: group
      real(c_double), value :: timeout
    end function
    real(c_double) function c_group_timeout(group) bind(c, name="meshard_group_timeout")
      import
      type(c_ptr), value :: group
    end function
    integer(c_int) function c_box_of(mesh, shape, ndim, split, rank, box) &
        bind(c, name="meshard_box_of")
      import
      type(c_ptr), value :: mesh
      integer(c_int64_t), intent(in) :: shape(*)
      integer(c_size_t), value :: ndim
      character(kind=c_char), intent(in) :: split(*)
      integer(c_int), value :: rank
      type(c_box), intent(out) :: box
    end function
    integer(c_int) function c_tensor_create(mesh, shape, ndim, dtype, split, options, tensor) &
        bind(c, name="meshard_tensor_create")
      import
      type(c_ptr), value :: mesh
      type(c_tensor_options), intent(in) :: options
      integer(c_int64_t), intent(in) :: shape(*)
      integer(c_size_t), value :: ndim
      integer(c_int), value :: dtype
      character(kind=c_char), intent(in) :: split(*)
      type(c_ptr), intent(inout) :: tensor
    end function
    integer(c_int) function c_tensor_wrap(mesh, shape, ndim, split, memory, part, strides, &
        options, tensor) bind(c, name="meshard_tensor_wrap")
      import
      type(c_ptr), value :: mesh
      type(c_tensor_options), intent(in) :: options
      integer(c_int64_t), intent(in) :: shape(*), part(*), strides(*)
      integer(c_size_t), value :: ndim
      character(kind=c_char), intent(in) :: split(*)
      type(c_view), value :: memory
      type(c_ptr), intent(inout) :: tensor
    end function
    subroutine c_tensor_destroy(tensor) bind(c, name="meshard_tensor_destroy")
      import
      type(c_ptr), value :: tensor
    end subroutine
    integer(c_int) function c_tensor_box(tensor, box) bind(c, name="meshard_tensor_box")
      import
      type(c_ptr), value :: tensor
      type(c_box), intent(out) :: box
    end function
    integer(c_int) function c_tensor_local(tensor, view) bind(c, name="meshard_tensor_local")
      import
      type(c_ptr), value :: tensor
      type(c_view), intent(out) :: view
    end function
    integer(c_int) function c_tensor_storage(tensor, view, strides) &
        bind(c, name="meshard_tensor_storage")
      import
      type(c_ptr), value :: tensor
      type(c_view), intent(inout) :: view
      integer(c_int64_t), intent(out) :: strides(*)
    end function
    integer(c_int) function c_tensor_owner_of(tensor, index, rank) &
        bind(c, name="meshard_tensor_owner_of")
      import
      type(c_ptr), value :: tensor
      integer(c_int64_t), intent(in) :: index(*)
      integer(c_int), intent(inout) :: rank
    end function
    integer(c_int) function c_choose_grid(shape, ndim, ranks, sizes) &
        bind(c, name="meshard_choose_grid")
      import
      integer(c_int64_t), intent(in) :: shape(*)
      integer(c_size_t), value :: ndim
      integer(c_int), value :: ranks
      integer(c_int), intent(inout) :: sizes(*)
    end function
    integer(c_int) function c_tensor_fill_ghosts(tensor) bind(c, name="meshard_tensor_fill_ghosts")
      import
      type(c_ptr), value :: tensor
    end function
    integer(c_int) function c_tensor_add_ghosts(tensor) bind(c, name="meshard_tensor_add_ghosts")
      import
      type(c_ptr), value :: tensor
    end function
    integer(c_int) function c_tensor_fill_uniform(tensor, seed, low, high) &
        bind(c, name="meshard_tensor_fill_uniform")
      import
      type(c_ptr), value :: tensor
      integer(c_int64_t), value :: seed
      real(c_double), value :: low, high
    end function
    integer(c_int) function c_tensor_fill_normal(tensor, seed, mean, deviation) &
        bind(c, name="meshard_tensor_fill_normal")
      import
      type(c_ptr), value :: tensor
      integer(c_int64_t), value :: seed
      real(c_double), value :: mean, deviation
    end function
    integer(c_int) function c_tensor_scatter(tensor, whole, root) &
        bind(c, name="meshard_tensor_scatter")
      import
      type(c_ptr), value :: tensor
      type(c_view), value :: whole
      integer(c_int), value :: root
    end function
    integer(c_int) function c_tensor_gather(tensor, whole, root) &
        bind(c, name="meshard_tensor_gather")
      import
      type(c_ptr), value :: tensor
      type(c_view), value :: whole
      integer(c_int), value :: root
    end function
    integer(c_int) function c_tensor_all_gather(tensor, whole) &
        bind(c, name="meshard_tensor_all_gather")
      import
      type(c_ptr), value :: tensor
      type(c_view), value :: whole
    end function
    integer(c_int) function c_tensor_copy(source, tensor) bind(c, name="meshard_tensor_copy")
      import
      type(c_ptr), value :: tensor, source
    end function
    integer(c_int) function c_redistribution_create(source, into, options, plan) &
        bind(c, name="meshard_redistribution_create")
      import
      type(c_ptr), value :: source, into, options
      type(c_ptr), intent(inout) :: plan
    end function
    integer(c_int) function c_redistribution_run(plan, source, into, options) &
        bind(c, name="meshard_redistribution_run")
      import
      type(c_ptr), value :: plan, source, into, options
    end function
    subroutine c_redistribution_destroy(plan) bind(c, name="meshard_redistribution_destroy")
      import
      type(c_ptr), value :: plan
    end subroutine
    integer(c_int) function c_state_create(group, state) bind(c, name="meshard_state_create")
      import
      type(c_ptr), value :: group
      type(c_ptr), intent(inout) :: state
    end function
    subroutine c_state_destroy(state) bind(c, name="meshard_state_destroy")
      import
      type(c_ptr), value :: state
    end subroutine
    integer(c_int) function c_state_add_tensor(state, section, name, tensor) &
        bind(c, name="meshard_state_add_tensor")
      import
      type(c_ptr), value :: state, tensor
      character(kind=c_char), intent(in) :: section(*), name(*)
    end function
    integer(c_int) function c_state_add_value(state, section, name, number, dtype) &
        bind(c, name="meshard_state_add_value")
      import
      type(c_ptr), value :: state, number
      character(kind=c_char), intent(in) :: section(*), name(*)
      integer(c_int), value :: dtype
    end function
    integer(c_int) function c_state_add_values(state, section, name, values) &
        bind(c, name="meshard_state_add_values")
      import
      type(c_ptr), value :: state
      character(kind=c_char), intent(in) :: section(*), name(*)
      type(c_view), value :: values
    end function
    integer(c_int) function c_save(state, path, options) bind(c, name="meshard_save")
      import
      type(c_ptr), value :: state
      character(kind=c_char), intent(in) :: path(*)
      type(c_save_options), intent(in) :: options
    end function
    integer(c_int) function c_state_wait(state) bind(c, name="meshard_state_wait")
      import
      type(c_ptr), value :: state
    end function
    integer(c_int) function c_load(state, path, options) bind(c, name="meshard_load")
      import
      type(c_ptr), value :: state
      character(kind=c_char), intent(in) :: path(*)
      type(c_load_options), intent(in) :: options
    end function
    integer(c_int) function c_series_save(state, folder, step, keep, options) &
        bind(c, name="meshard_series_save")
      import
      type(c_ptr), value :: state
      character(kind=c_char), intent(in) :: folder(*)
      integer(c_int64_t), value :: step
      integer(c_int), value :: keep
      type(c_save_options), intent(in) :: options
    end function
    integer(c_int) function c_series_resume(state, folder, options, step) &
        bind(c, name="meshard_series_resume")
      import
      type(c_ptr), value :: state
      character(kind=c_char), intent(in) :: folder(*)
      type(c_load_options), intent(in) :: options
      integer(c_int64_t), intent(out) :: step
    end function
    integer(c_int) function c_series_newest(group, folder, step) &
        bind(c, name="meshard_series_newest")
      import
      type(c_ptr), value :: group
      character(kind=c_char), intent(in) :: folder(*)
      integer(c_int64_t), intent(out) :: step
    end function
    integer(c_int) function c_series_load(state, folder, step, options) &
        bind(c, name="meshard_series_load")
      import
      type(c_ptr), value :: state
      character(kind=c_char), intent(in) :: folder(*)
      integer(c_int64_t), value :: step
      type(c_load_options), intent(in) :: options
    end function
  end interface
end module
