"""The commands that print a job for a cluster's scheduler. What they need is imported only when they run."""

import argparse
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path

from chatflow.cli.display import messages, warn

_NOT_OPTIONS = "action", "usage_error", "config", "overrides"  # what the parser sets for every command with a config


def add_kuberay_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--image", required=True, help="a container image with chatflow installed")
    add("--name", help="of the RayJob")
    add("--namespace")
    add("--devices-per-node", type=int, metavar="M", help="the most devices in one worker pod")
    add("--cpu", action="store_true", help="ask for no GPUs")
    add("--volume-claim", metavar="CLAIM", help="the shared volume for outputs")
    add("--hub-secret", metavar="SECRET", help="the Secret with the Hugging Face token")
    add("--env-secret", metavar="SECRET", help="the Secret whose keys become environment variables")
    add("--service-account", metavar="NAME", help="of every pod, as for a cloud role")
    add("--pull-secret", action="append", metavar="SECRET", help="for the image's registry; may be repeated")
    add("--node-selector", action="append", metavar="[POOL:]KEY=VALUE", help="of the workers; may be repeated")
    add("--head-node-selector", action="append", metavar="KEY=VALUE", help="of the head and the submitter")
    add("--rdma", metavar="RESOURCE[=COUNT]", help="the network adapters of each worker pod, such as rdma/ib")
    add("--queue", metavar="NAME", help="the Kueue LocalQueue that admits the job")


def kuberay(args: argparse.Namespace) -> None:
    from chatflow.deploy.kuberay import rayjob

    _print_job(rayjob, args)


def add_slurm_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--nodes", type=int, metavar="N", help="default: the fewest that hold the config's pools")
    add("--devices-per-node", type=int, metavar="M", help="the most devices on one node; default: 8")
    add("--cpu", action="store_true", help="ask for no GPUs")
    add("--name", help="of the job")
    add("--time", help="the time limit of each start, as sbatch reads it; default: the partition's")
    add("--partition")
    add("--account")
    add("--save-seconds", type=int, metavar="S", help="how long before the time limit the run is told to save")
    add("--max-requeues", type=int, metavar="N", help="default: 20")


def slurm(args: argparse.Namespace) -> None:
    from chatflow.deploy.slurm import sbatch_script

    _print_job(sbatch_script, args)


def _print_job(write: Callable[..., tuple[str, list[str]]], args: argparse.Namespace) -> None:
    given = {name: value for name, value in vars(args).items() if name not in _NOT_OPTIONS and value is not None}
    with redirect_stdout(sys.stderr), messages():  # notices, and what the user's files print, must not spoil the job
        text, warnings = write(Path(args.config), args.overrides, **given)
    warn(*warnings)
    print(text, end="")
