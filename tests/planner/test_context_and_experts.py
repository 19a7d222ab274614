"""What the planner makes of cp, ep, mixtures of experts and repeated key-value heads."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from chatflow.compiler.preflight import preflight
from chatflow.config.load import dump_config, load_config
from chatflow.config.schema import ModelConfig
from chatflow.models.info import read_model_info, shape_of
from chatflow.parallel.rendezvous import local_mesh
from chatflow.planner import memory
from chatflow.planner.allocations import Budgets
from chatflow.planner.devices import Cluster, Pace
from chatflow.planner.estimator import Estimator
from chatflow.planner.network import NetworkShare
from chatflow.planner.space import Space
from chatflow.planner.timing import CostModel
from chatflow.planner.workload import Lengths, RowShape
from chatflow.records.groups import GroupId
from scripts.benchmark_context import SIZES, activation_bytes
from scripts.harness.families import save_family
from tests.planner.test_timing import INSTANT
from tests.plans import llama_config, planning

ACTOR = GroupId("actor")
MIXTURE = {"num_hidden_layers": 48, "head_dim": 128, "max_position_embeddings": 2**17}  # Qwen3-30B-A3B
EXPERTS = 48 * 128 * 3 * 2048 * 768
ROW, BUDGETS = RowShape(Lengths.of([4096]), Lengths.of([4097])), Budgets(8192, 2**20, False)


@pytest.fixture(scope="module")
def share(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixture")
    AutoConfig.for_model("qwen3_moe", **MIXTURE).save_pretrained(folder)
    settings = ModelConfig(role="policy", path=str(folder), optimizer={"lr": 0.1})
    whole = NetworkShare(read_model_info(str(folder), "model"), settings, True, True, None, dp=1, tp=1, pp=1, zero=1)
    return lambda **layout: replace(whole, **layout)


def update_seconds(network, /, **speeds):
    return CostModel(Cluster("", True, 80e9, 2, 8), replace(INSTANT, **speeds)).update(network, ROW, 1, 1, BUDGETS)


@pytest.mark.parametrize(("kind", "tolerance"), [("glm4_moe", 0.002), ("deepseek_v3", 0.05)])
def test_a_shape_counts_shared_experts_and_dense_layers(kind, tolerance):
    """Latent attention is counted as plain attention with heads as wide, which has more weights."""
    config = AutoConfig.for_model(kind)
    with torch.device("meta"):
        built = AutoModelForCausalLM.from_config(config).num_parameters()
    assert shape_of(config).parameters() == pytest.approx(built, rel=tolerance)


def test_ep_divides_the_experts_and_zero_shards_over_all_ranks_that_hold_a_weight(share):
    whole = share().parameters
    own = whole - EXPERTS + EXPERTS / 4
    assert memory.held_bytes(share(dp=8, cp=2, ep=4)) == pytest.approx(6 * own + 12 * whole / 16)
    assert memory.held_bytes(share(dp=2, cp=4, zero=3)) == memory.held_bytes(share(dp=8, zero=3))


def test_each_rank_has_a_whole_key_value_head(share):
    assert [share(tp=tp).cache_bytes for tp in (2, 4, 8)] == [48 * 2 * heads * 128 * 2 for heads in (2, 1, 1)]
    assert share(tp=8).weights == pytest.approx(share().weights / 8 + 48 * 2 * 2048 * 64)


def test_cp_divides_the_work_of_one_row_but_not_that_of_sampling(share):
    flops = Pace(0, 0, 6)
    assert update_seconds(share(cp=4), train=flops) == pytest.approx(update_seconds(share(), train=flops) / 4)
    timing = CostModel(Cluster("", True, 80e9, 2, 8), replace(INSTANT, forward=flops, decode=flops))
    assert timing.sampling(share(cp=4), ROW, 1, BUDGETS) == pytest.approx(timing.sampling(share(), ROW, 1, BUDGETS))


def test_exchanges_are_counted_and_cross_nodes_when_their_group_does(share):
    others = share().parameters - EXPERTS
    tokens, gradients = 48 * 4 * 8192 * 8 * 2048 * 2, 10 * others  # two ways, in two directions; a reduction, a gather
    assert update_seconds(share(dp=8, ep=8), link=1) == pytest.approx((tokens + gradients) * 7 / 8)
    assert update_seconds(share(dp=16, ep=16), network=1) == pytest.approx((tokens + gradients / 8) * 15 / 16)
    heads = 48 * 2 * 4096 * (2 * 4096 + 2 * 512) * 2
    more = update_seconds(share(cp=2), link=1) - update_seconds(share(dp=2), link=1)
    assert more == pytest.approx(heads / 2)


def test_a_mixtures_activations_are_near_those_that_a_pass_holds(tmp_path):
    def per_layer(measure):
        return measure(paths[1]) - measure(paths[0])

    def estimate(path):
        settings = ModelConfig(role="policy", path=path, optimizer={"lr": 0.1}, dtype="float32")
        network = NetworkShare(read_model_info(path, "model"), settings, False, True, None, dp=1, tp=1, pp=1, zero=0)
        return network.layers * 255 * memory._kept_bytes(network)

    sizes = SIZES | {"moe_intermediate_size": 192, "max_position_embeddings": 256}
    paths = [save_family(tmp_path / str(layers), "qwen3_moe", num_hidden_layers=layers, **sizes) for layers in (1, 2)]
    measured = per_layer(lambda path: activation_bytes(local_mesh(torch.device("cpu")), path, 256, False))
    assert per_layer(estimate) == pytest.approx(measured, rel=0.2)


def test_a_search_tries_ep_for_a_mixture_and_cp_for_long_rows_and_writes_what_check_accepts(tmp_path):
    def tried(new_tokens):
        config = llama_config(tmp_path, "1b", "grpo", sampling={"max_new_tokens": new_tokens})
        AutoConfig.for_model("qwen3_moe", **MIXTURE | {"num_hidden_layers": 4}).save_pretrained(tmp_path / "lm")
        made = planning(config, 4)
        layouts = Space(Estimator(made.workload, made.cluster, made._speeds(made.cluster))).layouts(ACTOR, 4)
        return made, {(each.cp, each.ep) for each in layouts}

    assert tried(256)[1] == {(1, 1), (1, 2), (1, 4)}
    made, layouts = tried(2**16)
    assert layouts >= {(4, 1), (2, 2)}
    (tmp_path / "planned.yaml").write_text(dump_config(made.search(2).best.config))
    preflight(load_config(str(tmp_path / "planned.yaml")))
