import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_the_wheel_holds_every_file_and_works_outside_the_checkout(shelf, tmp_path):
    source, expected = tmp_path / "source", set()
    for folder, packed in (("chatflow", "chatflow"), ("configs", "chatflow/recipes")):
        copy = shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__", ".*"))
        expected |= {f"{packed}/{path.relative_to(copy)}" for path in copy.rglob("*") if path.is_file()}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools.build_meta import build_wheel; build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
        assert any(name.endswith("licenses/LICENSE") for name in wheel.namelist())
        wheel.extractall(tmp_path / "installed")

    # Without site-packages, any import of a dependency fails.
    for arguments, shown in ((["--help"], "replay"), (["--version"], "chatflow 0."), (["init", "duel", "d"], "Wrote")):
        command = [sys.executable, "-S", "-E", "-m", "chatflow", *arguments]
        assert shown in subprocess.check_output(command, cwd=tmp_path / "installed", text=True)

    (tmp_path / "config.yaml").write_text(json.dumps(shelf.grpo(tmp_path / "run", steps=1)))
    for arguments in (["run", "../config.yaml", "--local"], ["report", "../run"]):
        subprocess.run([sys.executable, "-m", "chatflow", *arguments], cwd=tmp_path / "installed", check=True)
    assert "actor.generate" in (tmp_path / "run/report.html").read_text()
