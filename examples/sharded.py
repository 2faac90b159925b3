"""Share the rows of a pair tensor among processes.

torchrun --standalone --nproc-per-node 2 examples/sharded.py
"""

import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, empty, ones

import trimul

device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if device == "cuda" else "gloo")
mesh = init_device_mesh(device, (dist.get_world_size(),))

torch.manual_seed(0)  # Every rank must have the same weights.
layer = trimul.TriangleMultiplication(128, direction="outgoing").to(device, torch.bfloat16)

# Each rank allocates and fills only its own rows. The ranks need not divide n.
n = 2001 if device == "cuda" else 51
x = empty(1, n, n, 128, dtype=torch.bfloat16, device_mesh=mesh, placements=[Shard(1)])
mask = ones(1, n, n, dtype=torch.bool, device_mesh=mesh, placements=[Shard(1)])
torch.manual_seed(1 + dist.get_rank())
x.to_local().normal_()

with torch.no_grad():
    update = layer(x, mask)  # It is sharded as x is.

print(f"Rank {dist.get_rank()} holds {tuple(update.to_local().shape)} of {tuple(update.shape)}", flush=True)
dist.destroy_process_group()
