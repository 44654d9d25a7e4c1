"""`shunter doctor`."""

from collections.abc import Iterable

import typer

from shunter.launch.doctor import gpus, installation
from shunter.launch.doctor.findings import Finding, apart

_CUDA_AGAIN = "pip install 'shunter[cuda]', and unset LD_LIBRARY_PATH so that its libraries are used."
# The platform that each backend needs, and what to do if it fails there.
_BACKENDS = {
    "xla": (None, "Install jax, jaxlib and their plugins again, in one version."),
    "cudnn": ("gpu", _CUDA_AGAIN),
    "mosaic_gpu": ("gpu", _CUDA_AGAIN),
    "cutlass": ("gpu", "pip install 'shunter[cutlass]', which takes a version of the DSL that works."),
    "mosaic_tpu": ("tpu", "pip install --upgrade 'jax[tpu]'"),
}
_SUPPORTED = "Upgrade shunter, or install versions that it supports: `pip check` names the ranges."
_COLUMN = 24


def doctor() -> None:
    """Check the install, the driver and each backend, and say how to mend what fails."""
    seen: list[Finding] = []

    def show(findings: Iterable[Finding]) -> None:
        for finding in findings:
            seen.append(finding)
            mark = "FAIL" if finding.problem else "note" if finding.fix else "ok"
            print(f"  {mark:4}  {finding.topic:{_COLUMN}} {finding.text}", flush=True)
            if finding.fix:
                print(f"{'':{_COLUMN + 8}} -> {finding.fix}", flush=True)

    print("Versions")
    show(installation.versions())
    print("Hardware")
    show(apart("gpus:check", topic="driver", fix=gpus.REINSTALL))
    count = sum(finding.topic.startswith("GPU ") for finding in seen)
    show(installation.host(count))
    print("JAX")
    show(apart("trials:devices", str(count), topic="devices", fix=_BACKENDS["xla"][1]))
    if not (devices := next(finding for finding in seen if finding.topic == "devices")).problem:
        print("Patches to JAX, each installed only by a call that needs it")
        show(apart("trials:self_checks", _SUPPORTED, topic="patches", fix=_SUPPORTED))
        print("Backends")
        for name, (platform, fix) in _BACKENDS.items():
            if platform in (None, devices.text.split()[-1]):
                show(apart("trials:backend", name, fix, topic=name, fix=fix))
            else:
                print(f"  {'-':4}  {name:{_COLUMN}} not tried, since it needs a {str(platform).upper()}")
    problems = sum(finding.problem for finding in seen)
    print(f"{problems or 'No'} problem{'s' * (problems != 1)} found.")
    raise typer.Exit(bool(problems))
