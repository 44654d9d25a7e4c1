"""`gated_mlp` with adapters in FP8 on Hopper."""

import dataclasses
import functools
from typing import Any

from shunter.layers.ops.fp8 import cutlass
from shunter.layers.ops.gated_mlp import fp8_cutlass as plain
from shunter.layers.ops.gated_mlp.adapters import InFP8

_saving = InFP8(plain.vjp[0], plain.pull_back, cutlass.matmul)

tilings, expects = plain.tilings, plain.expects
forward = dataclasses.replace(_saving, plain_forward=functools.partial(plain.vjp[0], save=False)).result
vjp = (_saving.forward, _saving.backward)


def supports(*shards: Any, **static: Any) -> str | None:
    return plain.supports(*shards[:6], **static)
