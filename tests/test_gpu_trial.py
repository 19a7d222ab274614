import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_a_checkout_that_was_never_installed_has_its_version_and_recipes(tmp_path):
    for folder in ("chatflow", "configs"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    shown = subprocess.check_output(
        [sys.executable, "-S", "-E", "-m", "chatflow", "--version"], cwd=tmp_path, text=True
    )
    assert shown.split() == ["chatflow", tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]]
    subprocess.run([sys.executable, "-S", "-E", "-m", "chatflow", "init", "duel", "project"], cwd=tmp_path, check=True)
    assert (tmp_path / "project/config.yaml").exists()
