"""DTensors sharded by rows, on real local ranks. One launch for each world runs all the cases in ranks.py."""

import json
import os
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist
from outside import ROOT

if not dist.is_available():
    pytest.skip("this PyTorch has no torch.distributed", allow_module_level=True)

from ranks import CASES

from trimul.forward.sharded import shares

pytestmark = pytest.mark.xdist_group("distributed")

TIMEOUT = 400
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
WORLDS = [pytest.param(("nccl", 1), marks=pytest.mark.gpu), ("gloo", 2), ("gloo", 3)]


def run_together(commands, folder, environment):
    """Each command's exit status, or None if it took too long; and all that they printed."""
    paths = os.pathsep.join(filter(None, [str(ROOT / "src"), str(ROOT), environment.get("PYTHONPATH")]))
    environment = environment | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"}
    environment |= {"GLOO_SOCKET_IFNAME": LOOPBACK, "NCCL_SOCKET_IFNAME": LOOPBACK}
    log, deadline = folder / "log", time.monotonic() + TIMEOUT
    with log.open("a") as output:
        processes = [
            subprocess.Popen(
                [sys.executable, *map(str, command)], env=environment, stdout=output, stderr=output
            )
            for command in commands
        ]
    try:
        while None in (statuses := [process.poll() for process in processes]) and time.monotonic() < deadline:
            time.sleep(0.1)
    finally:
        for process in processes:
            process.terminate()  # torchrun passes this on to its ranks.
            process.wait()
    return statuses, log.read_text()


@pytest.fixture(scope="module", params=WORLDS, ids="{0[0]}-{0[1]}".format)
def world(request, tmp_path_factory):
    """Each rank's results, and a log. With a GPU, gloo's ranks all share it."""
    backend, ranks = request.param
    if not dist.is_backend_available(backend):
        pytest.skip(f"this PyTorch has no {backend}")
    folder = tmp_path_factory.mktemp(backend)
    commands = [
        [ROOT / "tests" / "support" / "ranks.py", folder, backend, ranks, rank] for rank in range(ranks)
    ]
    statuses, log = run_together(commands, folder, dict(os.environ))
    reports = [folder / f"{rank}.json" for rank in range(ranks)]
    results = [json.loads(report.read_text()) if report.exists() else {} for report in reports]
    if "skip" in results[0]:
        pytest.skip(results[0]["skip"])
    return results, statuses, log


@pytest.mark.parametrize("case", CASES)
def test_every_rank_passes(world, case):
    results, _, _ = world
    outcomes = [result.get(case, "It stopped before this case ended.") for result in results]
    assert not any(outcomes), "\n".join(f"Rank {rank}: {outcome}" for rank, outcome in enumerate(outcomes))


def test_every_rank_exits_cleanly(world):
    _, statuses, log = world
    assert set(statuses) == {0}, log


@pytest.mark.parametrize("ranks", [1, 2, 3, 8])
def test_shares_are_those_of_torch_chunk(ranks):
    for total in range(1, 20):
        sizes = [len(piece) for piece in torch.empty(total).chunk(ranks)]
        assert shares(total, ranks) == sizes + [0] * (ranks - len(sizes))


@pytest.mark.parametrize(
    ("n", "rows"), [(51, [26, 25]), pytest.param(2001, [2001], marks=pytest.mark.gpu)], ids=["cpu", "gpu"]
)
def test_the_example(tmp_path, n, rows):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    if len(rows) > 1:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [*torchrun, "--nproc-per-node", len(rows), ROOT / "examples" / "sharded.py"]
    statuses, log = run_together([command], tmp_path, environment)
    assert statuses == [0], log
    for rank, count in enumerate(rows):
        assert f"Rank {rank} holds (1, {count}, {n}, 128) of (1, {n}, {n}, 128)" in log
