"""GPT-2: learned positions, LayerNorm and biases everywhere. Its `Conv1D` layers store `[in, out]`, as ours do."""

from jax_te.nnx.models.config import LanguageModelConfig
from torch_shim.models.families.common import keys
from torch_shim.models.families.common.family import Family
from torch_shim.models.families.common.keys import Place, Places
from torch_shim.models.families.common.settings import Fields, Json, Settings, read_activation, write_activation

DEFAULTS = {
    "n_positions": 1024,
    "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-5,
    "tie_word_embeddings": True,
    "scale_attn_weights": True,
    "embd_pdrop": 0.1,
    "attn_pdrop": 0.1,
    "resid_pdrop": 0.1,
}
SYNONYMS = {
    "hidden_size": "n_embd",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "max_position_embeddings": "n_positions",
}


def read(given: Settings) -> Fields:
    return {
        "hidden_size": given.integer("n_embd"),
        "ffn_hidden_size": given.optional_integer("n_inner") or 4 * given.integer("n_embd"),
        "num_layers": given.integer("n_layer"),
        "num_attention_heads": given.integer("n_head"),
        "max_positions": given.integer("n_positions"),
        "positions": "learned",
        "normalization": "LayerNorm",
        "layernorm_epsilon": given.number("layer_norm_epsilon"),
        "activation": read_activation(given, "activation_function", gated=False),
        "softmax_scale": None if given.flag("scale_attn_weights") else 1.0,
        "embedding_dropout": given.number("embd_pdrop"),
        "attention_dropout": given.number("attn_pdrop"),
        "hidden_dropout": given.number("resid_pdrop"),
        "qkv_bias": True,
        "proj_bias": True,
        "mlp_bias": True,
    }


def write(config: LanguageModelConfig) -> Json:
    return {
        "n_embd": config.hidden_size,
        "n_inner": config.ffn_hidden_size,
        "n_layer": config.num_layers,
        "n_head": config.num_attention_heads,
        "n_positions": config.max_positions or 1,
        "layer_norm_epsilon": float(config.layernorm_epsilon),
        "activation_function": write_activation(config),
        "scale_attn_weights": config.softmax_scale != 1,
        "embd_pdrop": config.embedding_dropout,
        "attn_pdrop": config.attention_dropout,
        "resid_pdrop": config.hidden_dropout,
    }


def places(config: LanguageModelConfig) -> Places:
    yield "wte.weight", Place("embedding.embedding", (config.vocab_size, config.hidden_size))
    yield "wpe.weight", Place("position_embedding.embedding", (config.max_positions or 0, config.hidden_size))
    for index in range(config.num_layers):
        yield from keys.within(f"h.{index}", f"layers.{index}", _layer(config))
    yield from keys.norm(config, "ln_f", "final_norm")


def _layer(config: LanguageModelConfig) -> Places:
    width = config.hidden_size
    yield from keys.norm(config, "ln_1", keys.ATTENTION_NORM)
    yield from _conv1d("attn.c_attn", keys.QKV, width, 3 * width)
    yield from _conv1d("attn.c_proj", keys.PROJECTION, width, width)
    yield from keys.norm(config, "ln_2", keys.MLP_NORM)
    yield from _conv1d("mlp.c_fc", keys.FC1, width, config.ffn_hidden_size)
    yield from _conv1d("mlp.c_proj", keys.FC2, config.ffn_hidden_size, width)


def _conv1d(key: str, name: str, inputs: int, outputs: int) -> Places:
    yield f"{key}.weight", Place(f"{name}.kernel", (inputs, outputs))
    yield f"{key}.bias", Place(f"{name}.bias", (outputs,))


FAMILY = Family(
    model_type="gpt2",
    architecture="GPT2LMHeadModel",
    headless_architecture="GPT2Model",
    defaults=DEFAULTS,
    synonyms=SYNONYMS,
    read=read,
    write=write,
    places=places,
    prefix="transformer.",
    has_fp8_form=False,
)
