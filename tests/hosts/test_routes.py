"""Which blocks get their residual fused. Any other gets the real update, and every one computes the same.

The layer is the stand-in for OpenFold's, so no host is needed.
"""

import importlib.util
import textwrap
import threading
import warnings

import pytest
import torch
from host_helpers import DIM, build, inputs, patched
from inputs import normal, random_dropout
from model_helpers import IEEE_BOUND, relative_error

from trimul import explain
from trimul.hosts.probe import warnings_ignored

pytestmark = pytest.mark.usefixtures("plain")

SOURCE = """
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

OFF = False
ON = True
KEPT = []

class Double(torch.autograd.Function):
    forward = staticmethod(lambda ctx, u: 2 * u)
    backward = staticmethod(lambda ctx, grad: 2 * grad)

class Drop(nn.Module):
    def forward(self, u):
        return u * u.new_ones(u.size(0), 1, 1, u.shape[-1]).cumsum(-1).to(u.dtype)

class Lazy(nn.Module):
    fused = False

    def forward(self, z, u):
        self.fused = True
        if self.fused:
            return torch.lerp(z, u, 0.5)
        return z + u

def add(z, u, scale=1):
    return z + u * scale

def add_unless_off(z, u):
    if OFF and u.is_cuda:
        return z + Double.apply(u)
    return z + u

def add_unless_on(z, u):
    if ON:
        return z + Double.apply(u)
    return z + u

def change_and_add(z, u):
    z.mul_(2)
    return z + u

def keep_and_add(z, u):
    KEPT.append(u)
    return z + u

def add_without_gradients(z, u):
    with torch.no_grad():
        return z + u

def add_in_place(z, u):
    z += u
    return z

def add_sometimes(z, u):
    if z.dim() > 9:
        return z + u
    return u

def add_all(*terms):
    return terms[0] + terms[1]

class Block(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.drop, self.plain_drop = layer, Drop(), nn.Dropout(0.0)
        self.lazy = Lazy()
        self.gain = nn.Parameter(torch.full((1,), 1.5))

    def once(self, z):
        return z + self.layer(z)

    def forward(self, z, d, safe=False):
{body}
"""

AS_OPENFOLD = "u = self.layer(z, inplace_safe=safe)\nif not safe:\n    z = z + u\nelse:\n    z = u\nreturn z"
FUSED = [
    "return z + self.layer(z)",
    "return self.layer(z) + z",
    "return z + d * self.layer(z)",
    "return self.layer(z) * d + z",
    "return (z + self.drop(self.layer(z))).tanh()",
    "return add(z, self.layer(z), scale=d)",
    "return add_unless_off(z, self.layer(z))",
    "return self.once(z)",
    "u = self.layer(z)\nreturn z + d * u",
    "u = self.layer(z)\nz = z + u\nreturn z",
    "for _ in range(2):\n    u = self.layer(z)\n    z = z + u\n    del u\nreturn z",
    AS_OPENFOLD,
]
NOT_FUSED = [
    "return self.layer(z)",
    "return d * self.layer(z)",
    "return self.drop(self.layer(z))",
    "return z - self.layer(z)",
    "return d + self.layer(z)",
    "return z + 0.5 * self.layer(z)",
    "return z + d * self.layer(z) * d",
    "return z + self.gain * self.layer(z)",
    "return z + self.layer(z).tanh()",
    "return z + Double.apply(self.layer(z))",
    "return z + self.plain_drop(self.layer(z))",
    "return z + self.layer.forward(z)",
    "return z + checkpoint(self.layer, z, use_reentrant=False)",
    "return checkpoint(self.once, z, use_reentrant=False)",
    "d = d.expand(3, -1, -1, -1, -1)\nreturn z + d * self.layer(z)",
    "return add_unless_on(z, self.layer(z))",
    "return keep_and_add(z, self.layer(z)) * KEPT.pop()",
    "return z * add_without_gradients(z, self.layer(z))",
    "return add_sometimes(z, self.layer(z)).tanh()",
    "return add_all(z, self.layer(z))",
    "u = self.layer(z)\nreturn z + u, u",
    "u = self.layer(z)\nz = z + u\nreturn z * u",
    "self.u = self.layer(z)\nreturn z + self.u, self.u",
    "get = lambda: u\nu = self.layer(z)\nz = z + u\nreturn z, get()",
    "u = self.layer(z)\nz = z + u\nreturn z, locals()['u']",
    "if ON:\n    u = self.layer(z)\n    z = z + u\nreturn z, u",
    "u = self.layer(z)\nif not ON:\n    u = z + u\nreturn u",
    "u = self.layer(z)\nz = z + u\nreturn z.tanh()",  # u would keep the old z alive.
    "for _ in (0, 1):\n    u = self.layer(z)\n    z = z + u\n    if ON: continue\n    u = z\nreturn u",
    "try:\n    u = self.layer(z)\n    return z + u\nfinally:\n    u.norm()",
    "z = z.transpose(1, 2)\nreturn (z + self.layer(z)).transpose(1, 2).view(-1)",
    "return self.lazy(z, self.layer(z))",
    "with torch.no_grad():\n    u = self.layer(z)\nreturn z + u",
]
CHANGING = [  # Autograd would refuse these.
    "u = self.layer(z)\nz.mul_(2)\nreturn z + u",
    "u = self.layer(z)\nself.layer.linear_z.weight.mul_(2)\nreturn z + u",
    "return self.layer(z) + z.mul_(2)",
    "u = self.layer(z)\nreturn z.mul_(2) + u",
    "u = self.layer(z)\nreturn z.relu_().mean() * (z + u)",
    "return change_and_add(z, self.layer(z))",
    "w = z\nz += self.layer(z)\nreturn w",
    "return z, add_in_place(z, self.layer(z))",
]


@pytest.fixture
def make_block(tmp_path):
    def make(body):
        path = tmp_path / "block.py"
        path.write_text(SOURCE.format(body=textwrap.indent(body, " " * 8)))
        spec = importlib.util.spec_from_file_location("block", path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        block = module.Block(build("openfold"))
        return block, patched(block)

    return make


def results_of(block, gradients):
    z = inputs()[0].requires_grad_(gradients)
    results = block(z, random_dropout(2, 1, z.shape[1], DIM))
    results = list(results) if isinstance(results, tuple) else [results]
    assert all(type(result) is torch.Tensor for result in results)
    if gradients:
        sum((result * normal(*result.shape, seed=2)).sum() for result in results).backward()
        results += [leaf.grad for leaf in (z, *block.parameters()) if leaf.grad is not None]
    return results


def assert_alike(block, ours, fused, gradients=True):
    for got, expected in zip(results_of(ours, gradients), results_of(block, gradients), strict=True):
        assert relative_error(got, expected) <= 10 * IEEE_BOUND
    assert f"fused in {int(fused)} of 1" in explain(ours)


@pytest.mark.parametrize("body", FUSED + NOT_FUSED)
def test_a_block_computes_the_same(make_block, body):
    assert_alike(*make_block(body), fused=body in FUSED)


@pytest.mark.parametrize("body", CHANGING)
def test_a_block_that_changes_something_before_its_sum(make_block, body):
    blocks = make_block(body)
    with torch.inference_mode():  # Its tensors do not count their changes.
        assert_alike(*blocks, fused=False, gradients=False)


def test_a_file_that_was_edited_after_its_import_is_not_believed(make_block, tmp_path):
    blocks = make_block("return z - self.layer(z).tanh()")
    path = tmp_path / "block.py"
    path.write_text(path.read_text().replace("z - self.layer(z).tanh()", "z + self.layer(z)"))
    assert_alike(*blocks, fused=False)


def test_a_block_without_a_file(make_block, tmp_path):
    blocks = make_block("return z + (d * self.layer(z))")
    (tmp_path / "block.py").unlink()
    assert_alike(*blocks, fused=False)


def test_a_helper_whose_forward_is_replaced_gets_the_real_update(make_block):
    blocks = make_block("return z + self.drop(self.layer(z))")
    for block in blocks:
        block.drop.forward = torch.tanh
    assert_alike(*blocks, fused=False)


@pytest.mark.parametrize("safe", [False, True])
def test_a_module_around_the_layer_need_not_pass_on_inplace_safe(make_block, safe):
    class Holder(torch.nn.Module):
        def forward(self, z, inplace_safe):
            return self.engine(z)

    blocks = make_block(f"safe = {safe}\n{AS_OPENFOLD}")
    for block in blocks:
        block.layer, block.layer.engine = Holder(), block.layer
    assert_alike(*blocks, fused=False)


def test_threads_that_make_their_first_calls_together_leave_the_warning_filters_be():
    before, first_inside, second_inside = list(warnings.filters), threading.Event(), threading.Event()

    def first():
        with warnings_ignored():
            first_inside.set()
            second_inside.wait()

    (thread := threading.Thread(target=first)).start()
    first_inside.wait()
    with warnings_ignored():
        second_inside.set()
        thread.join()
    assert warnings.filters == before


def test_a_bad_argument_is_refused_by_the_layers_own_call(make_block):
    _, ours = make_block("u = self.layer(z, d)\nreturn z + u")
    with pytest.raises(ValueError, match="mask has shape") as refusal:
        ours(inputs()[0], torch.ones(7))
    assert any("u = self.layer(z, d)" in str(entry.statement) for entry in refusal.traceback)
