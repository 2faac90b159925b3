"""What the Hopper projection relies on when it loads x before its programmatic dependent launch (PDL) wait.

test_compile.py has the rest: no kernel of ours lets the next one start before its own wait.
"""

import itertools

import pytest
import torch
from inputs import normal, randomise

from trimul import TriangleMultiplication
from trimul.forward.chunked import chunked_schedule
from trimul.forward.passes import passes
from trimul.kernels.configs import Kernels
from trimul.problem.sizes import Problem, Variant

pytest.importorskip("triton")


def positions(problem):
    row, column, rows, columns = problem.window
    return set(itertools.product(range(row, row + rows), range(column, column + columns)))


@pytest.mark.parametrize("lines", [0, 64], ids=["whole", "blocks"])
@pytest.mark.parametrize("incoming", [False, True])
def test_the_kernel_before_a_projection_is_ours_and_writes_none_of_its_x(monkeypatch, incoming, lines):
    monkeypatch.setattr("trimul.kernels.planner.plan_pass", lambda name, work, *_: [(name, work)])
    variant = Variant(incoming, gate_last=True, residual=True, in_place=True)
    schedule = chunked_schedule(Problem(1, 150, 128, 128, torch.float32, variant), lines)
    steps = list(passes(schedule, Kernels(*Kernels._fields), (0, 0, 0)))
    assert steps[0][0] == "pack"
    after_a_finish = [
        (written, read)
        for (first, written), (second, read) in itertools.pairwise(steps)
        if (first, second) == ("finish", "project")
    ]
    assert len(after_a_finish) == (2 if lines else 0)
    assert not any(positions(written) & positions(read) for written, read in after_a_finish)


def assert_queuing_changes_nothing(layers, x, **options):
    """Each layer adds its update to x in turn."""
    queued, waited = x.clone(), x.clone()
    for layer in layers:
        layer(waited, add_to_input=True, **options)
        torch.cuda.synchronize()
    torch.cuda._sleep(10**8)  # All the calls are then launched before the first one starts.
    for layer in layers:
        layer(queued, add_to_input=True, **options)
    assert torch.equal(queued, waited)


@pytest.mark.gpu
@pytest.mark.parametrize("n", [16, 100])
@torch.no_grad()
def test_a_projection_sees_what_the_last_calls_finish_wrote(use_family, device, n):
    use_family("hopper")
    layer = randomise(TriangleMultiplication(128, device=device, dtype=torch.bfloat16))
    assert_queuing_changes_nothing(100 * [layer], normal(n, n, 128, device=device, dtype=torch.bfloat16))


@pytest.mark.gpu
@pytest.mark.parametrize("bound", [None, 2**27 + 2**25], ids=["whole", "blocks"])
@torch.no_grad()
def test_weights_that_are_packed_beside_the_projection_are_this_calls(use_family, device, bound):
    """A late norm's are. Layers with different weights take turns in the same memory."""
    use_family("hopper")
    layers = [randomise(TriangleMultiplication(256, device=device, dtype=torch.bfloat16)) for _ in range(2)]
    for parameter in layers[1].parameters():
        parameter *= -2
    x = normal(333, 333, 256, device=device, dtype=torch.bfloat16)
    assert_queuing_changes_nothing(10 * layers, x, max_workspace_bytes=bound)
