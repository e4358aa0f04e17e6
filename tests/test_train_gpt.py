import pytest

from examples import train_gpt


def test_the_loss_falls_on_the_users_text(tmp_path, capsys):
    (tmp_path / "text").write_text("Pack my box with five dozen liquor jugs. " * 100)
    losses = train_gpt.main(["--steps", "30", "--text", str(tmp_path / "text")])
    assert losses[-1] < losses[0] / 3
    assert "sample:" in capsys.readouterr().out


@pytest.mark.parametrize(("name", "message"), [("missing", "cannot read"), ("short", "needs at least")])
def test_unusable_text_is_named(name, message, tmp_path, capsys):
    (tmp_path / "short").write_text("Too little.")
    with pytest.raises(SystemExit):
        train_gpt.main(["--text", str(tmp_path / name)])
    assert message in capsys.readouterr().err
