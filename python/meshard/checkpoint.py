"""Saving and loading. Each call is collective over the state's group, and raises on all ranks."""

import os
from collections.abc import Callable, Sequence
from collections.abc import Mapping as Dictionary
from pathlib import Path

from meshard import _core
from meshard._core import LoadReport, Mapping, PendingSave
from meshard.state_dict import StateDict
from meshard.typing import DTypeLike

PathLike = str | os.PathLike[str]
Files = Dictionary[str, str | bytes]


def _save_options(
    files: Files | None,
    mappings: Sequence[Mapping],
    narrow: Dictionary[str, DTypeLike] | None = None,
    file_bytes: int | None = None,
) -> _core.SaveOptions:
    contents = {
        name: content.encode() if isinstance(content, str) else content
        for name, content in (files or {}).items()
    }
    return _core.SaveOptions(contents, dict(narrow or {}), mappings, file_bytes)


def save(
    state: StateDict,
    path: PathLike,
    *,
    files: Files | None = None,
    mappings: Sequence[Mapping] = (),
    narrow: Dictionary[str, DTypeLike] | None = None,
    file_bytes: int | None = None,
) -> None:
    """Write the state as a folder of safetensors files: all of it, or nothing.

    `files` adds files of rank 0, such as config.json, by name and content. `narrow` stores the
    floats of a section in a smaller dtype, as in `{"model": "bfloat16"}`. A section of more than
    `file_bytes`, by default 5 GiB, becomes several files.
    """
    _core.save(state, path, _save_options(files, mappings, narrow, file_bytes))


def save_async(
    state: StateDict,
    path: PathLike,
    *,
    files: Files | None = None,
    mappings: Sequence[Mapping] = (),
    narrow: Dictionary[str, DTypeLike] | None = None,
    file_bytes: int | None = None,
) -> PendingSave:
    """As `save`, but it returns once it has a copy of the state, which a thread then writes."""
    return _core.save_async(state, path, _save_options(files, mappings, narrow, file_bytes))


def load(
    state: StateDict,
    path: PathLike,
    *,
    strict: bool = True,
    rename: Callable[[str], str | None] | None = None,
    filter: Callable[[str], bool] | None = None,
    mappings: Sequence[Mapping] = (),
    verify_first: bool = False,
) -> LoadReport:
    """Fill the state, on any number of ranks, from a checkpoint, a Hugging Face folder or a file.

    With `strict`, a name that only the files or only the state have is an error. `rename` turns a
    stored name into the state's, or into None to skip it. `filter` chooses the names that take
    part. `verify_first` reads the data twice, to find damage before the state is touched.
    """
    options = _core.LoadOptions(strict, rename, filter, mappings, verify_first)
    return _core.load(state, path, options)


class Series:
    """A folder of checkpoints named step-N. After a save it deletes all but `keep` sound steps."""

    def __init__(
        self, folder: PathLike, *, keep: int | None = None, mappings: Sequence[Mapping] = ()
    ) -> None:
        self._series = _core.Series(folder, keep)
        self._mappings = tuple(mappings)

    def path_of(self, step: int) -> Path:
        return self._series.path_of(step)

    def resume(self, state: StateDict, *, strict: bool = True) -> int | None:
        """Load the highest sound step and return its number, or None if there are no steps."""
        options = _core.LoadOptions(strict, None, None, self._mappings, False)
        return self._series.resume(state, options)

    def save(self, state: StateDict, step: int, *, files: Files | None = None) -> None:
        self._series.save(state, step, _save_options(files, self._mappings))

    def save_async(self, state: StateDict, step: int, *, files: Files | None = None) -> PendingSave:
        """As `save`, in the background. The next save, or the context's end, waits for it."""
        return self._series.save_async(state, step, _save_options(files, self._mappings))
