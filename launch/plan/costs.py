"""A step's time and memory by arithmetic. docs/guides/plan.md states this model, and how well it does."""

import dataclasses
import math
from collections.abc import Iterable
from typing import NamedTuple

from shunter.launch.train.settings import Settings
from shunter.layers.models.config import DecoderConfig
from shunter.runtime.explain.targets import Target
from shunter.runtime.sharding.axes import BATCH_AXES, MESH_AXES

_BANDWIDTH_SHARE = 0.85  # Of the memory's peak, in a memory-bound pass.
_NEVER_HIDDEN = 0.2  # Of the traffic that can run beside computation.
_GAPS_IN_A_BLOCK = 120e-6  # About 40 kernels, each of which takes 3 µs to start and drain.
_LOSS_ROWS = 4096  # The loss holds the logits of about this many tokens at a time.


class Traffic(NamedTuple):
    """Bytes are those of the whole array, over all the times that it travels in a step."""

    axes: tuple[str, ...]
    bytes: float
    is_all_reduce: bool = False


@dataclasses.dataclass(frozen=True)
class Seconds:
    """The parts of a step. The last two count only what computation does not hide."""

    matmuls: float
    attention: float
    passes: float
    collectives: float
    host_link: float

    @property
    def total(self) -> float:
        return sum(dataclasses.astuple(self))


class Costs:
    """Of one device, for settings whose mesh names every axis."""

    def __init__(self, config: DecoderConfig, settings: Settings, target: Target) -> None:
        self._config, self._settings, self._target = config, settings, target
        self._rates, mesh = target.chip.rates, settings.mesh
        self._tensor = mesh["tensor"]
        self._width = 4 if settings.precision == "f32" else 2
        self._offloads_activations = "activations" in settings.offload
        self._recomputes = settings.remat or self._offloads_activations
        self._tokens = (
            settings.batch * settings.seq / math.prod(mesh[axis] for axis in (*BATCH_AXES, "context"))
        )
        # Counts of elements. Weights are as a matmul sees them: all-gathered over fsdp.
        self._queries = config.heads * config.head_dim / self._tensor
        self._keys = config.head_dim * max(config.kv_heads / self._tensor, 1)
        self._hidden = config.hidden_features / self._tensor
        self._block = config.features * (2 * self._queries + 2 * self._keys + 3 * self._hidden)
        # What further norms take in, beyond the two that the residual stream passes through.
        self._normed = 2.0 * config.features * (config.norms == "both")
        self._normed += (self._queries + self._keys) * bool(config.qk_norm)
        self._head = config.vocab_size * config.features / self._tensor
        self._owned = config.parameter_count / (mesh["fsdp"] * self._tensor)

    def device_bytes(self) -> float:
        config, settings, width = self._config, self._settings, self._width
        tokens = self._tokens / settings.accumulate
        per_token = 4 * config.features + 2 * self._queries + 2 * self._keys + 3 * self._hidden + self._normed
        block = width * (tokens * per_token + self._block)
        inputs = width * tokens * config.features * (2 if self._offloads_activations else config.layers)
        saved = inputs + block if self._recomputes else block * config.layers
        head = (4 + width) * self._head + width * min(tokens, _LOSS_ROWS) * self._head / config.features
        gradients = 4 * self._owned
        # With one part, the gradients take the place of activations that are finished with.
        working = (
            gradients + saved + head if settings.accumulate > 1 else max(gradients + block, saved + head)
        )
        moments = 0.25 if "optimizer" in settings.offload else 8
        return (4 + moments) * self._owned + working + block / 2

    def host_bytes(self) -> float:
        settings, config = self._settings, self._config
        offloaded = self._width * self._tokens / settings.accumulate * config.features * config.layers
        return 8 * self._owned * ("optimizer" in settings.offload) + offloaded * self._offloads_activations

    def traffic(self) -> list[Traffic]:
        config, parts = self._config, self._settings.accumulate
        blocks = self._width * self._block * config.layers
        weights = blocks + self._width * self._head * (1 if config.tied else 2)
        per_feature = self._width * self._tokens * config.layers
        passes = 2 + self._recomputes
        return [
            Traffic(("fsdp",), parts * (2 * weights + blocks * self._recomputes)),
            Traffic(("data", "context"), parts * self._width * self._owned, is_all_reduce=True),
            Traffic(("tensor",), 2 * passes * per_feature * config.features, is_all_reduce=True),
            # An all-to-all of heads moves as much as an all-gather of one GPU's own share.
            Traffic(("context",), passes * per_feature * 2 * (self._queries + self._keys)),
        ]

    def seconds(self, traffic: Iterable[Traffic] | None = None) -> Seconds:
        """`traffic` may come from the compiled program."""
        matmuls, attention, passes = self._matmuls(), self._attention(), self._passes()
        busy = matmuls + attention

        def exposed(seconds: float) -> float:
            return max(_NEVER_HIDDEN * seconds, seconds - (1 - _NEVER_HIDDEN) * busy)

        # Activations are needed at once. Weights and gradients travel during another layer.
        waited, overlapped = 0.0, 0.0
        for each in self.traffic() if traffic is None else traffic:
            if set(BATCH_AXES).isdisjoint(each.axes):
                waited += self._travel(each)
            else:
                overlapped += self._travel(each)
        moments = 16 * self._owned * ("optimizer" in self._settings.offload)
        offloaded = (
            2
            * self._width
            * self._tokens
            * self._config.features
            * self._config.layers
            * self._offloads_activations
        )
        host = moments / self._rates.host_link + exposed(offloaded / self._rates.host_link)
        return Seconds(matmuls, attention, passes, waited + exposed(overlapped), host)

    def _matmuls(self) -> float:
        config, rates, precision = self._config, self._rates, self._settings.precision
        # Recomputation leaves out the block's last matmul, whose result the backward pass does not need.
        again = (self._block - config.features * self._hidden) * self._recomputes
        rate = {"f32": rates.matmul / 16, "fp8": rates.fp8_matmul}.get(str(precision), rates.matmul)
        return self._tokens * (config.layers * (6 * self._block + 2 * again) + 6 * self._head) / rate

    def _attention(self) -> float:
        config, settings = self._config, self._settings
        flops = self._tokens * config.attention_flops_per_token(settings.seq) / self._tensor
        # The softmax costs as much for a narrow head as for a wide one.
        rate = self._rates.attention * min(config.head_dim / 128, 1) ** 0.6
        return flops * (1.25 if self._recomputes else 1) / rate * (16 if settings.precision == "f32" else 1)

    def _passes(self) -> float:
        config, settings = self._config, self._settings
        parts = settings.accumulate
        # Reads and writes of each element by norms, RoPE, the activation, sums and casts.
        forward = 8 * config.features + 2 * (self._queries + self._keys + self._hidden + self._normed)
        per_token = self._width * (
            config.layers * forward * (3 + self._recomputes) + 2 * self._head / config.features
        )
        per_weight = parts * 6 * (1 + self._recomputes) + 10 * parts * (parts > 1) + 32
        moved = self._tokens * per_token + self._owned * per_weight
        gaps = parts * config.layers * _GAPS_IN_A_BLOCK
        return gaps + moved / (_BANDWIDTH_SHARE * self._target.chip.bandwidth)

    def _travel(self, traffic: Traffic) -> float:
        """A ring. It leaves a node through as many links as it has GPUs there."""
        mesh = self._settings.mesh
        devices = math.prod(mesh[axis] for axis in traffic.axes if axis in mesh)
        in_node, room = 1, self._target.chip.per_node
        for axis in reversed(MESH_AXES):
            here = math.gcd(mesh[axis], room)
            in_node, room = in_node * (here if axis in traffic.axes else 1), room // here
        rates = self._rates
        rate = rates.near_link if in_node == devices else min(rates.near_link, in_node * rates.far_link)
        return (1 + traffic.is_all_reduce) * traffic.bytes * (devices - 1) / devices / rate
