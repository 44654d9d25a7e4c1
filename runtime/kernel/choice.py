"""Picks the backend for a shard, and keeps the reason why each other one lost."""

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any

from shunter.runtime import records
from shunter.runtime.kernel import tuning_cache
from shunter.runtime.kernel.backend import XLA, Backend
from shunter.runtime.kernel.request import Request, describe, spread
from shunter.runtime.sharding.layout import Axes, InputSharding, Layout
from shunter.runtime.sharding.rules import ELLIPSIS, Shape, is_leading

_NAMED = "named in the call"
_PREFERRED = "preferred by shunter.options"
_MEASURED = "measured fastest at these shapes"


@dataclasses.dataclass(frozen=True, eq=False)
class Choice:
    request: Request
    backend: Backend
    input_sharding: InputSharding
    tiling: Hashable = None
    reason: str = ""
    fallback: bool = False
    rejected: tuple[tuple[str, str], ...] = ()
    error: str | None = None  # Why nothing may serve: then `backend` is only a stand-in.

    @functools.cached_property
    def own(self) -> frozenset[str]:
        """The dimensions over which the backend runs its own collectives."""
        return self.request.rule.named("collectives", self.backend.code.collectives)

    @functools.cached_property
    def layout(self) -> Layout:
        return self.input_sharding.layout(self.request.rule.split, self.own)

    @functools.cached_property
    def shards(self) -> list[Shape | None]:
        return spread([self.layout.shard(dims) for dims in self.request.operands], self.request.shapes)

    @property
    def interpreter(self) -> str | None:
        interpreted = self.backend.interpreted(self.request.hardware, self.request.options.interpret)
        return self.backend.interpreter if interpreted else None

    @property
    def sees_axes(self) -> bool:
        return self.backend.code.axes or bool(self.own)

    def keywords(self, with_tiling: bool = True) -> dict[str, Any]:
        keywords = self.request.keywords
        if self.sees_axes:
            names = [dim for dims in self.request.operands for dim in dims.names]
            terms = self.request.rule.operands
            axes: dict[str, Axes] = {w.rstrip("?"): self.layout.of(w.rstrip("?")) for t in terms for w in t}
            axes[ELLIPSIS] = self.layout.used([dim for dim in names if is_leading(dim)])
            keywords["axes"] = axes
        if with_tiling and self.backend.code.tilings is not None:
            keywords["tiling"] = self.tiling
        return keywords

    def ask(self, setting: Any) -> Any:
        """The value of a backend's setting, which may be a function of the shards."""
        return setting(*self.shards, **self.request.keywords) if callable(setting) else setting

    def tilings(self) -> Sequence[Hashable]:
        return self.ask(self.backend.code.tilings) or [None]

    def announce(self) -> None:
        """Raises if nothing may serve; warns or raises if this is a fallback."""
        request = self.request
        if self.error:
            raise records.FallbackError(self.error)
        if self.fallback:
            message = f"{request.op} falls back to {self.backend.name}: {self.reason}."
            records.report_fallback(message, request.hardware, request.options.strict)

    def record(self, *notes: str, partitioned_by_xla: bool = False) -> records.KernelCall:
        return records.KernelCall(
            op=self.request.op,
            implementation=self.backend.name,
            reason=self.reason,
            fallback=self.fallback,
            rejected=self.rejected,
            shard_shapes=tuple(map(describe, self.shards)),
            tiling=None if self.tiling is None else repr(self.tiling),
            gathered=() if partitioned_by_xla else self.layout.gathered,
            notes=(*filter(None, [self.input_sharding.note]), *notes),
            expects=tuple((self.ask(self.backend.code.expects) or {}).items()),
            own_collectives=bool(self.layout.used(self.own)),
            choice=self,
            signature=repr(self.request.static),
        )


def attempt(request: Request, backend: Backend, input_sharding: InputSharding) -> Choice | str:
    """The backend on its default tiling, or why it cannot serve."""
    if unfit := backend.unfit_for(request.hardware, request.options.interpret):
        return unfit
    if isinstance(backend.loaded, str):
        return backend.loaded
    choice = Choice(request, backend, input_sharding)
    if supports := backend.code.supports:
        fallback_reason = supports(*choice.shards, **choice.keywords(with_tiling=False))
        if isinstance(fallback_reason, str):
            return fallback_reason
        if fallback_reason is not None:
            raise TypeError(
                f"supports of {request.op}'s backend {backend.name!r} returned {fallback_reason!r}. "
                "Return None if it can serve, or else the reason as a string."
            )
    return dataclasses.replace(choice, tiling=choice.tilings()[0])


def shared_shards(request: Request, input_sharding: InputSharding) -> list[Shape | None]:
    """The shards that any backend would see, but for one that runs its own collectives."""
    layout = input_sharding.layout(request.rule.split)
    return spread([layout.shard(dims) for dims in request.operands], request.shapes)


def tuning_key(request: Request, input_sharding: InputSharding) -> str:
    return tuning_cache.call_key(
        request.op, list(map(describe, shared_shards(request, input_sharding))), request.keywords
    )


def choose(request: Request, input_sharding: InputSharding) -> Choice:
    """In order: the backend that is named, the one preferred, the one measured fastest, then by priority."""
    return _Contest(request, input_sharding).decide()


class _Contest:
    def __init__(self, request: Request, input_sharding: InputSharding) -> None:
        self.request, self.input_sharding = request, input_sharding
        self.attempt = functools.cache(lambda backend: attempt(request, backend, input_sharding))
        self.priority = request.ranked(shared_shards(request, input_sharding))
        self.order = list(self.priority)
        self.refused: dict[str, str] = {}

    def decide(self) -> Choice:
        request = self.request
        if request.implementation is not None:
            named = self._first_called(request.implementation)
            return self._won(named, _NAMED) if named else self._failed(request.implementation)
        preferred = request.options.preferred(request.op)
        if preferred and not self._called(preferred):
            if request.options.names_op(request.op):
                return self._failed(preferred)
            preferred = None
        if preferred and (choice := self._first_called(preferred)):
            return self._won(choice, _PREFERRED)

        measured = self._measured()
        choice = measured or self._by_priority()
        if choice is None:
            return self._failed(None)
        # The reference that steps in for the op's own "xla" backend is no fallback, and nor is a host region.
        missed = [
            b.name for b in self.order if self.priority[b] > 0 and b.name in self.refused and b.name != XLA
        ]
        if (
            preferred or (missed and choice.backend.name == XLA and not measured)
        ) and not request.options.on_host:
            lost = dict.fromkeys([preferred] if preferred else missed)
            reason = "; ".join(f"{name}: {self.refused[name]}" for name in lost)
            return self._won(choice, reason, fallback=True)
        if request.options.on_host:
            return self._won(choice, "the call is in a host region")
        if measured:
            return self._won(choice, _MEASURED)
        alone = len({backend.name for backend in self.order}) == 1
        return self._won(choice, "the only backend" if alone else "the default for these shapes")

    def _called(self, name: str) -> list[Backend]:
        return [backend for backend in self.order if backend.name == name]

    def _first_called(self, name: str) -> Choice | None:
        return next(filter(None, map(self._try, self._called(name))), None)

    def _try(self, backend: Backend) -> Choice | None:
        outcome = self.attempt(backend)
        if isinstance(outcome, Choice):
            return outcome
        self.refused.setdefault(backend.name, outcome)
        return None

    def _measured(self) -> Choice | None:
        entry = self._entry()
        choice = self._first_called(entry.backend) if entry else None
        return None if choice and self._without_gather(choice) is not choice else choice

    def _entry(self) -> tuning_cache.Entry | None:
        if self.request.options.interpret:
            return None
        return tuning_cache.lookup(self.request.hardware, tuning_key(self.request, self.input_sharding))

    def _by_priority(self) -> Choice | None:
        first = next(filter(None, map(self._try, self.order)), None)
        return first and self._without_gather(first)

    def _without_gather(self, first: Choice) -> Choice:
        """A backend that takes a split dimension beats one that would all-gather it."""
        if not first.layout.gathered:
            return first
        wanted = [backend for backend in self.order if self.priority[backend] > 0 or backend.name == XLA]
        best = min([first, *filter(None, map(self._try, wanted))], key=lambda c: len(c.layout.gathered))
        if best is not first:
            self.refused[first.backend.name] = first.layout.gathered[0]
        return best

    def _won(self, choice: Choice, reason: str, fallback: bool = False) -> Choice:
        request, tiling = self.request, choice.tiling
        if entry := self._entry():
            fastest = entry.tilings.get(choice.backend.name)
            tiling = next((t for t in choice.tilings() if repr(t) == fastest), tiling)
        rejected = {
            b.name: self.refused.get(b.name)
            or b.unfit_for(request.hardware, request.options.interpret)
            or self._outranked(b, choice.backend, reason)
            for b in self.order
            if b.name != choice.backend.name
        }
        if choice.interpreter:
            reason += ", run in the interpreter"
        return dataclasses.replace(
            choice, tiling=tiling, reason=reason, fallback=fallback, rejected=tuple(rejected.items())
        )

    def _outranked(self, loser: Backend, winner: Backend, reason: str) -> str:
        entry = self._entry()
        if reason == _MEASURED and entry and {loser.name, winner.name} <= entry.milliseconds.keys():
            lost, won = entry.milliseconds[loser.name], entry.milliseconds[winner.name]
            return f"measured {lost:.3g} ms against {won:.3g} ms"
        return f"not {reason}" if reason in (_NAMED, _PREFERRED) else f"ranks below {winner.name}"

    def _failed(self, name: str | None) -> Choice:
        op = self.request.op
        working = list(dict.fromkeys(repr(b.name) for b in self.order if self._try(b)))
        if name is None:
            reasons = "; ".join(f"{backend}: {why}" for backend, why in self.refused.items())
            error = (
                f"No backend of {op} can serve ({reasons or 'none is registered'}), and it has no reference."
            )
        else:
            problem = (
                f"cannot use {name!r}: {self.refused[name]}"
                if name in self.refused
                else f"has no backend {name!r}"
            )
            fix = f"Use implementation={' or '.join(working)}" if working else "No other backend can serve"
            error = f"{op} {problem}. {fix}."
        stand_in = Backend(XLA, self.request.result_shapes, is_reference=True)
        return Choice(self.request, stand_in, self.input_sharding, error=error)
