"""Writes the sbatch script that runs a config under Slurm: the job's own settings, and then `sbatch.sh`."""

import math
import os
import re
import shlex
import sys
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from chatflow.config.load import load_config, secret_overrides
from chatflow.config.redaction import redacted
from chatflow.config.references import require_values
from chatflow.config.schema import Config
from chatflow.config.secret_rules import MASK
from chatflow.config.secret_text import REFERENCE
from chatflow.deploy.machines import GPUS_PER_NODE, Machine, group_name, job_name, nodes_of, with_devices
from chatflow.deploy.slurm_options import MOST_SAVE_SECONDS, Options
from chatflow.records.errors import Refused
from chatflow.runtime.ray.version import require_ray

_STREAMS = ("dev", "stdin"), ("dev", "fd")
_STEP_SECONDS = 300  # to end the step that is under way
_WRITE_RATE = 500e6  # bytes a second of a checkpoint, assumed


def sbatch_script(config_path: Path, overrides: Sequence[str] = (), **given: Any) -> tuple[str, list[str]]:
    """The script, and warnings. `given` are the fields of `Options`.

    The script names the config and does not hold it, so it holds none of the secrets in that file.
    """
    options, path = Options(**given), Path(os.path.abspath(os.path.expanduser(config_path)))
    require_ray("chatflow slurm")
    config, warnings = _load(path, overrides)
    # Only now, so that a mistyped flag or key is refused without waiting for torch.
    from chatflow.compiler.checks.models import require_weights
    from chatflow.deploy.checks import check_job
    from chatflow.deploy.sizing import Sizing

    config = _with_devices(config, options, warnings)
    on_gpus = config.device == "cuda"
    checked = check_job(config, same_packages=True)
    require_weights(config, checked.model_info)
    sizing, placement = Sizing(checked), checked.placement
    if not placement.pools:
        raise Refused("models: the flow calls no model that has devices, so put `chatflow run` in a plain batch job")
    warnings += [*checked.warnings, *sizing.warnings]

    most = options.devices_per_node or (
        sum(placement.pools.values()) if options.nodes and not on_gpus else GPUS_PER_NODE
    )
    nodes = nodes_of(placement, most, options.nodes)
    sizes = {share: sizing.worker(*share) for share in {share for node in nodes for share in node.items()}}
    machines = [_together([sizes[share] for share in node.items()]) for node in nodes]
    # Every node gets the same, and the first also runs the head.
    head, worker = sizing.head(), Machine(*map(max, zip(*machines, strict=True)))
    if on_gpus and (idle := sum(worker.devices - each.devices for each in machines)):
        warnings.append(f"every node is asked for {worker.devices} GPUs, so {idle} stay idle; size the pools evenly")
    groups = [group_name(config, next(iter(node))) for node in nodes]
    changes = [f"device={config.device}"]
    for pool, group in {pool: group for node, group in zip(nodes, groups, strict=True) for pool in node}.items():
        changes += [f"pools.{pool}.devices={placement.pools[pool]}", f"pools.{pool}.node_group={group}"]

    save_seconds = _save_seconds(options, sizing.checkpoint_bytes(), warnings)
    if config.checkpoint.every is None:
        warnings.append("checkpoint.every: without checkpoints nothing is saved, so the job is not requeued")
    directives = {
        "job-name": options.name or job_name(redacted(config).output_dir),
        "partition": options.partition,
        "account": options.account,
        "time": options.time,
        "nodes": len(nodes),
        "ntasks-per-node": 1,
        "gpus-per-node": worker.devices if on_gpus else None,
        "cpus-per-task": worker.cores + head.cores,
        "mem": f"{worker.memory_gib + head.memory_gib}G",
        "signal": f"B:USR1@{save_seconds}",
        "open-mode": "append",
    }
    offers = [
        f"{group}:{each.cores}:{each.devices}" if on_gpus else f"{group}:{each.devices}:0"
        for group, each in zip(groups, machines, strict=True)
    ]
    lines = [
        "#!/bin/bash",
        *(f"#SBATCH --{key}={value}" for key, value in directives.items() if value is not None),
        "#SBATCH --requeue",
        "",
        "set -eu",
        f"cd {_quoted(os.getcwd())}",
        f"python={_quoted(sys.executable)}",
        "arguments=(",
        *(f"  {_quoted(argument)}" for argument in (str(path), *overrides, *changes)),
        ")",
        f"nodes=({' '.join(offers)})  # what each offers to Ray, as GROUP:CPUS:GPUS",
        f"head_store_gib={head.object_store_gib} worker_store_gib={worker.object_store_gib}",
        f"save_seconds={save_seconds} max_requeues={options.max_requeues if config.checkpoint.every else 0}",
        "",
        files("chatflow.deploy").joinpath("sbatch.sh").read_text(encoding="utf-8"),
    ]
    return "\n".join(lines), warnings


def _load(path: Path, overrides: Sequence[str]) -> tuple[Config, list[str]]:
    if path.exists() and (not path.is_file() or path.is_relative_to("/proc") or path.parts[1:3] in _STREAMS):
        raise Refused(f"{path}: the job reads its config when it starts, so name a file that every node can read")
    config = load_config(path, overrides, needs_secrets=False)
    if keys := secret_overrides(overrides):
        raise Refused(
            f"{keys[0]}: this override holds a secret, which would be readable in the script; "
            "write '${env:NAME}' in its place, and export NAME before sbatch"
        )
    require_values(config, lambda key: MASK in config.written[key].text)
    names = dict.fromkeys(name for each in config.written.values() for name in REFERENCE.findall(each.text))
    return config, [f"the config needs {name}; export it before sbatch" for name in names if name not in os.environ]


def _with_devices(config: Config, options: Options, warnings: list[str]) -> Config:
    """`config` with its devices written in. Where it has no pools, the default pool fills the nodes."""
    least = with_devices(config, options.cpu, 1, warnings)
    fewest = sum(pool.devices for pool in least.pools.values())
    per_node = options.devices_per_node or (GPUS_PER_NODE if least.device == "cuda" and options.nodes else fewest)
    return with_devices(config, options.cpu, (options.nodes or 1) * per_node, [])


def _save_seconds(options: Options, checkpoint_bytes: float, warnings: list[str]) -> int:
    """How long before the time limit the run is told to end its step and save."""
    if options.save_seconds:
        return options.save_seconds
    estimate = min(_STEP_SECONDS + math.ceil(checkpoint_bytes / _WRITE_RATE), MOST_SAVE_SECONDS)
    seconds = min(estimate, math.ceil(options.limit_seconds / 2) or estimate)
    if seconds < estimate:
        warnings.append(f"--time leaves {seconds} s to end a step and save, which may take {estimate} s")
    return seconds


def _together(machines: Sequence[Machine]) -> Machine:
    return Machine(*map(sum, zip(*machines, strict=True)))


def _quoted(text: str) -> str:
    """One word for bash, in ASCII and on one line. So sbatch finds no directive or carriage return in it."""
    if text.isascii() and text.isprintable():
        return shlex.quote(text)
    return "$'" + re.sub(rb"[^ -&(-\[\]-~]", lambda byte: b"\\x%02x" % byte[0][0], os.fsencode(text)).decode() + "'"
