import runpy
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(name, *arguments):
    return runpy.run_path(str(EXAMPLES / name))["main"](arguments)


def test_llama_learns():
    losses = run("llama.py", "--steps", "30", "--layers", "1")
    assert losses[0] > 5 and max(losses[-5:]) < 3.8


def test_sequential_prints_its_plan_and_learns(capsys):
    losses = run("sequential.py", "--steps", "150")
    assert "SwiGLU + Gain + quantize" in capsys.readouterr().out
    assert losses[-1] < 0.2 * losses[0]
