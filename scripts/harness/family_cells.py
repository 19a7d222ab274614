"""Runs the tiny model of each family in a layout, and compares its samples and its update with plain transformers'."""

import pickle
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence

from chatflow import losses
from chatflow.compiler.preflight import preflight
from chatflow.config.load import load_config
from chatflow.data.batch import ids_of
from chatflow.models.quiet import quietly
from chatflow.parallel.rendezvous import local_mesh
from chatflow.records.errors import Refused
from chatflow.rollout.builtin.sampling import sample_tokens
from chatflow.rollout.engine import SamplingEngine
from scripts.harness.driven_roles import DrivenRole
from scripts.harness.families import load_plain
from scripts.harness.ranks import RankFailed, run_ranks
from scripts.harness.runs import weights, write_rows

LAYOUTS = {"tuned path": {}, "tp": {"tp": 2}, "pp": {"pp": 2}, "cp": {"cp": 2}, "ep": {"ep": 2}}
TOLERANCE = 1e-4
SAMPLES = 3  # of each of a step's 5 prompts
SGD = {"name": "sgd", "lr": 1.0, "max_grad_norm": None}


@dataclass(frozen=True)
class Cell:
    """What became of one family in one layout. Just one field is set."""

    error: float | None = None
    """The distance of the exported weights from plain transformers', as a share of the update."""
    refusal: str | None = None
    fault: str | None = None


@dataclass(frozen=True)
class Reference:
    """What plain transformers makes of the step."""

    samples: dict  # each row's tokens, and the log-probs of the sampled ones
    before: dict
    after: dict


class PlainEngine(SamplingEngine):
    """Runs transformers on each whole row for every token. Only the seeded draw from the logits is chatflow's."""

    def __init__(self, model):
        self.model, self.name, self.context = model, model.name_or_path, None

    @torch.no_grad()
    def decode(self, rows, go_on):
        if rows := [row for row in rows if not row.finished]:
            sequences = [torch.from_numpy(row.whole()) for row in rows]
            logits = _logits(self.model, sequences)[range(len(rows)), [len(each) - 1 for each in sequences]]
            for row, token, logprob in zip(rows, *sample_tokens(logits, rows, rows[0].params), strict=True):
                row.add(int(token), float(logprob))


def _logits(model, sequences):
    """Padding on the right changes no earlier position of a causal model."""
    return model(input_ids=pad_sequence(sequences, batch_first=True).long(), use_cache=False).logits


def _advantage(tokens):
    return float(tokens.sum() % 5 - 2)


def _sample(driven):
    seqs = driven.call(1, "generate", driven.prompts(1), SAMPLES)
    rows = zip(ids_of(seqs), seqs["tokens"], seqs.logprobs, strict=True)
    return seqs, {row: (torch.tensor(tokens), logprobs) for row, tokens, logprobs in rows}


def plain_step(path):
    """One step of the policy gradient, by autograd on one padded batch."""
    with quietly():
        model = load_plain(path)
        driven = DrivenRole(local_mesh(torch.device("cpu")), "policy", path)
        driven.role.generator.engine = PlainEngine(model)
        _, samples = _sample(driven)
        logits = _logits(model, [tokens for tokens, _ in samples.values()])
    terms = []
    for row, (tokens, sampled) in zip(
        logits / driven.role.run_config.sampling.temperature, samples.values(), strict=True
    ):
        logprobs = row[: len(tokens) - 1].log_softmax(-1).gather(1, tokens[1:, None].long())[:, 0]
        terms.append(-_advantage(tokens) * logprobs[-len(sampled) :])
    torch.cat(terms).mean().backward()
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    torch.optim.SGD(model.parameters(), SGD["lr"]).step()
    return Reference(samples, before, model.state_dict())


def run_layout(layout, paths, references, folder, device="cpu"):
    """Each family's cell. One start of the ranks serves them all, unless one of them crashes it."""
    degrees, folder = LAYOUTS[layout], Path(folder, layout)
    folder.mkdir(parents=True)
    size = max(degrees.values(), default=1)
    cells = {name: Cell(refusal=why) for name in paths if (why := _refusal(paths[name], degrees, size, folder))}
    while waiting := {name: path for name, path in paths.items() if name not in cells}:
        crash = None
        try:
            seconds = 120 + 30 * len(waiting)
            run_ranks(_steps, size, waiting, degrees, folder, timeout=seconds, device=device, **degrees)
        except RankFailed as failure:
            crash = Cell(fault=str(failure))
        for name, path in waiting.items():
            files = [folder / f"{name}-{rank}.pickle" for rank in range(size)]
            if not all(map(Path.exists, files)):
                cells[name] = crash
                break
            results = [pickle.loads(file.read_bytes()) for file in files]
            cells[name] = _compared(results, folder / name, path, references[name])
    return {name: cells[name] for name in paths}


def _refusal(path, degrees, size, folder):
    """What `chatflow check` says against the layout."""
    rows = write_rows(folder / "rows.jsonl", [{"text": "one two"}] * 2)
    config = {
        "compute_flow": "sft",
        "steps": 1,
        "output_dir": str(folder / "run"),
        "data": {"train": rows, "prompts_per_step": 2},
        "pools": {"main": {"devices": size}},
        "models": {"actor": {"role": "policy", "path": path, "optimizer": SGD, "parallel": degrees}},
    }
    try:
        preflight(load_config(config))
    except Refused as refusal:
        return str(refusal).replace(path, "MODEL")
    return None


def _steps(mesh, paths, degrees, folder):
    for name, path in paths.items():
        try:
            driven = DrivenRole(mesh, "policy", path, optimizer=SGD, parallel=degrees)
        except Refused as refusal:  # by the check at start-up
            result = str(refusal).replace(path, "MODEL")
        else:
            seqs, samples = _sample(driven)
            old, advantages = driven.call(1, "logprobs", seqs), list(map(_advantage, seqs["tokens"]))
            driven.call(1, "train", losses.clip, seqs, rows=ids_of(seqs), advantages=advantages, old=old)
            driven.call(1, "export", None if mesh.rank else folder / name)
            result = samples, dict(zip(ids_of(seqs), old, strict=True)), driven.role.model.network.packed
        (folder / f"{name}-{mesh.rank}.pickle").write_bytes(pickle.dumps(result))
        if mesh.size > 1:
            torch.distributed.barrier()  # so that a crash belongs to the first family without results


def _compared(results, export, source, reference):
    if isinstance(results[0], str):
        return Cell(refusal=results[0])
    if {row for samples, _, _ in results for row in samples} != reference.samples.keys():
        return Cell(fault="rows are missing")
    for samples, scores, packed in results:
        if not packed:
            return Cell(fault="it takes the padded path")
        for row, (tokens, sampled) in samples.items():
            expected, logprobs = reference.samples[row]
            if tokens.tolist() != expected.tolist():
                return Cell(fault=f"row {row} is {tokens.tolist()}, and should be {expected.tolist()}")
            if not (gap := float((torch.stack([sampled, scores[row]]) - logprobs).abs().max())) <= TOLERANCE:
                return Cell(fault=f"the log-probs of row {row} are off by {gap:.2g}")
    if odd := weights(export).keys() ^ weights(source).keys():
        return Cell(fault=f"only one of the source and the export has {min(odd)}")
    with quietly():
        error = _distance(load_plain(export).state_dict(), reference.after) / _distance(
            reference.before, reference.after
        )
    return Cell(error) if error <= TOLERANCE else Cell(fault=f"the weights are off by {error:.2g} of the update")


def _distance(first, second):
    return float(torch.cat([(first[name] - second[name]).flatten() for name in second]).norm())
