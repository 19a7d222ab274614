"""`chatflow check`: what a run would do."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from chatflow.cli.examples import describe_examples, first_examples, first_prompt
from chatflow.compiler.execution_graph import ExecutionGraph
from chatflow.compiler.flows import calls, training_samplers
from chatflow.compiler.preflight import JobSpec
from chatflow.compiler.splits import DataSplit
from chatflow.compiler.unread_columns import unread_columns
from chatflow.config.degrees import DEGREES
from chatflow.config.redaction import redacted
from chatflow.config.schema import Config
from chatflow.flow.graph import MethodKind
from chatflow.planner.disk_space import disk_estimate, disk_warning, free_bytes
from chatflow.planner.display import device_range, disk_size, gigabytes
from chatflow.planner.estimator import Load
from chatflow.planner.from_job import memory_estimate
from chatflow.records.groups import GroupId
from chatflow.records.text import as_text
from chatflow.schedule.placement import Device, pool_of, settings_of
from chatflow.storage.folder import Folder


def summarise(job: JobSpec) -> dict[str, Any]:
    """The object that `--json` prints, and that `describe` puts into words."""
    config, graph = job.config, job.graph
    folder = Folder(config.output_dir)
    execution = ExecutionGraph(job, config, folder)
    worker_groups, disk = execution.worker_groups, disk_estimate(job, execution)
    functions = [GroupId(name) for name in job.roles if not config.models[name].path]
    prompts, rows = config.data.prompts_per_step, len(job.train.dataset) - len(job.train.dropped)
    estimate = memory_estimate(job)
    cluster = estimate.cluster
    return {
        "levels": graph.levels,
        "placement": {str(group_id): _placement(config, group_id) for group_id in [*worker_groups, *functions]},
        "functions": {
            name: [entry.function for entry in model.functions]
            for name, model in redacted(config).models.items()
            if model.functions and name in job.roles
        },
        "batch": {
            "prompts_per_step": prompts,
            "samples_per_step": sum(prompts * node.samples for node in training_samplers(graph)),
            "updates_per_step": {
                node.name: node.mini_batches * node.kwargs.get("epochs", 1) for node in calls(graph, MethodKind.TRAIN)
            },
            "epochs": config.steps * prompts / rows,
        },
        "data": {name: _split(job, split) for name, split in (("train", job.train), ("eval", job.eval)) if split},
        "held_out_prompts": {each.name: len(each.rows) for each in execution.evaluation.sets},
        "memory": memory_rows(estimate.loads, estimate.devices),
        "budgets": {"gpu_bytes": round(cluster.memory) if cluster.on_gpu else None, "models": estimate.budgets},
        "disk": {
            **{f"{part}_bytes": size for part, size in asdict(disk).items()},
            "total_bytes": disk.total,
            "free_bytes": free_bytes(folder),
        },
        "warnings": [*job.warnings, *filter(None, [estimate.warning, disk_warning(disk, folder)])],
    }


def memory_rows(loads: Sequence[Load], devices: Sequence[Device]) -> list[dict[str, Any]]:
    return [
        {
            "devices": device_range(devices, load.start, load.stop),
            "peak_bytes": round(load.peak),
            "models": {str(group_id): round(size) for group_id, size in load.worker_groups.items()},
        }
        for load in loads
    ]


def describe_memory(rows: Sequence[dict[str, Any]]) -> list[str]:
    lines = []
    for row in rows:
        models = ", ".join(f"{group_id} {gigabytes(size)}" for group_id, size in row["models"].items())
        lines.append(f"  {row['devices']}: {gigabytes(row['peak_bytes'])} (at their own peaks: {models})")
    return lines


def describe_layout(layout: Mapping[str, Any]) -> list[str]:
    """The parallel degrees and the ZeRO stage that are in use, as in `["tp 2", "zero 1"]`."""
    parts = [f"{key} {layout[key]}" for key in DEGREES if layout[key] > 1]
    if layout["zero"]:
        parts.append(f"zero {layout['zero']}")
    return parts


def _describe_disk(disk: dict[str, Any]) -> list[str]:
    free = "" if disk["free_bytes"] is None else f", with {disk_size(disk['free_bytes'])} free"
    notes = {
        "checkpoints": " (those kept, and the one being written)",
        "exports": "",
        "samples": " (if every completion runs to its limit)",
        "logs": "",
    }
    return [
        f"Disk, estimated: {disk_size(disk['total_bytes'])}{free}",
        *(f"  {part}: {disk_size(disk[f'{part}_bytes'])}{note}" for part, note in notes.items()),
    ]


def _placement(config: Config, group_id: GroupId) -> dict[str, Any]:
    """Without pools in the config, the devices are not known before the run."""
    settings = settings_of(config, group_id)
    pool, layout = pool_of(settings), settings.parallel
    size = config.pools[pool].devices if pool in config.pools else None
    start, stop = settings.devices or (0, size)
    devices = list(range(start, stop)) if stop else None
    return {"pool": pool, "devices": devices, "ranks": devices and len(devices), **layout.model_dump()}


def _split(job: JobSpec, split: DataSplit) -> dict[str, Any]:
    lengths = split.lengths
    return {
        "rows": len(split.dataset),
        "dropped": len(split.dropped),
        "prompt_tokens": lengths and {"min": lengths.shortest, "median": lengths.median, "max": lengths.longest},
        "first_prompt": first_prompt(split, job.config.data),
        "first_examples": first_examples(split, job.config.data),
        "unread_columns": unread_columns(job, split.dataset),
    }


def describe(summary: dict[str, Any]) -> str:
    lines = [
        "Levels",
        *(f"  {level}  {', '.join(names)}" for level, names in enumerate(summary["levels"])),
        "Placement",
    ]
    for name, where in summary["placement"].items():
        devices = f"devices {where['devices'][0]} to {where['devices'][-1]}" if where["devices"] else "all devices"
        layout = "".join(f", {part}" for part in describe_layout(where))
        lines.append(f"  {name}: " + (f"pool {where['pool']}, {devices}{layout}" if where["pool"] else "no device"))
    for name, functions in summary["functions"].items():
        lines += [f"Functions of {name}", *(f"  {as_text(function)}" for function in functions)]
    lines += ["Memory of each device, estimated", *describe_memory(summary["memory"])]
    gpu_bytes = summary["budgets"]["gpu_bytes"]
    lines.append(f"Budgets, on GPUs of {gigabytes(gpu_bytes)}" if gpu_bytes else "Budgets, on CPUs")
    for name, budgets in summary["budgets"]["models"].items():
        lines.append(f"  {name}: " + ", ".join(f"{key} {tokens}" for key, tokens in budgets.items()))
    lines += _describe_disk(summary["disk"])
    batch = summary["batch"]
    samples = f", {batch['samples_per_step']} samples" if batch["samples_per_step"] else ""
    lines += ["A step", f"  {batch['prompts_per_step']} prompts{samples}; the run makes {batch['epochs']:.3g} epochs"]
    lines += [f"  {name}: {count} update(s)" for name, count in batch["updates_per_step"].items()]
    lines.append("Data")
    for name, split in summary["data"].items():
        tokens = split["prompt_tokens"]
        sizes = ", prompts of {min} to {max} tokens (median {median:g})".format(**tokens) if tokens else ""
        lines.append(f"  {name}: {split['rows']:,} rows{sizes}")
        if unread := split["unread_columns"]:
            lines.append(f"    columns that nothing reads by name: {as_text(', '.join(unread))}")
    if sets := summary["held_out_prompts"]:
        lines.append("    evaluated: " + ", ".join(f"{prompts:,} prompts of {name}" for name, prompts in sets.items()))
    train = summary["data"]["train"]
    lines += describe_examples(train["first_examples"])
    if (prompt := train["first_prompt"]) is not None and not train["first_examples"]:
        lines += ["The first prompt, as the model sees it", as_text(prompt)]
    return "\n".join(lines)
