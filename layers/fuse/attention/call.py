"""From attention's formula to the call of the op."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from shunter import ops
from shunter.layers.fuse.attention import low_biases, masked_rows, plain_rows
from shunter.layers.fuse.attention.axes import Mapping, layout_of
from shunter.layers.fuse.attention.dropout import Dropout, OpDropout
from shunter.layers.fuse.matching import softmax
from shunter.layers.fuse.matching.masks import Mask
from shunter.layers.fuse.matching.sites import Miss, Site, multiplied, narrowest, operand, precision_of
from shunter.runtime.jaxpr import algebra
from shunter.runtime.jaxpr.indices import Axes, leaves, size_of
from shunter.runtime.jaxpr.layouts import CONSTRAINTS, restored
from shunter.runtime.jaxpr.terms import Term, chain, depends

_LONG = 1024**2  # Over this many scores a head, XLA's backend too saves memory.

type _Factors = list[tuple[Term, float]]


@dataclasses.dataclass
class Formula:
    """`root = outside * (dropout(softmax(scores)) @ value)`, where `second` is that matmul."""

    root: Term
    second: algebra.Matmul
    query: Term
    key: Term
    value: Term
    scores: softmax.Scores
    sinks: Term | None
    outside: algebra.Product
    dropout: Dropout | None


def site_of(formula: Formula) -> Site:
    call, dropout = _Call(formula), formula.dropout
    notes = [f"Its dropout of {dropout.rate:.3g} draws other bits than the plain code's."] if dropout else []
    if call.plain_scores:
        notes.append(
            "Rows whose bias hides every key that the mask leaves are computed again without the kernel."
        )
    if call.addition and not call.addition.always_swamps:
        notes.append(
            "Fully masked rows with large scores are computed again without the kernel. Mask with "
            "`where` to spare that."
        )
    in_every_row = functools.partial(call.compute, in_every_row=True)
    return Site(
        [formula.root.node],
        call.operands,
        call.compute,
        call.matmuls[:1],
        always_gains=size_of(call.layout.queries) * size_of(call.layout.keys) > _LONG,
        dropout=call.dropout,
        dropping_in_every_row=in_every_row if call.leaves_rows_undropped else None,
        note=" ".join(notes),
    )


class _Call:
    def __init__(self, formula: Formula) -> None:
        self._formula, scores, sinks = formula, formula.scores, formula.sinks
        (query_scale, query, query_dtype), (key_scale, key, key_dtype) = map(
            _unscaled, (formula.query, formula.key)
        )
        self._dtype = jnp.result_type(
            query_dtype, key_dtype, *(x.node.dtype for x in formula.second.operands)
        )
        self._scale, size = scores.scale * query_scale * key_scale, scores.matmul.axes
        self.matmuls = scores.matmul.term.node, formula.second.term.node

        layout, key_heads = layout_of(scores, query, key, formula.value, formula.second.axes, sinks)
        self.layout, self._mapping = layout, Mapping(query, layout)
        of_queries, of_keys = (
            (layout.batch, layout.queries, layout.heads),
            (layout.batch, layout.keys, key_heads),
        )
        of_scores = set(leaves([*layout.batch, *layout.heads, *layout.queries, *layout.keys]))
        value_size = [axis for axis in formula.root.axes if axis not in of_scores]
        self._result = *of_queries, value_size

        spread = [*(term for term, _ in scores.factors), *(term for _, term in scores.biases)]
        spread += [condition.term for penalty in scores.penalties for condition in penalty.conditions]
        if not all(depends(term) <= of_scores for term in spread):
            raise Miss("one set of scores is used under several masks or biases")
        if sinks and not depends(sinks) <= set(leaves(layout.heads)):
            raise Miss("its softmax has a score beside the keys' that differs from query to query")
        self._on_queries, self._on_keys = _shared_out(scores.factors, of_queries, of_keys)

        has_bias = bool(scores.biases)
        self._highest = max((penalty.value for penalty in scores.penalties), default=0.0)
        if sinks:  # They get all the weight of a fully masked row, however it was masked.
            self._mask, self.addition = (
                Mask(layout, (c for p in scores.penalties for c in p.conditions)),
                None,
            )
        else:
            self._mask, scores.biases, self.addition = masked_rows.mask_and_biases(
                scores, layout, self._scale
            )
        self._each_mask: list[Mask] = []
        self.plain_scores: low_biases.PlainScores | None = None
        # Beside a sink, or under a cap, no bias gives a masked key any weight.
        if has_bias and not (sinks or scores.cap) and self._mask.hides_keys and self._highest > -math.inf:
            self._each_mask = [Mask(layout, penalty.conditions) for penalty in scores.penalties]
            self.plain_scores = low_biases.PlainScores.of(scores, self._each_mask, self._scale)
        self.dropout = OpDropout(formula.dropout, layout, self._mapping) if formula.dropout else None

        def with_factors(term: Term, factors: _Factors, *groups: Axes) -> Any:
            return [operand(term, *groups), *(operand(x, *groups, sparse=True) for x, _ in factors)]

        operands = {
            "query": with_factors(query, self._on_queries, *of_queries, size),
            "key": with_factors(key, self._on_keys, *of_keys, size),
            "value": operand(formula.value, *of_keys, value_size),
            "biases": [layout.over_scores(term) for _, term in scores.biases],
            "masks": [mask.operands for mask in (self._mask, *self._each_mask)],
            "sinks": sinks and operand(sinks, layout.heads),
            "outside": [operand(term, *self._result, sparse=True) for term, _ in formula.outside.factors],
            "rng": formula.dropout and operand(formula.dropout.key),
        }
        self.operands = jax.tree.map(self._mapping.operand, operands)

    def compute(self, arrays: Any, _: str | None, in_every_row: bool = False) -> list[jax.Array]:
        outside, dropout = self._formula.outside, self.dropout
        attend = self._mapping.over(functools.partial(self._attend, in_every_row))
        q, k = (
            multiplied(arrays[name], [1, *(power for _, power in factors)])
            for name, factors in (("query", self._on_queries), ("key", self._on_keys))
        )
        v, rng, gain = arrays["value"], arrays["rng"], outside.coefficient
        if dropout and rng is not None:
            rng = dropout.keys(rng)
            gain *= 1 - dropout.rate
        with precision_of(*self.matmuls):
            out = attend(q, k, v, arrays["biases"], arrays["masks"], arrays["sinks"], rng)
        # Dropout's own gain was rounded to the dtype.
        gain = 1.0 if math.isclose(gain, 1, rel_tol=float(jnp.finfo(self._dtype).eps) / 2) else gain
        out = multiplied([out, *arrays["outside"]], [1, *(power for _, power in outside.factors)], gain)
        return [restored(out, self._mapping.groups(self._result), self._formula.root)]

    @property
    def _blanks_masked_rows(self) -> bool:
        return self._formula.scores.masked_again or self._highest == -math.inf

    @property
    def leaves_rows_undropped(self) -> bool:
        """The op gives a fully masked row no dropout, which shows unless its weights are 0 or NaN."""
        is_blank = self._formula.sinks is not None or self._blanks_masked_rows
        return bool(self.dropout) and self._mask.may_hide_rows and not is_blank

    def _attend(
        self,
        in_every_row: bool,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        biases: Any,
        masks: Any,
        sinks: Any,
        rng: Any,
    ) -> jax.Array:
        scores, arguments = self._formula.scores, self._mask.arguments(masks[0])
        dropout = None if rng is None else self.dropout
        biases = scores.scaled_biases(biases)
        bias, plain = softmax.total(biases), self.plain_scores
        width = max(q.shape[3], v.shape[3])
        wide_q, wide_k, wide_v = (
            x if x.shape[3] == width else jnp.pad(x, [(0, 0)] * 3 + [(0, width - x.shape[3])])
            for x in (q, k, v)
        )
        out = ops.attention(
            wide_q,
            wide_k,
            wide_v,
            bias=plain.raised(bias) if plain and bias is not None else bias,
            scale=self._scale,
            soft_cap=scores.cap,
            sinks=sinks,
            dtype=self._dtype,
            context_axis=(),
            **arguments,
            **(dropout.arguments(rng) if dropout else {}),
        )[..., : v.shape[3]]

        def mended(rows: plain_rows.Rows, others: Any) -> jax.Array:
            noise, rate = (dropout.noise(rng), dropout.rate) if dropout else ((), 0.0)
            return plain_rows.mended(rows, (out, q, k, v), others, noise, rate)

        if plain:
            parts = [
                mask.parts(mask.arguments(own)) for mask, own in zip(self._each_mask, masks[1:], strict=True)
            ]
            out = mended(plain, (biases, parts))
        if dropout and in_every_row:
            out = mended(
                masked_rows.FullyMasked(self.addition), self._mask.hides_row(arguments).swapaxes(1, 2)
            )
        elif self.addition:
            out = masked_rows.mended(
                self.addition, self._scale, out, q, k, v, self._mask.hides_row(arguments)
            )
        if self._mask.may_hide_rows and sinks is None and self._blanks_masked_rows:
            # The code that follows may look for the NaN.
            return jnp.where(self._mask.hides_row(arguments), 0 if scores.masked_again else jnp.nan, out)
        return out


def _unscaled(term: Term) -> tuple[float, Term, Any]:
    """Takes a constant factor off, so that it needs no pass of its own. Also returns the dtype."""
    coefficient, inner = algebra.scaled(term)
    dtype = min(narrowest(term), narrowest(inner), key=lambda dtype: dtype.itemsize)
    if any(link.op in CONSTRAINTS for link in chain(term)):
        return 1.0, term, dtype
    return coefficient, inner, dtype


def _shared_out(factors: _Factors, of_queries: Any, of_keys: Any) -> tuple[_Factors, _Factors]:
    """The factors of the scores that can multiply the queries, and those that can multiply the keys."""
    sides: tuple[_Factors, _Factors] = [], []
    axes = [set(leaves(axis for group in groups for axis in group)) for groups in (of_queries, of_keys)]
    for term, power in factors:
        if not any(fits := [depends(term) <= own for own in axes]):
            raise Miss("its scores are multiplied by something that depends on both the query and the key")
        sides[fits.index(True)].append((term, power))
    return sides
