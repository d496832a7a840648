"""Names for type annotations."""

from typing import Any, Literal, Protocol, TypeAlias

# NumPy, PyTorch and CuPy share no base class, and the buffer protocol has no type before 3.12.
Array: TypeAlias = Any
"""Anything with DLPack or the buffer protocol."""

DTypeLike: TypeAlias = Any
"""A name such as "float32", or a dtype of NumPy, PyTorch or CuPy."""

Device: TypeAlias = Literal["cpu", "cuda"]
Norm: TypeAlias = Literal["two", "max"]
SumOrder: TypeAlias = Literal["automatic", "ordered", "native"]

Op: TypeAlias = Literal[
    "sum",
    "avg",
    "prod",
    "min",
    "max",
    "logical_and",
    "logical_or",
    "logical_xor",
    "bit_and",
    "bit_or",
    "bit_xor",
]

ErrorCode: TypeAlias = Literal[
    "invalid_argument",
    "misuse",
    "mismatch",
    "timeout",
    "peer_failed",
    "cancelled",
    "out_of_memory",
    "io",
    "bad_file",
    "mpi",
    "unavailable",
    "cuda",
    "nccl",
    "not_finite",
]


class MpiComm(Protocol):
    """A communicator of mpi4py."""

    def py2f(self) -> int: ...
