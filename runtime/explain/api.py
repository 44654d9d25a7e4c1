"""`shunter.explain`."""

from typing import Any

from shunter.runtime import options, private_api, records
from shunter.runtime.explain import calls, findings, lanes, rows
from shunter.runtime.explain.collectives import collectives
from shunter.runtime.explain.compiling import Program, compile_program, takes_a_model
from shunter.runtime.explain.report import Report
from shunter.runtime.explain.targets import Target
from shunter.runtime.hlo.flow import Flow
from shunter.runtime.hlo.parser import Module
from shunter.runtime.placement.status import placement_statuses


def explain(fn: Any, /, *args: Any, target: str | None = None, **kwargs: Any) -> Report:
    """Compiles `fn(*args, **kwargs)` without running it, and reports what runs where, and why.

    Args:
        fn: A plain function, or one under `jax.jit` or `nnx.jit`, whose donation and shardings are kept.
            Or, with no arguments, what `trace`, `lower` or `compile` returned.
        *args: Arrays, modules or `jax.ShapeDtypeStruct`s. Beside an Equinox module, other values are static.
        target: Hardware that need not be present: a chip such as "h100", "a100" or "v5e", with a count as in
            "h100x8". The count must be the size of the mesh, and is that by default.

    Example:
        >>> import jax.numpy as jnp, shunter
        >>> explain(shunter.ops.rms_norm, jnp.ones((2, 8))).summary()
        'rms_norm=xla'
    """
    with options.changed(explaining=True):
        program = compile_program(fn, args, kwargs, None if target is None else Target.parse(target))
    report = read(program, getattr(fn, "__name__", "program"), takes_a_model((args, kwargs)))
    if options.current().strict:
        for finding in report.warnings:
            if finding.kind in ("placement", "unconfirmed"):
                records.report_fallback(finding.problem)
    return report


def read(program: Program, name: str, is_model: bool = False) -> Report:
    text, platform = program.executable.as_text(), program.hardware.platform
    module = Module(text)
    flow = Flow(module)
    kernels = calls.kernels(flow)
    fused = calls.fused_calls(flow)
    regions = placement_statuses(module, platform)
    mesh = program.mesh or (("devices", program.devices),)
    split = private_api.split_parameters(program.executable)
    traffic = collectives(flow, mesh, split) if program.devices > 1 else []
    memory = _memory(program)
    warnings = [
        *findings.of_hardware(program, memory),
        *(findings.of_a_model(kernels) if is_model else ()),
        *findings.of_fusions(fused),
        *findings.of_kernels(kernels, platform),
        *findings.of_regions(regions),
        *findings.of_collectives(traffic),
        *findings.of_buffers(flow),
    ]
    return Report(
        name=name,
        device=program.hardware.kind,
        devices=program.devices,
        mesh={axis: size for axis, size in program.mesh if size > 1 and program.devices > 1},
        warnings=warnings,
        fusions=[row for call in fused for row in call.rows],
        kernels=kernels,
        regions=regions,
        callbacks=calls.callbacks(flow),
        collectives=traffic,
        memory=memory,
        schedule=lanes.schedule(flow),
    )


def _memory(program: Program) -> rows.Memory:
    stats = program.executable.memory_analysis()

    def total(where: str) -> int:
        sizes = [getattr(stats, f"{where}{part}_size_in_bytes") for part in ("argument", "output", "temp")]
        return sum(sizes) - getattr(stats, f"{where}alias_size_in_bytes")

    return rows.Memory(
        device_bytes=total(""),
        host_bytes=total("host_"),
        argument_bytes=stats.argument_size_in_bytes,
        result_bytes=stats.output_size_in_bytes,
        temporary_bytes=stats.temp_size_in_bytes,
        donated_bytes=stats.alias_size_in_bytes,
        limit_bytes=program.memory_limit,
    )
