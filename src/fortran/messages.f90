!> Blocking messages. See groups.f90.
module meshard_messages
  use meshard_arguments
  use meshard_c_collectives_api
  use meshard_calls
  use meshard_reducing
  implicit none
  private

  type, public, abstract, extends(reducing_group) :: messaging_group
  contains
    procedure :: send, recv, exchange, recv_up_to, probe, try_probe
  end type

contains

  subroutine send(self, input, to, device, stat, tag)
    class(messaging_group), intent(in) :: self
    type(*), dimension(..), intent(in), target :: input
    integer, intent(in) :: to
    integer, intent(in), optional :: device, tag
    integer, intent(out), optional :: stat
    type(dense_array) :: given
    type(group_call), target :: it

    call given%take(input, device)
    call it%start(given%view, device=device, send_tag=tag)
    call report(c_send(self%handle, it%input, to, it%options), stat)
  end subroutine

  subroutine recv(self, output, from, device, stat, tag)
    class(messaging_group), intent(in) :: self
    type(*), dimension(..), intent(inout), target :: output
    integer, intent(in) :: from
    integer, intent(in), optional :: device, tag
    integer, intent(out), optional :: stat
    type(dense_array) :: filled
    type(group_call), target :: it

    call filled%take(output, device)
    call it%start(output=filled%view, device=device, recv_tag=tag)
    call report(c_recv(self%handle, it%output, from, it%options), stat)
    call filled%write_back()
  end subroutine

  subroutine exchange(self, input, to, output, from, device, stat, send_tag, recv_tag)
    class(messaging_group), intent(in) :: self
    type(*), dimension(..), intent(in), target :: input
    integer, intent(in) :: to, from
    type(*), dimension(..), intent(inout), target :: output
    integer, intent(in), optional :: device, send_tag, recv_tag
    integer, intent(out), optional :: stat
    type(dense_array) :: given, filled
    type(group_call), target :: it

    call given%take(input, device)
    call filled%take(output, device)
    call it%start(given%view, filled%view, device, send_tag=send_tag, recv_tag=recv_tag)
    call report(c_exchange(self%handle, it%input, to, it%output, from, it%options), stat)
    call filled%write_back()
  end subroutine

  !> Receives a message of any length that fits. `info%count` says how much of the output it filled.
  subroutine recv_up_to(self, output, from, info, stat, tag, record_size)
    class(messaging_group), intent(in) :: self
    type(*), dimension(..), intent(inout), target :: output
    integer, intent(in) :: from
    type(meshard_message_info), intent(out), target :: info
    integer, intent(out), optional :: stat
    integer, intent(in), optional :: tag, record_size
    type(dense_array) :: filled
    type(group_call), target :: it

    call filled%take(output)
    call it%start(output=filled%view, recv_tag=tag)
    call it%count_records(filled%array, record_size, stat)
    if (.not. it%is_valid) return
    call report(c_recv_up_to(self%handle, it%output, from, it%options, c_loc(info)), stat)
    call filled%write_back()
  end subroutine

  !> Waits for a message, and leaves it for the next receive that fits.
  subroutine probe(self, from, info, stat, tag)
    class(messaging_group), intent(in) :: self
    integer, intent(in) :: from
    type(meshard_message_info), intent(out), target :: info
    integer, intent(out), optional :: stat
    integer, intent(in), optional :: tag

    call report(c_probe(self%handle, from, or_else(tag, 0), c_loc(info)), stat)
  end subroutine

  !> The same without waiting. If there is none, `info%source` is meshard_nobody.
  subroutine try_probe(self, from, info, stat, tag)
    class(messaging_group), intent(in) :: self
    integer, intent(in) :: from
    type(meshard_message_info), intent(out), target :: info
    integer, intent(out), optional :: stat
    integer, intent(in), optional :: tag

    call report(c_try_probe(self%handle, from, or_else(tag, 0), c_loc(info)), stat)
  end subroutine
end module
