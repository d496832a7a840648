"""meshard for PyTorch: FSDP for any module, fused optimizers and checkpoints.

    from meshard.torch import fully_shard

    for layer in model.layers:
        fully_shard(layer)
    fully_shard(model)

The `torch.distributed` backend needs no import: call `init_process_group("meshard")`.
"""

from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy

from meshard.torch import full_state_dicts
from meshard.torch.fsdp import FSDPModule, fully_shard, register_fsdp_forward_method
from meshard.torch.optim import SGD, AdamW, Muon
from meshard.torch.pretrained import load_pretrained, meta_parameters, save_pretrained
from meshard.torch.sharded_tensor import ShardedTensor
from meshard.torch.state_dict import StateDict
from meshard.torch.world import context

__all__ = [
    "SGD",
    "AdamW",
    "CPUOffloadPolicy",
    "FSDPModule",
    "MixedPrecisionPolicy",
    "Muon",
    "OffloadPolicy",
    "ShardedTensor",
    "StateDict",
    "context",
    "fully_shard",
    "load_pretrained",
    "meta_parameters",
    "register_fsdp_forward_method",
    "save_pretrained",
]

full_state_dicts.install()
