"""`jax.nn.dot_product_attention(implementation="cudnn")`: one primitive under a `custom_vjp`."""

import functools
from typing import Any

import jax

from shunter import ops
from shunter.layers.fuse.matching import softmax
from shunter.layers.fuse.matching.masks import Layout, Mask
from shunter.layers.fuse.matching.sites import Found, Miss, Site, first_match, operand
from shunter.runtime.jaxpr import algebra
from shunter.runtime.jaxpr.graph import Graph, Node
from shunter.runtime.jaxpr.indices import Axis, Index
from shunter.runtime.jaxpr.layouts import typed_as
from shunter.runtime.jaxpr.terms import Term, source


def find(graph: Graph) -> Found:
    for node in graph.nodes("custom_vjp_call"):
        body = node.params["call_jaxpr"]
        is_jaxs = "jax/_src/cudnn" in body.debug_info.func_src_info
        if is_jaxs and [equation.primitive.name for equation in body.eqns] == [
            "dot_product_attention_fwd_wrapper"
        ]:
            yield from first_match(node, [functools.partial(_site, node, body.eqns[0].params)])


def _site(node: Node, params: dict[str, Any]) -> Site:
    assert node.step is not None
    query, key, value, bias, query_lengths, key_lengths, *paging = node.inputs
    kind, window = params["mask_type"].name, params["sliding_window_length"]
    plain = len(node.step.outputs) == 1 and all(x.shape == (0,) for x in paging) and key.shape == value.shape
    if not plain or params["layout"] or params["dropout_rate"] or kind == "ALIBI" or len(query.shape) != 4:
        raise Miss("it uses an option of cuDNN's that jax.nn.dot_product_attention lacks, or its residual")
    (batch, queries, heads, _), keys = query.shape, key.shape[1]
    layout = Layout(*([Axis(size)] for size in (batch, heads, queries, keys)))

    # JAX has added the mask to the bias. Here it stays a mask, whatever its constant, as on the XLA backend.
    scores = softmax.Scores(None)  # type: ignore[arg-type]
    if params["variadic_args"][0]:
        groups = zip(bias.shape, (layout.batch, layout.heads, layout.queries, layout.keys), strict=True)
        term = Term(bias, tuple(Index.over(axes) if size > 1 else Index() for size, axes in groups))
        for part in algebra.summands(term, lambda part: source(part).op != "add")[1]:
            scores.add(*part)
    mask = Mask(layout, (condition for penalty in scores.penalties for condition in penalty.conditions))
    if "CAUSAL" in kind or window:
        mask.right = min(mask.right, 0)
    if window:
        mask.left = min(mask.left, window - 1)

    def whole(node: Node) -> Any:
        term = Term.whole(node)
        return operand(term, *(list(index.strides) for index in term.at))

    if "PADDING" in kind:
        mask.lengths.append((whole(key_lengths), 0))
    operands = {
        "qkv": [whole(x) for x in (query, key, value)],
        "query_lengths": whole(query_lengths) if "PADDING" in kind else None,
        "biases": [layout.over_scores(term) for _, term in scores.biases],
        "mask": mask.operands,
    }

    def compute(arrays: Any, _: str | None) -> list[jax.Array]:
        bias = scores.bias(arrays["biases"])
        q, k, v = arrays["qkv"]
        out = ops.attention(
            q,
            k,
            v,
            bias=None if bias is None else bias.astype(node.dtype),
            scale=params["scale"],
            query_seq_lengths=arrays["query_lengths"],
            dtype=node.dtype,
            context_axis=(),
            **mask.arguments(arrays["mask"]),
        )
        return [typed_as(out, node)]

    return Site([node], operands, compute)
