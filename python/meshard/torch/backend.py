"""The `torch.distributed` backend "meshard"."""

import os
import threading
import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from meshard import _core
from meshard._core import ANY_SOURCE, Group
from meshard._launcher import Place
from meshard.errors import Error
from meshard.torch import before_2_16, world
from meshard.torch.backend_call import Call, is_plain, lengths, reduction, split_lengths, uneven
from meshard.torch.work import JoinedWork, Work, hook_callbacks, side_stream

if torch.__version__ < "2.14":
    raise ImportError(f"the meshard backend needs PyTorch 2.14 or newer, not {torch.__version__}")

Tensors = list[torch.Tensor]
Options = Any  # PyTorch has a class of options for each call.
_CPU = torch.device("cpu")


def make_backend(options: Options) -> "Backend":
    """PyTorch calls this on the members of each new process group."""
    ranks = list(options.global_ranks_in_group)
    if not ranks:
        ranks = list(range(options.group_size))
        world.start_mpi(options.store, Place(options.group_rank, options.group_size))
    elif not world.has_context() and len(ranks) < dist.get_world_size():
        raise Error(
            "all ranks must start meshard together, but this group has only some; call "
            "meshard.torch.context() on all ranks first",
            "misuse",
        )
    description = getattr(options, "group_desc", "undefined")
    name = f"process group {options.group_id}" if description == "undefined" else description
    timeout = options.timeout.total_seconds()
    context = world.context()
    # Without the progress thread nothing would complete the futures that DDP waits for.
    needs_mpi = context.node_count > 1 or "MESHARD_SHM_BYTES" in os.environ
    if os.environ.get("MESHARD_PROGRESS") == "caller" or (
        needs_mpi and not _core.mpi_allows_threads()
    ):
        raise Error(
            "the meshard backend needs its progress thread, so it cannot run with "
            "MESHARD_PROGRESS=caller, or between nodes below MPI_THREAD_MULTIPLE"
        )
    return Backend(context.make_group(ranks, name=name, timeout=timeout))


def _only(tensors: Sequence[Any]) -> Any:
    if len(tensors) != 1:
        raise Error(f"the meshard backend takes one tensor a rank, not a list of {len(tensors)}")
    return tensors[0]


class Backend(torch._C._distributed_c10d.Backend):
    """One process group. Its methods are those that PyTorch calls."""

    supports_splitting = True

    def __init__(self, group: Group) -> None:
        super().__init__(group.rank, group.size)
        self._host = group
        self._groups = {_CPU: group}
        # A thread may send or receive while another is blocked in a collective.
        self._messages = group.duplicate(name=f"{group.name}, messages")
        self._collective_lock = threading.RLock()
        self._message_lock = threading.Lock()
        self._options = self.Options("meshard", timeout=timedelta(seconds=group.timeout))
        self._options.global_ranks_in_group = group.ranks
        self._coalesced: list[Work] | None = None
        self._collectives = 0
        self._earlier: list[weakref.ref[Work]] = []

    @property
    def options(self) -> Options:
        return self._options

    def getBackendName(self) -> str:
        return "meshard"

    def _get_sequence_number_for_group(self) -> int:
        return self._collectives

    def _set_sequence_number_for_group(self) -> None:
        """All ranks count from 0."""

    def _lock_for_collective(self) -> AbstractContextManager[object]:
        hook_callbacks.wait()
        return self._collective_lock

    def _begin(self, tensor: Tensor, options: Options) -> Call:
        """The caller holds the lock for collectives."""
        self._collectives += 1
        device = tensor.device
        group = self._groups.get(device) or self._connect(device)
        earlier = [w for each in self._earlier if (w := each()) and not w.was_waited_for]
        self._earlier = [weakref.ref(work) for work in earlier]
        return Call(group, device, earlier, blocks=not options.asyncOp)

    def _connect(self, device: torch.device) -> Group:
        if not self._groups:
            raise Error("the process group has been destroyed", "misuse")
        if device.type != "cuda" or len(self._groups) > 1:
            raise Error(f"a meshard process group works on the CPU and one GPU, not on {device}")
        host = self._host
        context = world.context_for(tuple(host.ranks), device)
        group = context.make_group(range(host.size), name=host.name, timeout=host.timeout)
        return self._groups.setdefault(device, group)

    def _end(self, call: Call, outputs: Tensors) -> Work | None:
        work = call.end(outputs)
        if work is not None:
            self._earlier.append(weakref.ref(work))
        return self._coalesce(work)

    def _coalesce(self, work: Work | None) -> Work | None:
        if work is not None and self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def allreduce(self, tensors: Tensors, options: Options) -> Work | None:
        tensor = _only(tensors)
        if tensor.is_sparse:
            return self.allreduce_sparse(tensors, options)
        # The commonest call takes a third less time without a Call.
        is_simple = tensor.is_cpu and is_plain(tensor) and not self._earlier
        if is_simple and not options.asyncOp and self._groups:
            with self._lock_for_collective():
                self._collectives += 1
                self._host.all_reduce(tensor, **reduction(options.reduceOp, tensor))
            return None
        return self.allreduce_coalesced(tensors, options)

    def allreduce_coalesced(self, tensors: Tensors, options: Options) -> Work | None:
        with self._lock_for_collective():
            call = self._begin(tensors[0], options)
            for tensor in tensors:
                values = call.output(tensor, is_read=True)
                call.run("all_reduce", values, **reduction(options.reduceOp, tensor))
            return self._end(call, tensors)

    def allreduce_sparse(self, tensors: Tensors, options: Options) -> Work:
        """Every rank gathers all entries, and adds those with the same index."""
        if options.reduceOp != dist.ReduceOp.SUM:
            raise Error("the meshard backend reduces sparse tensors only with ReduceOp.SUM")
        tensor = _only(tensors)
        own = tensor.detach().coalesce()
        with self._lock_for_collective():
            group = self._begin(tensor, options).group
            counts = group.receive_counts([len(own.values())] * group.size)
            gathered = []
            for rows in (own.indices().T, own.values()):
                gathered.append(rows.new_empty((sum(counts), *rows.shape[1:])))
                group.all_gather(rows.contiguous(), gathered[-1], counts=counts)
        total = torch.sparse_coo_tensor(
            gathered[0].T, gathered[1], own.shape, check_invariants=True
        )
        with torch.no_grad():
            tensor.copy_(total.coalesce())
        return Work([], tensors)

    def reduce(self, tensors: Tensors, options: Options) -> Work | None:
        tensor, root = _only(tensors), options.rootRank
        with self._lock_for_collective():
            call = self._begin(tensor, options)
            is_root = self.rank() == root
            values = call.output(tensor, is_read=True) if is_root else call.input(tensor)
            call.run("reduce", values, root=root, **reduction(options.reduceOp, tensor))
            return self._end(call, tensors)

    def broadcast(self, tensors: Tensors, options: Options) -> Work | None:
        tensor, root = _only(tensors), options.rootRank
        with self._lock_for_collective():
            call = self._begin(tensor, options)
            values = call.input(tensor) if self.rank() == root else call.output(tensor)
            call.run("broadcast", values, root=root)
            return self._end(call, tensors)

    def all_gather_single(self, output: Tensor, input: Tensor, options: Options) -> Work | None:
        return self.all_gather_single_coalesced([output], [input], options)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, options: Options
    ) -> Work | None:
        with self._lock_for_collective():
            call = self._begin(outputs[0], options)
            for output, input in zip(outputs, inputs, strict=True):
                call.run("all_gather", call.input(input), call.output(output))
            return self._end(call, outputs)

    def allgather(self, outputs: list[Tensors], inputs: Tensors, options: Options) -> Work | None:
        return self.allgather_coalesced([[each] for each in _only(outputs)], inputs, options)

    def allgather_coalesced(
        self, outputs: list[Tensors], inputs: Tensors, options: Options
    ) -> Work | None:
        """`outputs` has a list for each rank, with a tensor for each input."""
        if any(len(of_rank) != len(inputs) for of_rank in outputs):
            raise Error(f"each list of outputs needs {len(inputs)} tensors, one for each input")
        with self._lock_for_collective():
            call = self._begin(inputs[0], options)
            for input, *parts in zip(inputs, *outputs, strict=True):
                own, joined = call.input(input).view(-1), call.joined_output(parts)
                call.run("all_gather", own, joined, counts=uneven(lengths(parts)))
            return self._end(call, [tensor for of_rank in outputs for tensor in of_rank])

    def gather(self, outputs: list[Tensors], inputs: Tensors, options: Options) -> Work | None:
        input, root = _only(inputs), options.rootRank
        parts = _only(outputs) if self.rank() == root else []
        with self._lock_for_collective():
            call = self._begin(input, options)
            joined = call.joined_output(parts) if self.rank() == root else None
            call.run("gather", call.input(input).view(-1), joined, root=root, counts=lengths(parts))
            return self._end(call, parts)

    def gather_single(self, output: Tensor, input: Tensor, options: Options) -> Work | None:
        with self._lock_for_collective():
            call = self._begin(input, options)
            whole = call.output(output) if self.rank() == options.rootRank else None
            call.run("gather", call.input(input), whole, root=options.rootRank)
            return self._end(call, [output])

    def scatter(self, outputs: Tensors, inputs: list[Tensors], options: Options) -> Work | None:
        output, root = _only(outputs), options.rootRank
        parts = _only(inputs) if self.rank() == root else []
        with self._lock_for_collective():
            call = self._begin(output, options)
            joined = call.joined_input(parts) if self.rank() == root else None
            own = call.output(output).view(-1)
            call.run("scatter", joined, own, root=root, counts=lengths(parts))
            return self._end(call, outputs)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, options: Options) -> Work | None:
        return self.reduce_scatter_single_coalesced([output], [input], options)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, options: Options
    ) -> Work | None:
        with self._lock_for_collective():
            call = self._begin(outputs[0], options)
            for output, input in zip(outputs, inputs, strict=True):
                how = reduction(options.reduceOp, input)
                call.run("reduce_scatter", call.input(input), call.output(output), **how)
            return self._end(call, outputs)

    def reduce_scatter(
        self, outputs: Tensors, inputs: list[Tensors], options: Options
    ) -> Work | None:
        with self._lock_for_collective():
            call = self._begin(outputs[0], options)
            for output, parts in zip(outputs, inputs, strict=True):
                joined, own = call.joined_input(parts), call.output(output).view(-1)
                how = reduction(options.reduceOp, output)
                call.run("reduce_scatter", joined, own, counts=uneven(lengths(parts)), **how)
            return self._end(call, outputs)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_rows: list[int],
        input_rows: list[int],
        options: Options,
    ) -> Work | None:
        with self._lock_for_collective():
            call = self._begin(output, options)
            sent = call.input(input)
            if sent.untyped_storage() is output.untyped_storage():
                sent = sent.clone()
            # One rank may give splits where another leaves them out, so all pass counts.
            call.run(
                "all_to_all",
                sent.view(-1),
                call.output(output).view(-1),
                input_counts=split_lengths(input, input_rows, self.size()),
                output_counts=split_lengths(output, output_rows, self.size()),
            )
            return self._end(call, [output])

    def alltoall(self, outputs: Tensors, inputs: Tensors, options: Options) -> Work | None:
        with self._lock_for_collective():
            call = self._begin(outputs[0], options)
            counts = {"input_counts": lengths(inputs), "output_counts": lengths(outputs)}
            call.run("all_to_all", call.joined_input(inputs), call.joined_output(outputs), **counts)
            return self._end(call, outputs)

    def barrier(self, options: Options) -> Work | None:
        with self._lock_for_collective():
            for device in self._groups.keys() - {_CPU}:
                torch.cuda.current_stream(device).synchronize()
                side_stream(device).synchronize()
            call = self._begin(torch.empty(0, device=_CPU), options)
            before = call.group.timeout
            if options.timeout > timedelta(0) and not options.asyncOp:
                call.group.timeout = options.timeout.total_seconds()
            try:
                call.run("barrier")
            finally:
                call.group.timeout = before
            return self._end(call, [])

    def monitored_barrier(self, options: Options, _wait_all_ranks: bool) -> None:
        """The error of any barrier names all ranks that are missing."""
        options.asyncOp = False
        options.timeout = max(options.timeout, timedelta(milliseconds=1))
        self.barrier(options)

    def _message(self, name: str, tensors: Tensors, peer: int, tag: int) -> Work | None:
        """GPU tensors pass through host memory, since NCCL has no tags and no wildcards."""
        tensor = _only(tensors)
        with self._message_lock:
            call = Call(self._messages, _CPU, [], blocks=False)
            values = call.input(tensor) if name == "send" else call.output(tensor, is_read=True)
            call.run(name, values.view(-1), peer, tag=tag)
            return self._coalesce(call.end(tensors, peer if name == "recv" else None))

    def send(self, tensors: Tensors, peer: int, tag: int) -> Work | None:
        return self._message("send", tensors, peer, tag)

    def recv(self, tensors: Tensors, peer: int, tag: int) -> Work | None:
        return self._message("recv", tensors, peer, tag)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work | None:
        return self._message("recv_up_to", tensors, ANY_SOURCE, tag)

    def start_coalescing(self) -> None:
        self._coalesced = []

    def end_coalescing(self) -> Work:
        works, self._coalesced = self._coalesced or [], None
        return JoinedWork(works)

    def split(self, _store: dist.Store, ranks: list[int], options: Options) -> "Backend | None":
        if self.rank() not in ranks:
            return None
        parent = self._host
        group = world.context().make_group(
            [parent.ranks[rank] for rank in ranks],
            name=f"{parent.name}/{ranks[0]}",
            timeout=options._timeout.total_seconds() if options else parent.timeout,
        )
        return Backend(group)

    def perform_nocolor_split(self, _device: torch.device) -> None:
        """Ranks outside a new group take no part in making it."""

    def set_timeout(self, timeout: timedelta) -> None:
        self._options._timeout = timeout
        for group in (*self._groups.values(), self._messages):
            group.timeout = timeout.total_seconds()

    def shutdown(self) -> None:
        """Calls that are under way go on, and keep their group until they are complete."""
        groups, self._groups = self._groups, {}
        for group in (*groups.values(), self._messages):
            group._announce_departure("it has destroyed the process group")

    abort = shutdown


if torch.__version__ < "2.16":
    before_2_16.install(Backend)
