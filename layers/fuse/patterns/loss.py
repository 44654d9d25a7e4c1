"""The output head with its cross entropy. cross_entropy.py reads the formula, and this finds its ends."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from shunter.layers.fuse.matching import cross_entropy, softmax
from shunter.layers.fuse.matching.cross_entropy import LOGSUMEXP, PICKED, TOTAL, Monomial, Reader, Unknown
from shunter.layers.fuse.matching.head import Numbers, head_of
from shunter.layers.fuse.matching.masks import holds
from shunter.layers.fuse.matching.sites import (
    VIEWS,
    Found,
    Miss,
    Site,
    are_ready,
    downstream,
    first_match,
    multiplied,
    operand,
    precision_of,
)
from shunter.runtime.jaxpr import algebra
from shunter.runtime.jaxpr.graph import Graph, Node
from shunter.runtime.jaxpr.indices import Axes, Axis, Index, leaves, size_of
from shunter.runtime.jaxpr.layouts import rearranged, restored
from shunter.runtime.jaxpr.terms import Term, gathered, same, source

_ARITHMETIC = ("add", "sub", "mul", "div", "neg", "square", "integer_pow", "pow", "select_n")
_SUMS = ("reduce_sum", "dot_general", "gather", "slice")
_FEWEST_LOGITS = 2**22  # Below this they take no memory to speak of.

type _Logits = tuple[Node, int, Index]  # With the dimension and the index of their classes.
type _Root = tuple[Term, list[Monomial]]


def find(graph: Graph) -> Found:
    heads: dict[Any, tuple[_Logits, list[Node]]] = {}
    for anchor in graph.nodes("log"):
        if logits := _logits(anchor):
            heads.setdefault((logits[0].identity, logits[1]), (logits, []))[1].append(anchor)
    for logits, anchors in heads.values():
        readers = (Reader(*logits, fixed_labels) for fixed_labels in (False, True))
        attempts = [functools.partial(_site, reader, anchors) for reader in readers]
        yield from first_match(anchors[0], [*attempts, functools.partial(_with_epsilon, logits, anchors)])


def _with_epsilon(logits: _Logits, anchors: list[Node]) -> None:
    if _site(cross_entropy.EpsilonReader(*logits, fixed_labels=True), anchors):
        raise Miss(
            "it adds a constant or clips before the log. If that only guards against 0, use log_softmax"
        )


def _logits(log: Node) -> _Logits | None:
    """Those whose logsumexp this is, or has in it as the logarithm of a softmax does."""
    argument = Term.whole(log).inputs()[0]
    argument = source(algebra.without_epsilon(argument) or argument)
    if argument.op == "gather" and (picked := gathered(argument)):
        argument = picked[0]
    factors = (source(factor) for factor, _ in algebra.product(argument).factors)
    factors = (source(x.inputs()[0]) if x.op == "abs" else x for x in factors)
    if (total := next((x for x in factors if x.op == "reduce_sum"), None)) is None:
        return None
    classes = [Axis(math.prod(algebra.contracted_sizes(total)))]
    if (exponent := softmax.exponent_of_sum(total, classes)) is None:
        return None
    logits = source(exponent)
    while logits.op == "sub" and softmax.is_maximum(logits.inputs()[1]):
        logits = source(logits.inputs()[0])
    along = [d for d, index in enumerate(logits.at) if index.strides.keys() & set(leaves(classes))]
    if len(along) != 1 or list(logits.at[along[0]].strides) != leaves(classes):
        return None
    return logits.node, along[0], logits.at[along[0]]


def _site(reader: Reader, anchors: list[Node]) -> Site | None:
    later = [*anchors, *downstream(anchors, (*VIEWS, *_ARITHMETIC, *_SUMS), 64)]
    read: dict[Node, _Root] = {}
    miss = None
    for node in later:
        try:
            read[node] = reader.whole(node)
        except Unknown:
            pass
        except Miss as reason:
            miss = miss or reason
    for cut in _cuts(later, read):
        try:
            return _call(reader, [read[node] for node in cut])
        except Miss as reason:
            miss = miss or reason
    if miss:
        raise miss
    return None


def _cuts(nodes: list[Node], read: dict[Node, _Root]) -> list[list[Node]]:
    """Sets of values that hold a loss and through which all others come. Single and late ones are first."""
    wanted = set(read)
    for node in reversed(nodes):
        wanted.update(node.inputs if node in wanted else ())
    done: list[Node] = []
    cuts = []
    for node in sorted(wanted.intersection(nodes), key=lambda node: node.position):
        done.append(node)
        cut = []
        for made in done:
            waiting = [out for step in made.users for out in step.outputs if out not in done]
            # A value that the op cannot give stays as it was, for whatever else needs it.
            if any(out in wanted for out in waiting) or (made in read and (waiting or made.is_result)):
                cut.append(made)
        if all(made in read for made in cut):
            kinds = {atom.kind for made in cut for monomial in read[made][1] for atom in monomial.atoms}
            cuts += [cut] * (PICKED in kinds)
    return sorted(cuts, key=lambda cut: len(cut) == 1)[::-1]


def _call(reader: Reader, roots: list[_Root]) -> Site | None:
    monomials = [monomial for _, polynomial in roots for monomial in polynomial]
    atoms = [atom for monomial in monomials for atom in monomial.atoms]
    labels, *others = [x for x in (*(a.labels for a in atoms), *(m.valid for m in monomials)) if x]
    if (head := head_of(reader, atoms[0].term, labels)) is None:
        return None
    if not all(same(atom.term, atoms[0].term) for atom in atoms):
        raise Miss("its parts are taken over different tokens, or over tokens that are laid out differently")
    if not all(other.outside == labels.outside and same(other.term, labels.term) for other in others):
        raise Miss("it has more than one set of labels for the same logits")
    on_tokens = leaves(axis for axes in head.tokens for axis in axes)

    def groups_of(root: Term, monomial: Monomial) -> list[Axes]:
        """The tokens' dimensions, after one for any other axes that the monomial has."""
        return [
            [axis for axis in leaves([*root.axes, *monomial.bound]) if axis not in on_tokens],
            *head.tokens,
        ]

    first = next(monomial for monomial in monomials if monomial.atoms)
    alone = len(roots) == 1 and not groups_of(roots[0][0], first)[0]
    settings = _as_one_loss(monomials, head.vocabulary) if alone else None
    if settings:
        whole = dataclasses.replace(first.weight, coefficient=settings.pop("factor"))
        first = dataclasses.replace(first, weight=whole, atoms=first.atoms[:1])
        roots = [(roots[0][0], [first, *(monomial for monomial in monomials if not monomial.atoms)])]

    def weights(root: Term, monomial: Monomial) -> Any:
        terms = [term for term, _ in monomial.weight.factors], [c.term for c in monomial.weight.conditions]
        return [[operand(term, *groups_of(root, monomial), sparse=True) for term in some] for some in terms]

    def value_of(
        numbers: Numbers, root: Term, monomial: Monomial, factors: Any, conditions: Any
    ) -> jax.Array:
        weight = multiplied(
            factors, [power for _, power in monomial.weight.factors], monomial.weight.coefficient
        )
        masks = [*map(holds, monomial.weight.conditions, conditions), *[numbers.valid] * bool(monomial.valid)]
        if settings and monomial.atoms and not monomial.atoms[0].dropped:
            value = numbers.loss(_where(masks, weight), masks, "none" if root.axes else "sum", **settings)
            return _summed(value[None], groups_of(root, monomial), root, monomial) if root.axes else value
        for atom in monomial.atoms:
            each = numbers.loss(None, masks, "none", **settings) if settings else getattr(numbers, atom.kind)
            each = _where(masks, each)  # Or a masked token's infinite loss makes its weight's gradient NaN.
            weight *= jnp.where(numbers.valid, each, jax.lax.stop_gradient(each)) if atom.dropped else each
        return _summed(_where(masks, weight), groups_of(root, monomial), root, monomial)

    def compute(arrays: Any, quantize: str | None) -> list[jax.Array]:
        with precision_of(head.matmul):
            numbers = Numbers(head, arrays["head"], quantize)
            parts = [
                [
                    value_of(numbers, root, monomial, *its)
                    for monomial, its in zip(polynomial, all_weights, strict=True)
                ]
                for (root, polynomial), all_weights in zip(roots, arrays["weights"], strict=True)
            ]
        return [
            restored(sum(rest, one), [root.axes], root)
            for (one, *rest), (root, _) in zip(parts, roots, strict=True)
        ]

    operands = {
        "head": head.operands,
        "weights": [[weights(root, monomial) for monomial in polynomial] for root, polynomial in roots],
    }
    if not are_ready(operands, [root.node for root, _ in roots]):
        raise Miss("one of its weights is made from one of its results, or in between them")
    note = (
        ""
        if settings
        else "The op does not give this formula at once, so its gradient takes one more matmul."
    )
    large = size_of(on_tokens) * head.vocabulary >= _FEWEST_LOGITS
    return Site([root.node for root, _ in roots], operands, compute, [head.matmul], large, note=note)


def _as_one_loss(polynomial: list[Monomial], vocabulary: int) -> dict[str, float] | None:
    """The op's `z_loss` and `label_smoothing`, and a factor, if it gives these terms at once."""
    terms = [monomial for monomial in polynomial if monomial.atoms]
    if len({atom.dropped for monomial in terms for atom in monomial.atoms}) > 1:
        return None
    known = {(LOGSUMEXP,): 0.0, (LOGSUMEXP, LOGSUMEXP): 0.0, (PICKED,): 0.0, (TOTAL,): 0.0}
    for monomial in terms:
        kinds: Any = tuple(atom.kind for atom in monomial.atoms)
        if kinds not in known or not cross_entropy.same_weights(monomial, terms[0]):
            return None
        known[kinds] += monomial.weight.coefficient
    factor, squared, picked, total = known.values()
    smoothing = -total * vocabulary / factor if factor else -1
    if not 0 <= smoothing <= 1 or not math.isclose(-picked / factor, 1 - smoothing, abs_tol=1e-6):
        return None
    return {"factor": factor, "z_loss": squared / factor, "label_smoothing": smoothing}


def _where(masks: Sequence[jax.Array], value: Any) -> jax.Array:
    return functools.reduce(lambda value, mask: jnp.where(mask, value, 0), masks, jnp.asarray(value))


def _summed(value: jax.Array, groups: list[Axes], root: Term, monomial: Monomial) -> jax.Array:
    """From a dimension for each group to the root's dimensions."""
    bound, present = leaves(monomial.bound), set(leaves([*root.axes, *monomial.bound]))
    groups = [[axis for axis in leaves(group) if axis in present] for group in groups]
    value = jnp.broadcast_to(value, [size_of(group) for group in groups])
    value = rearranged(
        value, [axis for group in groups for axis in group], [*([axis] for axis in bound), *root.dimensions]
    )
    return value.sum(range(len(bound)))
