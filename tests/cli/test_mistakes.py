"""What the commands say to the mistakes that a new user makes. None of these gets as far as a model."""

import pytest

from chatflow.cli.main import main
from tests.folders import write_run


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "project").mkdir()
    (tmp_path / "project/config.yaml").write_text("stepz: 1")
    (tmp_path / "runs/first").mkdir(parents=True)
    (tmp_path / "runs/notes.txt").write_text("mine")
    write_run(tmp_path / "runs/first")


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("run project", "name the config in it, project/config.yaml"),
        ("check grpo-sentiment", "`chatflow init grpo-sentiment DIR`"),
        ("report runs", "name one of the runs in it, such as first\n"),
        ("report project/config.yaml", "is a file; name a run's folder"),
    ],
)
def test_a_near_miss_is_refused_with_what_to_write(capsys, arguments, said):
    assert main(arguments.split()) == 2
    assert said in capsys.readouterr().err


def test_a_config_may_have_the_name_of_a_recipe(tmp_path, capsys):
    (tmp_path / "project/config.yaml").rename(tmp_path / "judge")
    assert main(["check", "judge"]) == 2
    assert 'did you mean "steps"' in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("run project/config.yaml --steps 3", "--steps 3. A key of the config is set without dashes, as in steps=10"),
        ("report runs/first --steps=3", "unrecognized arguments: --steps=3\n"),
        ("report runs/first -o s3://bucket/report.html", "name a local file"),
    ],
)
def test_a_wrong_option_is_shown_with_its_own_commands_usage(capsys, arguments, said):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    shown = capsys.readouterr().err
    assert shown.startswith(f"usage: chatflow {arguments.split()[0]} ") and said in shown
