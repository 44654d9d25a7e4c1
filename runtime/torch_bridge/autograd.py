"""Puts a plan into torch's autograd: a function in eager mode, and an operator under `torch.compile`."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from shunter.runtime.torch_bridge.plan import Plan, empty

_plans: dict[str, Plan] = {}


def _save(ctx: Any, plan: Plan, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
    ctx.plan, ctx.input_count = plan, len(inputs)
    ctx.save_for_backward(*plan.to_save(inputs, outputs))
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, cotangents: Sequence[Any], backward: Callable[..., Any]) -> list[Any]:
    plan: Plan = ctx.plan
    floats = [
        empty(plan.outputs[i], plan.device).zero_() if cotangents[i] is None else cotangents[i]
        for i in plan.floats
    ]
    gradients = dict(zip(plan.moving, backward(list(ctx.saved_tensors), floats), strict=True))
    return [gradients.get(i) for i in range(ctx.input_count)]


def _refuse_second_derivatives(ctx: Any) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            f"{ctx.plan.name} has no second derivative in torch, so create_graph=True cannot work. Take the "
            "first derivative with jax.grad, and give that to shunter.to_torch."
        )


class JaxFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, *tensors: Any) -> tuple[Any, ...]:
        outputs = plan.forward(tensors)
        _save(ctx, plan, tensors, outputs)
        return tuple(outputs[: plan.result_count])

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        _refuse_second_derivatives(ctx)
        return None, *_gradients(ctx, cotangents, ctx.plan.backward)


def key_of(plan: Plan) -> str:
    """torch caches compiled graphs on disk by their text, so the key stands for all that a graph assumes."""
    assumed = (plan.outputs, plan.moving, plan.floats, plan.saved_outputs)
    digest = hashlib.sha256(repr(assumed).encode()).hexdigest()[:16]
    key = next(
        (key for key, known in _plans.items() if known is plan), f"plan{len(_plans)}_{plan.name}_{digest}"
    )
    _plans[key] = plan
    return key


_TAGS = (torch.Tag.cudagraph_unsafe,)


@torch.library.custom_op(
    "shunter::forward", mutates_args=(), schema="(Tensor[] inputs, str key) -> Tensor[]", tags=_TAGS
)
def forward(inputs: Sequence[Any], key: str) -> list[Any]:
    return _plans[key].forward(inputs)


@torch.library.custom_op(
    "shunter::backward",
    mutates_args=(),
    schema="(Tensor[] saved, Tensor[] cotangents, str key) -> Tensor[]",
    tags=_TAGS,
)
def _backward(saved: Sequence[Any], cotangents: Sequence[Any], key: str) -> list[Any]:
    return _plans[key].backward(saved, cotangents)


def _setup(ctx: Any, inputs: tuple[Any, str], output: Sequence[Any]) -> None:
    tensors, ctx.key = inputs
    plan = _plans[ctx.key]
    _save(ctx, plan, tensors, output)
    ctx.mark_non_differentiable(*output[plan.result_count :])


def _pull_back(ctx: Any, cotangents: Sequence[Any]) -> tuple[list[Any], None]:
    return _gradients(ctx, cotangents, lambda saved, floats: _backward(saved, floats, ctx.key)), None


forward.register_fake(lambda _, key: [empty(shape, _plans[key].device) for shape in _plans[key].outputs])
_backward.register_fake(
    lambda _, __, key: [empty(shape, _plans[key].device) for shape in _plans[key].gradients]
)
forward.register_autograd(_pull_back, setup_context=_setup)
