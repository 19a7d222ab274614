"""The training or held-out rows that a run uses, once over-long prompts are dealt with."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from chatflow.compiler.flows import calls
from chatflow.config.schema import Config
from chatflow.data.batch import Batch, from_records
from chatflow.data.dataset import Dataset
from chatflow.flow.graph import BATCH, Graph, MethodKind
from chatflow.records.errors import Refused
from chatflow.tokenization.lengths import PromptLengths, measure_prompts
from chatflow.tokenization.tokenizer import Tokenizer


@dataclass(frozen=True)
class DataSplit:
    """The training or the held-out rows, less those that are dropped for their length."""

    dataset: Dataset
    dropped: frozenset[int]
    notes: list[str]
    lengths: PromptLengths | None  # None where no built-in model reads the data's own prompts
    first_prompt: str | None  # as the model sees it

    def batch(self, picks: Iterable[tuple[int, int]], first_group: int = 0) -> Batch:
        """The rows at (epoch, index), each a group of its own."""
        epochs, indices = zip(*picks, strict=True)
        rows = zip(self.dataset.rows(indices), epochs, indices, strict=True)
        records = [row | {"prompt_index": index, "_epoch": epoch} for row, epoch, index in rows]
        return from_records([(first_group + slot,) for slot in range(len(records))], records)

    def kept(self) -> Iterable[int]:
        return (index for index in range(len(self.dataset)) if index not in self.dropped)


def measure_split(dataset: Dataset, config: Config, graph: Graph, tokenizers: Mapping[str, Tokenizer]) -> DataSplit:
    data, notes = config.data, list(dataset.notes)
    too_long: dict[int, int] = {}
    measured: dict[Tokenizer, PromptLengths] = {}
    for node in calls(graph, MethodKind.GENERATE, MethodKind.ENCODE):
        if node.model not in tokenizers or node.inputs[:1] != [BATCH] or "prompt" in node.kwargs:
            continue
        if encodes := node.method_kind is MethodKind.ENCODE:
            dataset.require(node.args[1:] or ("completion",))
        if (tokenizer := tokenizers[str(node.model)]) not in measured:
            measured[tokenizer] = measure_prompts(tokenizer, dataset, data.max_prompt_tokens, encodes)
            too_long |= measured[tokenizer].too_long

    if too_long:
        first = min(too_long)
        count = f"{len(too_long):,} of {len(dataset):,} prompts are over {data.max_prompt_tokens} tokens"
        if data.long_prompts == "error" or (data.long_prompts == "drop" and len(too_long) == len(dataset)):
            raise Refused(
                f"{dataset.where(first)}: this prompt has {too_long[first]} tokens; {count}. Set "
                "data.long_prompts to drop or truncate, or raise data.max_prompt_tokens."
            )
        done = "dropped" if data.long_prompts == "drop" else "truncated"
        notes.append(f"{count} and are {done}, the first at {dataset.where(first)}")
    dropped = frozenset(too_long if data.long_prompts == "drop" else ())
    if not measured:
        return DataSplit(dataset, dropped, notes, None, None)
    tokenizer, lengths = next(iter(measured.items()))
    prompt = dataset.rows([next(index for index in range(len(dataset)) if index not in dropped)])[0]["prompt"]
    shown = tokenizer.decode(tokenizer.encode_prompt(prompt, data.max_prompt_tokens), special=True) if prompt else ""
    return DataSplit(dataset, dropped, notes, lengths, shown)
