"""Makes `get_model_state_dict(full_state_dict=True)` and its kin gather ShardedTensors.

PyTorch gathers only its own tensor classes there, and has no way to register another. A script that
then read the result on rank 0 alone would wait for the other ranks.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import state_dict as pytorch

from meshard.torch.nested import map_tensors
from meshard.torch.sharded_tensor import ShardedTensor


def install() -> None:
    original = pytorch._maybe_full_or_cpu_state_dict

    def gather_first(state: dict[str, Any], options: pytorch.StateDictOptions) -> dict[str, Any]:
        def gather(tensor: torch.Tensor) -> torch.Tensor:
            if not isinstance(tensor, ShardedTensor):
                return tensor
            whole = tensor.full_tensor()
            if not options.cpu_offload:
                return whole
            # Then only rank 0 gets the result.
            return whole.new_empty(0) if dist.is_initialized() and dist.get_rank() else whole.cpu()

        return original(map_tensors(gather, state) if options.full_state_dict else state, options)

    pytorch._maybe_full_or_cpu_state_dict = gather_first
