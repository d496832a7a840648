"""Hugging Face folders, for models of the transformers library."""

import contextlib
import copy
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

import torch
from torch import nn

import meshard
from meshard.checkpoint import PathLike
from meshard.torch.fsdp import FSDPModule
from meshard.torch.state_dict import StateDict


class Tokenizer(Protocol):
    def save_pretrained(self, folder: str, /) -> object: ...


@contextlib.contextmanager
def meta_parameters() -> Iterator[None]:
    """Modules that are made in this block get their parameters on the meta device.

    Unlike with `torch.device("meta")`, their buffers are real. Some, such as a table of rotary
    frequencies, are in no checkpoint.
    """

    def move(_module: nn.Module, _name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        if parameter.is_meta:
            return None
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    handle = nn.modules.module.register_module_parameter_registration_hook(move)
    try:
        yield
    finally:
        handle.remove()


def load_pretrained(
    model: nn.Module,
    folder: PathLike,
    *,
    strict: bool = True,
    mappings: Sequence[meshard.Mapping] = (),
) -> meshard.LoadReport:
    """Collective. Load a model from a folder of safetensors files. Each rank reads its pieces."""
    state = StateDict(model)
    names = model.state_dict().keys()
    prefix = getattr(model, "base_model_prefix", "") + "."
    skipped = list(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())

    def rename(stored: str) -> str | None:
        # A model with a head and its base model load each other's files.
        for name in (stored, prefix + stored, stored.removeprefix(prefix)):
            if name in names:
                return name
        return None if any(re.search(pattern, stored) for pattern in skipped) else stored

    return meshard.load(state, folder, strict=strict, rename=rename, mappings=mappings)


def save_pretrained(
    model: nn.Module,
    folder: PathLike,
    *,
    tokenizer: Tokenizer | None = None,
    dtype: torch.dtype | None = None,
    mappings: Sequence[meshard.Mapping] = (),
) -> None:
    """Collective. Write a folder that `from_pretrained` opens. `dtype` may narrow the weights."""
    with tempfile.TemporaryDirectory() as scratch:
        if config := copy.deepcopy(getattr(model, "config", None)):
            kind = model._original_class if isinstance(model, FSDPModule) else type(model)
            config.architectures = [kind.__name__]
            config.dtype = next(p.dtype for p in model.parameters() if p.is_floating_point())
            config.save_pretrained(scratch)
        for part in (getattr(model, "generation_config", None), tokenizer):
            if part is not None:
                part.save_pretrained(scratch)
        files = {path.name: path.read_bytes() for path in Path(scratch).iterdir()}
    narrow = {"model": dtype} if dtype else None
    meshard.save(StateDict(model), folder, files=files, narrow=narrow, mappings=mappings)
