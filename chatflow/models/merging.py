"""Merges a PEFT adapter into its base, in a temporary folder that the ranks of a node share."""

import fcntl
import hashlib
import itertools
import math
import os
import shutil
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from chatflow.flow.call import show_progress
from chatflow.models.adapted import adapted_model, attach, base_config, stays_attached, unmergeable
from chatflow.models.quantization import dequantizing
from chatflow.models.quiet import quietly
from chatflow.models.source import Source
from chatflow.models.weight_files import copy_processor, write_weights
from chatflow.records.errors import Refused
from chatflow.storage.adapter_folder import AdapterFolder, find_adapter, model_file
from chatflow.storage.hub import fetch_weights
from chatflow.storage.model_layout import ADAPTER_CONFIG

_POLL_SECONDS = 0.05
_MOST_CHANGE = 1e-2  # of the logits by a merge, relative to their size. Rounding gives about 1e-6


@contextmanager
def plain_folder(path: str) -> Iterator[str]:
    """A path from which transformers or vLLM load the model at `path`, without an adapter.

    That is `path` itself, unless it holds an adapter. The first process of a node to ask then writes the merged
    model, and the last one to leave removes it. Weights that were mapped from its files stay valid after that.
    """
    adapter = find_adapter(path)
    fetch_weights(adapter.base if adapter else path)
    if adapter is None or stays_attached(adapter):
        yield path
        return
    root = _shared_root()
    folder = root / _folder_name(adapter)
    with open(root / "readers.lock", "a") as readers:
        _wait_for(readers, fcntl.LOCK_SH)
        try:
            if not folder.exists():
                with open(root / "writer.lock", "a") as writer:  # one merge at a time also bounds the node's memory
                    _wait_for(writer, fcntl.LOCK_EX)
                    if not folder.exists():
                        _write_in_place(adapter, folder)
            yield str(folder)
        finally:
            fcntl.flock(readers, fcntl.LOCK_UN)
            if _try_lock(readers, fcntl.LOCK_EX):
                for each in filter(Path.is_dir, root.iterdir()):  # also what a killed process left
                    shutil.rmtree(each, ignore_errors=True)


def write_merged(adapter: AdapterFolder, folder: Path) -> None:
    """Writes the adapted model in its base's class, as plain weights. Those that neither of them has are left out."""
    with quietly(), torch.no_grad(), torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # peft's, about tied weights, which are seen to here
        torch.default_generator.manual_seed(0)  # every node merges alike, whatever an adapter's start draws
        model = _merged(_base_model(adapter), adapter)
        source = Source.of(model)
        unique = {id(tensor): (name, tensor) for name, tensor in reversed(model.state_dict(keep_vars=True).items())}
        state = {name: tensor.detach() for name, tensor in unique.values() if _is_given(name, tensor, adapter)}
        # Not save_pretrained, which writes nothing on any rank but the first.
        in_order = ((name, state[name]) for name in reversed(state))
        stored = itertools.chain(source.as_stored(model, in_order), source.untrained())
        write_weights(folder, ((name, _unshared(tensor)) for name, tensor in stored))
        model.config.architectures = [type(model).__name__]
        source.config(model.config).save_pretrained(folder)
    own = model_file(adapter.path, "generation_config.json")
    if defaults := own or model_file(adapter.base, "generation_config.json", adapter.revision):
        shutil.copyfile(defaults, folder / "generation_config.json")
    if source.has_towers:
        copy_processor(adapter.path, folder)


def _base_model(adapter: AdapterFolder) -> Any:
    """The base in float32, with the adapter's vocabulary. NaN marks the weights that its files do not give."""
    adapted = adapted_model(adapter)
    with ExitStack() as stack:
        source = adapter.base
        if Path(source, ADAPTER_CONFIG).exists():  # transformers would attach an adapter that it sees there
            source = stack.enter_context(tempfile.TemporaryDirectory())
            for file in Path(adapter.base).absolute().iterdir():
                if file.name != ADAPTER_CONFIG:
                    Path(source, file.name).symlink_to(file)
        try:
            model, report = adapted.model_class.from_pretrained(
                source,
                config=dequantizing(adapted.base_config),
                revision=adapter.revision,
                dtype=torch.float32,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
        except (OSError, ValueError, ImportError) as error:
            cause = str(error).splitlines()[0]
            raise Refused(f"{adapter.path}: cannot load the adapter's base model, {adapter.base}: {cause}") from error
        Source(model, source, base_config(adapter), as_loaded=False).note_on(model)
    absent = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    for name, parameter in model.float().named_parameters():
        if name in absent:
            parameter.fill_(math.nan)
    rows, wanted = (config.get_text_config().vocab_size for config in (model.config, adapted.config))
    if rows != wanted:
        model.resize_token_embeddings(wanted, mean_resizing=False)
        for table in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
            table.weight[rows:] = math.nan
    return model.eval()


def _merged(model: Any, adapter: AdapterFolder) -> Any:
    from peft.tuners.tuners_utils import BaseTunerLayer

    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    tied = head is not None and head.weight is embedding.weight
    wrapped = attach(model, adapter).eval()
    expected = _logits(model)
    if tied:  # an adapter of one of the two does not adapt the other
        head.weight = nn.Parameter(head.weight.clone())
    try:
        for layer in [module for module in model.modules() if isinstance(module, BaseTunerLayer)]:
            layer.merge()
            show_progress()
        model = wrapped.merge_and_unload()
    except (NotImplementedError, RuntimeError, ValueError) as error:
        raise unmergeable(adapter, f'peft says "{error}"') from None
    if tied:
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        if tied := torch.equal(head.weight, embedding.weight):
            head.weight = embedding.weight
        else:
            model.all_tied_weights_keys = {}
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = tied
    if expected is not None and (_logits(model) - expected).norm() > _MOST_CHANGE * expected.norm():
        raise unmergeable(adapter, "the model gives other logits once peft has merged it")
    return model


def _logits(model: Any) -> Any:
    """The model's output for a few tokens, or None if it cannot give one here, as with kernels for GPUs alone."""
    tokens = torch.arange(8)[None] + len(model.get_input_embeddings().weight) // 4
    try:
        return model(input_ids=tokens).logits
    except Exception:  # the model's own code
        return None


def _is_given(name: str, tensor: Tensor, adapter: AdapterFolder) -> bool:
    """Whether the base or the adapter has this weight. One that they have only in part is refused."""
    unknown = tensor.isnan()
    if unknown.any() and not unknown.all():
        raise Refused(
            f"{adapter.path}: neither the adapter nor its base model, {adapter.base}, has all of {name}; "
            "save the adapter again with save_embedding_layers=True"
        )
    return not unknown.any()


def _unshared(tensor: Tensor) -> Tensor:
    """A tensor that shares its memory with no other, as safetensors needs. It shows progress."""
    show_progress()
    alone = tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes
    return tensor if alone else tensor.clone(memory_format=torch.contiguous_format)


def _write_in_place(adapter: AdapterFolder, folder: Path) -> None:
    try:
        with tempfile.TemporaryDirectory(dir=folder.parent) as partial:
            write_merged(adapter, Path(partial, "model"))
            Path(partial, "model").rename(folder)
    except (OSError, SafetensorError) as error:
        raise Refused(
            f"{adapter.path}: cannot write the merged model under {folder.parent}: {error}; "
            "set TMPDIR to a folder with room for 4 bytes a weight"
        ) from None


def _shared_root() -> Path:
    root = Path(tempfile.gettempdir(), f"chatflow-merged-{os.getuid()}")
    root.mkdir(mode=0o700, exist_ok=True)
    if root.lstat().st_uid != os.getuid():
        raise Refused(f"{root} belongs to another user; set TMPDIR to a folder of your own")
    return root


def _folder_name(adapter: AdapterFolder) -> str:
    """A name that changes with any file of the adapter or of its base."""
    folders = Path(adapter.weights_file()).parent, Path(adapter.base)
    files = sorted(file.absolute() for folder in folders if folder.is_dir() for file in folder.iterdir())
    stamps = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.is_file()]
    return hashlib.sha256(repr((adapter.base, stamps)).encode()).hexdigest()[:16]


def _wait_for(file: IO[str], kind: int) -> None:
    while not _try_lock(file, kind):
        show_progress()  # the process that holds the lock is watched for a hang itself
        time.sleep(_POLL_SECONDS)


def _try_lock(file: IO[str], kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
