"""The command line. Each command imports what it needs, so that `--help` answers at once."""

import argparse
import json
import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from chatflow.cli import checkpoints, deploy, evaluate, plan, replay, report, verify
from chatflow.cli.display import warn
from chatflow.cli.recipes import recipe_names, write_recipe
from chatflow.cli.streams import lossy_streams
from chatflow.config.scrubbing import remember, scrub, scrubbing, secrets_in
from chatflow.records.errors import ChatflowError, Refused, RunFailed, Stopped
from chatflow.records.text import as_text
from chatflow.records.version import own_version


def _init(args: argparse.Namespace) -> None:
    config = write_recipe(args.recipe, args.dir)
    print(f"Wrote {config}. Next, `chatflow check` it, or: chatflow run {shlex.quote(str(config))}")


def _check(args: argparse.Namespace) -> None:
    from contextlib import redirect_stdout

    from chatflow.cli.config_source import named_config

    config = named_config(args.config, args.overrides)
    from chatflow.cli.check import describe, summarise
    from chatflow.compiler.preflight import preflight
    from chatflow.report import drawing, outline
    from chatflow.tracking.setup import probe_trackers

    with redirect_stdout(sys.stderr):  # what the user's files print must not spoil the JSON
        summary = summarise(checked := preflight(config))
    summary["warnings"] = [scrub(warning) for warning in (*summary["warnings"], *probe_trackers(config))]
    warn(*summary["warnings"])
    if args.draw:
        draw = drawing.svg if args.draw == "svg" else drawing.mermaid
        print(draw(outline.outline(checked.graph, checked.config)))
    else:
        print(json.dumps(summary, indent=2) if args.json else describe(summary))


def _run(args: argparse.Namespace) -> None:
    from chatflow.cli.api import run

    run(args.config, overrides=args.overrides, local=args.local, allow_changes=args.allow_changes)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="chatflow",
        description="RLHF on Ray. Exit status: 0 done, 2 refused before any work, 1 failed while running.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"chatflow {own_version()}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(
        name: str, action: Callable[[argparse.Namespace], None], text: str, *, config: bool = True, local: bool = False
    ) -> argparse.ArgumentParser:
        """Adds a command. With `config` it takes a config and overrides, and with `local` the flag `--local`."""
        sub = commands.add_parser(name, help=text, description=text, allow_abbrev=False)
        sub.set_defaults(action=action, usage_error=sub.error)
        if config:
            sub.add_argument("config", metavar="CONFIG", help="a YAML file")
            sub.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="such as steps=10")
        if local:
            sub.add_argument("--local", action="store_true", help="run in this process, without Ray")
        return sub

    sub = command("init", _init, "write a shipped recipe to DIR/config.yaml, with its files", config=False)
    sub.add_argument("recipe", metavar="RECIPE", help=", ".join(recipe_names()))
    sub.add_argument("dir", metavar="DIR", type=Path, help="the project's folder, which is made if it is missing")

    sub = command("check", _check, "validate a config without Ray or weights, and show what it would run")
    form = sub.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print JSON")
    form.add_argument("--draw", choices=("mermaid", "svg"), help="print a drawing of the flow and its placement")

    sub = command("run", _run, "train, or resume", local=True)
    sub.add_argument("--allow-changes", action="store_true", help="resume although the training's settings differ")

    sub = command("eval", evaluate.execute, "evaluate on the held-out sets, and train nothing", local=True)
    evaluate.add_arguments(sub)

    sub = command("verify", verify.execute, "compare two short steps with a plain reference, node by node", local=True)
    verify.add_arguments(sub)

    sub = command("export", checkpoints.export, "write the trained models of any checkpoint", config=False)
    checkpoints.add_export_arguments(sub)

    sub = command("fork", checkpoints.fork, "start a new run from a checkpoint, with changes", config=False, local=True)
    checkpoints.add_fork_arguments(sub)

    sub = command("report", report.execute, "write one HTML page of a run, or of several", config=False)
    report.add_arguments(sub)

    sub = command("plan", plan.execute, "search for the fastest placement, or predict a config's step time")
    plan.add_arguments(sub)

    sub = command("replay", replay.execute, "run one recorded call again, alone and in this process", config=False)
    replay.add_arguments(sub)

    sub = command("kuberay", deploy.kuberay, "print a RayJob that runs the config on Kubernetes")
    deploy.add_kuberay_arguments(sub)

    sub = command("slurm", deploy.slurm, "print an sbatch script that runs the config")
    deploy.add_slurm_arguments(sub)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    with lossy_streams() as output:
        try:
            with scrubbing():
                args = _parse(argv)
                args.action(args)
            output.flush()
            # A run's result is its folder. Any other command's is its output, unless the reader wanted no more of it.
            trains = args.action in (_run, checkpoints.fork)
            if output.error and not isinstance(output.error, BrokenPipeError) and not trains:
                raise RunFailed(f"cannot write the output: {output.error.strerror}")
        except Stopped as stop:
            print(as_text(str(stop)), file=sys.stderr)
            return 1
        except ChatflowError as error:
            print(f"error: {as_text(str(error))}", file=sys.stderr)
            return 2 if isinstance(error, Refused) else 1
        except KeyboardInterrupt:
            print("Interrupted.", file=sys.stderr)
            return 1
    return 0


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")  # a prompt may have letters that the terminal lacks
    remember(secrets_in(" ".join(sys.argv[1:] if argv is None else argv)))  # as in the URI of a run
    args, rest = build_parser().parse_known_args(argv)
    # argparse takes no more positional arguments once it has seen a flag.
    takes_overrides = hasattr(args, "overrides")
    if rest and (not takes_overrides or any(word.startswith("-") for word in rest)):
        advice = ". A key of the config is set without dashes, as in steps=10" if takes_overrides else ""
        args.usage_error(scrub(f"unrecognized arguments: {' '.join(rest)}{advice}"))
    args.overrides = [*getattr(args, "overrides", ()), *rest]
    return args
