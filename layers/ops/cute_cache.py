"""Keeps compiled CuTe kernels in JAX's persistent compile cache, whenever that is on.

The DSL builds a kernel while JAX lowers the program, which is before JAX looks in its cache. That takes about
half a second for each, so a run with a warm cache would still spend most of its start there.
"""

import contextlib
import functools
import hashlib
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
from jax.extend import core
from jax.extend.mlir import ir
from jax.interpreters import mlir

_SOURCES = Path(__file__).parent
_DIGEST_BYTES = 32


def folder() -> Path | None:
    cache = jax.config.jax_compilation_cache_dir
    if not cache or not jax.config.jax_enable_compilation_cache or "://" in cache:
        return None
    return Path(cache, "cute_kernels")


def kept(
    call: Callable[..., Any],
    launch: Callable[..., None],
    static: Any,
    results: Sequence[jax.ShapeDtypeStruct | None],
    aliases: Mapping[int, int],
) -> Callable[..., Any]:
    """Returns a function that lowers as `call` does, the `cutlass_call` that the other arguments made."""
    name = repr((launch.__module__, launch.__qualname__, static, results, aliases))
    # The key must cover all that decides the kernel: the source of our own, and values that print whole.
    if folder() is None or not launch.__module__.startswith(f"{__package__}.") or " at 0x" in name:
        return call

    def through_the_cache(*operands: jax.Array | None) -> Any:
        shapes = [None if x is None else jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands]
        present = {_among_present(shapes, i): _among_present(results, j) for i, j in aliases.items()}
        outputs, tree = jax.tree.flatten(tuple(results))

        def from_cache(*arrays: jax.Array) -> Any:
            import cutlass.jax

            module = _module(f"{name}{shapes}", lambda: _compile(call, shapes))
            cutlass.jax.register_ffi()
            run = jax.ffi.ffi_call("CuteDSLRT_NvJaxCutlassCall", outputs, input_output_aliases=present)
            return run(*arrays, module=module, key=hashlib.sha256(module).digest())

        return jax.tree.unflatten(
            tree, _late_p.bind(*jax.tree.leaves(operands), run=from_cache, outputs=tuple(outputs))
        )

    return through_the_cache


def _among_present(items: Sequence[Any], index: int) -> int:
    return sum(item is not None for item in items[:index])


@functools.cache
def _toolchain() -> str:
    import cutlass

    sources = hashlib.sha256()
    for path in sorted(_SOURCES.rglob("*.py")):
        sources.update(path.read_bytes())
    switches = sorted((name, value) for name, value in os.environ.items() if name.startswith("CUTE_DSL_"))
    return repr(
        (sources.hexdigest(), cutlass.__version__, str(cutlass.CUDA_VERSION), os.uname().machine, switches)
    )


def _module(name: str, compile_it: Callable[[], bytes]) -> bytes:
    """A file that is damaged, or cannot be written, costs only the compilation."""
    if (home := folder()) is None:
        return compile_it()
    path = home / hashlib.sha256(f"{_toolchain()}{name}".encode()).hexdigest()
    with contextlib.suppress(OSError):
        content = path.read_bytes()
        if hashlib.sha256(module := content[_DIGEST_BYTES:]).digest() == content[:_DIGEST_BYTES]:
            return module
    module = compile_it()
    with contextlib.suppress(OSError):
        home.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=home, delete=False) as draft:
            draft.write(hashlib.sha256(module).digest() + module)
        os.replace(draft.name, path)
    return module


def _compile(call: Callable[..., Any], shapes: Sequence[jax.ShapeDtypeStruct | None]) -> bytes:
    """The DSL's one public way to a kernel's object code is through the program that it lowers."""
    modules: list[bytes] = []

    def visit(operation: Any) -> Any:
        if operation.name == "stablehlo.custom_call":
            modules.append(operation.attributes["mhlo.backend_config"]["module"].value_bytes)
        return ir.WalkResult.ADVANCE

    def lower() -> None:
        lowered: Any = jax.jit(call).trace(*shapes).lower(lowering_platforms=("cuda",))
        lowered.compiler_ir().operation.walk(visit)

    with ThreadPoolExecutor(1) as thread:  # A new thread has none of the caller's meshes and traces.
        thread.submit(lower).result()
    (module,) = modules
    return module


# It waits for the lowering, since much is traced that never runs.
_late_p = core.Primitive("shunter_cute_kernel")
_late_p.multiple_results = True
_late_p.def_impl(lambda *arrays, run, outputs: run(*arrays))
_late_p.def_abstract_eval(lambda *_, run, outputs: [jax.core.ShapedArray(x.shape, x.dtype) for x in outputs])
mlir.register_lowering(_late_p, mlir.lower_fun(lambda *arrays, run, outputs: run(*arrays)), platform="cuda")
