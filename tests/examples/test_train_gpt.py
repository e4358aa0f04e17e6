import shutil

import numpy as np
import pytest

from examples import train_gpt


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.setitem(train_gpt.PRESETS, "cpu", train_gpt.Preset(1, 16, 2, 8, 8, 40, 3e-2, "float32"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text").write_text("Pack my box with five dozen liquor jugs. " * 100)
    (tmp_path / "short").write_text("Too little.")
    return lambda flags: train_gpt.main(["--text", "text", *flags.split()])


@pytest.mark.devices(4)
def test_it_learns_the_users_text_and_resumes_on_another_mesh(train, capsys, monkeypatch):
    losses = train("--checkpoints run --save-every 30")
    assert losses[-1] < losses[0] / 3 and "sample:" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        train("--checkpoints run")
    assert "holds step 40 of a run; pass --resume" in capsys.readouterr().err
    shutil.rmtree("run/40")
    monkeypatch.setattr(train_gpt, "sample", lambda *_: "")  # spares a compilation
    resumed = train("--checkpoints run --resume --mesh 2x2")
    np.testing.assert_allclose(resumed[0], losses[30], rtol=1e-5)
    np.testing.assert_allclose(resumed, losses[30:], rtol=0.02)  # sums in another order flip a few roundings


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--text missing", "cannot read"),
        ("--text short", "needs at least"),
        ("--resume", "needs --checkpoints"),
        ("--resume --checkpoints empty", "no checkpoint to resume"),
        ("--checkpoints text", "takes a folder"),
        ("--mesh 4", "two sizes"),
        ("--mesh 64x2", "needs 128 devices"),
        pytest.param("--mesh 3x1", "must divide", marks=pytest.mark.devices(3)),
    ],
)
def test_mistakes_are_named(train, flags, message, capsys):
    with pytest.raises(SystemExit):
        train(flags)
    assert message in capsys.readouterr().err
