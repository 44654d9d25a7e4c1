"""Streams host-resident state through the device, with both directions of the link busy.

The bundles are cut into pieces, and the pieces packed into stages. On each beat one stage is fetched, the one
before it is computed, and the one before that is sent back. An optimization barrier ends the beat: XLA starts
a transfer as soon as its operands exist, so without one it would fetch the whole state at once.

A beat waits only for the gradients that it reads, so XLA runs the rest of the backward pass beside it.
"""

import dataclasses
import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.extend.core import Var

from shunter.runtime import private_api
from shunter.runtime.jaxpr import interpreter
from shunter.runtime.memory.spaces import DEVICE, HOST, moved
from shunter.runtime.offload import transfers
from shunter.runtime.offload.elementwise import Bundle

# State in one stage. Four stages' worth is on the device at a time. A state of more than `_MOST_STAGES`
# gets larger stages, since each adds to the time that the step takes to compile.
STAGE_BYTES = 128 << 20
_MOST_STAGES = 128
PACKED_BYTES = 4 << 20


@dataclasses.dataclass(eq=False)
class _Piece:
    """Rows `start` to `start + size` of a bundle along `axis`, or all of it if `axis` is None."""

    bundle: Bundle
    state_bytes: int
    axis: int | None = None
    start: int = 0
    size: int = 0
    on_device: dict[Var, Any] = dataclasses.field(default_factory=dict)

    @property
    def is_last(self) -> bool:
        return self.axis is None or self.start + self.size == self.bundle.shape[self.axis]

    def cut(self, array: Any) -> Any:
        if self.axis is None or jnp.ndim(array) == 0 or array.shape[self.axis] == 1:
            return array
        return jax.lax.dynamic_slice_in_dim(array, self.start, self.size, self.axis)

    def fetched(self, state: Any) -> Any:
        if self.axis is None:
            return moved(state, DEVICE)
        return transfers.fetched(state, self.axis, self.start, self.size)

    def sent(self, state: Any, rows: Any) -> Any:
        return moved(rows, HOST) if self.axis is None else transfers.sent(state, rows, self.axis, self.start)

    def pasted(self, array: Any, rows: Any) -> Any:
        if self.axis is None:
            return rows
        return jax.lax.dynamic_update_slice_in_dim(array, rows, self.start, self.axis)


type _Transfer = tuple[_Piece, Var]


class _Beat(NamedTuple):
    fetches: list[_Transfer]
    computed: list[_Piece]
    sends: list[_Transfer]


def stream(
    bundles: Sequence[Bundle],
    on_host: Mapping[Var, Any],
    values: interpreter.Values,
    spare: Collection[Var],
    parameters: Mapping[Var, Any],
) -> dict[Var, Any]:
    """Computes the bundles, adds their results to `values`, and returns the new value of each stored array.

    Args:
        bundles: What to compute.
        on_host: The state.
        values: The bundles' other operands.
        spare: Operands over which a result that is computed in pieces may be written.
        parameters: For each result that is an update, its parameter.
    """
    host, latest = dict(on_host), dict(values)
    overwritten: dict[Var, Var] = {}
    applied: list[Any] = []
    beats = _beats(_as_they_get_ready(bundles, values))
    for beat, following in itertools.pairwise([*beats, _Beat([], [], [])]):
        for piece, state in beat.fetches:
            piece.on_device[state] = piece.fetched(host[state])
        for piece, state in beat.sends:
            host[state] = piece.sent(host[state], piece.on_device.pop(state))
        for piece in beat.computed:
            _compute(piece, latest, overwritten, spare)

        slots = [(piece.on_device, state) for piece, state in (*beat.fetches, *following.sends)]
        slots += [(host, state) for _, state in (*beat.sends, *following.fetches)]
        for piece in beat.computed:
            slots += [(piece.on_device, state) for state in piece.bundle.stores]
            slots += [(latest, result) for result in piece.bundle.results]
        _hold_together(slots, applied[-2:])

        # Left alone, XLA would apply every update at the very end, and hold them all until then. It merges
        # these sums with the caller's, which the next barrier then pulls forward, or else it drops them.
        done = [result for piece in beat.computed if piece.is_last for result in piece.bundle.results]
        applied.append([optax.apply_updates(parameters[u], latest[u]) for u in done if u in parameters])

    values.update({result: latest[result] for bundle in bundles for result in bundle.results})
    return {state: host[state] for bundle in bundles for state in bundle.stores}


def _hold_together(slots: Sequence[tuple[dict[Var, Any], Var]], after: Any) -> None:
    """Lets nothing use one of the values in `slots` before all of them exist."""
    distinct = list({(id(table), key): (table, key) for table, key in slots}.values())
    held, _ = jax.lax.optimization_barrier(([table[key] for table, key in distinct], after))
    for (table, key), value in zip(distinct, held, strict=True):
        table[key] = value


def _compute(
    piece: _Piece, latest: dict[Var, Any], overwritten: dict[Var, Var], spare: Collection[Var]
) -> None:
    bundle = piece.bundle
    if piece.axis is not None and piece.start == 0:
        free = [operand for operand in bundle.operands if operand in spare]
        for result in bundle.results:
            fits = next((operand for operand in free if operand.aval == result.aval), None)
            if fits is None:
                latest[result] = jnp.zeros_like(latest[bundle.state[0]], interpreter.type_of(result).dtype)
            else:
                free.remove(fits)
                latest[result], overwritten[result] = latest[fits], fits

    # The rows that are not yet overwritten are read from the result's buffer, so that it is updated in place.
    sources = {overwritten[result]: result for result in bundle.results if result in overwritten}
    rows = {operand: piece.cut(latest[sources.get(operand, operand)]) for operand in bundle.operands}
    rows |= piece.on_device
    for equation in bundle.equations:
        if "shape" in equation.params and piece.axis is not None:
            shape = (*bundle.shape[: piece.axis], piece.size, *bundle.shape[piece.axis + 1 :])
            interpreter.run(equation, rows, shape=shape)
        else:
            interpreter.run(equation, rows)
    piece.on_device = {state: rows[new] for state, new in bundle.stores.items()}
    latest.update({result: piece.pasted(latest.get(result), rows[result]) for result in bundle.results})


def _state_bytes(bundle: Bundle) -> int:
    """On one device, as far as types tell."""
    sharding = interpreter.type_of(bundle.state[0]).sharding
    size = math.prod(sharding.shard_shape(bundle.shape) if sharding.mesh.explicit_axes else bundle.shape)
    return size * sum(interpreter.type_of(state).dtype.itemsize for state in bundle.state)


def _pieces(bundle: Bundle, stage_bytes: int) -> list[_Piece]:
    sharding, total = interpreter.type_of(bundle.state[0]).sharding, _state_bytes(bundle)
    # Types do not say which dimension an Auto axis splits, and slicing that one would all-gather it.
    hidden = math.prod(sharding.mesh.shape[name] for name in sharding.mesh.auto_axes)
    whole = [axis for axis, size in enumerate(bundle.shape) if size > 1 and not sharding.spec[axis]]
    if total <= stage_bytes or hidden > 1 or not whole:
        return [_Piece(bundle, total // hidden)]

    count = math.ceil(total / stage_bytes)
    axis = next(
        (axis for axis in whole if bundle.shape[axis] >= count), max(whole, key=bundle.shape.__getitem__)
    )
    length = bundle.shape[axis]
    step = math.ceil(length / count)
    sizes = {start: min(step, length - start) for start in range(0, length, step)}
    return [_Piece(bundle, total * size // length, axis, start, size) for start, size in sizes.items()]


def _as_they_get_ready(bundles: Sequence[Bundle], values: interpreter.Values) -> list[Bundle]:
    """In the order in which their operands are made. If all wait for a global norm, it changes nothing."""
    operands = [operand for bundle in bundles for operand in bundle.operands]
    depths = dict(zip(operands, private_api.depths([values[each] for each in operands]), strict=True))
    return sorted(bundles, key=lambda bundle: max(map(depths.__getitem__, bundle.operands), default=0))


def _stages(bundles: Sequence[Bundle]) -> Iterator[list[_Piece]]:
    """Pieces of one size go together, so that what comes and what goes take alike. Small ones are packed.

    The size that holds most of the state is first. It is in every layer, so it spans the backward pass.
    """
    stage_bytes = max(STAGE_BYTES, sum(map(_state_bytes, bundles)) // _MOST_STAGES)
    by_size: dict[int, list[_Piece]] = {}
    for pieces in (_pieces(bundle, stage_bytes) for bundle in bundles):
        by_size.setdefault(pieces[0].state_bytes, []).extend(pieces)
    cut = sorted(by_size.values(), key=lambda pieces: -sum(piece.state_bytes for piece in pieces))
    stage: list[_Piece] = []
    for piece in itertools.chain.from_iterable(cut):
        if stage and (
            stage[-1].bundle is piece.bundle
            or sum(other.state_bytes for other in (*stage, piece)) > PACKED_BYTES
        ):
            yield stage
            stage = []
        stage.append(piece)
    if stage:
        yield stage


def _beats(bundles: Sequence[Bundle]) -> Iterator[_Beat]:
    """A stage has a beat for each array of its state, since XLA keeps two transfers in flight, one each way.

    Like arrays cross, so that the two take as long. But XLA would copy an array of which some rows are read
    while others are written. So within one bundle, Adam's first moment comes while its second goes.
    """
    stages = [[], [], *_stages(bundles), [], []]
    count = max([2, *(len(bundle.state) for bundle in bundles)])
    for sent, computed, fetched in zip(stages, stages[1:], stages[2:], strict=False):
        shift = any(one.bundle is other.bundle for one in sent for other in fetched)
        for turn in range(count):
            fetches = [(piece, state) for piece in fetched for state in piece.bundle.state[turn::count]]
            leaving = slice((turn + shift) % count, None, count)
            sends = [(piece, state) for piece in sent for state in piece.bundle.state[leaving]]
            sends = [(piece, state) for piece, state in sends if state in piece.bundle.stores]
            beat = _Beat(fetches, [] if turn else computed, sends)
            if any(beat):
                yield beat
