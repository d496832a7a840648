"""How transformers turns the tensors of a folder into those of a model, as meshard's mappings."""

import re
from collections.abc import Sequence
from typing import Any

from torch import nn
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from meshard._core import Mapping
from meshard.errors import Error


def plan_load(
    model: nn.Module, stored_names: Sequence[str]
) -> tuple[dict[str, str | None], list[Mapping]]:
    """The new name of each stored tensor, or None to skip it, and the mappings for those names."""
    state = model.state_dict()
    transforms = get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
    skipped = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()

    renamed: dict[str, str | None] = {}
    mappings: dict[str, Mapping] = {}
    for stored in stored_names:
        name, pattern = loading.rename_source_key(
            stored, renamings, converters, model.base_model_prefix, state
        )
        if name not in state:
            is_skipped = stored not in state and any(re.search(each, stored) for each in skipped)
            renamed[stored] = None if is_skipped else stored
        elif pattern is None:
            renamed[stored] = name
        else:
            converter = next(each for each in converters if pattern in each.source_patterns)
            mappings[name] = _mapping_for(name, stored, converter)
            expert = re.findall(r"\.(\d+)\.", stored)[-1]
            renamed[stored] = f"{name}.part{converter.source_patterns.index(pattern)}.{expert}"
    return renamed, list(mappings.values())


def _mapping_for(name: str, stored: str, converter: Any) -> Mapping:
    """Knows stacks of experts, each of which may be joined from several tensors."""
    steps = [(type(step).__name__, getattr(step, "dim", -1)) for step in converter.operations]
    joins = [dim for kind, dim in steps[1:] if kind == "Concatenate" and dim > 0]
    if steps[0] != ("MergeModulelist", 0) or len(joins) != len(steps) - 1 or len(joins) > 1:
        raise Error(
            f'transformers converts "{stored}" with {[kind for kind, _ in steps]}, which '
            "load_pretrained cannot do by itself; pass mappings, or call from_pretrained before "
            "fully_shard"
        )
    parts = [f"{name}.part{part}.{{expert}}" for part in range(len(converter.source_patterns))]
    return Mapping([name], parts, dim=joins[0] - 1 if joins else 0)
