"""The custom op, and the function under torch.compile, other tracers and CUDA graphs."""

import pytest
import torch
import torch._inductor.config
from inputs import DIM, HIDDEN, normal, random_mask, random_weights, randomise
from model_helpers import BOUNDS, DIRECTIONS, IEEE_BOUND, Recorder, formula, relative_error
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from trimul import TriangleMultiplication, triangle_multiplicative_update
from trimul.dispatch.arguments import weights_by_name

# The compiler is slow to import, so one worker runs them all.
pytestmark = pytest.mark.xdist_group("compile")

F32, BF16 = torch.float32, torch.bfloat16


def op_weights(weights):
    return list(weights_by_name(weights))


def arguments(n, device="cpu", *, batch=2, seed=0, bias=False):
    return {
        "x": normal(batch, n, n, DIM, seed=seed, device=device),
        "mask": random_mask(batch, n, n, seed=seed + 1, device=device),
        **random_weights(bias=bias, seed=seed, device=device),
    }


def opcheck(*call, op=torch.ops.trimul.update.default, **options):
    assert set(torch.library.opcheck(op, call, **options).values()) == {"SUCCESS"}


def test_opcheck_on_the_kernels(device, family):
    call = arguments(3, device, batch=1)
    opcheck(call["x"], call["mask"], op_weights(call), False, 1e-5, False, F32)


def test_opcheck_in_place_on_the_kernels(device, fastest_family):
    call = arguments(3, device, batch=1)
    options = False, 1e-5, False, F32
    opcheck(call["x"], call["mask"], op_weights(call), *options, op=torch.ops.trimul.add_update.default)


@pytest.mark.parametrize("name", ["update", "add_update", "bounded_update", "bounded_add_update"])
def test_opcheck_with_a_bound_and_a_strided_x(plain, name):
    call = arguments(5, bias=True)
    options = True, 1e-5, False, F32, 2**20
    op = getattr(torch.ops.trimul, name).default
    opcheck(call["x"].transpose(1, 2), None, op_weights(call), *options, op=op)


@pytest.mark.parametrize("name", ["update_saving", "update_saving_2"])
def test_opcheck_with_gradients(device, fastest_family, name):
    call = arguments(3, device, batch=1, bias=True)
    opcheck(
        *(call["x"].requires_grad_(), call["mask"], *op_weights(call), False, 1e-5, False, F32),
        op=getattr(torch.ops.trimul, name).default,
        # The fourth test compares whole results, and what is saved has padding that is never written.
        test_utils=("test_schema", "test_autograd_registration", "test_faketensor"),
    )


@pytest.mark.parametrize(("masked", "ieee", "output"), [(False, True, F32), (True, False, BF16)])
def test_opcheck_on_plain_pytorch_with_a_strided_x(plain, masked, ieee, output):
    call = arguments(5, bias=True)
    x, mask = call["x"].transpose(1, 2), call["mask"].bool() if masked else None
    opcheck(x, mask, op_weights(call), True, 1e-3, ieee, output)


def test_the_op_checks_its_own_arguments(plain):
    call = arguments(5)
    call["p_out_weight"] = call["p_out_weight"].T
    with pytest.raises(ValueError, match=r"^p_out_weight has shape"):
        torch.ops.trimul.update(call["x"], None, op_weights(call), False, 1e-5, False, F32)


@pytest.mark.parametrize(("direction", "dtype"), [("outgoing", F32), ("incoming", BF16)])
def test_one_graph_serves_every_length(device, family, direction, dtype):
    backend = Recorder()
    compiled = torch.compile(triangle_multiplicative_update, fullgraph=True, dynamic=True, backend=backend)
    for n in (37, 64, 149) if device.type == "cuda" else (5, 6):
        call = arguments(n, device, batch=1)
        with torch.autocast(device.type, BF16, enabled=dtype == BF16):
            y = compiled(direction=direction, **call)
        assert y.dtype == dtype
        assert relative_error(y, formula(direction=direction, **call)) <= BOUNDS[dtype]
    assert backend.updates() == [1]


def test_one_graph_serves_every_batch_and_length_past_a_tile(plain):
    backend = Recorder()
    compiled = torch.compile(triangle_multiplicative_update, fullgraph=True, dynamic=True, backend=backend)
    for batch, n in ((2, 5), (3, 64), (2, 65), (2, 130)):
        call = arguments(n, batch=batch, bias=True) | {"eps": 0.5}
        assert relative_error(compiled(**call, precision="ieee"), formula(**call)) <= IEEE_BOUND
    assert backend.updates() == [1]


def test_compiled_code_sees_a_change_of_options(plain):
    compiled = torch.compile(triangle_multiplicative_update, fullgraph=True, dynamic=True, backend=Recorder())
    for direction, eps, dtype in (
        ("outgoing", 1e-5, F32),
        ("outgoing", 0.5, F32),
        ("incoming", 0.5, F32),
        ("incoming", 0.5, BF16),
    ):
        call = arguments(5) | {"direction": direction, "eps": eps}
        with torch.autocast("cpu", BF16, enabled=dtype == BF16):
            y = compiled(**call)
        assert y.dtype == dtype
        assert relative_error(y, formula(**call)) <= BOUNDS[dtype]


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_code_adds_to_its_input(device, fastest_family, backend):
    torch.compiler.reset()
    compiled = torch.compile(triangle_multiplicative_update, fullgraph=True, dynamic=True, backend=backend)
    for n, stance in ((5, "default"), (149 if device.type == "cuda" else 6, "fail_on_recompile")):
        call = arguments(n, device, batch=1)
        before, expected = call["x"].clone(), formula(**call)
        with torch._inductor.config.patch(compile_threads=1), torch.compiler.set_stance(stance):
            assert compiled(**call, add_to_input=True) is call["x"]
        assert relative_error(call["x"] - before, expected) <= BOUNDS[F32]


@pytest.mark.parametrize("add", [False, True])
def test_compiled_code_keeps_a_bound(plain, add):
    compiled = torch.compile(triangle_multiplicative_update, fullgraph=True, dynamic=True, backend=Recorder())
    call = arguments(5)
    expected = formula(**call) + add * call["x"]
    with pytest.raises(ValueError, match=r"^max_workspace_bytes is 1000; expected at least"):
        compiled(**call, add_to_input=add, max_workspace_bytes=1000)
    y = compiled(**call, add_to_input=add, max_workspace_bytes=2**20)
    assert relative_error(y, expected) <= IEEE_BOUND


def check_gradients(function, call, autocast=False):
    device = call["x"].device
    leaves = {name: tensor.requires_grad_() for name, tensor in call.items() if name != "mask"}
    with torch.autocast(device.type, BF16, enabled=autocast):
        y = function(**call)
    assert y.dtype == (BF16 if autocast else F32)
    upstream = normal(*y.shape, seed=2, device=device).to(y.dtype)
    gradients = torch.autograd.grad(y, [*leaves.values()], upstream)
    expected = torch.autograd.grad(formula(**call), [*leaves.values()], upstream.double())
    for name, gradient, true_gradient in zip(leaves, gradients, expected, strict=True):
        assert relative_error(gradient, true_gradient) <= (1.5e-2 if autocast else 3e-3), name


@pytest.mark.parametrize("autocast", [False, True])
def test_gradients_through_compiled_code(device, fastest_family, autocast):
    backend = Recorder()
    compiled = torch.compile(triangle_multiplicative_update, fullgraph=True, dynamic=True, backend=backend)
    for n in (37, 64, 149) if device.type == "cuda" else (5, 9):
        check_gradients(compiled, arguments(n, device, batch=1, bias=True), autocast)
    assert backend.updates() == [1]


def test_gradients_through_inductor(device, fastest_family):
    """Its code asserts that each op's results have the sizes that were promised."""
    torch.compiler.reset()
    compiled = torch.compile(triangle_multiplicative_update, fullgraph=True, dynamic=True)
    for n, stance in ((5, "default"), (149 if device.type == "cuda" else 9, "fail_on_recompile")):
        with torch._inductor.config.patch(compile_threads=1), torch.compiler.set_stance(stance):
            check_gradients(compiled, arguments(n, device, batch=1, bias=True))


def test_compiled_gradients_fall_back_to_plain_pytorch(plain):
    backend = Recorder()
    compiled = torch.compile(triangle_multiplicative_update, fullgraph=True, dynamic=True, backend=backend)
    for n in (5, 7):
        check_gradients(compiled, arguments(n))
    assert backend.updates() == [0]


def test_compiled_code_still_refuses_what_is_too_wide(plain):
    compiled = torch.compile(triangle_multiplicative_update, fullgraph=True, backend=Recorder())
    with pytest.raises(ValueError, match=r"^x has dim 1025"):
        compiled(normal(2, 2, 1025), **random_weights(1025, 4))


@torch.no_grad()
def test_the_module_compiles(plain):
    layer, backend = randomise(TriangleMultiplication(DIM, HIDDEN, "incoming", bias=True)), Recorder()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    for n in (5, 7):
        x, mask = normal(2, n, n, DIM), random_mask(2, n, n)
        assert torch.equal(compiled(x, mask), layer(x, mask))
    assert backend.updates() == [1]


@torch.no_grad()
def test_the_module_exports_with_a_dynamic_batch_and_length(plain):
    layer = randomise(TriangleMultiplication(DIM, HIDDEN))
    batch, n = torch.export.dims("batch", "n")
    program = torch.export.export(layer, (normal(2, 5, 5, DIM),), dynamic_shapes=[{0: batch, 1: n, 2: n}])
    assert torch.ops.trimul.update.default in [node.target for node in program.graph.nodes]
    x = normal(3, 7, 7, DIM)
    assert torch.equal(program.module()(x), layer(x))


def test_an_exported_module_trains(device, fastest_family):
    layer = randomise(TriangleMultiplication(DIM, HIDDEN, bias=True, device=device))
    n = torch.export.Dim("n")
    example = normal(5, 5, DIM, device=device), random_mask(5, 5, device=device)
    exported = torch.export.export(layer, example, dynamic_shapes=[{0: n, 1: n}] * 2).module()
    x, mask = normal(6, 6, DIM, device=device).requires_grad_(), random_mask(6, 6, device=device)
    names = [name for name, _ in layer.named_parameters()]
    got, expected = (
        torch.autograd.grad(either(x, mask).sum(), [x, *map(either.get_parameter, names)])
        for either in (exported, layer)
    )
    assert all(map(torch.equal, got, expected))


def test_a_tracer_of_real_tensors_sees_the_op(plain):
    traced = make_fx(lambda call: triangle_multiplicative_update(**call))(arguments(5))
    assert torch.ops.trimul.update.default in [node.target for node in traced.graph.nodes]
    call = arguments(5, seed=3)
    assert relative_error(traced(call), formula(**call)) <= IEEE_BOUND


def test_fake_tensors_give_a_shape(device, family):
    call = arguments(5, device)
    with FakeTensorMode() as mode:
        fake = triangle_multiplicative_update(**{name: mode.from_tensor(t) for name, t in call.items()})
    assert (fake.shape, fake.dtype, fake.device) == (call["x"].shape, F32, device)


def test_meta_tensors_give_a_shape():
    y = triangle_multiplicative_update(**{name: t.to("meta") for name, t in arguments(5).items()})
    assert (y.shape, y.dtype, y.device.type) == ((2, 5, 5, DIM), F32, "meta")


@pytest.mark.gpu
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("n", [37, 149])
def test_a_cuda_graph_replays_with_new_values(device, family, direction, n):
    call = arguments(n, device)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        triangle_multiplicative_update(direction=direction, **call)
    torch.cuda.current_stream().wait_stream(stream)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        y = triangle_multiplicative_update(direction=direction, **call)
    for seed in (3, 5):
        for name, values in arguments(n, device, seed=seed).items():
            call[name].copy_(values)
        graph.replay()
        assert relative_error(y, formula(direction=direction, **call)) <= BOUNDS[F32]


@pytest.mark.gpu
@torch.no_grad()
def test_reduce_overhead(device, family):
    from torch._inductor import cudagraph_trees

    torch.compiler.reset()
    compiled = torch.compile(triangle_multiplicative_update, fullgraph=True, mode="reduce-overhead")
    try:
        with torch._inductor.config.patch(compile_threads=1):  # A pool would have nothing to compile.
            for seed in range(4):  # It warms up, records, and then replays.
                call = arguments(149, device, seed=seed)
                torch.compiler.cudagraph_mark_step_begin()
                y = compiled(**call).clone()
                assert relative_error(y, formula(**call)) <= BOUNDS[F32]
        manager = cudagraph_trees.get_manager(device.index, create_if_none_exists=False)
        assert manager is not None and any(manager.roots.values()), "no CUDA graph was recorded"
    finally:
        torch.compiler.reset()
