"""Finds programs that are one Mosaic kernel. They need no XLA, which is most of the cost of a small call."""

import dataclasses
from typing import Any

import jax


@dataclasses.dataclass(frozen=True)
class BareKernel:
    module: bytes
    operands: tuple[int, ...]  # The program's argument that each is.
    results: tuple[int, ...]  # Likewise, the program's result.


def find(lowered: jax.stages.Lowered) -> BareKernel | None:
    module: Any = lowered.compiler_ir()
    main = next(op for op in module.body.operations if op.attributes["sym_name"].value == "main")
    (block,) = main.body.blocks
    if len(block.operations) != 2:
        return None
    call, end = block.operations
    attributes = call.attributes
    if "call_target_name" not in attributes or attributes["call_target_name"].value != "mosaic_gpu_v2":
        return None
    settings = attributes["mhlo.backend_config"]
    in_place = "output_operand_aliases" in attributes and len(attributes["output_operand_aliases"]) > 0
    needs_peers = any(name in settings and settings[name].value for name in _NEEDS_PEERS)
    arguments, returned = list(block.arguments), list(end.operands)
    each_once = len(returned) == len(call.results) and all(result in returned for result in call.results)
    if in_place or needs_peers or not each_once:
        return None
    return BareKernel(
        settings["module"].value_bytes,
        tuple(map(arguments.index, call.operands)),
        tuple(map(returned.index, call.results)),
    )


_NEEDS_PEERS = ("use_custom_barrier", "uses_xla_collective_metadata")
