"""The ways to stretch RoPE to longer texts. Each one's fields are named as in `config.json`."""

import math
from typing import Any, NamedTuple

import numpy as np

from shunter.layers.models.families import keys

FIRST_LENGTH = "original_max_position_embeddings"


def plain(theta: float, size: int) -> np.ndarray:
    """The angle that each pair of a head's `size` features turns by, from one position to the next."""
    return theta ** -(np.arange(0, size, 2) / size)


class Linear(NamedTuple):
    factor: float

    def frequencies(self, theta: float, size: int) -> np.ndarray:
        return plain(theta, size) / self.factor

    def gain(self, max_length: int) -> float:
        """What the cosines and sines are multiplied by."""
        return 1.0


class Llama3(NamedTuple):
    """Waves that turn often enough in the first training length are kept, and slow ones slowed further."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int

    def frequencies(self, theta: float, size: int) -> np.ndarray:
        turns = plain(theta, size) * self.original_max_position_embeddings / (2 * math.pi)
        kept = np.interp(turns, (self.low_freq_factor, self.high_freq_factor), (0.0, 1.0))
        return plain(theta, size) * (kept + (1 - kept) / self.factor)

    def gain(self, max_length: int) -> float:
        return 1.0


class Yarn(NamedTuple):
    """YaRN. As `Llama3`, but it blends by the pair's index, and sharpens the softmax."""

    factor: float
    original_max_position_embeddings: int
    beta_fast: float | None = None
    beta_slow: float | None = None
    truncate: bool | None = None
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None

    def frequencies(self, theta: float, size: int) -> np.ndarray:
        turns = np.array([self.beta_fast or 32, self.beta_slow or 1])
        low, high = size / 2 * np.log(self.original_max_position_embeddings / (2 * math.pi * turns))
        low, high = low / math.log(theta), high / math.log(theta)
        if self.truncate is not False:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, size - 1)
        slowed = np.clip((np.arange(size // 2) - low) / (high - low or 1e-3), 0, 1)
        return plain(theta, size) * (1 - slowed + slowed / self.factor)

    def gain(self, max_length: int) -> float:
        growth = 0.1 * math.log(max(self.factor, 1))
        if self.mscale and self.mscale_all_dim:
            return self.attention_factor or (1 + self.mscale * growth) / (1 + self.mscale_all_dim * growth)
        return self.attention_factor or 1 + growth


class LongRope(NamedTuple):
    """LongRoPE. Each pair has a factor for texts within the first training length, and one for longer."""

    short_factor: tuple[float, ...]
    long_factor: tuple[float, ...]
    original_max_position_embeddings: int
    factor: float | None = None
    attention_factor: float | None = None

    def frequencies(self, theta: float, size: int) -> np.ndarray:
        """Two rows: for short texts, and for long ones."""
        return plain(theta, size) / np.array([self.short_factor, self.long_factor])

    def gain(self, max_length: int) -> float:
        first = self.original_max_position_embeddings
        stretch = max(self.factor or max_length / first, 1)
        return self.attention_factor or math.sqrt(1 + math.log(stretch) / math.log(first))


TYPES: dict[str, Any] = {"linear": Linear, "llama3": Llama3, "yarn": Yarn, "longrope": LongRope}
_KINDS: dict[str, keys.Kind] = {name: keys.number for kind in TYPES.values() for name in kind._fields} | {
    FIRST_LENGTH: keys.count,
    "truncate": keys.switch,
    "mscale": keys.amount,
    "mscale_all_dim": keys.amount,
    "short_factor": keys.list_of(keys.number),
    "long_factor": keys.list_of(keys.number),
}


def read(rope: dict[str, Any], max_length: int) -> dict[str, Any]:
    """From one object of RoPE's settings to the config's `rope_theta`, `rope_type` and `rope_scaling`."""
    keys.check_spelling(rope, (*_KINDS, "rope_type", "rope_theta"))
    theta = {"rope_theta": keys.number("rope_theta", rope["rope_theta"])}
    key = "rope_type" if "rope_type" in rope else "type"
    if (name := keys.one_of("default", *TYPES)(key, rope.get(key, "default"))) == "default":
        return theta
    kind = TYPES[name]
    values = keys.checked({FIRST_LENGTH: max_length} | rope, {field: _KINDS[field] for field in kind._fields})
    if missing := [field for field in kind._fields if field not in values | kind._field_defaults]:
        raise keys.BadKey(key, f"the {name!r} RoPE scaling lacks {', '.join(missing)}. Add it.")
    if (high := values.get("high_freq_factor", 0)) < (low := values.get("low_freq_factor", 0)):
        raise keys.BadKey("high_freq_factor", f"high_freq_factor is {high}, and must be at least {low}.")
    return theta | {"rope_type": name, "rope_scaling": kind(**values)}


def write(name: str, scaling: Any) -> dict[str, Any] | None:
    if scaling is None:
        return None
    values = {key: list(value) if type(value) is tuple else value for key, value in scaling._asdict().items()}
    return {"rope_type": name, **keys.checked(values, _KINDS)}
