"""Move Hugging Face's SmolLM2-135M into a Llama built from jax-te's layers, check it, and fine-tune it in FP8.

Usage: python examples/migrate_smollm2.py [--model NAME_OR_FOLDER] [--text FILE] [--save FILE]
It needs torch and transformers, for the tokenizer and the reference logits.
"""

import argparse
import json
import pydoc_data.topics
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jax_te as te
import jax_te.nnx as tenn
import torch_shim

# From Hugging Face's keys to those of TE's TransformerLayer. "#n" joins projections, and "@n" stacks the layers.
RENAME = {
    r"^model\.": "",
    r"^layers\.(\d+)\.(.*)": r"layers.\2@\1",
    r"input_layernorm\.weight": "self_attention.layernorm_qkv.layer_norm_weight",
    r"self_attn\.q_proj\.(.*)": r"self_attention.layernorm_qkv.\1#0",
    r"self_attn\.k_proj\.(.*)": r"self_attention.layernorm_qkv.\1#1",
    r"self_attn\.v_proj\.(.*)": r"self_attention.layernorm_qkv.\1#2",
    r"self_attn\.o_proj": "self_attention.proj",
    r"post_attention_layernorm\.weight": "layernorm_mlp.layer_norm_weight",
    r"mlp\.gate_proj\.(.*)": r"layernorm_mlp.fc1.\1#0",
    r"mlp\.up_proj\.(.*)": r"layernorm_mlp.fc1.\1#1",
    r"mlp\.down_proj": "layernorm_mlp.fc2",
}


class Llama(nnx.Module):
    """`config` is Hugging Face's config.json. The embedding and the output layer stay in high precision."""

    def __init__(self, config: dict, recipe: te.Recipe | None, rngs: nnx.Rngs) -> None:
        width, heads, eps = config["hidden_size"], config["num_attention_heads"], config["rms_norm_eps"]
        rope = config.get("rope_parameters") or config
        if (
            config["model_type"] != "llama"
            or config.get("rope_scaling")
            or rope.get("rope_type", "default") != "default"
        ):
            raise ValueError("This example covers Llama models with plain rotary embeddings.")

        @nnx.vmap
        def make_layer(key: jax.Array) -> tenn.TransformerLayer:
            return tenn.TransformerLayer(
                width,
                config["intermediate_size"],
                heads,
                num_gqa_groups=config["num_key_value_heads"],
                layernorm_epsilon=eps,
                hidden_dropout=0.0,
                attention_dropout=0.0,
                normalization="RMSNorm",
                activation="swiglu",
                attn_input_format="bshd",
                use_bias=False,
                recipe=recipe,
                rngs=nnx.Rngs(key),
            )

        self.embed_tokens = nnx.Embed(config["vocab_size"], width, rngs=rngs)
        self.rope = tenn.RotaryPositionEmbedding(width // heads, rotary_base=rope["rope_theta"])
        self.layers = make_layer(jax.random.split(rngs.params(), config["num_hidden_layers"]))
        self.norm = tenn.RMSNorm(width, eps)
        head = (
            None
            if config["tie_word_embeddings"]
            else nnx.Linear(width, config["vocab_size"], use_bias=False, rngs=rngs)
        )
        self.lm_head = nnx.data(head)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        angles = self.rope(tokens.shape[1])

        @nnx.scan(in_axes=(0, nnx.Carry), out_axes=nnx.Carry)
        def through_layers(layer: tenn.TransformerLayer, x: jax.Array) -> jax.Array:
            return layer(x, rotary_pos_emb=angles)

        x = self.norm(through_layers(self.layers, self.embed_tokens(tokens)))
        return self.embed_tokens.attend(x) if self.lm_head is None else self.lm_head(x)


def migrate(folder: Path, recipe: te.Recipe | None) -> tuple[Llama, torch_shim.LoadReport]:
    config = json.loads((folder / "config.json").read_bytes())
    model = nnx.eval_shape(lambda: Llama(config, recipe, nnx.Rngs(0)))  # no random weights are ever drawn
    return model, torch_shim.load_checkpoint(model, folder, rename=RENAME)


def loss_fn(model: Llama, tokens: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(model(tokens)[:, :-1], tokens[:, 1:]).mean()


@nnx.jit
def logits_of(model: Llama, tokens: jax.Array) -> jax.Array:
    return model(tokens)


@nnx.jit(donate_argnums=(0, 1))
def train_step(model: Llama, optimizer: nnx.Optimizer, tokens: jax.Array) -> jax.Array:
    loss, grads = tenn.value_and_grad(loss_fn)(model, tokens)
    optimizer.update(model, grads)
    return loss


evaluate = nnx.jit(loss_fn)


def perplexity(model: Llama, batches: np.ndarray) -> float:
    return float(jnp.exp(np.mean([evaluate(model, tokens) for tokens in batches])))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name on the Hub, or a folder")
    parser.add_argument("--text", type=Path, help="by default, the language reference that ships with Python")
    parser.add_argument("--length", type=int, default=256, help="tokens in a batch")
    parser.add_argument("--eval-batches", type=int, default=8)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--save", type=Path, help="a .pt or .safetensors file for the fine-tuned model, for TE")
    args = parser.parse_args()

    import huggingface_hub
    import torch
    import transformers

    folder = Path(args.model)
    if not folder.is_dir():
        folder = Path(
            huggingface_hub.snapshot_download(args.model, allow_patterns=["*.json", "*.safetensors", "*.txt"])
        )
    text = args.text.read_text("utf-8-sig") if args.text else "\n".join(pydoc_data.topics.topics.values())
    needed = (args.eval_batches + args.steps + 1) * args.length
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(text, truncation=True, max_length=needed)["input_ids"]
    if len(tokens) < needed:
        parser.error(f"the text has {len(tokens)} tokens, and {needed} are needed")
    batches = np.array(tokens, np.int32).reshape(-1, 1, args.length)
    held_out, (calibration, *training) = batches[: args.eval_batches], batches[args.eval_batches :]

    model, report = migrate(folder, te.DelayedScaling(amax_history_len=16))
    print(report)
    with torch.no_grad():
        reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        expected = reference(torch.from_numpy(held_out[0]).long()).logits.numpy()
        del reference
    with te.autocast(enabled=False), jax.default_matmul_precision("highest"):
        difference = np.abs(logits_of(model, held_out[0]) - expected).max()
        print(f"Largest difference from transformers' float32 logits: {difference:.1e}")
        if not difference <= 1e-3:
            raise SystemExit("The logits do not match.")
        print(f"Perplexity with FP8 off: {perplexity(model, held_out):.2f}")

    with te.autocast(recipe=te.Float8CurrentScaling()):
        print(f"Perplexity in FP8, current scaling: {perplexity(model, held_out):.2f}")
    with te.autocast(enabled=False, calibrating=True):  # the checkpoint has no scales, so measure some
        evaluate(model, calibration)
    print(f"Perplexity in FP8, delayed scaling: {perplexity(model, held_out):.2f}")

    # Gradient scales come only from a backward pass. The learning rate starts at 0, so the first step just sets them.
    optimizer = nnx.Optimizer(model, optax.adamw(optax.linear_schedule(0, 5e-5, 3)), wrt=nnx.Param)
    for step, batch in enumerate(training):
        print(f"Step {step}: loss {train_step(model, optimizer, batch):.3f}")
    print(f"Perplexity in FP8 after fine-tuning: {perplexity(model, held_out):.2f}")
    if args.save:
        torch_shim.save_checkpoint(model, args.save, rename={r"^layers\.(.*)@(\d+)": r"layers.\2.\1"})


if __name__ == "__main__":
    main()
