"""Granite: Llama with a constant factor on the embeddings, the scores, each update and the logits."""

from shunter.layers.models.families import keys, llama
from shunter.layers.models.families.family import Family

_FACTORS = {
    "embedding_scale": "embedding_multiplier",
    "attention_scale": "attention_multiplier",
    "update_scale": "residual_multiplier",
    "logit_temperature": "logits_scaling",
}


class Granite(Family):
    model_type = "granite"
    architectures = ("GraniteForCausalLM", "GraniteModel")
    settings = Family.settings | llama.BIAS_SETTINGS | dict.fromkeys(_FACTORS.values(), keys.number)
    copied = Family.copied | llama.BIASES | _FACTORS
