"""Lets a lowering rule ask for an XLA option, which only `jax.jit`'s caller can give otherwise."""

import functools
from typing import Any

import jax

from shunter.runtime.private_api.patching import patch


def default_compiler_option(ctx: Any, name: str, value: str) -> None:
    """From a lowering rule: compiles the program with an XLA option, unless its caller sets that option."""
    from jax._src.lib.mlir import ir

    _read_default_options()
    ctx.module_context.module.operation.attributes[f"shunter.{name}"] = ir.StringAttr.get(value)


@functools.cache
def _read_default_options() -> None:
    from jax._src import compiler

    between = ("devices",) if jax.__version_info__ < (0, 12, 2) else ()

    @patch(compiler, "compile_or_get_cached", reads=("backend", "computation", *between, "compile_options"))
    def with_defaults(compile_module: Any, backend: Any, module: Any, *rest: Any, **more: Any) -> Any:
        attributes, options = module.operation.attributes, rest[len(between)]
        if marked := [name for name in attributes if name.startswith("shunter.xla_")]:
            defaults = {name.removeprefix("shunter."): attributes[name].value for name in marked}
            options.env_option_overrides = list((defaults | dict(options.env_option_overrides)).items())
        return compile_module(backend, module, *rest, **more)
