"""A C++ function as an op, through `jax.ffi.ffi_call`: a linear recurrence on the CPU. It needs `c++`."""

import ctypes
import subprocess
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp

import shunter


def recurrence(decay, x):
    def combine(earlier, later):
        return earlier[0] * later[0], earlier[1] * later[0] + later[1]

    return jax.lax.associative_scan(combine, (decay, x), axis=x.ndim - 1)[1]


def build():
    with tempfile.TemporaryDirectory() as folder:
        library, source = Path(folder, "recurrence.so"), Path(__file__).with_suffix(".cc")
        flags = ["-std=c++17", "-shared", "-fPIC", "-isystem", jax.ffi.include_dir()]
        subprocess.run(["c++", *flags, source, "-o", library], check=True)
        handler = ctypes.CDLL(library).Recurrence
    jax.ffi.register_ffi_target("recurrence", jax.ffi.pycapsule(handler), platform="cpu")


def on_shard(decay, x):
    return jax.ffi.ffi_call("recurrence", jax.ShapeDtypeStruct(x.shape, x.dtype))(decay, x)


def supports(decay, x):
    return None if decay.dtype == x.dtype == jnp.float32 else "it takes float32"


build()
# `time` is not in `split`, so each device gets whole sequences.
op = shunter.kernel(recurrence, rule="... time, ... time -> ... time")
op.register("cpp", on_shard, platform="cpu", supports=supports)


def main():
    mesh = shunter.mesh(devices=jax.devices("cpu"))
    rows = jax.NamedSharding(mesh, jax.P("data"))
    decay, x = (
        jax.device_put(jax.random.uniform(jax.random.key(i), (2 * mesh.size, 8)), rows) for i in (0, 1)
    )
    print(shunter.check_backend(op, "cpp", decay, x))
    print(shunter.explain(jax.value_and_grad(lambda decay, x: op(decay, x).sum()), decay, x))


if __name__ == "__main__":
    main()
