"""The one way in which something of JAX's is replaced."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax

# A module, class or table of rules; a name or key in it; and what makes the new value from the old one.
type Change = tuple[Any, Any, Callable[[Any], Any]]

# Each patch that is in force, with what would undo it.
installed: dict["Patch", contextlib.ExitStack] = {}
_lock = threading.Lock()


def around(wrapper: Callable[..., Any]) -> Callable[[Any], Any]:
    """For a `Change` that replaces a function with `wrapper(original, *args, **kwargs)`."""
    return lambda original: functools.wraps(original)(lambda *args, **kw: wrapper(original, *args, **kw))


@dataclasses.dataclass(frozen=True)
class Patch:
    name: str
    reason: str
    changes: Callable[[], Iterator[Change]]
    works: Callable[[], bool]  # Tries a tiny program, which shows whether each of the changes has its effect.

    @property
    def is_installed(self) -> bool:
        return self in installed

    def install(self) -> None:
        """Applies the patch, once for the process. If it does not work, undoes it and raises."""
        if self.is_installed:
            return
        errors: list[Exception] = []
        with _lock:
            if not self.is_installed:
                # A new thread is outside the caller's trace, mesh and order of effects.
                thread = threading.Thread(target=self._apply, args=(errors,))
                thread.start()
                thread.join()
        if not self.is_installed:
            raise RuntimeError(
                f"This call needs shunter's {self.name!r} patch, which does not work with jax "
                f"{jax.__version__} and the packages beside it. Upgrade shunter, or install versions that it "
                "supports: `pip check` names the ranges."
            ) from next(iter(errors), None)

    def _apply(self, errors: list[Exception]) -> None:
        try:
            with contextlib.ExitStack() as undo:
                for owner, name, make in self.changes():
                    old = owner[name] if isinstance(owner, dict) else getattr(owner, name)
                    put = owner.__setitem__ if isinstance(owner, dict) else functools.partial(setattr, owner)
                    put(name, make(old))
                    undo.callback(put, name, old)
                if self._works_by_default():
                    installed[self] = undo.pop_all()
        except Exception as error:
            errors.append(error)

    def _works_by_default(self) -> bool:
        """Checks without the user's global settings, and writes nothing to the compile cache."""
        from jax._src import config

        with (
            jax.disable_jit(False),
            jax.transfer_guard("allow"),
            config.remat3(False),
            config.persistent_cache_min_compile_time_secs(float("inf")),
        ):
            return self.works()
