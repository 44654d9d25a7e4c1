"""Each patch is needed, says so where it has no effect, and waits for a call that needs it."""

import dataclasses
import itertools
import re
import subprocess
import sys
import types
from pathlib import Path

import jax
import pytest

from shunter.runtime.private_api import patches
from shunter.runtime.private_api.patches import installing, probes


def uninstall_all():
    while installing.installed:
        installing.installed.popitem()[1].close()


@pytest.fixture
def stock_jax():
    before = list(installing.installed)
    uninstall_all()
    yield
    uninstall_all()
    for patch in before:
        patch.install()


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("patch", patches.TABLE, ids=lambda patch: patch.name)
def test_the_self_check_notices_each_change_that_has_no_effect(stock_jax, patch):
    """If this fails on a new JAX because the check passes without a change, that change can go."""
    changes = list(patch.changes())
    for fewer in itertools.combinations(changes, len(changes) - 1):
        with pytest.raises(RuntimeError, match=f"{patch.name}.* does not work with jax"):
            dataclasses.replace(patch, changes=lambda fewer=fewer: fewer).install()
    patch.install()
    assert list(installing.installed) == [patch]


@pytest.mark.parametrize("name", ["f", "renamed"])
def test_a_patch_that_fails_is_undone_and_fails_again(name):
    owner, rules = types.SimpleNamespace(f=abs), {"rule": abs}
    changes = [(rules, "rule", lambda _: None), (owner, name, lambda _: None)]
    patch = installing.Patch("trial", "", lambda: changes, lambda: False)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="'trial' patch") as raised:
            patch.install()
        assert owner.f is rules["rule"] is abs
    assert isinstance(raised.value.__cause__, AttributeError) == (name == "renamed")


def test_the_self_checks_pass_under_any_trace_and_settings(stock_jax):
    settings = {
        "jax_remat3": True,
        "jax_disable_jit": True,
        "jax_enable_x64": True,
        "jax_enable_checks": True,
        "jax_numpy_dtype_promotion": "strict",
        "jax_transfer_guard": "disallow",
    }
    before = {name: jax.config.values[name] for name in settings}

    def install_all(x):
        try:
            for name, value in settings.items():
                jax.config.update(name, value)
            for patch in patches.TABLE:
                patch.install()
        finally:
            for name, value in before.items():
                jax.config.update(name, value)
        return x

    mapped = jax.shard_map(install_all, mesh=jax.make_mesh((2,), ("x",)), in_specs=jax.P(), out_specs=jax.P())
    assert not jax.make_jaxpr(mapped)(1.0).effects
    assert len(installing.installed) == len(patches.TABLE)


def test_a_compiler_option_is_only_a_default():
    def ask(ctx):
        patches.compiler_options.set_default(ctx, "xla_cpu_enable_fast_min_max", "perhaps")

    def step(x):
        return probes.probe(x, while_lowering=ask)

    patches.COMPILER_OPTIONS.install()
    with pytest.raises(jax.errors.JaxRuntimeError, match="perhaps"):
        jax.jit(step)(1.0)
    assert jax.jit(step, compiler_options={"xla_cpu_enable_fast_min_max": False})(1.0) == 1
    assert jax.jit(lambda x: x + 1)(1.0) == 2


def test_a_program_with_nothing_of_ours_is_lowered_as_before(stock_jax):
    def lowered():
        @jax.checkpoint
        def loss(x):
            jax.debug.callback(print, x, ordered=True)
            return jax.lax.scan(
                lambda y, _: (jax.lax.cond(y > 0, abs, jax.lax.sin, y * x), None), x, length=2
            )[0]

        rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:1], "x"), jax.P("x"))
        step = jax.jit(jax.vmap(jax.grad(loss)), donate_argnums=0)
        return step.lower(jax.ShapeDtypeStruct((2,), "float32", sharding=rows)).as_text()

    before = lowered()
    for patch in patches.TABLE:
        patch.install()
    assert lowered() == before


STEPS = """
import jax, numpy as np
from shunter.runtime import private_api
from shunter.runtime.private_api import patches

def targets():
    found = [change[:2] for patch in patches.TABLE for change in patch.changes()]
    return [owner[name] if isinstance(owner, dict) else getattr(owner, name) for owner, name in found]

def show():
    print(*(name for name, patch in vars(patches).items() if patch in patches.TABLE and patch.is_installed))

stock, x = targets(), jax.ShapeDtypeStruct((2,), "float32")
from shunter import *
jax.eval_shape(jax.grad(lambda x: remat(place("host")(jax.numpy.sum))(x)), x)
assert targets() == stock
show()
jax.eval_shape(place("device", outputs="host")(abs), x)
show()
jax.eval_shape(lambda x: host.tap(print, x), x)
assert not private_api.backends_have_started()
show()
jax.jit(lambda x: host.call(np.sort, x, x)).lower(x)
show()
"""


def test_a_patch_waits_for_a_call_that_needs_it():
    printed = subprocess.run([sys.executable, "-c", STEPS], stdout=subprocess.PIPE, text=True, check=True)
    stages = [set(line.split()) for line in printed.stdout.splitlines()]
    assert stages[0] == set()
    assert [after - before for before, after in itertools.pairwise(stages)] == [
        {"HOST_ORDER", "HOST_DONATION"},
        {"SCAN", "WHILE", "VMAP"},
        {"WAITS", "EXCEPTIONS"},
    ]


def test_the_manual_lists_them_all():
    page = (Path(__file__).parents[3] / "docs/reference/patches.md").read_text("utf-8")
    assert re.findall(r"(?m)^\| \*\*(.*?)\*\* \|", page) == [patch.name for patch in patches.TABLE]
