"""OLMo 2: norms after attention and the MLP instead of before, and over all heads' queries and keys."""

from shunter.layers.models.families import keys
from shunter.layers.models.families.family import Family


class Olmo2(Family):
    model_type = "olmo2"
    architectures = ("Olmo2ForCausalLM", "Olmo2Model")
    settings = Family.settings | {"attention_bias": keys.switch}
    copied = Family.copied | {"qkv_bias": "attention_bias", "output_bias": "attention_bias"}
    fixed = {"norms": "after", "qk_norm": "projection"}
    modules = {
        "attention_output_norm": "post_attention_layernorm",
        "mlp_output_norm": "post_feedforward_layernorm",
    }
