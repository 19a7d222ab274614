"""Stage 3: a small model learns, is killed in mid-run, and resumes.

The kill comes some steps after a checkpoint. The resumed run must do those steps again, and what the killed run
wrote for them is the reference.
"""

import signal
import subprocess
import sys
import time
from itertools import takewhile
from pathlib import Path
from statistics import fmean

import chatflow
from scripts.gpu_trial.configs import run_folder, write_config
from scripts.gpu_trial.run_records import Rows, metrics, newest_checkpoint, samples
from scripts.gpu_trial.supervisor import describe_exit
from scripts.gpu_trial.trial import Trial, require
from scripts.gpu_trial.workloads import LEARNER

_STEPS, CHECKPOINT_EVERY = 18, 6
REPEATED = 2  # the first step after a checkpoint shows its weights, and the second its optimizer's state
_LEAST_RISE = 0.2  # of a reward that starts near 0.5, and that varies by about 0.03 from step to step
LARGEST_DIFFERENCE = 0.02  # nats a token. A GPU adds gradients in no fixed order, so a repeated update may round anew


def resume(trial: Trial) -> str:
    config, run = write_config(trial, LEARNER, "grpo", _STEPS, CHECKPOINT_EVERY), run_folder(trial)
    pid = _run_and_kill(config, run)
    before, saved = metrics(run), newest_checkpoint(run)
    trial.record(killed_pid=pid, killed_after_step=len(before), checkpoint_step=saved)
    print(f"Killed process {pid} after step {len(before)}. Its newest checkpoint is that of step {saved}.")
    require(saved and saved + REPEATED <= len(before) < _STEPS, f"the kill after step {len(before)} came too late")
    repeated = range(saved + 1, saved + REPEATED + 1)
    reference = [samples(run, step) for step in repeated]

    after = chatflow.run(config, local=True)
    rewards = [row["reward"] for row in metrics(run)]
    differences = [logprob_difference(rows, samples(run, step)) for rows, step in zip(reference, repeated, strict=True)]
    trial.record(rewards=rewards, logprob_differences=differences, tolerance=LARGEST_DIFFERENCE)
    require([row["step"] for row in after] == [*range(1, _STEPS + 1)], "the resumed run does not hold each step once")
    # A row holds its step's wall time, so a step that ran again has another row.
    require(after[:saved] == before[:saved], f"the run started again instead of resuming after step {saved}")
    require(after[saved] != before[saved], f"step {saved + 1} did not run again, although its update was lost")
    for step, difference, cause in zip(repeated, differences, ("weights", "optimizer's state"), strict=True):
        require(
            difference <= LARGEST_DIFFERENCE,
            f"in step {step} the resumed run's log-probs differ from the killed run's by {difference:.2g} a token, "
            f"and may by {LARGEST_DIFFERENCE}; suspect the restored {cause}",
        )
    first, middle, last = fmean(rewards[:2]), fmean(rewards[saved - 1 : saved + 1]), fmean(rewards[-2:])
    course = f"from {first:.2f} to {middle:.2f} at the checkpoint and {last:.2f} at the end"
    require(first < middle < last and last - first >= _LEAST_RISE, f"the model did not learn: the reward went {course}")
    return (
        f"the reward rose {course}\nkilled after step {len(before)} and resumed after step {saved}; "
        f"the repeated steps' log-probs differ by {max(differences):.2g}"
    )


def _run_and_kill(config: Path, run: Path) -> int:
    with subprocess.Popen([sys.executable, "-m", "chatflow", "run", str(config), "--local"]) as process:
        while process.poll() is None:
            checkpoints, since = divmod(len(metrics(run)), CHECKPOINT_EVERY)
            is_committed = checkpoints and newest_checkpoint(run) == checkpoints * CHECKPOINT_EVERY
            if is_committed and REPEATED <= since < CHECKPOINT_EVERY - 1:
                process.kill()
                break
            time.sleep(0.01)
        else:
            require(False, f"the run {describe_exit(process.returncode)} before the trial could kill it")
    require(process.returncode == -signal.SIGKILL, "the run ended before the kill reached it")
    return process.pid


def logprob_difference(first: Rows, second: Rows) -> float:
    """The mean absolute difference of a token's log-prob. Two samples are compared for as long as they agree."""
    require([row["prompt_ids"] for row in first] == [row["prompt_ids"] for row in second], "the prompts differ")
    differences, same_starts = [], 0
    for one, other in zip(first, second, strict=True):
        tokens = zip(one["completion_ids"], other["completion_ids"], one["logprobs"], other["logprobs"], strict=False)
        shared = [abs(ours - theirs) for _, _, ours, theirs in takewhile(lambda token: token[0] == token[1], tokens)]
        differences += shared
        same_starts += bool(shared)
    require(same_starts > len(first) / 2, "most samples of a repeated step begin with another token")
    return fmean(differences)
