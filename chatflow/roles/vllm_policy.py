"""A frozen copy of a policy that only samples, through vLLM."""

from collections.abc import Iterable

import torch
from torch import Tensor

from chatflow.config.timeouts import collective_seconds
from chatflow.parallel.rendezvous import Rendezvous
from chatflow.roles.policy import Policy
from chatflow.rollout.engine import SamplingEngine
from chatflow.rollout.vllm.arguments import vllm_arguments
from chatflow.rollout.vllm.engine import Peer, VllmEngine
from chatflow.tokenization.tokenizer import Tokenizer


class VllmPolicy(Policy):
    def setup(self) -> None:
        assert self.config.path
        self._tokenizer = Tokenizer.load(self.config.path)
        self._version = 0
        self._vllm = VllmEngine(
            vllm_arguments(self.run_config, self.config, self.mesh.device.type, self.mesh.tp_size),
            key=f"models.{self.name}.calls.generate",
            peer=self._meet(),
            env=self.config.env,
            on_progress=self.progress,
            cache_tokens=self.config.kv_cache_tokens,
        )

    def _meet(self) -> Peer:
        """Opens the store through which the engines of this tensor group find each other."""
        mesh, port = self.mesh, 0
        if mesh.tp_size > 1 and mesh.tp_rank == 0:
            self._rendezvous = Rendezvous.open("127.0.0.1", mesh.tp_size, collective_seconds(self.run_config))
            port = self._rendezvous.address[1]
        port = int(mesh.tensor.broadcast(torch.tensor([port], device=mesh.device)))
        return Peer(mesh.tp_rank, mesh.tp_size, port)

    def _new_sampler(self) -> SamplingEngine:
        return self._vllm  # it holds no row between rounds, so one serves every caller

    def _load_weights(self, pairs: Iterable[tuple[str, Tensor]], mix: float = 1.0) -> None:
        if mix != 1:
            raise ValueError("vLLM's weights are a copy, which can be replaced but not averaged")
        self._vllm.load_weights(pairs)

    def _offload(self) -> None:
        self._vllm.sleep()

    def _onload(self) -> None:
        self._vllm.wake()
