"""The KL between the policy that `generate` samples from and the one that `log_probs` trains, on a published model.

It needs transformers for the tokenizer. Run: python -m benchmarks.rollout_kl [--model FOLDER]
"""

import argparse
from pathlib import Path

import huggingface_hub
import jax
import numpy as np
from transformers import AutoTokenizer

import jax_te as te
import torch_shim

RECIPES = {"delayed": te.DelayedScaling(), "block": te.Float8BlockScaling(), "none": None}
TOPICS = ("the sea", "a sorting algorithm", "bread", "the Roman empire", "prime numbers", "a lost dog", "rain", "chess")


def log_ratios(model, prompts, mask, new_tokens):
    """For each drawn token, the logarithm of its probability in training over that in the rollout."""
    sampling = dict(temperature=1.0, key=jax.random.key(0), stop_token=(), return_log_probs=True)
    rollouts, drawn_with = model.generate(prompts, new_tokens, prompt_mask=mask, **sampling)
    trained = model.log_probs(rollouts, segment_ids=np.pad(mask, ((0, 0), (0, new_tokens)), constant_values=1))
    return np.float64(trained - drawn_with)[:, -new_tokens:]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a folder, or a name on the Hub")
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--rows", type=int, default=32)
    parser.add_argument("--new-tokens", type=int, default=128)
    options = parser.parse_args()
    folder = options.model
    if not Path(folder).exists():
        folder = huggingface_hub.snapshot_download(folder, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    texts = [f"Here is a short text about {TOPICS[row % len(TOPICS)]}." for row in range(options.rows)]
    encoded = tokenizer(texts, padding=True, return_tensors="np")
    for name in options.recipes:
        model = torch_shim.load_model(folder, recipe=RECIPES[name])
        logs = log_ratios(model, encoded["input_ids"], encoded["attention_mask"], options.new_tokens)
        by_row = (np.expm1(logs) - logs).mean(axis=1)  # Schulman's estimate, which is never negative
        error = by_row.std(ddof=1) / np.sqrt(len(by_row))
        clipped = np.mean(np.abs(np.expm1(logs)) > 0.2)
        print(f"{name:8} KL {by_row.mean():.5f} +- {error:.5f}; {clipped:.1%} of {logs.size} ratios outside 0.8 to 1.2")


if __name__ == "__main__":
    main()
