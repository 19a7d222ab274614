"""Stage 1: the tests that are marked `gpu`."""

import importlib.util
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

from scripts.gpu_trial.supervisor import describe_exit
from scripts.gpu_trial.trial import ROOT, Failed, Skipped, Trial, require


def gpu_tests(trial: Trial, tests: Path = ROOT / "tests") -> str:
    if importlib.util.find_spec("pytest") is None:
        raise Skipped("pytest is not installed, so no gpu test ran")
    report = trial.folder / "junit.xml"
    options = ["-m", "gpu", "-q", "--tb=short", "-rfE", "--continue-on-collection-errors", "-p", "no:cacheprovider"]
    files = [f"--junitxml={report}", f"--basetemp={trial.folder / 'temporary'}", str(tests)]
    code = subprocess.run([sys.executable, "-m", "pytest", *options, *files]).returncode
    require(report.exists(), f"pytest {describe_exit(code)} before it wrote a report")
    passed, failed, skipped = _outcomes(report)
    trial.record(passed=passed, failed=failed, skipped=skipped)
    require(not failed, f"{len(failed)} failed and {len(passed)} passed. The first is {next(iter(failed), '')}")
    require(code == 0, f"pytest {describe_exit(code)}")
    reasons = "; ".join(sorted(set(skipped.values())))
    if not passed:
        # Without a GPU that is expected. With one, it means that nothing was tested.
        raise (Skipped if trial.small else Failed)(f"no gpu test ran: all {len(skipped)} were skipped ({reasons})")
    return f"{len(passed)} passed" + (f", and {len(skipped)} were skipped ({reasons})" if skipped else "")


def _outcomes(report: Path) -> tuple[list[str], dict[str, str], dict[str, str]]:
    """The tests that passed, and those that failed and that were skipped, each with pytest's message."""
    passed, failed, skipped = [], {}, {}
    for case in ElementTree.parse(report).iter("testcase"):
        name = f"{case.get('classname')}.{case.get('name')}".lstrip(".")
        messages = {part.tag: part.get("message", "") for part in case}
        if "failure" in messages or "error" in messages:
            failed[name] = messages.get("failure") or messages.get("error", "")
        elif "skipped" in messages:
            skipped[name] = messages["skipped"]
        else:
            passed.append(name)
    return passed, failed, skipped
