"""`shunter tune`."""

from typing import Annotated

from shunter.launch.commands.flags import option, switch
from shunter.launch.console import Console
from shunter.launch.errors import as_usage_errors
from shunter.launch.train import settings


def tune(
    model: Annotated[str, option("NAME", "As for train; by default tiny. No weights are loaded.")] = "tiny",
    batch: Annotated[int | None, option("N", "Sequences in a step, over all devices.")] = None,
    seq: Annotated[int | None, option("N", "Tokens in a sequence.")] = None,
    accumulate: Annotated[int | None, option("N", "The parts that a batch runs in.")] = None,
    pack: Annotated[bool, switch("--pack/--no-pack", "--no-pack takes a row for one document.")] = True,
    mesh: Annotated[str | None, option("AXIS=N,...", "Sizes of data, fsdp, tensor and context.")] = None,
    precision: Annotated[str | None, option("f32|bf16|fp8", "By default bf16, or f32 on a CPU.")] = None,
) -> None:
    """Time each kernel of a training step, so that train with the same flags uses the fastest."""
    given = {name: value for name, value in locals().items() if value is not None}
    if mesh is not None:
        given["mesh"] = settings.parse_mesh(mesh)
    chosen = settings.Settings.for_model(**given)

    import jax

    import shunter
    from shunter.launch.train.step import Step

    shunter.init()
    console = Console(silent=jax.process_index() > 0)
    step = Step(chosen)
    kind = step.mesh.devices.flat[0].device_kind
    console.say(f"tuning {chosen.model}, {chosen.batch} x {chosen.seq} tokens in {step.precision}, on {kind}")
    with step.scope(), as_usage_errors():
        results = shunter.tune(
            step.jitted, *step.abstract_arguments, on_result=lambda r: console.say(f"\n{r}")
        )
    if results:
        console.say("\nThe choices marked * are kept, and later runs with these shapes use them.")
    else:
        console.say(f"Nothing to choose: on {kind}, each op of this step has one way to run.")
