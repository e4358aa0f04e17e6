"""Each recipe's error in a linear layer, on data with outliers. Run: python -m benchmarks.recipe_error"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np

import jax_te as te

RECIPES = {
    "BF16": None,
    "Delayed": te.DelayedScaling(),
    "Current": te.Float8CurrentScaling(),
    "Row": te.Float8RowScaling(),
    "Block": te.Float8BlockScaling(),
    "MXFP8": te.MXFP8BlockScaling(),
}


def cases(size):
    """For each case: the input of the step before, and this step's input, weight and output gradient."""
    rng = np.random.default_rng(0)
    before, x, w, dy = rng.normal(size=(4, size, size))

    def first(gain):
        return np.where(np.arange(size) == 0, gain, 1)

    tails = rng.standard_t(2, size=(3, size, size))
    found = {
        "normal": (before, x, w, dy),
        "heavy tails": (tails[0], tails[1], w, tails[2]),
        "input grows 8 times in a step": (before, 8 * x, w, dy),
    }
    for name, gain in (("1e4", 1e4), ("1e6", 1e6)):
        tokens, features = first(gain)[:, None], first(gain)[None]
        found[f"one token x {name}"] = before * tokens, x * tokens, w, dy
        # The weights ignore this feature, so that the outputs still depend on all the others.
        found[f"one feature x {name}"] = before * features, x * features, w / features.T, dy
    return {name: [array.astype(jnp.bfloat16) for array in arrays] for name, arrays in found.items()}


def row_error(actual, exact):
    """The mean relative error of the rows. In a norm over all of them, one large row would hide the rest."""
    return np.mean(np.linalg.norm(np.asarray(actual, np.float64) - exact, axis=1) / np.linalg.norm(exact, axis=1))


def measure(recipe, size):
    """For each case, the errors of the output, the input's gradient and the weight's gradient, against float64."""

    @jax.jit
    def step(x, w, dy, state):
        def loss(params, state):
            y = te.einsum("ti,io->to", *params, state)
            return jnp.vdot(y, dy), y

        (_, y), grads, state = te.value_and_grad(loss, has_aux=True)((x, w), state)
        return (y, *grads), state

    errors = {}
    for name, (before, *operands) in cases(size).items():
        _, state = step(before, *operands[1:], te.ScalingState.create(recipe))
        results, _ = step(*operands, state)
        x, w, dy = (array.astype(np.float64) for array in operands)
        errors[name] = [row_error(*pair) for pair in zip(results, (x @ w, dy @ w.T, x.T @ dy), strict=True)]
    return errors


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=1024, help="the number of tokens, inputs and outputs")
    size = parser.parse_args().size
    errors = {name: measure(recipe, size) for name, recipe in RECIPES.items()}
    print(f"Percent error of output / input gradient / weight gradient, on {jax.devices()[0].device_kind}")
    print("| Data |", " | ".join(RECIPES), "|\n" + "|---" * (len(RECIPES) + 1) + "|")
    for case in errors["BF16"]:
        cells = [" / ".join(f"{100 * error:.1f}" for error in errors[name][case]) for name in RECIPES]
        print(f"| {case} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
