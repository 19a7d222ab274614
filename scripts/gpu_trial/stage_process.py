"""The program of a stage's process: `python -m scripts.gpu_trial.stage_process MODULE:FUNCTION FOLDER small|full`."""

import pkgutil
import resource
import sys
import traceback
from pathlib import Path

from scripts.gpu_trial.trial import Failed, Skipped, Trial


def main(function: str, folder: str, size: str) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the core of a process that holds a model could fill the disk
    trial = Trial(Path(folder), small=size == "small")
    try:
        trial.finish("passed", pkgutil.resolve_name(function)(trial))
    except Skipped as reason:
        trial.finish("skipped", str(reason))
    except Failed as problem:
        trial.finish("failed", str(problem))
    except Exception as error:
        traceback.print_exc()
        trial.finish("failed", f"{type(error).__name__}: {error}".splitlines()[0])


if __name__ == "__main__":
    main(*sys.argv[1:])
