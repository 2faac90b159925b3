"""A patched layer keeps to a limit on its workspace, and tries again when memory runs out."""

import contextlib
import itertools
import pickle
import warnings
import weakref
from types import SimpleNamespace

import pytest
import torch
from allocations import on_allocation
from host_helpers import both_directions, build, build_block, inputs, is_patched, patched
from inputs import normal, pick, randomise
from model_helpers import BOUNDS, IEEE_BOUND, Recorder, relative_error

from trimul import explain, patch
from trimul.dispatch import call, frugal, workspace
from trimul.dispatch.plans import WARNED
from trimul.runtime.limit import parse_limit

pytestmark = pytest.mark.xdist_group("hosts")
IN_PLACE = {"inplace_safe": True, "_add_with_inplace": True}
RETRIED = "trimul ran out of memory, and tried again in a bounded workspace, which is slower."


@pytest.fixture(autouse=True)
def forget():
    """What other tests' calls have said, and what this one's learn."""
    WARNED.clear()
    yield
    frugal.CEILINGS.clear()
    frugal.UNMET.clear()


@pytest.fixture
def bounds(monkeypatch):
    """The bound of each attempt."""
    found, run_eagerly = [], call.run_eagerly

    def record(x, mask, weights, variant, bound, dropout):
        found.append(bound)
        return run_eagerly(x, mask, weights, variant, bound, dropout)

    monkeypatch.setattr(call, "run_eagerly", record)
    return found


@contextlib.contextmanager
def remarks():
    """Yields a list that gets trimul's warnings, but for those of a slower path."""
    said = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield said
    texts = (str(warning.message) for warning in caught)
    said += [text for text in texts if text.startswith("trimul") and "is using" not in text]


@contextlib.contextmanager
def capped(size):
    """The kernels' buffers may take this many bytes at once. It yields what they did take."""
    taken = SimpleNamespace(now=0, peak=0)

    def give_back(size):
        taken.now -= size

    def take(tensor, allocator):
        if taken.now + tensor.nbytes > size:
            raise torch.OutOfMemoryError("none left")
        taken.now += tensor.nbytes
        taken.peak = max(taken.peak, taken.now)
        weakref.finalize(tensor, give_back, tensor.nbytes)

    with on_allocation(take):
        yield taken


def peak_of(layer, z, mask):
    with capped(2**60) as taken:
        layer(z.clone(), mask, **IN_PLACE)
    return taken.peak


@torch.no_grad()
@both_directions
def test_it_tries_again_and_adds_the_update_once(device, fastest_family, bounds, direction):
    theirs = build("openfold", direction).to(device)
    ours = patched(theirs)
    z, mask = inputs(n=pick(gpu=384, interpreter=3), batch=3, device=device)
    update = theirs(z, mask)
    room = peak_of(ours, z, mask) - 1  # So the first attempt fails while it holds a buffer.
    bounds.clear()
    with remarks() as said, capped(room):
        for _ in range(2):
            total = z.clone()
            assert ours(total, mask, **IN_PLACE) is total
            assert relative_error(total - z, update) < 2 * BOUNDS[torch.float32]
    assert said == [RETRIED]
    assert bounds[0] is None and None not in bounds[1:]
    assert bounds[-1] == bounds[-2], "the second call did not start from the bound that had worked"


@torch.no_grad()
def test_if_nothing_fits_the_error_gets_out_and_z_is_whole(device, fastest_family, bounds):
    z, mask = inputs(n=256, batch=4, device=device)
    before, layer = z.clone(), patched(build("openfold")).to(device)
    with capped(2**20), pytest.raises(torch.OutOfMemoryError, match="none left"), remarks():
        layer(z, mask, **IN_PLACE)
    assert torch.equal(z, before)
    assert len(bounds) == 5 and bounds[1:] == sorted(set(bounds[1:]), reverse=True)
    assert not frugal.CEILINGS


def test_a_call_with_gradients_is_neither_limited_nor_tried_again(device, fastest_family, bounds):
    layer = patched(build("openfold"), max_workspace="1KB").to(device)
    with capped(0), pytest.raises(torch.OutOfMemoryError):
        layer(*inputs(device=device))
    assert bounds == [None]


@torch.no_grad()
def test_a_retry_keeps_the_residual_and_the_dropout_that_a_block_handed_over(plain, monkeypatch):
    def none_left(*arguments):
        raise torch.OutOfMemoryError("none left")

    theirs, run = build_block("boltz", dropout=0.5)
    ours = patched(randomise(theirs).train())
    monkeypatch.setattr("trimul.dispatch.pytorch.naive_update", none_left)
    results = []
    with remarks() as said:
        for block in theirs, ours:
            torch.manual_seed(0)
            results.append(run(block, *inputs(), False))
    assert said == [RETRIED]
    assert relative_error(*results) < IEEE_BOUND
    assert "fused in 2 of 2" in explain(ours)


@torch.no_grad()
@pytest.mark.parametrize(("blocks", "repeated"), [(0, True), (1, False)])
def test_plain_pytorch_is_not_tried_again_once_it_has_written(plain, monkeypatch, bounds, blocks, repeated):
    finish, count = workspace.naive_finish, itertools.count()

    def scarce(*arguments):
        if next(count) == blocks:
            raise torch.OutOfMemoryError("none left")
        return finish(*arguments)

    monkeypatch.setattr(workspace, "naive_finish", scarce)
    theirs, (z, mask) = build("openfold"), inputs(n=16)
    ours, expected = patched(theirs, max_workspace="200KB"), z + theirs(z, mask)
    with (
        remarks(),
        contextlib.nullcontext() if repeated else pytest.raises(torch.OutOfMemoryError, match="a part"),
    ):
        ours(z, mask, **IN_PLACE)
    assert len(bounds) == 1 + repeated
    assert (relative_error(z, expected) < IEEE_BOUND) == repeated


@torch.no_grad()
@pytest.mark.parametrize(
    ("limit", "bound"), [("200KB", 200_000), (150_000, 150_000), ("2.5x", 163_840), ("8 GiB", None)]
)
def test_a_limit_bounds_the_calls_that_need_it(plain, bounds, limit, bound):
    theirs, (z, mask) = build("openfold"), inputs(n=16)
    ours = pickle.loads(pickle.dumps(patched(theirs, max_workspace=limit)))
    with remarks() as said:
        assert relative_error(ours(z, mask), theirs(z, mask)) < IEEE_BOUND
    assert (bounds, said) == ([bound], [])
    assert f"workspace limited to {limit}" in explain(ours)
    patch(ours)
    assert "limited" not in explain(ours)


@torch.no_grad()
@pytest.mark.parametrize("kernels", ["fastest_family", "plain"])
def test_a_limit_that_is_too_small_gets_the_least_that_works(request, device, bounds, kernels):
    request.getfixturevalue(kernels)
    theirs = build("openfold").to(device)
    ours = patched(theirs, max_workspace="0.01x")
    z = normal(2, 3, 3, 32, device=device)
    before, update = z.clone(), theirs(z, z[..., 0])
    with remarks() as said:
        ours(z, z[..., 0], **IN_PLACE)  # The copy of a mask that lies within z counts too.
        ours(before[:, :2, :2].contiguous())
    assert relative_error(z - before, update) < 2 * BOUNDS[torch.float32]
    (remark,) = said
    assert "workspace of 0.01x" in remark and f"or {bounds[0] / z.nbytes:.2f}x" in remark

    with pytest.MonkeyPatch.context() as patching, pytest.raises(ValueError, match="expected at least"):
        patching.setattr("trimul.hosts.layer.within", lambda limit, call: call._replace(bound=bounds[0] - 1))
        ours(z, z[..., 0], **IN_PLACE)


@torch.no_grad()
def test_a_compiled_layer_says_that_it_has_no_limit(plain):
    theirs = build("openfold")
    ours = torch.compile(patched(theirs, max_workspace="1.5x"), fullgraph=True, backend=Recorder())
    with remarks() as said:
        assert relative_error(ours(*inputs()), theirs(*inputs())) < IEEE_BOUND
    assert said == ["trimul does not limit the workspace of calls inside torch.compile."]


@pytest.mark.parametrize(
    ("text", "size"),
    [("8GB", 8 * 10**9), ("0.5gib", 2**29), (" 1.1 MB", 1_100_000), (".5X", 500), ("3x", 3000)],
)
def test_how_a_limit_is_read(text, size):
    assert parse_limit(text).bytes_for(1000) == size


@pytest.mark.parametrize("bad", ["", "8", "8G", "x", "0x", "-1GB", "nanx", "1,5x", 0, -1, 1.5, True])
def test_a_bad_limit_is_refused_and_nothing_is_patched(bad):
    layer = build("openfold")
    with pytest.raises((TypeError, ValueError), match=r"^max_workspace is .*; expected .*8GB.*1\.5x"):
        patch(layer, max_workspace=bad)
    assert not is_patched(layer)


@contextlib.contextmanager
def card_capped(extra):
    """torch's allocator may reserve this many more bytes."""
    torch.cuda.empty_cache()
    _, total = torch.cuda.mem_get_info()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + extra) / total)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.gpu
@torch.no_grad()
@both_directions
def test_it_finishes_on_a_card_with_less_room_than_protenix_needs(device, family, direction):
    """Protenix's own layer holds one operand and half of z, and its blocks besides."""
    theirs = build("protenix", direction, dim=128, hidden=128).to(device)
    ours = patched(theirs)
    z = torch.randn(1536, 1536, 128, device=device, dtype=torch.bfloat16)
    with torch.autocast("cuda", torch.bfloat16):
        before, spare = z[::7].cpu().float(), z.clone()  # On the card it would pin a larger cached block.
        expected = theirs(z.clone(), **IN_PLACE)[::7].cpu() - before
        with card_capped(3 * z.nbytes // 2), remarks() as said:
            assert ours(z, **IN_PLACE) is z
            with pytest.raises(torch.OutOfMemoryError):
                theirs(spare, **IN_PLACE)
    assert said == [RETRIED]
    # Two bfloat16 updates differ by about 1e-2.
    assert relative_error(z[::7].cpu() - before, expected) < 3e-2
