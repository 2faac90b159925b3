"""The fixtures that the tests of arguments and of `explain` share."""

import pytest
import torch

from trimul.dispatch import pytorch
from trimul.dispatch.cache import PLANS
from trimul.runtime.launch import Launch


@pytest.fixture
def no_launches(monkeypatch):
    def launch(*arguments):
        pytest.fail("something was computed")

    PLANS.clear()  # A warm plan would not use the ordinary launch.
    monkeypatch.setattr(Launch, "run", launch)
    monkeypatch.setattr(pytorch, "naive_update", launch)


@pytest.fixture
def sharded():
    """A function that shards a tensor as the last of three ranks, which cannot communicate, would hold it."""
    from torch.distributed.tensor import DeviceMesh, DTensor, Shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def shard(tensor, axis=0):
        local = tensor.chunk(3, axis)[2].contiguous()
        return DTensor.from_local(local, mesh, [Shard(axis)], shape=tensor.shape, stride=tensor.stride())

    torch.distributed.init_process_group("fake", rank=2, world_size=3, store=FakeStore())
    try:
        mesh = DeviceMesh("cpu", [0, 1, 2])
        yield shard
    finally:
        torch.distributed.destroy_process_group()
