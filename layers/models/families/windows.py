"""Sliding windows by layer, as the families that have `layer_types` give them."""

from typing import Any

from shunter.layers.models.families import keys
from shunter.layers.models.families.family import Fields, Settings

FULL, SLIDING = "full_attention", "sliding_attention"
SETTINGS: dict[str, keys.Kind] = {
    "sliding_window": keys.Nullable(keys.count),
    "layer_types": keys.list_of(keys.one_of(FULL, SLIDING)),
}


def read(theirs: Any) -> Fields:
    """Without `layer_types`, every layer has the window."""
    window, types = theirs.sliding_window, getattr(theirs, "layer_types", None)
    if types is None:
        return {"windows": (window,)}
    if len(types) != theirs.num_hidden_layers:
        raise keys.BadKey("layer_types", f"layer_types must list all {theirs.num_hidden_layers} layers.")
    if window is None and SLIDING in types:
        raise keys.BadKey(
            "layer_types", "layer_types has sliding layers, and no sliding_window is switched on."
        )
    return {"windows": tuple(window if kind == SLIDING else None for kind in types)}


def write(config: Any) -> Settings:
    return {
        "sliding_window": max(filter(None, config.windows), default=None),
        "layer_types": [SLIDING if config.window(layer) else FULL for layer in range(config.layers)],
    }
