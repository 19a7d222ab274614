"""`chatflow export` and `chatflow fork`, the commands that take a checkpoint of a run."""

import argparse
from typing import Literal

from chatflow.cli.display import messages
from chatflow.records.text import as_text

SHARD_MIB = 1024


def add_export_arguments(parser: argparse.ArgumentParser) -> None:
    _add_checkpoint_arguments(parser, "such as models.actor.path=FOLDER, for a model that has moved")
    parser.add_argument("-o", "--output", metavar="DIR", required=True, help="gets a folder for each trained model")
    parser.add_argument(
        "--dtype", choices=("float32", "bfloat16", "float16"), default="float32", help="default: %(default)s"
    )
    parser.add_argument(
        "--shard-size",
        type=_count,
        default=SHARD_MIB,
        metavar="MIB",
        help="the size of one weight file, which bounds memory. Default: %(default)s",
    )


def export(args: argparse.Namespace) -> None:
    from chatflow.job.stored_runs import choose_again_if_pruned, choose_checkpoint, reading, stored_config
    from chatflow.storage.folder import Folder

    with messages():
        run, output = Folder(args.run), Folder(args.output)
        config = stored_config(run, args.overrides, must_exist=False)
        checkpoint = choose_checkpoint(run, config, args.step)
        # Only now, so that a wrong step is refused without waiting for torch.
        import torch

        from chatflow.job.checkpoint_export import export_checkpoint
        from chatflow.models.export_format import ExportFormat

        form = ExportFormat(getattr(torch, args.dtype), args.shard_size << 20)
        checkpoint = choose_again_if_pruned(run, config, args.step, checkpoint)
        with reading(run, checkpoint):
            folders = export_checkpoint(run, config, checkpoint, output, form)
        for folder in folders:
            print(as_text(f"Wrote {folder} from step {checkpoint.step}"))


def add_fork_arguments(parser: argparse.ArgumentParser) -> None:
    _add_checkpoint_arguments(parser, "output_dir=NEW, and changes to the parent's config")


def fork(args: argparse.Namespace) -> None:
    from chatflow.cli.api import launch
    from chatflow.job.fork_config import plan_fork
    from chatflow.storage.folder import Folder

    with messages():
        config, point = plan_fork(Folder(args.run), args.step, args.overrides)
    launch(config, local=args.local, fork_point=point)


def _add_checkpoint_arguments(parser: argparse.ArgumentParser, overrides: str) -> None:
    parser.add_argument("run", metavar="RUN_DIR", help="a run's output_dir")
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value", help=overrides)
    parser.add_argument("--step", type=_step, metavar="N|best", help="default: the newest checkpoint")


def _step(text: str) -> int | Literal["best"]:
    if text == "best":
        return "best"
    if not (text.isdecimal() and len(text) < 100):
        raise argparse.ArgumentTypeError("write the number of a step, or best")
    return int(text)


def _count(text: str) -> int:
    if not (text.isdecimal() and len(text) < 100 and int(text)):
        raise argparse.ArgumentTypeError("write a whole number from 1")
    return int(text)
