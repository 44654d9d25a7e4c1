"""Runs the patterns over a graph, and decides which of their sites to rewrite."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from shunter.layers.fuse import visible_dropout
from shunter.layers.fuse.matching.sites import Found, Miss, Site, SiteDropout, hoisted
from shunter.layers.fuse.patterns import (
    attention,
    cudnn,
    gated_mlp,
    grouped_matmul,
    linear,
    loss,
    norm,
    rotary,
)
from shunter.layers.fuse.sources import user_source
from shunter.runtime import options, records
from shunter.runtime.hardware import default_hardware
from shunter.runtime.jaxpr.graph import EFFECTS, Graph, Identity, Node
from shunter.runtime.jaxpr.layouts import Operand
from shunter.runtime.jaxpr.rewrite import Replacement, evaluate
from shunter.runtime.jaxpr.terms import chain
from shunter.runtime.kernel.op import Previewed, previewing

# A later pattern does not look inside what an earlier one has taken.
PATTERNS: list[tuple[str, Callable[[Graph], Found]]] = [
    ("rms_norm", functools.partial(norm.find, centred=False)),
    ("layer_norm", functools.partial(norm.find, centred=True)),
    ("rotary", rotary.find),
    ("attention", attention.find),
    ("attention", cudnn.find),
    ("gated_mlp", gated_mlp.find),
    ("linear_cross_entropy", loss.find),
    ("grouped_matmul", grouped_matmul.find),
    ("linear", linear.find),
]
OPS = tuple(dict.fromkeys(op for op, _ in PATTERNS))

_RETURNED = "A value inside it is returned too. If you use that, the plain code runs as well."
_EVERY_ROW = "Its dropout is returned, so fully masked rows are computed again without the kernel."

type _Missed = tuple[str, Node, Miss]  # With its op and its anchor.


@dataclasses.dataclass(eq=False)
class Planned:
    """A site, and how it lies in the graph."""

    op: str
    anchor: Node
    site: Site
    quantize: str | None

    def __post_init__(self) -> None:
        self.source, self.notes = _source(self.anchor), [self.site.note] * bool(self.site.note)
        self.operands: list[Operand] = jax.tree.leaves(self.site.operands)
        chains = [[link.node for link in chain(operand.term)] for operand in self.operands]
        # Where the values first are that both the plain code and the op start from.
        self.sources = dict.fromkeys(links[-1].identity for links in chains)
        kept = {node for links in chains for node in links}
        interior, edge = self._cone()
        self.edge = list(dict.fromkeys([*edge, *(links[-1] for links in chains)]))
        self.replaced = [node for node in interior if node not in kept]
        self.constraints = [node for node in self.replaced if node.op == "sharding_constraint"]

    def _cone(self) -> tuple[list[Node], list[Node]]:
        """The floats between the sources and the outputs, and the values that they are made of."""
        interior, edge, waiting = dict[Node, None](), dict[Node, None](), list(self.site.outputs)
        while waiting:
            node = waiting.pop()
            is_source = node.identity in self.sources and node not in self.site.outputs
            if (
                is_source
                or not node.step
                or node.identity.static
                or not jnp.issubdtype(node.dtype, jnp.inexact)
            ):
                edge[node] = None
            elif node not in interior:
                interior[node] = None
                waiting += node.inputs
        return list(interior), list(edge)

    def _read(self, arrays: Sequence[Any], constraints: Collection[Node] = ()) -> Any:
        read = [operand.read(x, constraints) for operand, x in zip(self.operands, arrays, strict=True)]
        return jax.tree.unflatten(jax.tree.structure(self.site.operands), read)

    def compute(self, *arrays: Any, dropout: bool = True) -> Any:
        with jax.numpy_dtype_promotion("standard"):
            tree = self._read(arrays, self.constraints)
            return self.site.compute(
                tree if dropout or not self.site.dropout else tree | {"rng": None}, self.quantize
            )

    def from_edge(self, values: dict[Node, Any], dropout: bool = True) -> Any:
        """The op's results from the values of `edge`."""
        return self.compute(
            *evaluate([operand.term.node for operand in self.operands], values), dropout=dropout
        )

    def preview(self, *arrays: Any) -> None:
        """Calls the op as far as it takes to choose a backend."""
        with contextlib.suppress(Previewed), jax.numpy_dtype_promotion("standard"):
            self.site.compute(self._read(arrays), self.quantize)

    def replacement(self, dropout: bool = True) -> Replacement:
        assert self.anchor.step is not None
        inputs = [operand.term.node for operand in self.operands]
        function = functools.partial(self.compute, dropout=dropout)
        like = self.site.outputs[0].step or self.anchor.step
        matmuls = self.site.matmuls or [node for node in self.site.outputs if node.op == "dot_general"]
        return Replacement(self.site.outputs, inputs, function, like, matmuls, f"shunter.{self.op}")


@dataclasses.dataclass
class Plan:
    sites: list[Planned]
    rows: list[records.Fusion]
    masks: list[Replacement]  # The ops' dropout, for whatever else reads the plain code's.

    def replacements(self) -> list[Replacement]:
        return [*(site.replacement() for site in self.sites), *self.masks]


def plan(graph: Graph, ops: Collection[str], quantize: str | None, fixed: Collection[Node] = ()) -> Plan:
    """`fixed` are nodes that must stay as they are."""
    sites, misses, taken = list[Planned](), list[_Missed](), set[Node]()
    early, joint = set[Node](), set[Node]()  # What sites with several outputs need early, and make.
    for op, find in PATTERNS:
        for anchor, found in find(graph) if op in ops else ():
            if anchor in taken or (
                isinstance(found, Site) and any(node in fixed or node in taken for node in found.outputs)
            ):
                continue
            try:
                if isinstance(found, Miss):
                    raise found
                planned = Planned(op, anchor, found, quantize)
                if any(0 in operand.term.node.shape for operand in planned.operands):
                    continue
                needs = hoisted(found.operands, found.outputs)
                makes = set(found.outputs if len(found.outputs) > 1 else ())
                if needs & joint or makes & early:
                    raise Miss("it and another site each need a result of the other")
                planned.notes += [_RETURNED] * _check_uses(planned)
                _check_gain(planned)
            except Miss as miss:
                misses.append((op, anchor, miss))
                continue
            sites.append(planned)
            taken.update(planned.replaced)
            early |= needs
            joint |= makes
            for node in found.outputs:
                node.op = ""
    masks = _show_dropout(graph, sites, misses)
    return Plan(sorted(sites, key=lambda site: site.anchor.position), _rows(sites, misses), masks)


def _rows(sites: Sequence[Planned], misses: Sequence[_Missed]) -> list[records.Fusion]:
    rows = [(x.anchor, records.Fusion(x.op, x.source, True, " ".join(x.notes))) for x in sites]
    rows += [
        (anchor, records.Fusion(op, _source(anchor), False, f"{_capital(str(miss))}."))
        for op, anchor, miss in misses
        if not _was_seen_before(anchor)
    ]
    return [row for _, row in sorted(rows, key=lambda pair: pair[0].position)]


def _capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def _source(anchor: Node) -> str:
    assert anchor.step is not None
    equations = reversed((*anchor.step.calls, anchor.step.equation))
    return next(filter(None, (user_source(equation.source_info.traceback) for equation in equations)), "")


def _was_seen_before(anchor: Node) -> bool:
    """Whether a `fuse` further in has reported it."""
    step = anchor.step
    while step and not any(
        isinstance(record, records.Fusions) for record in records.records_in(str(step.names))
    ):
        step = step.scope.owner
    return step is not None


def _check_uses(planned: Planned) -> bool:
    """Raises if the rest of the function needs what the op never makes. Returns whether it may."""
    site, replaced = planned.site, set(planned.replaced)
    for node in planned.replaced:
        if node.op == "name" and node not in site.outputs:
            raise Miss(
                f"a value inside it has the checkpoint name {node.params['name']!r}, and the op would not "
                f"make that value. Drop the name, and have the policy save 'shunter.{planned.op}'"
            )
    large, returned = set(site.matmuls), False
    for node in sorted(replaced.difference(site.outputs), key=lambda node: node.position):
        if node not in large and not large.intersection(node.inputs):
            continue
        large.add(node)
        others = [out for step in node.users for out in step.outputs if out not in replaced]
        others = [
            out
            for out in others
            if jnp.issubdtype(out.dtype, jnp.floating) or not _is_only_for(out, replaced)
        ]
        if _needs_too(site.outputs, others):
            raise Miss(
                "the same result also needs a value inside it, so the plain code would run beside the op. "
                "Return what else you compute from that value as a result of its own"
            )
        returned |= node.is_result or any(out.reaches for out in others)
    return returned


def _show_dropout(graph: Graph, sites: list[Planned], misses: list[_Missed]) -> list[Replacement]:
    """Returns the masks that the caller can see. A site that cannot show its own moves to `misses`."""
    readers: dict[Identity, dict[Planned, SiteDropout]] = {}
    for planned in sites:
        if dropout := planned.site.dropout:
            readers.setdefault(dropout.node.identity, {})[planned] = dropout
    masks, draws = [], visible_dropout.draws(graph)
    for draw, dropouts in readers.items():
        shown: list[SiteDropout] = []
        insides = {node for planned in dropouts for node in planned.replaced}
        for planned, dropout in dropouts.items():
            closed = insides.difference(planned.replaced).union(planned.site.outputs)
            if not visible_dropout.escapes(draws[draw], closed):
                continue
            try:
                if any(map(dropout.clashes, shown)):
                    raise Miss(
                        "it and an earlier site both return their dropout, and read one part of one mask in "
                        "two ways. Draw a mask for each"
                    )
                if planned.site.dropping_in_every_row:
                    planned.site.compute = planned.site.dropping_in_every_row
                    planned.notes.append(_EVERY_ROW)
                    _check_gain(planned)
                shown.append(dropout)
            except Miss as miss:
                sites.remove(planned)
                misses.append((planned.op, planned.anchor, miss))
        masks += [visible_dropout.with_choices(kept, shown) for kept in draws[draw] if shown]
    return masks


def _needs_too(outputs: Sequence[Node], others: Sequence[Node]) -> bool:
    """Whether `others` go into the first scalar result that `outputs` reach, or else into all their results.

    That is taken for the loss. The caller may drop any other result, but no effect.
    """
    assert outputs[0].step is not None
    ours, theirs = (functools.reduce(int.__or__, (x.reaches for x in some), 0) for some in (outputs, others))
    results = enumerate(outputs[0].step.scope.results, 1)
    main = next((1 << bit for bit, result in results if ours >> bit & 1 and not result.shape), ours)
    return bool(ours & theirs & EFFECTS) or main & theirs == main


def _is_only_for(node: Node, replaced: Collection[Node]) -> bool:
    return not node.is_result and all(out in replaced for step in node.users for out in step.outputs)


def _check_gain(planned: Planned) -> None:
    """On an accelerator, raises unless a kernel would serve, or the op gains without one."""
    assert planned.anchor.step is not None
    avals = [operand.term.node.aval for operand in planned.operands]
    with planned.anchor.step.equation.ctx.manager:
        mesh, hardware = jax.sharding.get_abstract_mesh(), options.current().target or default_hardware()
        if any(aval.sharding.mesh.explicit_axes for aval in avals) and not mesh.manual_axes:
            try:
                with options.changed(target=hardware, strict=False):  # It is to warn only when it is run.
                    jax.make_jaxpr(planned.compute)(*avals)
            except Exception as error:  # JAX raises several types, and some are private.
                raise Miss(
                    f"its operands cannot take the op's layout as they are sharded: {error}".rstrip(".")
                ) from error
    if hardware.platform == "cpu" or planned.site.always_gains:
        return
    no_mesh = jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))
    with previewing() as choices, options.changed(target=hardware), no_mesh:
        jax.make_jaxpr(planned.preview)(*(jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals))
    for choice in choices:
        if choice.backend.name == "xla" and not (planned.quantize and planned.op in ("gated_mlp", "linear")):
            why = choice.reason if choice.fallback else "no kernel gains at these shapes"
            raise Miss(f"it would be no faster on this {hardware.kind}: {why}")
