"""Works around faults that Python backends meet in PyTorch 2.14 and 2.15. 2.16 has none of them."""

import threading
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from meshard.torch.work import Work

_BaseBackend = torch._C._distributed_c10d.Backend


def install(backend_class: type[Any]) -> None:
    _set_missing_flags(backend_class)
    _keep_until_shutdown(backend_class)
    _forward_to_work()


def _set_missing_flags(backend_class: type[Any]) -> None:
    """Reading a flag that the subclass leaves out recurses without end."""
    for name, member in vars(_BaseBackend).items():
        if "supports_" in name and isinstance(member, property) and name not in vars(backend_class):
            setattr(backend_class, name, False)


def _keep_until_shutdown(backend_class: type[Any]) -> None:
    """With TORCH_DISTRIBUTED_DEBUG=DETAIL, PyTorch keeps only the C++ half of a backend."""
    kept: set[object] = set()
    construct, shut_down = backend_class.__init__, backend_class.shutdown

    def construct_and_keep(backend: object, *arguments: object) -> None:
        construct(backend, *arguments)
        kept.add(backend)

    def shut_down_and_drop(backend: object) -> None:
        shut_down(backend)
        kept.discard(backend)

    backend_class.__init__ = construct_and_keep
    backend_class.shutdown = backend_class.abort = shut_down_and_drop


class _Search(threading.local):
    is_active = False


_search = _Search()


class _Found(Exception):
    """Its argument is the Work behind a handle."""


def _work_behind(handle: dist.Work) -> Work | None:
    """None for the handles of other backends."""
    if type(handle) is not dist.Work:
        return None
    _search.is_active = True
    try:
        handle.get_future()
    except _Found as found:
        work: Work = found.args[0]
        return work
    except RuntimeError:
        pass  # Gloo's sends and receives have no future.
    finally:
        _search.is_active = False
    return None


def _forward_to_work() -> None:
    """The handle that a caller gets passes only `wait` and `get_future` on to our Work.

    So its `is_completed` stays false for ever. The other methods reach the Work through
    `get_future`, which is the one of those two that does not block.
    """
    get_future = Work.get_future

    def choose_get_future(work: Work) -> Callable[[], object]:
        def reveal() -> NoReturn:
            raise _Found(work)

        return reveal if _search.is_active else get_future.__get__(work)

    def forward(name: str) -> None:
        original = getattr(dist.Work, name)

        def method(handle: dist.Work) -> object:
            work = _work_behind(handle)
            return original(handle) if work is None else getattr(work, name.lstrip("_"))()

        setattr(dist.Work, name, method)

    # A property adds no frame between `get_future` and its caller, which it inspects.
    Work.get_future = property(choose_get_future)  # type: ignore[method-assign, assignment]
    for name in ("is_completed", "result", "source_rank", "_source_rank"):
        forward(name)
