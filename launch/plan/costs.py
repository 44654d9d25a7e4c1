"""A step's time and memory by arithmetic. docs/guides/plan.md states this model, and how well it does."""

import dataclasses
import math
from collections.abc import Iterable
from typing import NamedTuple

from shunter.launch.train.settings import Settings
from shunter.launch.train.stages import Stages
from shunter.layers.models.config import DecoderConfig
from shunter.runtime.explain.targets import Target
from shunter.runtime.sharding.axes import BATCH_AXES, MESH_AXES, PIPELINE, row_shards, weight_axes

_BANDWIDTH_SHARE = 0.85  # Of the memory's peak, in a memory-bound pass.
_NEVER_HIDDEN = 0.2  # Of the traffic that can run beside computation.
_GAPS_IN_A_BLOCK = 120e-6  # About 40 kernels, each of which takes 3 µs to start and drain.
_LOSS_ROWS = 4096  # The loss holds the logits of about this many tokens at a time.


class Traffic(NamedTuple):
    """Bytes are those of the whole array, over all the times that it travels in a step."""

    axes: tuple[str, ...]
    bytes: float
    # As `explain` names it. A ragged all-to-all's bytes are all that it has room for.
    kind: str = "all-gather"


@dataclasses.dataclass(frozen=True)
class Seconds:
    """The parts of a step. Collectives and the host link count only what computation does not hide."""

    matmuls: float
    attention: float
    passes: float
    collectives: float
    host_link: float
    bubble: float

    @property
    def total(self) -> float:
        return sum(dataclasses.astuple(self))


class Costs:
    """Of one device. The settings' mesh has no -1."""

    def __init__(self, config: DecoderConfig, settings: Settings, target: Target) -> None:
        self._config, self._settings, self._target = config, settings, target
        self._mesh = mesh = dict.fromkeys(MESH_AXES, 1) | dict(settings.mesh)
        self._rates, self._tensor, self._homes = target.chip.rates, mesh["tensor"], mesh["expert"]
        self._stages = stages = Stages.of(config, settings, mesh)
        self._layers = config.layers / stages.devices
        # How often a device runs each of its layers in a step, and on how many times its tokens.
        self._stretch = 1 + stages.bubble
        self._visits = settings.accumulate * stages.microbatches * self._stretch
        self._width = 4 if settings.precision == "f32" else 2
        self._offloads_activations = "activations" in settings.offload
        self._recomputed, self._norms = settings.recomputed(config.layers)
        self._recomputes = self._recomputed / config.layers  # The share of the blocks.
        self._in_fp8 = settings.precision == "fp8"
        self._tokens = settings.batch * settings.seq / (row_shards(mesh) * mesh["context"])
        # Counts of elements. Weights are as a matmul sees them: all-gathered.
        self._queries = config.heads * config.head_dim / self._tensor
        self._keys = config.head_dim * max(config.kv_heads / self._tensor, 1)
        # Of the mean layer. A token is multiplied by `_block`, and a device holds `_held`.
        self._sparse = config.layers_with_experts / config.layers
        self._expert = self._sparse * config.expert_width / self._tensor
        self._dense = (1 - self._sparse) * config.hidden_features / self._tensor
        self._hidden = self._dense + config.top_experts * self._expert
        shared = 2 * self._queries + 2 * self._keys + self._sparse * config.experts
        self._block = config.features * (shared + 3 * self._hidden)
        own_experts = 3 * config.features * self._expert * config.experts / self._homes
        self._held = config.features * (shared + 3 * self._dense) + own_experts
        # What further norms take in, beyond the two that the residual stream passes through.
        self._normed_heads = (self._queries + self._keys) * bool(config.qk_norm)
        self._normed = 2.0 * config.features * (config.norms == "both") + self._normed_heads
        self._head = config.vocab_size * config.features / self._tensor
        self._stored_over = weight_axes(mesh, config.features)
        stores = math.prod(mesh[axis] for axis in self._stored_over)
        self._owned_experts = own_experts * self._layers / stores
        elsewhere = self._owned_experts * (self._homes - 1)
        self._tables = self._head * (1 if config.tied else 2)
        self._owned_tables = self._tables / stores  # These are in no stage.
        in_layers = config.parameter_count / (stores * self._tensor) - self._owned_tables
        self._owned = in_layers / stages.devices + self._owned_tables - elsewhere
        self._gathers = stores > 1
        sides = 7 * config.features + 2 * (self._queries + self._keys) + 3 * self._dense
        self._trained = settings.lora * sides * self._layers if settings.lora else self._owned
        # Held as bfloat16 and a remainder.
        rounds = self._width == 2 and not (settings.stock or settings.lora)
        self._rounded = (self._owned - self._owned_tables) * rounds

    def device_bytes(self) -> float:
        return self.state_bytes() + self._temporary_bytes()

    def state_bytes(self) -> float:
        settings, trained = self._settings, self._trained
        state = 12 * trained - self._offloaded_state
        if settings.lora:
            state += self._width * self._owned - self._in_fp8 * (self._owned - self._owned_tables)
        return state

    def _saved_by_a_token(self) -> tuple[float, float]:
        """The bytes that a block keeps for the backward pass, and how many of them are results of norms."""
        config, width = self._config, self._width
        results = 2 * config.features  # Those of the heads are made again in any case.
        wide = 2 * self._dense + 2 * config.top_experts * self._expert * self._homes
        rest = 2 * config.features + 2 * self._queries + 2 * self._keys + self._normed - self._normed_heads
        # Experts have room for the tokens of every device along `expert`.
        rest += self._sparse * config.features * self._homes * (self._homes > 1)
        if self._settings.stock:
            return width * (results + rest + 1.5 * wide + self._normed_heads), 0
        if self._in_fp8:  # Each matmul keeps its input in one byte, and the MLP its two slopes.
            return width * rest + results + self._queries + 1.5 * wide, 0
        return width * (results + rest + wide), width * results

    def _temporary_bytes(self) -> float:
        config, settings, width = self._config, self._settings, self._width
        tokens, (per_token, of_norms) = self._tokens / settings.accumulate, self._saved_by_a_token()
        hoists = settings.hoists and settings.accumulate > 1 and math.prod(self._mesh.values()) == 1
        # Weights are copied if they are cast or gathered. Otherwise just those that are put side by side.
        copied = width * config.features * (self._queries + 2 * self._keys)
        if self._in_fp8:
            copied = self._held * (1 + hoists) * (not settings.lora)
        elif self._gathers or settings.stock:
            copied = width * self._held
        block, stream = tokens * per_token + copied, width * tokens * config.features
        inputs = stream * (2 if self._offloads_activations else self._recomputed)
        saved = inputs + block * (config.layers - self._recomputed) - tokens * of_norms * self._norms
        rows = tokens if settings.stock else min(tokens, _LOSS_ROWS)
        logits = rows * self._head / config.features * (width + 2 * (settings.stock or self._in_fp8))
        of_head = 0 if settings.lora else 4 * self._head
        head = logits + of_head + width * self._head * (not settings.lora or self._in_fp8)
        # The backward pass is at its largest in the head, or in the first block that it comes to.
        at_most = max(head, of_head + block * (self._recomputed == config.layers)) + block / 2
        # Experts take each token's row to them and back, and their matmuls add to no sums.
        at_most += 2.5 * self._sparse * config.top_experts * stream
        at_most += width * self._held * self._sparse * (settings.accumulate > 1 and not settings.lora)
        if self._sparse and self._target.chip.capability != (9, 0):
            # Plain JAX works on tiles, each with a copy of its expert's weights.
            rows = tokens * config.top_experts * self._homes
            tiles = 1.5 * self._held + rows * (3 * config.features + 6 * self._expert)
            at_most += width * tiles / (1 + bool(settings.lora))
        if settings.accumulate > 1 and tokens > _LOSS_ROWS:  # The chunks of the loss have a sum of their own.
            at_most += of_head
        if (stages := self._stages).devices > 1:
            # The gradients are summed over all ticks. The whole batch waits before and after the stages.
            kept = width * config.features / stages.layers_in_each if self._recomputed else per_token
            saved = tokens * kept * self._layers * self._stretch + 4 * stream
            block = (tokens / stages.microbatches * per_token + width * self._held) * stages.layers_in_each
            return 4 * self._trained * (1 + (settings.accumulate > 1)) + saved + head + 1.5 * block
        if settings.accumulate > 1:
            return 4 * self._trained + saved + at_most
        # With one part, the gradients take the place of activations that are finished with.
        return max(
            4 * self._trained - 2 * self._rounded + block * (1 + bool(self._recomputed)) / 2, saved + at_most
        )

    @property
    def _offloaded_state(self) -> float:
        return (8 * self._trained + 2 * self._rounded) * ("optimizer" in self._settings.offload)

    def host_bytes(self) -> float:
        settings, config = self._settings, self._config
        offloaded = self._width * self._tokens / settings.accumulate * config.features * config.layers
        return self._offloaded_state + offloaded * self._offloads_activations

    def traffic(self) -> list[Traffic]:
        config, parts = self._config, self._settings.accumulate
        stages, visits, width = self._stages, self._visits, self._width
        # A pipeline keeps no all-gathered weights for the backward pass.
        blocks = visits * width * self._held * self._layers * (2 + max(self._recomputes, stages.devices > 1))
        per_feature = width * self._tokens * self._layers * self._stretch
        passes, tables = 2 + self._recomputes, parts * self._owned_tables
        others = visits * (self._owned - self._owned_experts - self._owned_tables) + tables
        stream = width * self._tokens * config.features
        sent = self._sparse * config.features * self._homes
        copies = ("data",) if "context" in self._stored_over else ("data", "context")
        return [
            Traffic(self._stored_over, blocks + 2 * parts * width * self._tables),
            Traffic(copies, visits * width * self._owned_experts, "all-reduce"),
            Traffic((*copies, "expert"), width * others, "all-reduce"),
            Traffic((PIPELINE,), 2 * stream * stages.rounds * self._stretch, "collective-permute"),
            # The batch enters and leaves the stages, each way by an all-gather and an all-reduce.
            Traffic((PIPELINE,), 3 * stream + width * tables, "all-reduce"),
            Traffic(("tensor",), 2 * passes * per_feature * config.features, "all-reduce"),
            Traffic(("expert",), 2 * passes * per_feature * sent, "ragged-all-to-all"),
            # An all-to-all of heads moves as much as an all-gather of one GPU's own share.
            Traffic(("context",), passes * per_feature * 2 * (self._queries + self._keys), "all-to-all"),
        ]

    def seconds(self, traffic: Iterable[Traffic] | None = None) -> Seconds:
        """`traffic` may come from the compiled program."""
        matmuls, attention, passes = self._matmuls(), self._attention(), self._passes()
        busy = matmuls + attention

        def exposed(seconds: float) -> float:
            return max(_NEVER_HIDDEN * seconds, seconds - (1 - _NEVER_HIDDEN) * busy)

        # Activations are needed at once. Weights and gradients travel during another layer, unless that is
        # another turn of a pipeline's loop.
        waited, overlapped, is_staged = 0.0, 0.0, self._stages.devices > 1
        for each in self.traffic() if traffic is None else traffic:
            of_weights = "context" in each.axes and each.kind in ("all-gather", "reduce-scatter")
            of_activations = set(BATCH_AXES).isdisjoint(each.axes) and not of_weights
            if is_staged or of_activations or each.kind == "ragged-all-to-all":
                waited += self._travel(each)
            else:
                overlapped += self._travel(each)
        moments = 2 * self._offloaded_state
        offloaded = (
            2
            * self._width
            * self._tokens
            * self._config.features
            * self._config.layers
            * self._offloads_activations
        )
        host = moments / self._rates.host_link + exposed(offloaded / self._rates.host_link)
        bubble = self._stages.bubble * (busy + passes)
        return Seconds(matmuls, attention, passes, waited + exposed(overlapped), host, bubble)

    def _matmuls(self) -> float:
        config, rates, precision = self._config, self._rates, self._settings.precision
        # Recomputation leaves out the block's last matmul, whose result the backward pass does not need.
        again = (self._block - config.features * self._hidden) * self._recomputes
        rate = {"f32": rates.matmul / 16, "fp8": rates.fp8_matmul}.get(str(precision), rates.matmul)
        per_token = config.layers * (6 * self._block + 2 * again) + 6 * self._head
        return self._tokens * per_token / self._stages.devices / rate

    def _attention(self) -> float:
        config, settings = self._config, self._settings
        flops = self._tokens * config.attention_flops_per_token(settings.seq) / self._tensor
        flops /= self._stages.devices
        # The softmax costs as much for a narrow head as for a wide one.
        rate = self._rates.attention * min(config.head_dim / 128, 1) ** 0.6
        return flops * (1 + self._recomputes / 4) / rate * (16 if settings.precision == "f32" else 1)

    def _passes(self) -> float:
        config, settings = self._config, self._settings
        parts = settings.accumulate * self._stages.microbatches
        # Reads and writes of each element by norms, RoPE, the activation, sums and casts.
        forward = 8 * config.features + 2 * (self._queries + self._keys + self._hidden + self._normed)
        forward += 2 * self._sparse * config.top_experts * config.features  # A result for each expert.
        per_token = self._width * (
            config.layers * forward * (3 + self._recomputes) + 2 * self._head / config.features
        )
        per_token += self._width * self._norms * 4 * config.features
        # On one device a matmul adds its gradient to the sums, and most of that traffic is hidden.
        is_alone = math.prod(self._mesh.values()) == 1 and not settings.stock
        per_trained = (3 if is_alone else 10) * parts * (parts > 1) + 32
        quantized = 1 if is_alone and settings.hoists else parts * (1 + self._recomputes)
        moved = self._tokens * per_token / self._stages.devices + self._trained * per_trained
        moved += 4 * self._owned * quantized * (self._in_fp8 and not settings.lora)
        gaps = parts * self._layers * _GAPS_IN_A_BLOCK
        return gaps + moved / (_BANDWIDTH_SHARE * self._target.chip.bandwidth)

    def _travel(self, traffic: Traffic) -> float:
        """A ring. It leaves a node through as many links as it has GPUs there."""
        mesh = self._mesh
        devices = math.prod(mesh[axis] for axis in traffic.axes if axis in mesh)
        in_node, room = 1, self._target.chip.per_node
        for axis in reversed(MESH_AXES):
            here = math.gcd(mesh[axis], room)
            in_node, room = in_node * (here if axis in traffic.axes else 1), room // here
        rates = self._rates
        rate = rates.near_link if in_node == devices else min(rates.near_link, in_node * rates.far_link)
        # With even routing, a token goes to a device unless all of its choices miss that device.
        filled = 1 - (1 - 1 / devices) ** self._config.top_experts
        times = {"all-reduce": 2, "ragged-all-to-all": filled}.get(traffic.kind, 1)
        return times * traffic.bytes * (devices - 1) / devices / rate
