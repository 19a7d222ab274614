"""The kernel, the graphs and their self-checks inside the built-in engine. Only the `gpu` tests run the real ones."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from chatflow.models.language import LanguageModel
from chatflow.rollout.builtin import model_runner
from chatflow.rollout.builtin.cuda_graphs import CudaRecorder
from chatflow.rollout.builtin.engine import BuiltinEngine
from chatflow.rollout.engine import Rollout
from scripts.harness.tiny import save_tiny_lm
from tests.kernels.without_gpu import interpreter
from tests.models.architectures import save
from tests.models.reference import CPU
from tests.rollout.sampled import PARAMS, assert_exact_logprobs, counting_tokens, requests, tokens
from tests.rollout.simulated_gpu import READS, FakeCuda, TapeRecorder, plain_kernel, simulate_gpu
from tests.second_device import NAME, second_device_process


def two_turns(model, budget=4096):
    """Rows of which half go on after an observation."""
    engine = BuiltinEngine(model, budget, 16)
    rows = [Rollout(request, PARAMS, engine) for request in requests()]
    for row in rows[::2]:
        row.in_episode = True
    with engine.running():
        while any(row.remaining_tokens for row in rows):
            engine.decode([row for row in rows if not row.finished], None)
        for row in rows[::2]:
            row.in_episode = False
            row.begin_turn([40, 41, 42], 3)
        engine.decode(rows[::2], None)
    return rows


@pytest.mark.parametrize(("name", "budget"), [("llama", 4096), ("llama", 96), ("gemma2", 4096), ("gpt2", 4096)])
def test_graphs_give_the_eager_samples(tmp_path, monkeypatch, caplog, name, budget):
    model = LanguageModel.load(save(tmp_path, name), **CPU)
    expected = [row.tokens for row in two_turns(model)]
    simulate_gpu(monkeypatch)
    rows = two_turns(model, budget)
    assert [row.tokens for row in rows] == expected and not caplog.records
    assert_exact_logprobs(model, rows)


def test_a_hybrid_uses_the_attention_kernel_without_graphs(tmp_path, monkeypatch, caplog):
    model = LanguageModel.load(save(tmp_path, "hybrid"), **CPU)
    simulate_gpu(monkeypatch)
    monkeypatch.setattr(TapeRecorder, "record", lambda *_: pytest.fail("a graph was recorded"))
    rows = two_turns(model)
    assert not caplog.records
    assert_exact_logprobs(model, rows)


def test_python_runs_a_decode_step_only_to_record_and_check_each_size(llama, monkeypatch):
    simulate_gpu(monkeypatch)
    engine = BuiltinEngine(llama, 4096, 512)
    with counting_tokens(llama) as fed:
        assert tokens(engine.sample(requests(), PARAMS)) == tokens(engine.sample(requests(), PARAMS))
    assert fed == [53, 32, 32, 8, 8, 53, 32, 8]


def test_graphs_are_recorded_again_when_the_weights_or_the_cache_have_moved(tmp_path, monkeypatch):
    simulate_gpu(monkeypatch)
    model = LanguageModel.load(save_tiny_lm(tmp_path), **CPU)
    engine = BuiltinEngine(model, 4096, 512)
    rows = [Rollout(request, replace(PARAMS, stop_ids=()), engine) for request in requests(samples=1)]
    for step in range(16):
        with counting_tokens(model) as fed, engine.running():
            engine.decode([row for row in rows[: 2 if step < 4 else 5] if not row.finished], lambda: False)
        assert (8 in fed) == (step in (1, 4, 7))
        if step == 6:
            weight = model.model.model.norm.weight
            weight.data = weight.data.clone()
    assert_exact_logprobs(model, rows)


@pytest.mark.filterwarnings("error::UserWarning")
def test_dropping_one_models_graphs_leaves_those_of_another_in_the_process_intact(llama, monkeypatch, caplog):
    simulate_gpu(monkeypatch, recorder=CudaRecorder)
    cuda, (sliced, other) = FakeCuda(monkeypatch), (BuiltinEngine(llama, 4096, 512) for _ in range(2))
    rows = [Rollout(request, PARAMS, sliced) for request in requests()]
    while unfinished := [row for row in rows if not row.finished]:
        with sliced.running():
            sliced.decode(unfinished, lambda: False)
        other.sample(requests([3], 1), replace(PARAMS, max_new_tokens=2, stop_ids=()))
    assert not caplog.records and not cuda.graphs and cuda.sync_mode == 0
    assert_exact_logprobs(llama, rows)


def test_a_graph_whose_check_ran_out_of_memory_is_checked_again(llama, monkeypatch, caplog):
    errors = [torch.OutOfMemoryError()]

    class FullOnce(Frozen):
        def record(self, work, is_new):
            if errors:
                raise errors.pop()
            return super().record(work, is_new)

    expected = tokens(BuiltinEngine(llama, 4096, 512).sample(requests(samples=1), PARAMS))
    simulate_gpu(monkeypatch, recorder=FullOnce)
    engine = BuiltinEngine(llama, 4096, 512)
    with pytest.raises(torch.OutOfMemoryError):
        engine.sample(requests(samples=1), PARAMS)
    assert tokens(engine.sample(requests(samples=1), PARAMS)) == expected and "differs" in caplog.text


def ignores_the_scale(tables, query, keys, values, options):
    return plain_kernel(tables, query, keys, values, replace(options, scale=0.9 * options.scale))


def fails_to_compile(*_):
    raise RuntimeError("no C compiler")


class Frozen(TapeRecorder):
    def record(self, work, is_new):
        return lambda: None, work()


def waits_for_the_device(tables, *arguments):
    return plain_kernel(tables._replace(longest_query=int(tables.lengths.max())), *arguments)


@pytest.mark.parametrize(
    ("fault", "warning"),
    [
        ({"kernel": ignores_the_scale}, "kernel for paged attention is not used .* differs"),
        ({"kernel": fails_to_compile}, "kernel for paged attention is not used .* no C compiler"),
        ({"recorder": Frozen}, "graph of a decode step is not used .* differs"),
        ({"kernel": waits_for_the_device}, "graph of a decode step is not used .* synchronizing"),
    ],
)
def test_a_faulty_kernel_or_graph_gets_one_warning_and_changes_no_sample(llama, monkeypatch, caplog, fault, warning):
    expected = tokens(BuiltinEngine(llama, 4096, 512).sample(requests(), PARAMS))
    simulate_gpu(monkeypatch, **fault)
    engine = BuiltinEngine(llama, 4096, 512)
    assert [tokens(engine.sample(requests(), PARAMS)) for _ in range(2)] == [expected] * 2
    (record,) = caplog.records
    assert re.search(warning, record.getMessage())


def with_tritons_kernel(path):
    model, verdicts, is_right = LanguageModel.load(path, **CPU), set(), model_runner.kernel_is_right
    with pytest.MonkeyPatch.context() as patch:
        simulate_gpu(patch, kernel=None)
        patch.setattr(model_runner, "kernel_is_right", lambda *layer: verdicts.add(is_right(*layer)) or True)
        engine = BuiltinEngine(model, 4096, 16)
        engine.decoder.runner.disable_graphs()  # a tape cannot see what the interpreter does
        completions = engine.sample(requests([20, 3], 2), replace(PARAMS, max_new_tokens=4))
    return verdicts, completions


@pytest.mark.needs("triton")
def test_tritons_kernel_passes_its_self_check_and_gives_the_eager_samples_in_the_interpreter(llama):
    expected = BuiltinEngine(llama, 4096, 16).sample(requests([20, 3], 2), replace(PARAMS, max_new_tokens=4))
    with interpreter() as call:
        verdicts, completions = call(with_tritons_kernel, llama.model.name_or_path)
    assert verdicts == {True} and tokens(completions) == tokens(expected)
    for ours, theirs in zip(completions, expected, strict=True):
        np.testing.assert_allclose(ours.logprobs, theirs.logprobs, atol=1e-5)


class Waits(TorchDispatchMode):
    """Counts what makes the host wait for a device: reading from it, and blocking copies to it."""

    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        output = operation(*args, **kwargs or {})
        sources = [each for each in args if isinstance(each, torch.Tensor)][-1:]
        if operation.overloadpacket.__name__ in READS:
            self.count += not sources[0].is_cpu
        elif operation.overloadpacket.__name__ in ("to", "_to_copy", "copy_") and sources[0].is_cpu != output.is_cpu:
            self.count += output.is_cpu or not any(each is True for each in (*args, *(kwargs or {}).values()))
        return output


def waits_and_steps(path):
    model = LanguageModel.load(path, device=torch.device(NAME), dtype=torch.float32)
    engine, settings = BuiltinEngine(model, 4096, 512), (replace(PARAMS, top_p=0.9), replace(PARAMS, top_k=5))
    rows = [Rollout(request, settings[index % 2], engine) for index, request in enumerate(requests())]
    with engine.running(), Waits() as waits:
        engine.decode(rows, None)
    return waits.count, max(len(row.tokens) for row in rows)


def test_the_host_waits_for_a_simulated_device_once_in_a_step(llama):
    with second_device_process() as process:
        waits, steps = process.submit(waits_and_steps, llama.model.name_or_path).result()
    assert waits == steps


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "qwen2", "gemma2", "gpt2"])
def test_a_gpu_uses_the_kernel_and_graphs_and_gives_exact_logprobs(tmp_path, caplog, name):
    model = LanguageModel.load(save(tmp_path, name), device=torch.device("cuda"), dtype=torch.float32)
    assert_exact_logprobs(model, two_turns(model))
    assert not caplog.records


@pytest.mark.gpu
def test_a_graphed_step_waits_for_the_gpu_once(tmp_path):
    model = LanguageModel.load(save_tiny_lm(tmp_path), device=torch.device("cuda"), dtype=torch.bfloat16)
    engine = BuiltinEngine(model, 4096, 512)
    rows = [Rollout(request, replace(PARAMS, stop_ids=(), top_p=0.9), engine) for request in requests()]
    with engine.running():
        for _ in range(3):
            engine.decode(rows, lambda: False)
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with counting_tokens(model) as fed, pytest.warns(UserWarning, match="synchronizing") as waits:
                engine.decode(rows, lambda: False)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert len(waits) == 1 and not fed
