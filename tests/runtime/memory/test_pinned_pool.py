"""XLA's limit on pinned memory is widened in time, or a state past it is refused before anything is made."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import AxisType, NamedSharding

import shunter
from shunter.launch.cli import main as cli
from shunter.runtime import options
from shunter.runtime.memory import pinned_pool
from shunter.runtime.memory.pinned_pool import VARIABLE
from tests.support.hopper import H100

GIB = 2**30
OPTIMIZERS = [lambda: shunter.offload(optax.adamw(1e-3)), lambda: shunter.host_adamw(1e-3)]


@pytest.fixture(autouse=True)
def unset(monkeypatch):
    monkeypatch.setenv(VARIABLE, "")  # So that what a test sets is undone.
    monkeypatch.delenv(VARIABLE)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """One with 1024 GiB and these files, on which JAX has not started."""
    monkeypatch.setattr(pinned_pool, "_ROOT", tmp_path)
    monkeypatch.setattr(pinned_pool, "_has_started", lambda: False)
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 1024, "SC_PAGE_SIZE": GIB}.get)

    def make(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return make


@pytest.mark.parametrize(
    ("files", "limit"),
    [
        ({"dev/nvidia0": "", "dev/nvidiactl": ""}, "768"),
        ({f"dev/nvidia{i}": "" for i in range(8)}, "96"),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.max": 80 * GIB}, None),
        (
            {
                "proc/self/cgroup": "0::/job/step",
                "sys/fs/cgroup/job/memory.max": 200 * GIB,
                "sys/fs/cgroup/job/step/memory.max": "max",
            },
            "150",
        ),
        (
            {
                "proc/self/cgroup": "4:memory:/docker/f00\n3:cpu:/",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": 400 * GIB,
            },
            "300",
        ),
    ],
)
def test_the_limit_is_a_gpus_share_of_the_memory(machine, files, limit):
    machine(files)
    pinned_pool.widen()
    assert os.environ.get(VARIABLE) == limit


@pytest.mark.parametrize("chosen", [{VARIABLE: "8"}, {"XLA_PJRT_GPU_HOST_MEMORY_PREALLOCATE": "true"}, {}])
def test_the_trainer_finds_only_the_users_choice(machine, monkeypatch, chosen):
    for name, value in chosen.items():
        monkeypatch.setenv(name, value)
    pinned_pool.widen()
    assert os.environ.get(VARIABLE) == (chosen.get(VARIABLE) if chosen else "768")
    with pytest.raises(SystemExit):
        cli.main(["train", "--help"])
    assert os.environ.get(VARIABLE) == chosen.get(VARIABLE)


def test_a_trainer_that_a_script_starts_does_not_take_the_scripts_limit_for_the_users(machine):
    pinned_pool.widen()
    assert os.environ[VARIABLE] == "768"
    code = (
        "import atexit, os; from shunter.launch.cli.main import main\n"
        f"atexit.register(lambda: print({VARIABLE!r} in os.environ)); main(['train', '--help'])"
    )
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert printed.split()[-1] == "False"


@pytest.mark.parametrize(
    ("before", "is_widened"), [("import jax", True), ("import jax; jax.devices()", False)]
)
def test_the_import_widens_it_while_xla_has_yet_to_read_it(before, is_widened):
    code = (
        f"import os; {before}; os.sysconf = lambda name: 1 << 20; os.access = lambda *_: False\n"
        f"import shunter; print({VARIABLE!r} in os.environ)"
    )
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert printed.strip() == str(is_widened)


def forty_gib(sharding=None):
    return [jax.ShapeDtypeStruct((1 << 15, 1 << 15), jnp.float32, sharding=sharding)] * 10


@pytest.mark.parametrize("make", OPTIMIZERS)
def test_a_state_past_the_limit_is_refused(make, monkeypatch):
    with options.changed(target=H100):
        with pytest.raises(ValueError, match=rf"80 GiB.*limit is 64.*{VARIABLE}=96"):
            jax.eval_shape(make().init, forty_gib())
        monkeypatch.setenv(VARIABLE, "96")
        assert jax.eval_shape(make().init, forty_gib())[0].mu[0].size == GIB


def test_only_one_gpus_shards_count(monkeypatch):
    def init(params):
        with options.changed(target=H100):
            return jax.eval_shape(OPTIMIZERS[0]().init, params)

    for kind in (AxisType.Auto, AxisType.Explicit):
        mesh = jax.make_mesh((2,), ("fsdp",), (kind,))
        init(forty_gib(NamedSharding(mesh, jax.P("fsdp"))))
    with pytest.raises(ValueError, match="80 GiB"):
        init(forty_gib(NamedSharding(mesh, jax.P())))

    params = jax.device_put(jnp.ones(8), NamedSharding(jax.make_mesh((2,), ("fsdp",)), jax.P("fsdp")))
    monkeypatch.setenv(VARIABLE, str(40 / GIB))
    with options.changed(target=H100):
        OPTIMIZERS[0]().init(params)
        with pytest.raises(ValueError, match=VARIABLE):
            OPTIMIZERS[0]().init(jnp.ones(8))


SEVENTY_GIB = """
import jax, jax.numpy as jnp, optax, shunter
params = [jnp.ones(1 << 28) for _ in range(35)]
state = jax.block_until_ready(shunter.offload(optax.adam(1e-3)).init(params))
print(sum(x.nbytes for x in jax.tree.leaves(state) if x.sharding.memory_kind == "pinned_host") >> 30)
"""


@pytest.mark.gpu
def test_seventy_gib_of_state_are_pinned_with_no_setting():
    if pinned_pool.usable_bytes() / jax.local_device_count() < 110 * GIB:
        pytest.skip("needs 110 GiB of host memory for each GPU")
    printed = subprocess.run([sys.executable, "-c", SEVENTY_GIB], stdout=subprocess.PIPE, check=True).stdout
    assert int(printed) == 70
