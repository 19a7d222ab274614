"""A stand-in for the parts of vLLM that chatflow's child process uses. A test installs it as the module `vllm`.

It has no model. A token follows from the request's seed, and its log-prob from the weights that were loaded. Like
vLLM, it runs a step ahead of its output, takes few requests at once, and refuses to reset a cache that is in use.
A tensor rank copies its share of each matrix, and sleep at level 2 loses the weights. The experts that it
chooses at a position are the position's token and index, modulo 256, and only a tensor group's first rank records them.

With a tower, a log-prob is lowered by the mean square of each of its request's images, times the position of that
image's last token. As in vLLM, a reload drops the features of images, and a request then fails unless the scheduler
has been told.
"""

import math
import os
import random
import sys
from collections import deque, namedtuple
from types import SimpleNamespace

import numpy as np

SLOTS = 8


class SamplingParams(SimpleNamespace):
    pass


class LogitsProcessor:
    def register_forward_hook(self, hook):
        pass


class MultiModalKwargsItems(dict):
    @staticmethod
    def from_hf_inputs(inputs, fields):
        assert len(inputs["pixel_values"]) == sum(inputs.get("num_patches", [len(inputs["pixel_values"])]))
        return {"image": [inputs]}


def mm_input(prompt_token_ids, mm_kwargs, mm_hashes, mm_placeholders):
    images = zip(mm_kwargs["image"], mm_hashes["image"], mm_placeholders["image"], strict=True)
    return {"prompt_token_ids": prompt_token_ids, "images": list(images)}


class Engine:
    def __init__(self, dtype, limits):
        info = SimpleNamespace(allowed_mm_limits={"image": 999} | limits)
        processor = SimpleNamespace(info=info, _get_mm_fields_config=lambda inputs, kwargs: {})
        self.renderer = SimpleNamespace(get_mm_processor=lambda: processor)
        self.features, self.scheduled_images = {}, set()
        self.model_config = SimpleNamespace(quantization=None, dtype=dtype)
        self.engine_core = SimpleNamespace(engine_core=self)
        self.requests, self.batch_queue, self.logprob, self.asleep = {}, deque(), -1.0, False
        self.output_processor = SimpleNamespace(request_states=self.requests, external_req_ids={})

    def add_request(self, request_id, prompt, params, priority):
        self.requests[request_id] = SimpleNamespace(
            params=params, priority=priority, random=random.Random(params.seed), count=0, unreported=[]
        )
        routed = getattr(params, "routed_experts_prompt_start", 0)
        vars(self.requests[request_id]).update(
            tokens=prompt["prompt_token_ids"], routed=routed, routed_experts_chunks=[]
        )
        self.output_processor.external_req_ids[request_id] = [request_id]
        self.requests[request_id].seen = sum(self._encode(*image) for image in prompt.get("images", ()))

    def _encode(self, item, digest, place):
        if digest not in self.scheduled_images:
            self.scheduled_images.add(digest)
            self.features[digest] = float(item["pixel_values"].square().mean())
        return self.features[digest] * (place.offset + place.length - 1)

    def reset_encoder_cache(self):
        self.features, self.scheduled_images = {}, set()

    def abort_request(self, request_ids):
        for request_id in request_ids:
            self.requests.pop(request_id, None)

    def has_unfinished_requests(self):
        return bool(self.requests)

    def is_sleeping(self):
        return self.asleep

    def is_idle(self):
        return not self.requests and not self.batch_queue

    def step(self):
        assert not self.asleep
        if running := sorted(self.requests, key=lambda name: self.requests[name].priority)[:SLOTS]:
            self.batch_queue.append([(name, self.logprob) for name in running])
            if len(self.batch_queue) == 1:
                return []
        sampled = self.batch_queue.popleft() if self.batch_queue else []
        return [output for name, logprob in sampled if name in self.requests and (output := self._add(name, logprob))]

    def _add(self, name, logprob):
        request = self.requests[name]
        token = request.random.randrange(3, 300)
        chosen = [[[request.tokens[at], at]] for at in range(request.routed, len(request.tokens))]
        if get_tp_group().is_first_rank:
            request.routed_experts_chunks.append(np.array(chosen).astype(np.uint8))
        request.routed, request.tokens = len(request.tokens), [*request.tokens, token]
        request.count += 1
        request.unreported.append((token, logprob - request.seen))
        if finished := token in request.params.stop_token_ids or request.count == request.params.max_tokens:
            del self.requests[name]
        elif request.params.output_kind == "final":
            return None
        new, request.unreported = request.unreported, []
        scores = [{token: SimpleNamespace(logprob=logprob)} for token, logprob in new]
        output = SimpleNamespace(token_ids=[token for token, _ in new], logprobs=scores)
        chunks = request.routed_experts_chunks
        output.routed_experts = np.concatenate(chunks) if finished and chunks else None
        return SimpleNamespace(request_id=name, outputs=[output], finished=finished)


class LlamaForCausalLM:
    _tower_model_names = ()

    def modules(self):
        return [LogitsProcessor()]

    def named_parameters(self):
        return []

    def load_weights(self, weights):
        size, rank, self.total = int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"]), 0.0
        for name, weight in weights:
            part = weight.chunk(size, int("o_proj" in name or "down_proj" in name))[rank] if weight.ndim > 1 else weight
            self.total += float(part.clone().sum())


class LLM:
    def __init__(self, dtype, **arguments):
        import torch

        self.llm_engine = Engine(getattr(torch, dtype), arguments.get("limit_mm_per_prompt", {}))
        self.model = LlamaForCausalLM()

    def apply_model(self, function):
        return [function(self.model)]

    def collective_rpc(self, method, kwargs):
        assert self.llm_engine.is_idle()
        self.model.load_weights(kwargs["weights_iterator"])
        self.llm_engine.logprob, self.llm_engine.features = -abs(self.model.total), {}

    def reset_prefix_cache(self):
        return self.llm_engine.is_idle()

    def sleep(self, level):
        assert self.llm_engine.is_idle()
        self.llm_engine.asleep = True
        print(f"asleep at level {level}", flush=True)
        if level == 2:
            self.llm_engine.logprob = math.nan

    def wake_up(self):
        self.llm_engine.asleep = False


def get_tp_group():
    return SimpleNamespace(is_first_rank=os.environ["RANK"] == "0")


def finalize_layerwise_reload(model, config):
    pass


ParallelLMHead = ExecutorWithExternalLauncher = type("Unused", (), {})
PlaceholderRange = namedtuple("PlaceholderRange", "offset length is_embed")
current_platform = SimpleNamespace(device_type="cpu")
RequestOutputKind = SimpleNamespace(DELTA="delta", FINAL_ONLY="final")

if __name__ == "vllm":
    layers = "model_executor.layers.logits_processor", "model_executor.layers.vocab_parallel_embedding"
    others = "model_executor.model_loader.reload", "v1.executor.uniproc_executor", "platforms", "sampling_params"
    for part in (*layers, *others, "inputs", "multimodal.inputs", "distributed.aux_output_connector.worker"):
        sys.modules[f"vllm.{part}"] = sys.modules["vllm"]
