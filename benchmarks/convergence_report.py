"""The tables and the picture of `benchmarks.convergence`: each run's gap to BF16, and how certain that is."""

import json
import math
import sys

import numpy as np
import scipy.stats

# The keys of a record's two lists of curves, and how those runs start.
STARTS = {"continued": "From one checkpoint of BF16", "seeds": "From random weights"}
END = 1 / 4  # the share of a curve whose mean is compared
CONFIDENCE = 0.95
SMALLEST_GAP = 0.0025  # the one that the report should be able to show


def report(folder, names, picture):
    records = {name: json.loads(file.read_text()) for name in names if (file := folder / f"{name}.json").exists()}
    if "bf16" not in records:
        sys.exit(f"{folder} lacks a BF16 run to compare with. Run `train` first.")
    bf16 = records["bf16"]
    if any(record[key] != bf16[key] for record in records.values() for key in ("size", "corpus_tokens")):
        sys.exit(f"The runs in {folder} differ in size or text. Train them again together.")
    print(f"Losses are means over the last {END:.0%} of each curve.")
    print(f"Gaps are to BF16 with the same seed, and their means have {CONFIDENCE:.0%} confidence intervals.")
    for start, heading in STARTS.items():
        runs = comparable_curves(records, start)
        if "bf16" in runs:
            print(f"\n{heading}:\n")
            print_table(runs)
    if picture and "bf16" in (runs := comparable_curves(records, "seeds")):
        losses = {name: curves(seeds, "held_out_loss") for name, seeds in runs.items()}
        gaps = {name: paired_gaps(loss, losses["bf16"]) for name, loss in losses.items()}
        title = f"{bf16['parameters'] / 1e6:.1f}M parameters, Python sources, {bf16['device']}"
        draw(picture, title, bf16["size"]["steps_between_evaluations"], losses, gaps)


def comparable_curves(records, start):
    """For each run that has any: its curves, seed by seed, from the same start as BF16's."""
    checkpoint = records["bf16"].get("checkpoint_loss")
    return {
        name: record[start]
        for name, record in records.items()
        if record.get(start) and (start != "continued" or record["checkpoint_loss"] == checkpoint)
    }


def print_table(runs):
    header = "Run", "Seeds", "Held-out loss ± its deviation", "Gap, by seed", "Mean gap", "In the training loss"
    print(table_row(*header, "At the last step, without FP8", f"Shows a gap of {SMALLEST_GAP:.2%}"))
    print("|---" * 8 + "|")
    for name, seeds in runs.items():
        ends = end_of(seeds, "held_out_loss")
        spread = f" ± {ends.std(ddof=1):.4f}" if len(ends) > 1 else ""
        comparison = [""] * 5 if name == "bf16" else against_bf16(seeds, runs["bf16"])
        print(table_row(name, len(ends), f"{ends.mean():.4f}{spread}", *comparison))


def table_row(*cells):
    return f"| {' | '.join(map(str, cells))} |"


def curves(seeds, key):
    """`[seeds, evaluations]`."""
    return np.array([curve[key] for curve in seeds]).reshape(len(seeds), -1)


def end_of(seeds, key):
    """For each seed, the mean over the end of its curve."""
    values = curves(seeds, key)
    return values[:, -math.ceil(END * values.shape[1]) :].mean(axis=1)


def paired_gaps(values, of_bf16):
    """For the seeds that both runs have. A seed moves both losses alike, so it cancels."""
    count = min(len(values), len(of_bf16))
    return values[:count] / of_bf16[:count] - 1


def against_bf16(seeds, bf16):
    """A run's cells in the report. The training loss is the mean over every step, so it covers the most tokens."""
    held_out, training, plain = (
        paired_gaps(end_of(seeds, key), end_of(bf16, key)) for key in ("held_out_loss", "training_loss", "without_fp8")
    )
    by_seed = ", ".join(f"{gap:+.2%}" for gap in held_out)
    return by_seed, *map(mean_and_interval, (held_out, training, plain)), verdict(held_out)


def half_width(deviation, seeds):
    """Of the confidence interval of a mean. Student's t allows for a deviation that comes from these few seeds."""
    return scipy.stats.t.ppf((1 + CONFIDENCE) / 2, seeds - 1) * deviation / math.sqrt(seeds)


def mean_and_interval(gaps):
    if len(gaps) < 2:
        return f"{gaps.mean():+.2%}"
    return f"{gaps.mean():+.2%} ± {half_width(gaps.std(ddof=1), len(gaps)):.2%}"


def verdict(gaps):
    """Whether the interval is narrow enough to tell the smallest gap from none."""
    if len(gaps) < 2:
        return "no: one seed has no spread"
    deviation = gaps.std(ddof=1)
    if not np.isfinite(deviation):
        return "no: a run diverged"
    needed = next((seeds for seeds in range(len(gaps), 100) if half_width(deviation, seeds) < SMALLEST_GAP), None)
    if needed is None:
        return "no: not even with 100 seeds"
    return "yes" if needed == len(gaps) else f"no: it takes about {needed} seeds"


def draw(picture, title, every, losses, gaps):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    for name, loss in losses.items():
        steps = every * np.arange(1, loss.shape[1] + 1)
        (line,) = left.plot(steps, loss[0], "--" if name == "bf16" else "-", label=name)
        percent = 100 * gaps[name]
        mean = percent.mean(axis=0)
        right.plot(steps, mean, color=line.get_color(), linestyle=line.get_linestyle())
        if len(percent) > 1:
            margin = half_width(percent.std(axis=0, ddof=1), len(percent))
            right.fill_between(steps, mean - margin, mean + margin, color=line.get_color(), alpha=0.1, linewidth=0)
    left.set(xlabel="step", ylabel="held-out loss of seed 0, nats a token")
    right.set(xlabel="step", ylabel="mean gap to BF16 and its interval, %")
    left.legend()
    figure.suptitle(title)
    figure.savefig(picture, dpi=110)
