"""One implementation of an op, and whether a device can run it."""

import contextlib
import dataclasses
import functools
import importlib.util
import os
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from shunter.runtime import private_api
from shunter.runtime.hardware import Hardware, parse_capability

XLA = "xla"
INTERPRETERS = ("mosaic_gpu", "mosaic_tpu")
PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


@dataclasses.dataclass(frozen=True, eq=False)
class Code:
    """The part of a backend that a module may supply, so that it is imported only when it is wanted."""

    forward: Callable[..., Any]
    vjp: tuple[Callable[..., Any], Callable[..., Any]] | None = None
    supports: Callable[..., str | None] | None = None
    tilings: Sequence[Hashable] | Callable[..., Sequence[Hashable]] | None = None
    residuals: str | Callable[..., str] | None = None
    axes: bool = False
    collectives: str = ""
    expects: Mapping[str, str] | Callable[..., Mapping[str, str]] | None = None

    def __post_init__(self) -> None:
        if not callable(self.forward):
            raise TypeError(
                f"A backend's forward must be a function or a module's name; got {self.forward!r}."
            )
        if self.vjp is not None and not (isinstance(self.vjp, Sequence) and len(self.vjp) == 2):
            raise TypeError(f"vjp must be a pair of functions, (fwd, bwd); got {self.vjp!r}.")
        if self.collectives and self.vjp is None:
            raise ValueError("A backend that runs its own collectives needs its own vjp=(fwd, bwd).")


@dataclasses.dataclass(frozen=True, eq=False)
class Backend:
    name: str
    source: Callable[..., Any] | str
    given: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # Fields of `Code`.
    platform: str | None = None
    capability: str | None = None
    priority: float | Callable[..., float] = 0
    interpreter: str | None = None
    is_reference: bool = False

    def __post_init__(self) -> None:
        """Finds mistakes when it is registered, and not at a call, which might be on other hardware."""
        self.needs  # noqa: B018
        if not isinstance(self.source, str):
            self.code  # noqa: B018
        elif _is_ours(self.source):
            spec = importlib.util.find_spec(self.source)
            # An editable install still lists a file that has moved.
            if spec is None or not os.path.isfile(spec.origin or ""):
                raise ModuleNotFoundError(
                    f"The backend {self.name!r} names {self.source}, which does not exist."
                )

    @functools.cached_property
    def needs(self) -> tuple[bool, tuple[int, int]]:
        """Whether it needs exactly one capability, and the least that it takes. Greater is more specific."""
        if self.capability is None:
            return False, (0, 0)
        return not self.capability.startswith(">="), parse_capability(self.capability.removeprefix(">="))

    @functools.cached_property
    def loaded(self) -> Code | str:
        """The code, or why it cannot be imported."""
        if not isinstance(self.source, str):
            return Code(self.source, **self.given)
        try:
            module = importlib.import_module(self.source)
        except (ImportError, OSError) as error:
            missing = getattr(error, "name", None) or ""
            if _is_ours(missing):
                raise  # Only what another package lacks is a reason to fall back.
            package = missing.partition(".")[0]
            if not isinstance(error, ModuleNotFoundError) or not package or sys.modules.get(package):
                return f"cannot be imported: {error}"
            extra = f" (pip install 'shunter[{package}]')" if package == "cutlass" else ""
            return f"needs the Python package {package!r}, which is not installed{extra}"
        fields = [field.name for field in dataclasses.fields(Code)]
        return Code(
            **{name: getattr(module, name) for name in fields if hasattr(module, name)} | {**self.given}
        )

    @property
    def code(self) -> Code:
        assert isinstance(self.loaded, Code), self.loaded
        return self.loaded

    def interpreted(self, hardware: Hardware, interpret: bool) -> bool:
        return interpret and self.interpreter is not None and hardware.platform == "cpu"

    def unfit_for(self, hardware: Hardware, interpret: bool) -> str | None:
        """Why this device cannot run the backend, whatever the shapes."""
        if self.interpreted(hardware, interpret):
            return None
        if self.platform not in (None, hardware.platform):
            return f"runs on {self.platform}, and this call is on {hardware.platform}"
        if self.capability is None or hardware.platform != "cuda":
            return None
        (exactly, wanted), found = self.needs, hardware.capability
        if found and (found == wanted if exactly else found >= wanted):
            return None
        has = "{}.{}".format(*found) if found else "an unknown one"
        return f"needs compute capability {self.capability}, and {hardware.kind} has {has}"


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] == "shunter"


def interpreter_mode(interpreter: str | None) -> contextlib.AbstractContextManager[Any]:
    """Turns a Mosaic interpreter on, with the parameters of a block that has already done so."""
    if interpreter is None or private_api.pallas_is_interpreting():
        return contextlib.nullcontext()
    if interpreter == "mosaic_gpu":
        from jax.experimental.pallas import mosaic_gpu

        return mosaic_gpu.force_gpu_interpret_mode(mosaic_gpu.InterpretGPUParams())
    from jax.experimental.pallas import tpu

    return tpu.force_tpu_interpret_mode(tpu.InterpretParams())
