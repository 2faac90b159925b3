"""The calls that compute-sanitizer watches reach the kernels that their comments name."""

from dataclasses import replace

import torch
from paths import H100, Outline, assert_path, decision_for

from tools import ragged_calls as calls
from trimul.dispatch.workspace import ALLOCATOR_SLACK, BUFFERS
from trimul.forward.chunked import divide


def contraction(n, lengths):
    return "cublas" if n == lengths[-1] else "hopper"


def test_the_leaderboards_calls():
    paths = [
        dict(project="hopper", finish="hopper", gate="recomputed"),
        dict(project="hopper", finish="hopper", gate="stored"),
        dict(project="portable", finish="portable", tiled=False),
        dict(project="portable", gate="stored", tiled=True),
    ]
    for widths, claims in zip(calls.LEADERBOARD_WIDTHS, paths, strict=True):
        for n in calls.LEADERBOARD_LENGTHS:
            contract = contraction(n, calls.LEADERBOARD_LENGTHS)
            assert_path(Outline(*widths, n=n, leaderboard=True), "hopper", contract=contract, **claims)


def test_the_models_calls():
    paths = [
        dict(project="hopper", late_norm=False, backward="hopper"),
        dict(project="hopper", late_norm=True, backward="wide", backward_source_gradients=2),
        dict(project_smem_blocks=2, finish_smem_blocks=7, backward="wide", backward_source_gradients=0),
        dict(project="portable", finish="portable", backward="fused"),
        dict(tiled=True, backward="tiled"),
    ]
    for (dim, hidden, _, _), claims in zip(calls.MODELS, paths, strict=True):
        for n in calls.MODEL_LENGTHS:
            call = Outline(dim, hidden, torch.bfloat16, n=n, gradients=("x",))
            contract = contraction(n, calls.MODEL_LENGTHS)
            assert_path(call, "hopper", contract=contract, backward_contract=contract, **claims)


def test_the_bounded_calls_go_in_blocks():
    for dim, hidden, direction, bound in calls.MODELS:
        problem = decision_for(Outline(dim, hidden, torch.bfloat16, n=calls.BOUNDED_LENGTH), H100).problem
        problem = replace(problem, variant=problem.variant._replace(incoming=direction == "incoming"))
        assert 0 < divide(problem, bound, BUFFERS * ALLOCATOR_SLACK).lines < problem.n


def test_the_calls_in_full_float32():
    for n in calls.MODEL_LENGTHS:
        assert_path(Outline(*calls.IEEE_WIDTHS, n=n, ieee=True), "hopper", contract="portable")
