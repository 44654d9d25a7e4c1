"""`offload` and `host_adamw` against plain Optax."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from jax.sharding import AxisType, NamedSharding

import shunter
from shunter.runtime.host import library
from shunter.runtime.offload import streaming
from tests.support.numerics import assert_close, normal

SHAPES = {"kernel": (12, 8), "bias": (8,), "scalar": ()}
ADAMW = optax.adamw(optax.linear_schedule(0.1, 0.01, 4))


@pytest.fixture(autouse=True)
def small_stages(monkeypatch):
    """Cuts the kernel's moments into three pieces."""
    monkeypatch.setattr(streaming, "STAGE_BYTES", 320)


def tree(seed, dtype=jnp.float32):
    return {name: normal(seed + i, (1, *shape), dtype)[0] for i, (name, shape) in enumerate(SHAPES.items())}


def trained(tx, params=None, *, steps=4, bad_step=None, put=lambda tree: tree):
    @jax.jit(donate_argnums=(0, 1))
    def step(params, state, gradients):
        updates, state = tx.update(gradients, state, params)
        return optax.apply_updates(params, updates), state

    params = put(params or tree(0))
    state = tx.init(params)
    for i in range(steps):
        gradients = jax.tree.map(
            lambda g, p: g.astype(p.dtype), {k: tree(10 * i + 10)[k] for k in params}, params
        )
        if i == bad_step:
            gradients["bias"] = gradients["bias"].at[0].set(jnp.nan)
        params, state = step(params, state, put(gradients))
    return params, state


def kinds(state):
    return {leaf.sharding.memory_kind for leaf in jax.tree.leaves(state) if leaf.ndim}


CASES = {
    "adamw": lambda wrap: wrap(ADAMW),
    "clipping": lambda wrap: wrap(optax.chain(optax.clip_by_global_norm(0.5), ADAMW)),
    "adafactor": lambda wrap: wrap(optax.adafactor(0.1, min_dim_size_to_factor=4, momentum=0.9)),
    "muon": lambda wrap: wrap(optax.contrib.muon(0.1)),
    "lamb": lambda wrap: wrap(optax.lamb(0.1)),
    "frozen parameters": lambda wrap: wrap(
        optax.partition({1: ADAMW, 0: optax.set_to_zero()}, {"kernel": 1, "bias": 0, "scalar": 0})
    ),
    "MultiSteps inside": lambda wrap: wrap(optax.MultiSteps(ADAMW, 2)),
    "MultiSteps outside": lambda wrap: optax.MultiSteps(wrap(ADAMW), 2),
    "apply_if_finite inside": lambda wrap: wrap(optax.apply_if_finite(ADAMW, 3)),
    "apply_if_finite outside": lambda wrap: optax.apply_if_finite(wrap(ADAMW), 3),
}


@pytest.mark.parametrize("name", CASES)
def test_offload_gives_the_plain_parameters_and_state(name):
    bad_step = 1 if "finite" in name else None
    found = trained(CASES[name](shunter.offload), bad_step=bad_step)
    expected = trained(CASES[name](lambda tx: tx), bad_step=bad_step)
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    assert_close(found, expected, 1e-5)
    assert kinds(found[1].inner_opt_state if name == "MultiSteps outside" else found[1]) == {"pinned_host"}


def test_a_parameter_may_have_no_gradient():
    params, gradients, tx = [normal(0, (5,)), normal(1, (12, 8))], [None, normal(2, (12, 8))], optax.adam(0.1)
    found = shunter.offload(tx).update(gradients, shunter.offload(tx).init(gradients), params)
    assert_close(found, tx.update(gradients, tx.init(gradients), params), 1e-5)


def fetched_shapes(tx):
    params = {"kernel": tree(0)["kernel"]}
    equations = jax.make_jaxpr(tx.update)(params, tx.init(params), params).eqns
    return {eqn.outvars[0].aval.shape for eqn in equations if eqn.primitive.name == "shunter_fetch"}


def test_only_elementwise_work_is_cut_into_pieces():
    assert fetched_shapes(shunter.offload(ADAMW)) == {(4, 8)}
    normalised = optax.GradientTransformation(
        lambda p: p, lambda g, s, _: (g, jax.tree.map(lambda x: x / x.sum(), s))
    )
    assert fetched_shapes(shunter.offload(normalised)) == set()


def test_the_native_copy_moves_the_bytes_asked_for_and_no_others():
    library.load()
    source, target = jnp.arange(8.0), jnp.zeros(6)
    copy = jax.ffi.ffi_call("shunter_copy", target, input_output_aliases={1: 0})
    offsets = {"from_offset": np.int64(8), "to_offset": np.int64(4)}
    assert copy(source, target, bytes=np.int64(12), **offsets).tolist() == [0, 2, 3, 4, 0, 0]
    with pytest.raises(jax.errors.JaxRuntimeError, match="past the end"):
        copy(source, target, bytes=np.int64(24), **offsets).block_until_ready()


MAKERS = {"offload": lambda: shunter.offload(optax.adamw(0.1)), "host_adamw": lambda: shunter.host_adamw(0.1)}
each_optimizer = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)


@each_optimizer
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_state_is_sharded_like_its_parameter_from_the_start(make, kind):
    mesh = jax.make_mesh((4,), ("fsdp",), (kind,), devices=jax.devices()[:4])
    specs = {"kernel": jax.P(None, "fsdp"), "bias": jax.P(), "scalar": jax.P()}
    shardings = {name: NamedSharding(mesh, spec) for name, spec in specs.items()}
    for steps in (0, 2):
        found = trained(make(), steps=steps, put=lambda tree: jax.device_put(tree, shardings))
        assert_close(found, trained(optax.adamw(0.1), steps=steps), 1e-5)
        assert (
            found[1][0]
            .nu["kernel"]
            .sharding.is_equivalent_to(shardings["kernel"].with_memory_kind("pinned_host"), 2)
        )


@each_optimizer
def test_flax_optimizers_take_it(make):
    def with_nnx(tx):
        model = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        step = nnx.jit(lambda m, o: o.update(m, nnx.grad(lambda m: jnp.sum(m(normal(0, (2, 4))) ** 2))(m)))
        step(model, optimizer), step(model, optimizer)
        return jax.tree.leaves(model), optimizer.opt_state

    def with_train_state(tx):
        state = TrainState.create(apply_fn=None, params=tree(0), tx=tx)
        state = jax.jit(lambda state: state.apply_gradients(grads=tree(1)))(state)
        state = state.apply_gradients(grads=tree(2))  # Eagerly.
        return state.params, state.opt_state

    for train in (with_nnx, with_train_state):
        params, state = train(make())
        assert_close(params, train(optax.adamw(0.1))[0], 1e-5)
        assert kinds(state) == {"pinned_host"}


@each_optimizer
def test_state_that_plain_optax_made_moves_to_the_host(make):
    params, plain = tree(0), optax.adamw(0.1)
    found = jax.jit(make().update)(tree(1), plain.init(params), params)
    assert_close(found, plain.update(tree(1), plain.init(params), params), 1e-5)
    assert kinds(found[1]) == {"pinned_host"}


@each_optimizer
def test_a_checkpoint_restores_to_the_host(make, tmp_path):
    state = trained(make(), steps=1)[1]
    with shunter.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, state)
        checkpoints.wait()
        restored = checkpoints.restore(make().init(tree(0)))[1]
    assert kinds(restored) == {"pinned_host"}
    assert_close(restored, state, 0.0)


def test_an_ordered_tap_shares_a_step_with_host_memory():
    seen, tx = [], shunter.offload(ADAMW)

    @jax.jit
    def step(params, state):
        shunter.host.tap(seen.append, params["scalar"])
        return tx.update(params, state, params)[1]

    assert kinds(step(tree(0), tx.init(tree(0)))) == {"pinned_host"}
    shunter.host.flush()
    assert seen == [tree(0)["scalar"]]


@pytest.mark.parametrize(
    "arguments",
    [
        {
            "learning_rate": optax.cosine_decay_schedule(0.1, 4),
            "mask": lambda p: {k: k == "kernel" for k in p},
        },
        {"learning_rate": 0.1, "mask": lambda p: jax.tree.map(lambda x: x.ndim > 1, p)},
        {"learning_rate": 0.1, "mask": {"kernel": False, "bias": True, "scalar": True}},
        {"learning_rate": 0.1, "b1": 0.8, "b2": 0.9, "eps": 0.01, "eps_root": 0.1, "nesterov": True},
        {"learning_rate": 0.1, "weight_decay": optax.linear_schedule(0.5, 0.1, 4)},
    ],
)
def test_host_adamw_equals_optax(arguments):
    arguments = {"weight_decay": 0.3} | arguments
    found, expected = trained(shunter.host_adamw(**arguments)), trained(optax.adamw(**arguments))
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    assert_close(found, expected, 1e-5)
    assert kinds(found[1]) == {"pinned_host"}


def test_host_adamw_gives_float32_updates_for_float32_parameters():
    params, gradients = normal(0, (8, 8)), normal(1, (8, 8), jnp.bfloat16)
    found, expected = (
        tx.update(gradients, tx.init(params), params)[0] for tx in (shunter.host_adamw(0.1), optax.adamw(0.1))
    )
    assert found.dtype == expected.dtype == jnp.float32
    assert_close(found, expected, 1e-2)


def test_host_adamw_updates_donated_state_in_place():
    tx, params = shunter.host_adamw(0.1), {"w": normal(0, (64, 64))}
    state = tx.init(params)
    address = state[0].mu["w"].unsafe_buffer_pointer()
    state = jax.jit(tx.update, donate_argnums=1)(params, state, params)[1]
    assert state[0].mu["w"].unsafe_buffer_pointer() == address
    assert_close(state[0].mu["w"], 0.1 * params["w"], 1e-6)


def test_master_weights_follow_float32_training_and_parameters_are_their_rounding():
    start = tree(0, jnp.bfloat16) | {"bias": tree(0)["bias"]}
    params, state = trained(shunter.host_adamw(1e-3, weight_decay=0.1, master_weights=True), dict(start))
    masters = state[-1].weights
    assert masters["bias"] is None
    rounded_gradients = optax.stateless(
        lambda g, _: g | {k: g[k].astype(jnp.bfloat16).astype(jnp.float32) for k in ("kernel", "scalar")}
    )
    wide = optax.tree.cast(tree(0, jnp.bfloat16), jnp.float32) | {"bias": tree(0)["bias"]}
    expected = trained(optax.chain(rounded_gradients, optax.adamw(1e-3, weight_decay=0.1)), wide)[0]
    assert_close(masters | {"bias": params["bias"]}, expected, 1e-6)
    for name in ("kernel", "scalar"):
        np.testing.assert_array_equal(params[name], np.asarray(masters[name]).astype(jnp.bfloat16))


def test_a_parameter_follows_its_master_to_just_past_zero():
    # From just under 1 the masters step to just under 0, more finely than an update of about -1 can express.
    masters = 1 - np.arange(1, 64, dtype=np.float32) * 2**-24
    params = jnp.ones(masters.shape, jnp.bfloat16)
    tx = shunter.host_adamw(1.0, b1=0.0, b2=0.0, eps=0.0, weight_decay=0.0, master_weights=True)
    *state, saved = tx.init(params)
    updates, state = tx.update(params, (*state, saved._replace(weights=jnp.asarray(masters))), params)
    new = np.asarray(state[-1].weights)
    np.testing.assert_array_equal(optax.apply_updates(params, updates), new.astype(jnp.bfloat16))
    np.testing.assert_allclose(new, masters - 1, atol=2**-24, rtol=0)


def test_bad_arguments_name_the_fix():
    with pytest.raises(TypeError, match="takes an Optax transformation"):
        shunter.offload(optax.adamw)
    with pytest.raises(ValueError, match="keeps its moments in float32"):
        shunter.host_adamw(0.1, mu_dtype=jnp.bfloat16)
    with pytest.raises(TypeError, match=r"params\['w'\] is float16"):
        shunter.host_adamw(0.1).init({"w": jnp.ones(2, jnp.float16)})
    with pytest.raises(ValueError, match="needs the parameters"):
        shunter.host_adamw(0.1).update(tree(0), None)


@pytest.mark.parametrize("devices", [1, 4])
def test_a_donated_host_buffer_is_not_reused_on_the_device(devices):
    mesh = jax.make_mesh((devices,), ("fsdp",), (AxisType.Auto,), devices=jax.devices()[:devices])
    params = jax.device_put(tree(0)["kernel"], NamedSharding(mesh, jax.P("fsdp")))
    tx = shunter.offload(ADAMW)
    updates, state = jax.jit(tx.update, donate_argnums=1)(params, tx.init(params), params)
    assert (updates.sharding.memory_kind, kinds(state)) == ("device", {"pinned_host"})
    assert_close((updates, state), ADAMW.update(params, ADAMW.init(params), params), 1e-5)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_injected_hyperparameters_are_exact_or_refused(dtype):
    def injected(factory, **how):
        return optax.inject_hyperparams(factory, **how)(optax.linear_schedule(0.1, 0.01, 4))

    params = {"bias": tree(0, dtype)["bias"]}
    how = {"hyperparam_dtype": jnp.float32} if dtype == jnp.bfloat16 else {}
    if how:
        with pytest.raises(TypeError, match=r"`b1` in bfloat16.*hyperparam_dtype=jnp.float32"):
            injected(shunter.host_adamw).init(params)
    tx, plain = injected(shunter.host_adamw, **how), injected(optax.adamw)
    wide = optax.tree.cast(params, jnp.float32)
    updates, state = jax.jit(tx.update)(params, tx.init(params), params)
    expected, expected_state = jax.jit(plain.update)(wide, plain.init(wide), wide)
    assert_close(state, expected_state, 1e-5)
    np.testing.assert_allclose(np.float32(updates["bias"]), expected["bias"], rtol=2**-7 if how else 1e-5)
