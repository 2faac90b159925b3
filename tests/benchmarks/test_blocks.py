"""benchmarks/blocks.py on the hosts' own layers at a tiny length, on the CPU and with its clock mocked."""

import pytest
from host_helpers import is_patched, require

from benchmarks import blocks, measuring
from trimul import patch

pytestmark = pytest.mark.xdist_group("hosts")


@pytest.fixture(params=blocks.BLOCKS.values(), ids=list(blocks.BLOCKS))
def block(request, plain, monkeypatch):
    def time_once(call, layer):
        call(layer)
        return blocks.CALLS * (200 if is_patched(layer.tri_mul_in) else 500)

    require(request.param.packages[0])
    monkeypatch.setattr(measuring, "time_once", time_once)
    monkeypatch.setattr(blocks, "ROUNDS", 1)
    return request.param._replace(lengths=(6,))


def test_it_reports_the_default_and_the_patched_layer(block, printed_rows):
    assert blocks.report([block], "cpu")
    *cells, drift = printed_rows()[-1]
    assert cells == [block.title, "6", "500", "200", "2.50"]
    assert 0 < float(drift) < blocks.MOST_DRIFT


def test_it_fails_if_the_patched_layer_is_wrong(block, monkeypatch, capsys):
    def patch_badly(layer):
        patch(layer)
        layer.tri_mul_in.register_forward_hook(lambda _, given, update: 1.2 * update)

    monkeypatch.setattr(blocks, "patch", patch_badly)
    assert not blocks.report([block], "cpu")
    assert "WRONG" in capsys.readouterr().out


def test_it_says_what_is_missing(monkeypatch):
    monkeypatch.setattr(blocks, "require_kernels", lambda: None)
    monkeypatch.setitem(blocks.BLOCKS, "boltz", blocks.BLOCKS["boltz"]._replace(packages=("absent_host",)))
    with pytest.raises(SystemExit, match=r"^The boltz block needs absent_host"):
        blocks.main([])
