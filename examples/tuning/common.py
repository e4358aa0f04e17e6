"""What the three scripts in this folder share: their options, and a loop that can be resumed."""

import argparse
from pathlib import Path

import huggingface_hub
from flax import nnx
from tqdm import tqdm

import jax_te as te
import jax_te.nnx as tenn

RECIPES = {"delayed": te.DelayedScaling(), "block": te.Float8BlockScaling(), "none": None}


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parser_for(description, learning_rate):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("output", type=Path, help="for checkpoints and the result; a run that is there goes on")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a folder, or a name on the Hub")
    parser.add_argument("--recipe", choices=RECIPES, default="delayed", help="none is high precision")
    parser.add_argument("--steps", type=positive, default=100, help="of the whole run")
    parser.add_argument("--learning-rate", type=float, default=learning_rate, help="of AdamW")
    parser.add_argument("--save-every", type=positive, default=50, help="steps between checkpoints")
    return parser


def folder_of(model):
    if Path(model).exists():
        return model
    return huggingface_hub.snapshot_download(model, allow_patterns=["*.json", "*.jinja", "*.txt", "*.safetensors"])


def without_base(model):
    """The variables that LoRA changes. A checkpoint of these is small, and restoring them changes `model`."""
    return nnx.List(node for _, node in nnx.iter_graph(model) if isinstance(node, nnx.LoRAParam | tenn.Fp8State))


def train(take_step, options, trained, optimizer):
    """Calls `take_step(number)` for each step that is left, and returns the figures that it gave.

    Draw a step's data from its number, so that a resumed run sees what it would have seen.
    """
    checkpoints = options.output / "checkpoints"
    first = 0 if tenn.latest_step(checkpoints) is None else tenn.restore(checkpoints, trained, optimizer)
    history = []
    for step in (bar := tqdm(range(first, options.steps), "training", options.steps, initial=first)):
        history.append({name: float(value) for name, value in take_step(step).items()})
        bar.set_postfix(history[-1], refresh=False)
        if (step + 1) % options.save_every == 0 or step + 1 == options.steps:
            tenn.save(checkpoints, step + 1, trained, optimizer, keep=2)
    return history
