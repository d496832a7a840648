!> Contexts and meshes, with the contracts of meshard/context.hpp and meshard/mesh.hpp.
module meshard_meshes
  use meshard_arguments
  use meshard_c_async_api
  use meshard_group_base
  use meshard_groups
  use meshard_streams
  use mpi_f08, only: MPI_Comm
  implicit none
  private
  public :: own_rank

  !> As an axis's size: whatever the other axes leave.
  integer, parameter, public :: meshard_rest = -1

  !> MPI's thread levels, for `start`.
  integer, parameter, public :: meshard_thread_single = 0, meshard_thread_funneled = 1, &
    meshard_thread_serialized = 2, meshard_thread_multiple = 3

  type, public :: meshard_context
    type(c_ptr) :: handle = c_null_ptr
  contains
    procedure, private :: create_on_all, create_on_comm, create_on_integer
    generic :: create => create_on_comm, create_on_integer
    procedure :: start => create_on_all
    procedure :: destroy => destroy_context, abort => abort_job, fail
    procedure :: name => context_name, rank => context_rank, size => context_size, world
    procedure :: make_group, make_stream, wrap_cuda_stream
  end type

  type, public :: meshard_mesh
    type(c_ptr) :: handle = c_null_ptr
    integer, private :: rank = -1
  contains
    procedure :: create => create_mesh, destroy => destroy_mesh
    procedure :: size => axis_size, coordinate, neighbor, group, submesh
  end type

  interface
    integer(c_int) function c_open(comm, device, timeout, name, thread_level, context) &
        bind(c, name="meshard_fortran_open")
      import
      integer(c_int), intent(in), optional :: comm, thread_level
      integer(c_int), value :: device
      real(c_double), intent(in), optional :: timeout
      character(kind=c_char), intent(in) :: name(*)
      type(c_ptr), intent(inout) :: context
    end function
  end interface

contains

  function c_name(name)
    character(*), intent(in), optional :: name
    character(:, kind=c_char), allocatable :: c_name

    c_name = c_null_char
    if (present(name)) c_name = c_text(name)
  end function

  !> On all ranks. If MPI is not running yet, this starts it, and `destroy` ends it.
  subroutine create_on_all(self, device, timeout, stat, name, thread_level)
    class(meshard_context), intent(out) :: self
    integer, intent(in), optional :: device
    real(c_double), intent(in), optional :: timeout
    integer, intent(out), optional :: stat
    character(*), intent(in), optional :: name
    integer, intent(in), optional :: thread_level

    call report(c_open(device=or_else(device, 0), timeout=timeout, name=c_name(name), &
      thread_level=thread_level, context=self%handle), stat)
  end subroutine

  subroutine create_on_comm(self, comm, device, timeout, stat, name)
    class(meshard_context), intent(out) :: self
    type(MPI_Comm), intent(in) :: comm
    integer, intent(in), optional :: device
    real(c_double), intent(in), optional :: timeout
    integer, intent(out), optional :: stat
    character(*), intent(in), optional :: name

    call self%create(comm%MPI_VAL, device, timeout, stat, name)
  end subroutine

  subroutine create_on_integer(self, comm, device, timeout, stat, name)
    class(meshard_context), intent(out) :: self
    integer, intent(in) :: comm
    integer, intent(in), optional :: device
    real(c_double), intent(in), optional :: timeout
    integer, intent(out), optional :: stat
    character(*), intent(in), optional :: name

    call report(c_open(comm, or_else(device, 0), timeout, c_name(name), context=self%handle), stat)
  end subroutine

  !> Collective. It reports an error that shows only now, such as a rank that skipped a call.
  subroutine destroy_context(self, stat)
    class(meshard_context), intent(inout) :: self
    integer, intent(out), optional :: stat

    if (present(stat)) stat = meshard_ok
    if (c_associated(self%handle)) call report(c_context_close(self%handle), stat)
    call c_context_destroy(self%handle)
    self%handle = c_null_ptr
  end subroutine

  !> Ends the whole job with status 1, and prints one message for all ranks.
  subroutine abort_job(self, message)
    class(meshard_context), intent(in) :: self
    character(*), intent(in) :: message

    call c_abort(self%handle, c_text(message))
  end subroutine

  !> Local. Ends the context on this rank at once, and leaves the job running. Its other ranks get
  !> meshard_error_peer_failed with the message. Destroy the context afterwards.
  subroutine fail(self, message, stat)
    class(meshard_context), intent(in) :: self
    character(*), intent(in) :: message
    integer, intent(out), optional :: stat

    call report(c_context_fail(self%handle, c_text(message)), stat)
  end subroutine

  function context_name(self) result(name)
    class(meshard_context), intent(in) :: self
    character(:), allocatable :: name
    type(c_ptr) :: text

    text = c_context_name(self%handle)
    if (.not. c_associated(text)) call report(meshard_error_misuse)
    name = meshard_text(text)
  end function

  integer function context_rank(self)
    class(meshard_context), intent(in) :: self

    context_rank = c_context_rank(self%handle)
    if (context_rank < 0) call report(meshard_error_misuse)
  end function

  integer function context_size(self)
    class(meshard_context), intent(in) :: self

    context_size = c_context_size(self%handle)
    if (context_size < 0) call report(meshard_error_misuse)
  end function

  type(meshard_group) function world(self)
    class(meshard_context), intent(in) :: self

    world%handle = c_context_world(self%handle)
    if (.not. c_associated(world%handle)) call report(meshard_error_misuse)
  end function

  !> Collective over `ranks` alone. A new group of those context ranks, in that order.
  subroutine make_group(self, ranks, group, name, timeout, stat)
    class(meshard_context), intent(in) :: self
    integer, intent(in) :: ranks(:)
    type(meshard_group), intent(out) :: group
    character(*), intent(in), optional :: name
    real(c_double), intent(in), optional :: timeout
    integer, intent(out), optional :: stat
    character(kind=c_char), allocatable, target :: letters(:)
    type(c_group_options) :: options

    call group_options(name, timeout, letters, options)
    call report(c_context_make_group(self%handle, ranks, size(ranks, kind=c_size_t), options, &
      group%handle), stat)
  end subroutine

  !> Local. By default on the context's device.
  subroutine make_stream(self, name, stream, device, stat)
    class(meshard_context), intent(in) :: self
    character(*), intent(in) :: name
    type(meshard_stream), intent(out) :: stream
    integer, intent(in), optional :: device
    integer, intent(out), optional :: stat
    type(c_stream_options) :: options

    options%struct_size = c_sizeof(options)
    options%device = or_else(device, 0)
    call report(c_stream_create(self%handle, c_text(name), options, stream%handle), stat)
  end subroutine

  !> Local. `cuda_stream` is your cudaStream_t, which stays yours.
  subroutine wrap_cuda_stream(self, cuda_stream, name, stream, stat)
    class(meshard_context), intent(in) :: self
    type(c_ptr), intent(in) :: cuda_stream
    character(*), intent(in) :: name
    type(meshard_stream), intent(out) :: stream
    integer, intent(out), optional :: stat

    call report(c_stream_wrap_cuda(self%handle, cuda_stream, c_text(name), stream%handle), stat)
  end subroutine

  !> Collective. `axes` are names with commas between them. Ranks run fastest along the last, as
  !> in MPI_Cart_create.
  subroutine create_mesh(self, context, axes, sizes, ranks, stat)
    class(meshard_mesh), intent(out) :: self
    type(meshard_context), intent(in) :: context
    character(*), intent(in) :: axes
    integer, intent(in) :: sizes(:)
    integer, intent(in), optional :: ranks(:)
    integer, intent(out), optional :: stat
    character(kind=c_char), target :: letters(len(axes) + 1)
    integer(c_int), allocatable, target :: listed(:)
    type(c_axis) :: named(size(sizes))
    type(c_mesh_options) :: options
    integer :: axis, first, last

    letters = transfer(axes // ",", letters)
    if (count(letters == ",") /= size(sizes)) then
      call refuse('the axes "' // trim(axes) // '" need one size each', stat)
      return
    end if
    last = 0
    do axis = 1, size(sizes)
      first = last + findloc(letters(last + 1:) /= " ", .true., dim=1)
      last = last + findloc(letters(last + 1:) == ",", .true., dim=1)
      letters(first + len_trim(axes(first:last - 1))) = c_null_char
      named(axis) = c_axis(c_loc(letters(first)), sizes(axis))
    end do
    options%struct_size = c_sizeof(options)
    if (present(ranks)) then
      listed = [ranks, 0]
      options%ranks = c_loc(listed)
      options%rank_count = size(ranks)
    end if
    self%rank = c_context_rank(context%handle)
    call report(c_mesh_create(context%handle, named, size(named, kind=c_size_t), options, &
      self%handle), stat)
  end subroutine

  !> In the context.
  integer function own_rank(mesh)
    type(meshard_mesh), intent(in) :: mesh

    own_rank = mesh%rank
  end function

  subroutine destroy_mesh(self)
    class(meshard_mesh), intent(inout) :: self

    call c_mesh_destroy(self%handle)
    self%handle = c_null_ptr
  end subroutine

  integer function axis_size(self, axis, stat)
    class(meshard_mesh), intent(in) :: self
    character(*), intent(in) :: axis
    integer, intent(out), optional :: stat

    call report(c_mesh_size(self%handle, c_text(axis), axis_size), stat)
  end function

  !> From 0.
  integer function coordinate(self, axis, stat)
    class(meshard_mesh), intent(in) :: self
    character(*), intent(in) :: axis
    integer, intent(out), optional :: stat

    call report(c_mesh_coordinate(self%handle, c_text(axis), coordinate), stat)
  end function

  !> The context rank that lies `steps` further along an axis. Past an end it is meshard_nobody,
  !> unless the axis is periodic.
  integer function neighbor(self, axis, steps, periodic, stat)
    class(meshard_mesh), intent(in) :: self
    character(*), intent(in) :: axis
    integer, intent(in) :: steps
    logical, intent(in), optional :: periodic
    integer, intent(out), optional :: stat

    call report(c_mesh_neighbor(self%handle, c_text(axis), steps, flag_of(periodic), neighbor), &
      stat)
  end function

  !> The first request for several axes is collective over the group.
  type(meshard_group) function group(self, axes, stat)
    class(meshard_mesh), intent(in) :: self
    character(*), intent(in) :: axes
    integer, intent(out), optional :: stat

    call report(c_mesh_group(self%handle, c_text(axes), group%handle), stat)
  end function

  !> A new mesh: the slice through this rank that keeps only `axes`.
  type(meshard_mesh) function submesh(self, axes, stat)
    class(meshard_mesh), intent(in) :: self
    character(*), intent(in) :: axes
    integer, intent(out), optional :: stat

    submesh%rank = self%rank
    call report(c_mesh_submesh(self%handle, c_text(axes), submesh%handle), stat)
  end function
end module
