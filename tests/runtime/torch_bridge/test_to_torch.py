"""JAX functions against the same mathematics in torch, on the CPU and on a GPU."""

import collections
import sys

import jax
import jax.numpy as jnp
import pytest

import shunter
from shunter import host, to_torch


def gated(x, w, *, scale=1.0):
    return jnp.tanh(x @ w.astype(x.dtype)) * scale


def gated_twin(x, w, *, scale=1.0):
    return (x @ w.to(x.dtype)).tanh() * scale


@pytest.fixture(autouse=True)
def exact_matmuls():
    """For every thread: on a GPU, a checkpoint recomputes on autograd's own."""
    before = jax.config.jax_default_matmul_precision
    jax.config.update("jax_default_matmul_precision", "highest")
    yield
    jax.config.update("jax_default_matmul_precision", before)


def assert_twins(torch, ours, twin, *args, tolerance=1e-5, **kwargs):
    """Values, and gradients for a random cotangent."""
    moving = [x for x in args if x.requires_grad]
    actual, expected = ours(*args, **kwargs), twin(*args, **kwargs)
    cotangent = torch.randn_like(expected)
    both = [(y, torch.autograd.grad(y, moving, cotangent)) for y in (actual, expected)]
    torch.testing.assert_close(*both, atol=tolerance, rtol=tolerance)


def leaves(torch, device, *shapes, dtype=None):
    return [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 8e-2), ("float16", 1e-2)])
def test_values_and_gradients(torch, device, dtype, tolerance):
    x, w = leaves(torch, device, (5, 8), (8, 3), dtype=getattr(torch, dtype))
    assert_twins(torch, to_torch(gated), gated_twin, x, w, scale=0.5, tolerance=tolerance)


def test_every_dtype_crosses_both_ways(torch, device):
    names = "bool int8 uint8 int16 uint16 int32 uint32 float8_e4m3fn float8_e5m2 bfloat16 float16 complex64"
    given = {name: torch.tensor([3, 0, 96]).to(getattr(torch, name)) for name in names.split()}

    @to_torch
    def reverse(tree):
        assert all(x.dtype.name == name for name, x in tree.items())
        return jax.tree.map(jnp.flip, tree)

    for name, y in reverse({name: x.to(device) for name, x in given.items()}).items():
        assert (y.dtype, y.tolist()) == (given[name].dtype, given[name].tolist()[::-1])


def test_complex_gradients_follow_torch(torch, device):
    x, w = leaves(torch, device, 4, 4, dtype=torch.complex64)
    assert_twins(torch, to_torch(lambda x, w: x * x * w), lambda x, w: x * x * w, x, w.conj())


def test_any_layout(torch, device):
    ours = to_torch(gated)
    (base,) = leaves(torch, device, (16, 16))
    w = base[:8, :3]
    for x in base[:8, :5].T, base[::2, ::2][:5], base[0, :8].expand(5, 8), base.ravel()[1:41].view(5, 8):
        assert_twins(torch, ours, gated_twin, x, w)


def test_trees_static_values_and_several_results(torch, device):
    Result = collections.namedtuple("Result", "best rest")

    @to_torch
    def pick(inputs, mode, *, count):
        x = jnp.where(inputs["keep"], inputs["x"], -jnp.inf) + inputs["offsets"][0]
        return Result(
            jnp.argmax(x), {"top": jnp.sort(x)[-count:], "big": getattr(jnp, mode)(x, 0), "no": None}
        )

    x = torch.tensor([3.0, 9.0, -1.0, 2.0], device=device, requires_grad=True)
    keep, offset = torch.tensor([True, False, True, True], device=device), torch.tensor(1, device=device)
    best, rest = pick({"x": x, "keep": keep, "offsets": [offset.to(torch.int8)]}, "greater", count=2)
    assert (best.item(), best.requires_grad, rest["no"]) == (0, False, None)
    assert (rest["top"].tolist(), rest["big"].tolist()) == ([3, 4], [True, False, False, True])
    rest["top"].backward(torch.tensor([5.0, 7.0], device=device))
    assert x.grad.tolist() == [7, 0, 0, 5]


def test_empty_tensors_and_unused_arguments_and_results(torch, device):
    x, unused, nothing = leaves(torch, device, 3, 2, (0, 3))
    total, _, empty = to_torch(lambda x, _, e: (x + e.sum(0), x * x, e * 2))(x, unused, nothing)
    total.sum().backward()
    assert (empty.shape, nothing.grad.shape) == ((0, 3), (0, 3))
    assert (x.grad.tolist(), unused.grad.tolist()) == ([1, 1, 1], [0, 0])


def test_results_are_new_tensors(torch, device):
    x = torch.ones(64, device=device)
    first, second = to_torch(lambda x: (x, x))(x)
    first += 1
    assert (x.sum().item(), first.sum().item(), second.sum().item()) == (64, 128, 64)


def test_a_dense_tensor_is_read_where_it_lies(torch, device):
    if device == "cpu":
        from shunter.runtime.torch_bridge.tensors import dense

        x = torch.ones(64)
        assert dense(x, 64) is x
        return
    seen = []
    x = torch.ones(1024, device=device)
    y = to_torch(
        lambda x: host.fill(lambda o, x, stream: seen.extend([x.address, o.address]), x, x, on_device=True)
    )(x)
    assert seen == [x.data_ptr(), y.data_ptr()]


def test_it_is_traced_once_for_each_shape_and_runs_forward_once(torch, device):
    traces, runs = [], []

    @to_torch
    def watched(x):
        traces.append(x.shape)
        return jnp.sin(host.tap(runs.append, jnp.exp(x)))

    for size in 3, 3, 4, 3, 4:
        watched(*leaves(torch, device, size)).sum().backward()
    host.flush()
    assert (traces, len(runs)) == ([(3,), (4,)], 5)


def test_residuals_of_any_dtype(torch, device):
    @to_torch
    @jax.checkpoint
    def dropped(x, seed):
        return jax.checkpoint(lambda x, key: x * x * jax.random.bernoulli(key, 0.5, x.shape))(
            x, jax.random.key(seed)
        )

    (x,) = leaves(torch, device, 64)
    y = dropped(x, torch.tensor(3, device=device))
    y.sum().backward()
    assert 0 < (y != 0).sum() < 64
    torch.testing.assert_close(x.grad, 2 * x.detach() * (y != 0))


def test_no_grad_and_inference_mode(torch, device):
    x, w = leaves(torch, device, (5, 8), (8, 3))
    ours = to_torch(gated)
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            assert not ours(x, w).requires_grad
            torch.testing.assert_close(ours(x * 2, w), gated_twin(x * 2, w))


def test_autocast(torch, device):
    def under_autocast(fn):
        return torch.autocast(device, torch.bfloat16)(lambda x, a, w: fn(x @ a, w))

    args = leaves(torch, device, (5, 4), (4, 8), (8, 3))
    assert_twins(torch, under_autocast(to_torch(gated)), under_autocast(gated_twin), *args, tolerance=0.1)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(torch, device, reentrant):
    from torch.utils.checkpoint import checkpoint

    x, w = leaves(torch, device, (5, 8), (8, 8))
    cotangent, ours = torch.randn_like(x), to_torch(gated)
    checkpoint(lambda x, w: ours(ours(x, w), w), x, w, use_reentrant=reentrant).backward(cotangent)
    expected = torch.autograd.grad(gated_twin(gated_twin(x, w), w), (x, w), cotangent)
    torch.testing.assert_close((x.grad, w.grad), expected, atol=1e-4, rtol=1e-4)


def test_torch_compile_has_no_graph_break(torch, device):
    both = to_torch(
        lambda tree, rows, scale: {"y": gated(tree["x"], tree["w"], scale=scale)[rows], "n": rows + 1}
    )

    Pair = collections.namedtuple("Pair", "first second")
    negated = to_torch(lambda x, times: Pair(None, -x * times))

    def model(x, w, rows, scale):
        out = both({"x": x.sin(), "w": w.T}, rows, scale=scale)
        return negated(out["y"], 2).second * out["n"][:, None]

    def twin(x, w, rows, scale):
        return gated_twin(x.sin(), w.T, scale=scale)[rows] * -2 * (rows + 1)[:, None]

    compiled = torch.compile(model, fullgraph=True, backend="aot_eager" if device == "cpu" else "inductor")
    rows = torch.tensor([2, 0], device=device)
    for length, scale in (5, 2.0), (6, 3.0), (7, 3.0), (7, 4.0):
        assert_twins(
            torch,
            compiled,
            twin,
            *leaves(torch, device, (length, 8), (3, 8)),
            rows,
            scale=scale,
            tolerance=1e-4,
        )
    with torch.no_grad():
        args = (*leaves(torch, device, (5, 8), (3, 8)), rows, 2.0)
        torch.testing.assert_close(compiled(*args), twin(*args))


def test_our_ops(torch, device):
    x, scale, table = leaves(torch, device, (2, 6, 16), 16, (11, 16))
    labels = torch.randint(11, (2, 6), device=device)
    labels[0, :2] = -100
    norm, loss = to_torch(shunter.ops.rms_norm), to_torch(shunter.ops.linear_cross_entropy)
    functional = torch.nn.functional

    def twin(x, scale, table):
        logits = functional.rms_norm(x, (16,), scale, 1e-6) @ table.T
        return functional.cross_entropy(logits.flatten(0, 1), labels.ravel())

    with shunter.options(implementation="xla"):
        assert_twins(
            torch, lambda x, scale, table: loss(norm(x, scale), table, labels), twin, x, scale, table
        )


def test_an_input_changed_in_place_before_the_backward_pass(torch, device):
    x = leaves(torch, device, (3, 3))[0] * 1
    y = to_torch(jnp.sin)(x.T)
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_dtypes_that_jax_would_narrow(torch, device):
    double = to_torch(lambda x: x * 2)
    with pytest.raises(TypeError, match=r"argument 0 .*float64.*jax_enable_x64"):
        double(torch.ones(2, dtype=torch.float64, device=device))
    assert double(torch.tensor([-(2**30), 5], device=device)).tolist() == [-(2**31), 10]
    with pytest.raises(OverflowError, match=r"argument 0 .*int64"):
        double(torch.tensor([1, 2**31], device=device))
    with jax.enable_x64(True):
        assert double(torch.tensor([2**40], device=device)).item() == 2**41
        x = torch.tensor([1 + 1e-12], dtype=torch.float64, device=device, requires_grad=True)
        y = to_torch(jnp.square)(x)
    y.backward()
    assert x.grad.item() == 2 * (1 + 1e-12)


@pytest.mark.slow
def test_a_bad_int64_that_is_checked_late_gives_nan_and_then_an_error(torch, monkeypatch):
    """The CPU plays a busy GPU whose answer is back at once. test_on_hopper.py has the real one."""
    from shunter.runtime.torch_bridge import narrowing

    monkeypatch.setattr(narrowing, "is_busy", lambda _: True)
    pick = to_torch(lambda x, first, rows: x[rows] * first)
    x, one = torch.arange(3.0, requires_grad=True), torch.tensor(1)
    good, bad = torch.tensor([2, 1]), torch.tensor([2, 2**32 + 1])
    y = pick(x, one, bad)
    assert y.isnan().all()
    with pytest.raises(OverflowError, match=r"earlier call, argument 2 .*int64"):
        torch.autograd.grad(y.sum(), x, retain_graph=True)
    assert torch.autograd.grad(y.sum(), x)[0].isnan().all()
    pick(x, one + 2**32, good)
    with pytest.raises(OverflowError, match="earlier call, argument 1"):
        pick(x, one, good)
    assert_twins(torch, pick, lambda x, _, rows: x[rows], x, one, good)

    seen = []
    for cannot_be_nan in lambda x, rows: (x, rows), lambda x, rows: x[host.tap(seen.append, rows)]:
        with pytest.raises(OverflowError, match=r"^argument 1"):
            to_torch(cannot_be_nan)(x, bad)
    host.flush()
    assert seen == []


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")
def test_bad_arguments(torch, device):
    add, x = to_torch(jnp.add), torch.ones(2, device=device, requires_grad=True)
    with pytest.raises(ValueError, match=f"argument 0 is on {device}.*argument 1 is on "):
        add(x, torch.ones(2, device="meta" if device == "cpu" else "cpu"))
    with pytest.raises(TypeError, match=r"argument 1 of add is a ndarray.*Make it a tensor"):
        add(x, x.detach().cpu().numpy())
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(add(x, x).sum(), x, create_graph=True)
    forward_ad = torch.autograd.forward_ad
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        add(forward_ad.make_dual(x.detach(), x.detach()), 1)


@pytest.mark.parametrize("call", [lambda: to_torch(jnp.sin), lambda: shunter.from_torch(abs, None)])
def test_without_torch_it_says_what_to_install(monkeypatch, call):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install 'shunter\[torch\]'"):
        call()


@pytest.mark.parametrize("compiled", [False, True])
def test_dicts_keep_their_order(torch, device, compiled):
    ours = to_torch(lambda parts: {"z": jnp.concatenate(list(parts.values())), "a": parts["a"]})
    ours = torch.compile(ours, backend="aot_eager", fullgraph=True) if compiled else ours
    parts = {"z": torch.ones(1, device=device), "a": torch.zeros(1, device=device)}
    assert [x.tolist() for x in ours(parts).values()] == [[1, 0], [0]]
    assert ours(dict(reversed(parts.items())))["z"].tolist() == [0, 1]


def test_many_functions_are_compiled_with_dynamic_shapes_on(torch, device):
    x = torch.ones(3, device=device)
    for i in range(torch._dynamo.config.recompile_limit + 1):
        ours = to_torch(lambda x, i=i: x + i)
        assert torch.compile(ours, backend="eager", fullgraph=True, dynamic=True)(x).tolist() == [1 + i] * 3


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.*")
def test_a_tracer_does_not_take_the_result_for_a_constant(torch, device):
    from torch.fx.experimental.proxy_tensor import make_fx

    ours, x = to_torch(jnp.sin), torch.ones(3, device=device)
    torch.testing.assert_close(make_fx(lambda x: ours(x) + 1)(x)(2 * x), (2 * x).sin() + 1)
    if hasattr(torch.jit, "trace"):  # Gone from torch 2.16.
        with pytest.raises(RuntimeError, match="for constants"):
            torch.jit.trace(lambda x: ours(x), x)
