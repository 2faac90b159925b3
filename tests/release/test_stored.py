"""What users of earlier releases have on disk, and the names that their code calls, keep working.

The files in format-1/ were written by the code of commit c227a46, on a CPU with torch 2.13.0 and Boltz 2.2.1:

    git worktree add ../first c227a46
    TRITON_INTERPRET=1 PYTHONPATH=../first/src python tests/release/write_format_1.py tests/release/format-1

Those in format-2/ were written in the same way by commit 7e90065 and write_format_2.py.

Each NAME.case.pt holds an input and the result that this commit gave for it in float64. The programs were
exported at another length than their case's, and saved without their stack traces. control.pt2 is a program
without trimul, which tells whether the installed torch can read the others at all.

Never write them again: if a test here fails, the package has broken a promise. A new format gets a new
folder. Use only public names and `torch.ops` here.
"""

import inspect
import io
import operator
import os
import pickletools
import re
import sys
import types
import zipfile
from pathlib import Path

import pytest
import torch
from model_helpers import IEEE_BOUND, relative_error

import trimul

FOLDER = Path(__file__).parent / "format-1"
WRITTEN_BY_TORCH = "2.13"
BOLTZ = "boltz.model.layers.triangular_mult"
# For float16 operands. The stored layers are narrow, and a norm over few channels magnifies rounding.
BOUND, GRADIENT_BOUND = 2e-3, 5e-3


def find(name):
    (path,) = FOLDER.parent.glob(f"format-*/{name}")
    return path


def load_case(name, device):
    return torch.load(find(f"{name}.case.pt"), map_location=device, weights_only=True)


def load_pickle(name, device):
    return torch.load(FOLDER / f"{name}.pt", map_location=device, weights_only=False)


def load_program(name, device):
    """The program that calls the op of this name, as a module."""
    try:
        torch.export.load(FOLDER / "control.pt2").module()
    except Exception as error:
        if torch.__version__ >= WRITTEN_BY_TORCH:
            raise
        pytest.skip(f"torch {torch.__version__} cannot read what {WRITTEN_BY_TORCH} exports: {error}")
    program = torch.export.load(find(f"{name}.pt2"))
    assert getattr(torch.ops.trimul, name).default in [node.target for node in program.graph.nodes]
    return program.module().to(device)


@torch.no_grad()
def assert_gives_its_result(module, case, bound):
    y = module(case["x"], case["mask"])
    assert y.dtype == torch.float32
    assert relative_error(y, case["y"]) <= bound


# State dicts and pickles


def test_a_state_dict(device):
    layer = trimul.TriangleMultiplication(24, 16, bias=True, device=device)
    layer.load_state_dict(torch.load(FOLDER / "state_dict.pt", weights_only=True))
    assert_gives_its_result(layer, load_case("state_dict", device), BOUND)


def test_a_pickled_module(device):
    layer = load_pickle("module", device)
    assert type(layer) is trimul.TriangleMultiplication
    assert "direction='incoming', precision='ieee'" in repr(layer)
    assert_gives_its_result(layer, load_case("module", device), IEEE_BOUND)


def test_a_pickled_patched_layer(device):
    if os.environ.get("TRIMUL_REQUIRE_HOSTS") != "1":
        pytest.importorskip(BOLTZ, reason="needs Boltz; the next test loads the same file without it")
    layer, case = load_pickle("boltz", device), load_case("boltz", device)
    assert_gives_its_result(layer, case, IEEE_BOUND)
    assert trimul.unpatch(layer) == 1
    assert type(layer) is sys.modules[BOLTZ].TriangleMultiplicationIncoming
    assert_gives_its_result(layer, case, BOUND)


def test_a_pickled_patched_layer_runs_none_of_its_hosts_code_once_loaded(device, monkeypatch):
    def forward(self, x, mask):
        assert loading, "the layer is not patched"
        x = self.norm_in(x)
        a, b = (self.p_in(x) * self.g_in(x).sigmoid() * mask[..., None]).chunk(2, -1)
        return self.p_out(self.norm_out(torch.einsum("bkih,bkjh->bijh", a, b))) * self.g_out(x).sigmoid()

    host = type("TriangleMultiplicationIncoming", (torch.nn.Module,), dict(__module__=BOLTZ, forward=forward))
    for name in ("boltz", "boltz.model", "boltz.model.layers", BOLTZ):
        monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
    sys.modules[BOLTZ].TriangleMultiplicationIncoming = host
    loading = True  # The host's code gets its trial then.
    layer = load_pickle("boltz", device)
    loading = False
    assert_gives_its_result(layer, load_case("boltz", device), IEEE_BOUND)
    assert trimul.unpatch(layer) == 1
    assert type(layer) is host


@pytest.mark.parametrize(
    ("name", "named"),
    [("module", "trimul.module TriangleMultiplication"), ("boltz", "trimul.hosts new_layer")],
)
def test_what_the_pickles_name(name, named):
    with zipfile.ZipFile(FOLDER / f"{name}.pt") as archive:
        codes = pickletools.genops(archive.read(f"{name}/data.pkl"))
    assert [text for code, text, _ in codes if code.name == "GLOBAL" and "trimul" in text] == [named]


# Exported programs


def test_a_program_that_updates(device):
    assert_gives_its_result(load_program("update", device), load_case("update", device), BOUND)


def test_a_program_that_adds_in_place(device):
    case = load_case("add_update", device)
    assert_gives_its_result(load_program("add_update", device), case, IEEE_BOUND)
    assert relative_error(case["x"], case["y"]) <= IEEE_BOUND


@pytest.mark.parametrize("op", ["update_saving", "update_saving_2"])
def test_a_program_that_trains(device, op):
    module, case = load_program(op, device), load_case(op, device)
    leaves = {"x": case["x"].requires_grad_(), **dict(module.named_parameters())}
    y = module(case["x"], case["mask"])
    assert relative_error(y, case["y"]) <= BOUND
    y.backward(case["upstream"])
    assert leaves.keys() == case["gradients"].keys()
    for name, expected in case["gradients"].items():
        assert relative_error(leaves[name].grad, expected) <= GRADIENT_BOUND, name


# The files themselves

# An absolute path, on Unix or Windows, or any source file. Each is too long for a tensor to hold by chance.
PATH = re.compile(rb"(?<![\w.])(/[\w.-]{2,}){2,}/|[A-Z]:\\+\w{3,}\\|\w{3,}\.py\b|site-packages")


def contents(name, data):
    """(name, bytes) of a file and of all that is inside it, however deep."""
    yield name, data
    if data.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            for member in archive.namelist():
                yield from contents(f"{name}:{member}", archive.read(member))


def paths_in(name, data):
    return [(where, match[0]) for where, part in contents(name, data) for match in PATH.finditer(part)]


@pytest.mark.parametrize("name", sorted(path.name for path in FOLDER.parent.glob("format-*/*.pt*")))
def test_a_file_is_small_and_holds_no_path(name):
    data = find(name).read_bytes()
    assert len(data) < 100_000
    assert not paths_in(name, data)


@pytest.mark.parametrize("path", ["/home/someone/model", r"C:\\Users\\someone", "layers.py"])
def test_a_path_would_be_found_inside_nested_archives(path):
    data = f'File "{path}", line 1'.encode() * 9
    for _ in range(2):
        with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("member", data)
        data = file.getvalue()
    assert "outer:member:member" in dict(paths_in("outer", data))


# Signatures

# fmt: off
RELEASED = {
    "TriangleMultiplication": (
        lambda dim, hidden_dim=None, direction="outgoing", *, bias=False, eps=1e-5, precision=None,
        device=None, dtype=None: None
    ),
    "TriangleMultiplication.forward": (
        lambda self, x, mask=None, *, add_to_input=False, max_workspace_bytes=None: None
    ),
    "custom_kernel": lambda data: None,
    "explain": lambda *args, **kwargs: None,
    "patch": lambda model, *, precision=None: None,
    "triangle_multiplicative_update": (
        lambda x, direction="outgoing", mask=None, norm_in_weight=None, norm_in_bias=None, p_in_weight=None,
        p_in_bias=None, g_in_weight=None, g_in_bias=None, norm_out_weight=None, norm_out_bias=None,
        p_out_weight=None, p_out_bias=None, g_out_weight=None, g_out_bias=None, eps=1e-5, precision=None, *,
        add_to_input=False, max_workspace_bytes=None: None
    ),
    "unpatch": lambda model: None,
}
# fmt: on


def keeps_signature(function, released):
    """Whether every call that `released` accepts still means the same. It may have gained options."""
    new, old = inspect.signature(function).parameters, inspect.signature(released).parameters
    for position, (name, was) in enumerate(old.items()):
        now = new.get(name)
        if now is None or (was.default is not was.empty and now.default != was.default):
            return False
        if was.kind is was.KEYWORD_ONLY:
            if now.kind not in (now.KEYWORD_ONLY, now.POSITIONAL_OR_KEYWORD):
                return False
        elif now.kind is not was.kind or (was.kind is not was.VAR_KEYWORD and list(new)[position] != name):
            return False
    added = [now for name, now in new.items() if name not in old]
    return all(
        now.default is not now.empty or now.kind in (now.VAR_POSITIONAL, now.VAR_KEYWORD) for now in added
    )


@pytest.mark.parametrize("name", RELEASED)
def test_a_public_name_keeps_its_signature(name):
    assert name.split(".")[0] in trimul.__all__
    function = operator.attrgetter(name)(trimul)
    accepted = [RELEASED[name]]
    if name == "explain":  # It takes the update's arguments, and may come to spell them out.
        accepted.append(RELEASED["triangle_multiplicative_update"])
    assert any(keeps_signature(function, released) for released in accepted), inspect.signature(function)


@pytest.mark.parametrize(
    ("function", "kept"),
    [
        pytest.param(lambda a, b=1, *, c=2: None, True, id="same"),
        pytest.param(lambda a, b=1, d=0, *, e=0, c=2: None, True, id="options added"),
        pytest.param(lambda a, d=0, b=1, *, c=2: None, False, id="option inserted"),
        pytest.param(lambda a, b=1, *, c=2, d: None, False, id="requirement added"),
        pytest.param(lambda z, b=1, *, c=2: None, False, id="renamed"),
        pytest.param(lambda a, b=1: None, False, id="removed"),
        pytest.param(lambda b=1, a=0, *, c=2: None, False, id="reordered"),
        pytest.param(lambda a, b=0, *, c=2: None, False, id="default changed"),
        pytest.param(lambda a, *, b=1, c=2: None, False, id="made keyword-only"),
        pytest.param(lambda a, /, b=1, *, c=2: None, False, id="made positional-only"),
    ],
)
def test_which_changes_keep_a_signature(function, kept):
    assert keeps_signature(function, lambda a, b=1, *, c=2: None) == kept


OPTIONS = "bool incoming, float eps, bool ieee, ScalarType output"
FLAT = (
    "Tensor? mask, Tensor? norm_weight, Tensor? norm_bias, Tensor? left, Tensor? left_gate, Tensor? right, "
    "Tensor? right_gate, Tensor? out_gate, Tensor? out_norm_weight, Tensor? out_norm_bias, Tensor? out, "
    "Tensor? left_bias, Tensor? left_gate_bias, Tensor? right_bias, Tensor? right_gate_bias, "
    f"Tensor? out_gate_bias, Tensor? out_bias, {OPTIONS}"
)
SCHEMAS = {
    "bounded_update": f"(Tensor x, Tensor? mask, Tensor?[] weights, {OPTIONS}, SymInt bound) -> Tensor",
    "bounded_add_update": f"(Tensor(a!) x, Tensor? mask, Tensor?[] weights, {OPTIONS}, SymInt bound) -> ()",
    "traced_update": f"(Tensor x, {FLAT}, Tensor? bound) -> Tensor",
    "traced_add_update": f"(Tensor(a!) x, {FLAT}, Tensor? bound) -> Tensor(a!)",
    "update": f"(Tensor x, Tensor? mask, Tensor?[] weights, {OPTIONS}, int? bound=None) -> Tensor",
    "add_update": f"(Tensor(a!) x, Tensor? mask, Tensor?[] weights, {OPTIONS}, int? bound=None) -> ()",
    "update_saving": (
        "(Tensor x, Tensor? mask, Tensor? norm_weight, Tensor? norm_bias, Tensor? left, Tensor? left_gate, "
        "Tensor? right, Tensor? right_gate, Tensor? out_gate, Tensor? out_norm_weight, "
        "Tensor? out_norm_bias, Tensor? out, Tensor? left_bias, Tensor? left_gate_bias, Tensor? right_bias, "
        "Tensor? right_gate_bias, Tensor? out_gate_bias, Tensor? out_bias, "
        f"{OPTIONS}) -> (Tensor, Tensor, Tensor)"
    ),
    "update_backward": (
        "(Tensor upstream, Tensor x, Tensor product, Tensor tables, Tensor?[] weights, bool[] wanted, "
        f"{OPTIONS}) -> (Tensor, Tensor)"
    ),
}
SCHEMAS["update_saving_2"] = SCHEMAS["update_saving"]
SUM = "Tensor? dropout_mask, bool residual, ScalarType? update"
SUMMED = f"Tensor? mask, Tensor?[] weights, {OPTIONS}, SymInt? bound, {SUM}"
SCHEMAS |= {
    "sum_update": f"(Tensor x, {SUMMED}) -> Tensor",
    "sum_add_update": f"(Tensor(a!) x, {SUMMED}) -> ()",
    "sum_saving": f"(Tensor x, {FLAT}, {SUM}) -> (Tensor, Tensor, Tensor)",
    "sum_backward": SCHEMAS["update_backward"].replace(OPTIONS, f"{OPTIONS}, {SUM}"),
    "traced_sum_update": f"(Tensor x, {FLAT}, Tensor? bound, {SUM}) -> Tensor",
    "traced_sum_add_update": f"(Tensor(a!) x, {FLAT}, Tensor? bound, {SUM}) -> Tensor(a!)",
}


@pytest.mark.parametrize(
    ("dtype", "planes"), [(torch.float32, torch.float16), (torch.bfloat16,) * 2], ids=str
)
def test_the_op_in_a_new_graph_saves_what_its_name_stands_for(device, dtype, planes):
    """Compiled code from a cache checks these. If they must change, give the op a new name."""
    layer = trimul.TriangleMultiplication(128, 128).to(device, dtype)
    graph = torch.export.export(layer, (torch.ones(2, 9, 9, 128, dtype=dtype, device=device),))
    (node,) = graph.graph.find_nodes(op="call_function", target=torch.ops.trimul.update_saving_2.default)
    saved = [(tensor.numel(), tensor.dtype) for tensor in node.meta["val"][1:]]
    assert saved == [(16 * 2 * 64 * 128, planes), (212992, torch.uint8)]


@pytest.mark.parametrize("name", SCHEMAS)
def test_an_op_keeps_its_schema(name):
    """Exported programs pass arguments by these names."""
    assert str(getattr(torch.ops.trimul, name).default._schema) == f"trimul::{name}{SCHEMAS[name]}"
