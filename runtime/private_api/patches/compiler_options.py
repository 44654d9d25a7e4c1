"""Lets a lowering rule ask for an XLA option, which only `jax.jit`'s caller can give otherwise."""

from collections.abc import Iterator
from typing import Any

import jax
from jax.extend.mlir import ir

from shunter.runtime.private_api.patches.installing import Change, around
from shunter.runtime.private_api.patches.probes import probe, scalar


def set_default(ctx: Any, name: str, value: str) -> None:
    """From a lowering rule: compiles the program with an XLA option, unless its caller sets that option."""
    ctx.module_context.module.operation.attributes[f"shunter.{name}"] = ir.StringAttr.get(value)


def read_defaults() -> Iterator[Change]:
    from jax._src import compiler

    def with_defaults(stock: Any, backend: Any, module: Any, devices: Any, options: Any, *rest: Any) -> Any:
        attributes = module.operation.attributes
        if marked := [name for name in attributes if name.startswith("shunter.xla_")]:
            defaults = {name.removeprefix("shunter."): attributes[name].value for name in marked}
            options.env_option_overrides = list((defaults | dict(options.env_option_overrides)).items())
        return stock(backend, module, devices, options, *rest)

    yield compiler, "compile_or_get_cached", around(with_defaults)


def defaults_reach_xla() -> bool:
    def ask(ctx: Any) -> None:
        set_default(ctx, "xla_unknown_option", "")

    try:
        jax.jit(lambda x: probe(x, while_lowering=ask)).lower(scalar()).compile()
    except jax.errors.JaxRuntimeError as error:
        return "xla_unknown_option" in str(error)
    return False
