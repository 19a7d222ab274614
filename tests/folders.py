"""Writes run folders by hand, for what a real run would take too long to show."""

import json
import re

from chatflow.cli.main import main
from chatflow.records.events import TaskEvent
from chatflow.report.old_tasks import with_kind
from chatflow.report.stored import read_run
from chatflow.storage.folder import Folder
from scripts.harness.runs import write_rows


def task(step, name, devices, start, end, needs=(), chunk=0):
    return with_kind(TaskEvent(step, name, chunk, tuple(devices.split()), start, end, end - start, tuple(needs)))


def write_run(path, metrics=(), tasks=(), config=None, samples=()):
    (path / "samples").mkdir(parents=True)
    (path / "run.json").write_text('{"format": 1, "finished_step": null}')
    (path / "config.yaml").write_text(json.dumps(config or {}))
    write_rows(path / "metrics.jsonl", [{"step": step, **row} for step, row in enumerate(metrics, 1)])
    write_rows(path / "tasks.jsonl", map(vars, tasks))
    for step, rows in enumerate(samples, 1):
        write_rows(path / f"samples/step-{step:06d}.jsonl", [{"step": step, **row} for row in rows])
    return read_run(Folder(path))


def write_held_out(path, name, step, rewards):
    """`rewards` has each prompt's reward, or the list of its samples' rewards."""
    rows = [
        {"step": step, "prompt_index": index, "sample_index": number, "prompt": prompt}
        | {"completion": f"{path.name} says {reward}", "reward": reward}
        for index, (prompt, own) in enumerate(rewards.items() if isinstance(rewards, dict) else rewards)
        for number, reward in enumerate(own if isinstance(own, list) else [own])
    ]
    (path / "eval" / name).mkdir(parents=True, exist_ok=True)
    write_rows(path / f"eval/{name}/step-{step:06d}.jsonl", rows)


def mark_as_fork(path, parent, step):
    status = json.loads((path / "run.json").read_text())
    (path / "run.json").write_text(json.dumps(status | {"forked_from": {"run": str(parent), "step": step}}))


def report(*runs):
    assert main(["report", *map(str, runs)]) == 0
    return runs[0] / "report.html"


def data_of(html):
    return json.loads(re.search(r'id="data">(.*?)</script>', html)[1])


def agent_rows(prompt_index, sample_index, reward, branches=3):
    """The rows of an agent's episode: a tool call and an answer, another answer, and then sub-agents."""
    asked = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"Halve {prompt_index}."}]
    call = {"type": "function", "function": {"name": "halve", "arguments": {"number": prompt_index}}}
    used = [{"role": "assistant", "content": "", "reasoning_content": "A tool.", "tool_calls": [call]}]
    used.append({"role": "tool", "name": "halve", "content": "<b>half</b>"})
    paths = [(asked, [*used, {"role": "assistant", "content": text}]) for text in ("First.", "Second.")]
    for index in range(2, branches):
        paths.append(([{"role": "user", "content": f"Check {index}."}], [{"role": "assistant", "content": "Fine."}]))
    episode = {"prompt_index": prompt_index, "sample_index": sample_index, "reward": reward, "env_reward": reward}
    return [
        episode | {"branch_index": index, "prompt": prompt, "env_transcript": transcript}
        for index, (prompt, transcript) in enumerate(paths[:branches])
    ]
