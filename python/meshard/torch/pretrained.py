"""Hugging Face folders, for models of the transformers library."""

import contextlib
import copy
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

import torch
from torch import nn

import meshard
from meshard.checkpoint import PathLike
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
    """Collective. Load a model from a folder of safetensors files. Each rank reads its pieces.

    Without `mappings`, a model of transformers renames, stacks and joins the stored tensors as its
    `from_pretrained` would.
    """
    state = StateDict(model)
    stored = [tensor.name for tensor in meshard.list_tensors(folder, state.group)]
    if mappings or not hasattr(model, "base_model_prefix"):
        return meshard.load(state, folder, strict=strict, mappings=mappings)
    from meshard.torch.transformers_names import plan_load

    renamed, conversions = plan_load(model, stored)
    return meshard.load(
        state,
        folder,
        strict=strict,
        rename=lambda name: renamed.get(name, name),
        mappings=conversions,
    )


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
            config.architectures = [type(model).__name__]
            config.dtype = next(p.dtype for p in model.parameters() if p.is_floating_point())
            config.save_pretrained(scratch)
        for part in (getattr(model, "generation_config", None), tokenizer):
            if part is not None:
                part.save_pretrained(scratch)
        files = {path.name: path.read_bytes() for path in Path(scratch).iterdir()}
    narrow = {"model": dtype} if dtype else None
    meshard.save(StateDict(model), folder, files=files, narrow=narrow, mappings=mappings)
