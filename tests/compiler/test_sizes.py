import math
from dataclasses import dataclass
from typing import Annotated, Any

import pytest
from pydantic import Field

import chatflow as cf
from chatflow.cli.main import main
from chatflow.compiler.flows import find_flow
from chatflow.compiler.preflight import preflight
from chatflow.config.load import load_config
from chatflow.flow.parameters import check_params
from scripts.harness.runs import exported

HUGE = 10**9


def check(shelf, *overrides, flow=None):
    return preflight(load_config(shelf.grpo("run"), overrides), flow)


@pytest.mark.parametrize(
    "overrides",
    [
        f"data.prompts_per_step={HUGE}",
        f"params.samples_per_prompt={HUGE}",
        f"params.epochs={HUGE}",
        f"params.mini_batches={HUGE}",
        f"pools.main.devices={HUGE}",
        f"schedule.op_workers={HUGE}",
        f"models.actor.devices=[0,{HUGE}]",
        f"models.actor.calls.generate.devices=[0,{HUGE}]",
        f"models.actor.parallel.pp={HUGE}",
        f"models.actor.lora.rank={HUGE}",
        f"schedule.max_staleness={HUGE} steps={HUGE}",
        "steps=1e308",
        "params.samples_per_prompt=3000 data.prompts_per_step=2000",
        "data.prompts_per_step=900000 schedule.max_staleness=9 steps=99",
        "params.epochs=1000 params.mini_batches=500",
        "pools.second.devices=60000 pools.main.devices=60000",
        f"schedule.chunks={HUGE} data.prompts_per_step=100000",
    ],
)
def test_an_absurd_count_is_refused_by_its_key_before_the_data_is_read(shelf, tmp_path, overrides):
    (tmp_path / "broken.jsonl").write_text("{")
    with pytest.raises(cf.Refused, match=rf"(^|: ){overrides.partition('=')[0]}: .*(limit of|digits)"):
        check(shelf, *reversed(overrides.split()), f"data.train={tmp_path}/broken.jsonl")


def test_an_evaluation_counts_its_rows(shelf):
    with pytest.raises(cf.Refused, match=r"^eval\.samples_per_prompt: .* samples in an evaluation"):
        check(shelf, f"data.eval={shelf.prompts}", "eval.samples_per_prompt=3000000")


def test_a_flow_of_the_users_is_bounded_too(shelf):
    def flow(models, batch, *, samples_per_prompt=1, depth=1, width=1):
        for _ in range(depth):
            batch = models.actor.generate(batch, n=width)

    with pytest.raises(cf.Refused, match=r"^params\.width: gives 32,000,000 samples of actor\.generate#3"):
        check(shelf, "params.depth=3", "params.width=200", flow=flow)
    with pytest.raises(cf.Refused, match=r"test_sizes\.py:\d+: a flow may have 2,000 calls"):
        check(shelf, f"params.depth={HUGE}", flow=flow)


def test_a_planned_cluster_is_bounded(capsys):
    assert main(["plan", "config.yaml", "--device", "h200", "--nodes", "4096", "--devices-per-node", "4096"]) == 2
    assert "--nodes: times --devices-per-node" in capsys.readouterr().err


def test_harmless_counts_and_clips_may_be_endless(shelf, tmp_path):
    keys = (
        "checkpoint.keep checkpoint.every eval.every eval.max_prompts sampling.top_k episodes.max_turns "
        "faults.max_restarts faults.hang_seconds models.actor.micro_batch_tokens models.actor.kv_cache_tokens"
    )
    config = shelf.grpo(tmp_path / "plain", steps=1, data={"eval": shelf.prompts}, params={"epochs": 2, "clip": 1e9})
    cf.run(config, local=True)
    endless = [*(f"{key}=1e30" for key in keys.split()), "params.clip=.inf", "params.dual_clip=inf"]
    for _ in ("run", "resume"):
        cf.run(config, overrides=[*endless, f"output_dir={tmp_path}/endless"], local=True)
    plain = exported(tmp_path / "plain")
    assert all(value.allclose(plain[name], atol=1e-6) for name, value in exported(tmp_path / "endless").items())
    assert check(shelf, f"steps={HUGE}", f"schedule.chunks={HUGE}").config.steps == HUGE
    assert check(shelf, f"schedule.max_staleness={HUGE}").config.schedule.max_staleness == HUGE


@dataclass
class Bounds:
    high: float


def flow(
    models,
    batch,
    *,
    typed: float = 1.0,
    bare=1.0,
    listed: list[float] = (),
    anything: dict[str, Any] | None = None,
    bounds: Bounds | None = None,
    word: str = "",
    norm="l2",
    cap: float = math.inf,
    allowed: list[Annotated[float, Field(allow_inf_nan=True)]] = (),
    **others,
): ...


def params(*overrides):
    config = {"steps": 1, "output_dir": "run", "data": {"train": "a.jsonl"}, "models": {}}
    return check_params(flow, load_config(config, [f"params.{each}" for each in overrides], must_exist=False).params)


@pytest.mark.parametrize("value", [".inf", "-.inf", ".nan", "inf", "Infinity", "1e999", '"1e999"'])
def test_a_number_that_is_not_finite_is_refused_in_params(value):
    forms = ["typed={}", "bare={}", "listed=[1, {}]", "bare.a=[1, {}]", "bounds.high={}", "other={}"]
    for form in [*forms, "anything.a=[1, {}]"]:
        with pytest.raises(cf.Refused, match=rf"^params\.{form.partition('=')[0]}\S*: must be a finite number"):
            params(form.format(value))


def test_a_flow_can_allow_infinity_and_text_stays_text():
    given = params("allowed=[1e999, -inf]", "cap=.inf", "word=inf", "norm=inf", "bare=[nan, inf]")
    assert (given["allowed"], given["cap"]) == ([math.inf, -math.inf], math.inf)
    assert (given["word"], given["norm"], given["bare"]) == ("inf", "inf", ["nan", "inf"])


def test_of_the_built_in_parameters_only_clips_take_infinity():
    clips = dict.fromkeys(("clip", "dual_clip", "value_clip", "reward_clip"), math.inf)
    assert check_params(find_flow("ppo"), clips).items() >= clips.items()
    assert check_params(find_flow("dapo"), {"clip_high": "inf"})["clip_high"] == math.inf
    for name, value in (("kl_coef", math.inf), ("gamma", "inf"), ("clip", math.nan)):
        with pytest.raises(cf.Refused, match=rf"^params\.{name}: "):
            check_params(find_flow("ppo"), {name: value})
