"""The `llama-8b` step, compiled for eight Hopper cards that are not present.

Layers are alike, so three stand for all. SHUNTER_TEST_LAYERS=32 compiles the whole model.
"""

import dataclasses
import os
import re

import pytest

import shunter
from shunter.launch.train.model_source import ModelSource
from shunter.launch.train.settings import Settings
from shunter.launch.train.step import Step
from shunter.runtime.explain.flow import Flow, reach
from shunter.runtime.explain.hlo import Module
from shunter.runtime.explain.targets import devices_for
from tests.hopper import needs_gpu_compiler

pytestmark = [pytest.mark.slow, needs_gpu_compiler, pytest.mark.timeout(3600)]

LAYERS = int(os.environ.get("SHUNTER_TEST_LAYERS", 3))


def compiled(mesh, stock):
    config = dataclasses.replace(shunter.LlamaConfig.preset("llama-8b"), layers=LAYERS)
    settings = Settings.for_model("llama-8b", batch=8, seq=4096, pack=False, mesh=mesh, stock=stock)
    return Step(settings, devices=devices_for("h100x8"), source=ModelSource("llama-8b", config)).compile()


def layers_gathered_by(step):
    def sources(value):
        # A barrier joins a weight to the activations that release it.
        return [source for source in value.sources if source.array.size == value.array.size]

    earlier = (value for operand in step.operands for value in reach(operand, sources))
    names = " ".join(value.instruction.op_name for value in earlier if value.opcode == "parameter")
    return {int(layer) for layer in re.findall(r"layers\.(\d+)\.", names)}


@pytest.mark.parametrize("mesh", [{"fsdp": 8}, {"fsdp": 4, "tensor": 2}], ids=str)
def test_traffic_and_its_order(mesh):
    pytest.importorskip("cutlass", reason="needs the cutlass extra")
    program = compiled(mesh, stock=False)
    ours, stock = shunter.explain(program), shunter.explain(compiled(mesh, stock=True))
    assert {"mosaic_gpu", "cutlass"} <= {kernel.implementation for kernel in ours.kernels}

    def traffic(report, only=lambda row: True):
        return sum(row.bytes for row in report.collectives if only(row))

    def of_a_layer(row):
        return row.kind in ("all-gather", "reduce-scatter") and not re.search("128256|64128", row.shape)

    print(f"{traffic(ours):,} bytes in collectives; stock moves {traffic(stock):,}")
    assert traffic(ours) <= traffic(stock)
    # Apart from the tables too, so that what is saved there hides no cost that grows with the depth.
    assert traffic(ours, of_a_layer) <= 1.001 * traffic(stock, of_a_layer)
    assert {row.moves for row in ours.collectives if row.kind == "all-gather"} <= {"weights", "indices"}
    assert not ours.warnings

    steps = [step for step in Flow(Module(program.as_text())).steps if not step.scope.fused]
    kernels = [step for step in steps if step.opcode == "custom-call"]
    attentions = [step.start for step in kernels if "mosaic_gpu" in step.instruction.attributes][:LAYERS]
    gathers = [(step, layers_gathered_by(step)) for step in steps if step.opcode == "all-gather"]
    for layer in range(1, LAYERS):
        (gather,) = [step for step, layers in gathers if layer in layers]
        assert any(gather.start < kernel.start < gather.end for kernel in kernels), f"layer {layer} waits"
        # It runs beside the layer before, and not beside earlier ones, when its result would only take room.
        assert sum(start < gather.start for start in attentions) in (layer - 1, layer)
