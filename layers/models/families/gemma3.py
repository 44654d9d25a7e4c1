"""Gemma 3's text model: Gemma 2 with norms on queries and keys, and another RoPE in layers with a window."""

import re
from typing import Any

from shunter.layers.models.families import keys, rope_scaling
from shunter.layers.models.families.family import Fields, Settings, flat_object
from shunter.layers.models.families.gemma2 import Gemma2
from shunter.layers.models.families.windows import FULL, SLIDING

# What a model that also takes images keeps outside its `text_config`.
_OUTER = re.compile(r"(bos|eos|pad)_token_id|\w*dtype|transformers_\w+|quantization_config|auto_map")


class Gemma3(Gemma2):
    model_type = "gemma3_text"
    architectures = ("Gemma3ForCausalLM", "Gemma3TextModel")
    settings = Gemma2.settings | {
        "sliding_window_pattern": keys.count,
        "rope_local_base_freq": keys.number,
        "attn_logit_softcapping": keys.absent,  # `transformers` has the setting, and passes over it.
    }
    fixed = Gemma2.fixed | {"qk_norm": "head"}
    rope_theta = 1000000.0

    def prepare(self, content: Settings) -> Settings:
        if content.get("model_type") != "gemma3":
            return content
        if not isinstance(text := content.get("text_config") or {}, dict):
            raise keys.BadKey("text_config", f"text_config must be a JSON object, and is {text!r}.")
        outer = {key: value for key, value in content.items() if _OUTER.fullmatch(key) and value is not None}
        # The head belongs to the outer model, which caps no logits.
        head = {"tie_word_embeddings": content.get("tie_word_embeddings"), "final_logit_softcapping": None}
        return text | outer | head | {"model_type": self.model_type, "architectures": [self.architectures[0]]}

    def rope(self, content: Settings, layers: str = FULL) -> Settings:
        by_layer = content.get("rope_parameters") or {}
        if not isinstance(by_layer, dict) or by_layer.keys() - {FULL, SLIDING}:
            raise keys.BadKey("rope_parameters", f"rope_parameters must hold only {FULL} and {SLIDING}.")
        rope = flat_object(layers, by_layer.get(layers))
        if layers == SLIDING:
            return {"rope_theta": content.get("rope_local_base_freq") or 10000.0} | rope
        rope |= flat_object("rope_scaling", content.get("rope_scaling"))
        keys.checked(rope, {"truncate": keys.one_of(True)})  # `transformers` passes over it here.
        return {"rope_theta": content.get("rope_theta") or self.rope_theta} | rope

    def read(self, theirs: Any, content: Settings) -> Fields:
        local = rope_scaling.read(self.rope(content, SLIDING), theirs.max_position_embeddings)
        if "rope_type" in local:
            raise keys.BadKey(SLIDING, f"RoPE scaling for {SLIDING} is not supported. Scale only {FULL}.")
        return super().read(theirs, content) | {"window_rope_theta": local["rope_theta"]}

    def write(self, config: Any) -> Settings:
        return super().write(config) | {"rope_local_base_freq": config.window_rope_theta}

    def tensor_name(self, stored: str) -> str | None:
        if re.match(r"(model\.)?(vision_tower|multi_modal_projector)\.", stored):
            return None
        return super().tensor_name(re.sub(r"^(model\.)?language_model\.", "", stored))
