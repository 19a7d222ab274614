"""What a user's own flows, ops, losses and roles can rely on."""

import gc
import json
import math
import textwrap

import pytest
import torch

import chatflow as cf
from chatflow import losses, ops
from scripts.harness.runs import assert_same_run, metrics, samples, weights, write_rows
from scripts.harness.tiny import EOS, save_tiny_lm


def run(shelf, folder, flow, **changes):
    return cf.run(shelf.grpo(folder, params=None, **changes), compute_flow=flow, local=True)


def test_an_op_sees_one_row_one_group_or_the_batch_and_returned_results_are_logged(shelf, tmp_path):
    @cf.op(scope="row")
    def describe(seq, answer):
        cf.log("answer", answer)
        return {"tokens": len(seq.logprobs), "label": f"{answer}:{seq.sample_index}"}

    @cf.op(scope="group")
    def group_size(text):
        return len(text)

    @cf.op(scope="batch")
    def total(length):
        return length.sum()

    def flow(models, batch):
        seqs = models.actor.generate(batch, n=3)
        row = describe(seqs, batch.answer)
        return {
            "tokens": row.tokens,
            "label": row.label,
            "size": group_size(seqs.text),
            "total": total(seqs.length),
        }

    (logged,) = run(shelf, tmp_path, flow, steps=1)
    rows = samples(tmp_path)
    assert len(rows) == 12
    for row in rows:
        assert row["tokens"] == len(row["completion_ids"])
        assert row["label"] == f"{row['prompt_index']}:{row['sample_index']}"
        assert (row["size"], row["total"]) == (3, logged["completion_tokens"])
    assert logged["describe/answer"] == pytest.approx(sum(row["prompt_index"] for row in rows) / 12)


def test_writing_to_an_argument_spoils_no_other_call(shelf, tmp_path):
    @cf.op(scope="row")
    def spoil(logprobs):
        logprobs.zero_()

    def flow(models, batch):
        spoil(models.actor.generate(batch).logprobs)

    run(shelf, tmp_path, flow, steps=1)
    assert all(value < 0 for row in samples(tmp_path) for value in row["logprobs"])


def test_when_limits_calls_and_after_is_waited_on(shelf, tmp_path):
    order = []

    @cf.op(scope="batch")
    def note(name, *_):
        order.append(name)

    def flow(models, batch):
        with cf.after(note("slow", models.actor.generate(batch))), cf.when(every=2, start=3):
            note("late")

    run(shelf, tmp_path, flow, steps=4)
    assert order == ["slow"] * 4 + ["late"]


def test_a_filter_drops_rows_from_training_and_a_lone_sample_is_a_groups_baseline(shelf, tmp_path):
    seen = []

    @cf.op(scope="group")
    def longest(seqs):
        return seqs.take([seqs.length.argmax()])

    @cf.loss(per="row")
    def record(logprobs, rows, baseline):
        seen.extend(zip(rows.lengths.tolist(), baseline.tolist(), strict=True))
        return rows.sum(logprobs)

    def flow(models, batch):
        seqs, greedy = models.actor.generate(batch, n=3), models.actor.generate(batch, temperature=0)
        models.actor.train(record, longest(seqs), baseline=greedy.prompt_index)

    run(shelf, tmp_path, flow, steps=1)
    rows = samples(tmp_path)
    groups = [rows[start : start + 3] for start in range(0, 12, 3)]
    assert seen == [(max(len(row["completion_ids"]) for row in group), group[0]["prompt_index"]) for group in groups]


def test_files_beside_the_config_supply_flow_loss_op_and_role(shelf, tmp_path):
    (tmp_path / "mine.py").write_text(
        textwrap.dedent("""
        import chatflow as cf

        class Counter(cf.Role):
            def setup(self):
                self.count = self.config.params["start"]

            @cf.method(writes=True)
            def bump(self):
                self.count += 1
                return self.count

        @cf.loss
        def scaled(logprobs, scale):
            cf.log("scale", scale)
            return -scale * logprobs

        def flow(models, batch):
            models.actor.train(scaled, models.actor.generate(batch), scale=models.counter.bump())
        """)
    )
    models = {"counter": {"role": "mine.py:Counter", "params": {"start": 10}}, "ref": None, "reward": None}
    config = shelf.grpo(tmp_path / "run", compute_flow="mine.py:flow", params=None, models=models)
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    assert [row["actor/scale"] for row in cf.run(tmp_path / "config.yaml", local=True)] == [11, 12]


@pytest.mark.parametrize("recipe", ["ppo", "grpo"])
@pytest.mark.parametrize(
    "changes",
    [
        {
            "models": {
                "actor": {"micro_batch_tokens": 1, "kv_cache_tokens": 40},
                "ref": {"micro_batch_tokens": 25},
            }
        },
        {"models": {"actor": {"activation_checkpointing": True, "parallel": {"zero": 3}}}},
        {"schedule": {"chunks": 3}},
    ],
)
def test_memory_and_schedule_settings_leave_the_result_alone(shelf, tmp_path, recipe, changes):
    build = getattr(shelf, recipe)
    cf.run(build(tmp_path / "plain"), local=True)
    cf.run(build(tmp_path / "changed", **changes), local=True)
    assert_same_run(tmp_path / "changed", tmp_path / "plain", shelf.lm)


def test_dropout_and_a_models_own_sampling_defaults_have_no_effect(shelf, tmp_path):
    path = save_tiny_lm(tmp_path / "lm", "gpt2", resid_pdrop=0.5, attn_pdrop=0.5, embd_pdrop=0.5)
    (tmp_path / "lm/generation_config.json").write_text('{"do_sample": true, "top_k": 1, "eos_token_id": 1}')
    models = {"actor": {"path": path, "activation_checkpointing": True}, "ref": {"path": path}}
    (row,) = cf.run(shelf.grpo(tmp_path / "run", steps=1, sampling={"temperature": 0.6}, models=models), local=True)
    assert abs(row["kl"]) < 1e-4 and row["logprob_gap"] < 1e-5 and row["actor/clip_fraction"] == 0
    assert len({tuple(row["completion_ids"]) for row in samples(tmp_path / "run")}) > 8


def test_the_end_token_is_kept_and_sampled_ids_are_trained_as_they_were_sampled(shelf, tmp_path):
    (row,) = cf.run(shelf.grpo(tmp_path, steps=1, sampling={"stop_ids": [EOS, *range(100)]}), local=True)
    stopped = [row for row in samples(tmp_path) if row["finish_reason"] == "stop"]
    assert stopped and all(row["completion_ids"][-1] < 100 for row in stopped)
    assert row["logprob_gap"] < 1e-5  # random bytes do not survive being decoded and encoded again


def test_a_reward_combines_its_classifier_and_functions_off_the_device(shelf, tmp_path):
    (row,) = cf.run(shelf.ppo(tmp_path, steps=1, models={"reward": {"functions": [shelf.letters]}}), local=True)
    assert row["reward"] == pytest.approx(row["reward/classifier"] + row["reward/letters"])
    assert all(each["reward"] == pytest.approx(sum(each["reward_parts"].values())) for each in samples(tmp_path))
    spans = [event for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if event["ph"] == "X"]
    devices = {span["name"]: span["args"]["device"] for span in spans}
    assert (devices["reward.score:classifier"], devices["reward.score"]) == ("main:0", "ops-0")


@pytest.mark.parametrize("recipe", ["ppo", "grpo"])
def test_unscored_samples_are_counted_and_spoil_no_update(shelf, tmp_path, recipe):
    (tmp_path / "r.py").write_text("def f(completions):\n    return [None, float('nan'), *range(len(completions) - 2)]")
    reward = {"path": None, "label": None, "functions": [f"{tmp_path}/r.py:f"]}
    rows = cf.run(getattr(shelf, recipe)(tmp_path / "run", models={"reward": reward}), local=True)
    assert all(row["reward/unscored"] == 2 and math.isfinite(row["actor/grad_norm"]) for row in rows)
    assert not any(row.get("critic/skipped_updates") for row in rows)
    assert [row["reward"] for row in samples(tmp_path / "run", 1)[:3]] == [None, None, 0]


def test_evaluation_runs_before_during_and_after_and_changes_no_training(shelf, tmp_path):
    held_out = write_rows(tmp_path / "held_out.jsonl", [{"prompt": "new"}, {"prompt": "other"}])
    rows = cf.run(shelf.grpo(tmp_path / "a", steps=3, data={"eval": held_out}, eval={"every": 2}), local=True)
    assert [row["step"] for row in rows if "eval/reward" in row and "eval/kl" in row] == [0, 2, 3]
    assert 2 <= rows[0]["eval/completion_tokens"] <= 16
    cf.run(shelf.grpo(tmp_path / "b", steps=3), local=True)
    assert samples(tmp_path / "a") == samples(tmp_path / "b")


def test_a_non_finite_gradient_skips_the_update_and_several_stop_the_run(shelf, tmp_path):
    @cf.loss
    def broken(logprobs):
        return logprobs * math.nan

    def flow(models, batch):
        models.actor.train(broken, models.actor.generate(batch))

    assert [row["actor/skipped_updates"] for row in run(shelf, tmp_path / "a", flow)] == [1, 1]
    torch.testing.assert_close(weights(tmp_path / "a/export/actor"), weights(shelf.lm), rtol=0, atol=0)
    with pytest.raises(cf.RunFailed, match="not finite in 3 updates in a row"):
        run(shelf, tmp_path / "b", flow, steps=5)
    assert len(metrics(tmp_path / "b")) == 2


def test_a_large_logprob_gap_warns(shelf, tmp_path, capsys, monkeypatch):
    from chatflow.rollout.engine import Rollout

    add = Rollout.add
    monkeypatch.setattr(Rollout, "add", lambda row, token, logprob: add(row, token, logprob - 1))
    assert cf.run(shelf.grpo(tmp_path, steps=1), local=True)[0]["logprob_gap"] == pytest.approx(1, abs=1e-4)
    assert "warning: logprob_gap is 1 in step 1" in capsys.readouterr().err


def test_an_optimizer_that_never_trains_only_warns(shelf, tmp_path, capsys):
    run(shelf, tmp_path, lambda models, batch: models.actor.generate(batch).length, steps=1)
    assert "models.actor.optimizer: the flow never trains" in capsys.readouterr().err


@cf.op(scope="row")
def explode(text):
    raise KeyError("boom")


@cf.op(scope="group")
def too_few(text):
    return [1.0]


@cf.loss
def reduced(logprobs):
    return logprobs.mean()


@cf.loss
def exhausting(logprobs):
    return logprobs * torch.empty(2**60, dtype=torch.uint8).sum()


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (
            lambda m, s: explode(s.text),
            r"(?s)explode of step 1 failed on rank 0.*test_flows.py.*KeyError: 'boom'",
        ),
        (lambda m, s: too_few(s.text), "has 1 values for 3 rows"),
        (lambda m, s: m.actor.train(reduced, s), r"returned shape \[\] for \d+ tokens"),
        (lambda m, s: m.actor.train(losses.clip, s, advantages=s, old=s.logprobs), "is a whole batch"),
        (
            lambda m, s: m.actor.train(losses.clip, s, advantages=s.tokens, old=s.logprobs),
            "the same sequences",
        ),
        (lambda m, s: m.actor.train(exhausting, s), r"Out of memory: one row of \d+ tokens does not fit"),
    ],
)
def test_a_failure_in_user_code_names_the_node_and_the_cause(shelf, tmp_path, use, message):
    def flow(models, batch):
        use(models, models.actor.generate(batch, n=3))

    with pytest.raises(cf.RunFailed, match=message):
        run(shelf, tmp_path, flow)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (
            lambda m, b, s: m.ref.train(losses.clip, s, advantages=1, old=s.logprobs),
            "ref.train: this model is frozen",
        ),
        (lambda m, b, s: m.actor.train(print, s), "marked @cf.loss"),
        (lambda m, b, s: m.actor.train(losses.clip, s, advantage=1), 'did you mean "advantages"'),
        (lambda m, b, s: m.actor.train(losses.clip, s, advantages=1), "missing a required argument: 'old'"),
        (lambda m, b, s: m.actor.generate(b, n=0), "n must be a whole number"),
        (lambda m, b, s: m.actor.train(losses.clip, s, advantages=[s.length], old=1), "a keyword of its own"),
        (lambda m, b, s: m.actor.generate(b, prompt=f"Q: {b.prompt}"), "making text needs the value"),
        (lambda m, b, s: cf.log("length", s.length), "cf.log belongs in an op"),
        (lambda m, b, s: m.ref.logprobs(b), "takes sequences"),
        (lambda m, b, s: explode(s.txet), 'no field "txet"; did you mean "text"'),
        (lambda m, b, s: ops.group_advantages(m.reward.score(s)), "a group of one"),
    ],
)
def test_a_bad_call_is_refused_before_any_work(shelf, tmp_path, use, message):
    def flow(models, batch):
        use(models, batch, models.actor.generate(batch))

    with pytest.raises(cf.Refused, match=rf"test_flows.py:\d+: .*{message}"):
        run(shelf, tmp_path / "run", flow)
    assert not (tmp_path / "run").exists()


class Shapes(cf.Role):
    @cf.method
    def double(self, score):
        return 2 * score

    @cf.method(scope="group")
    def centre(self, score):
        return score - score.mean()

    @cf.method(writes=True)
    def note(self, value):
        cf.log("noted", [value, type(value) is float])


@pytest.mark.parametrize("chunks", [1, 4])
def test_filters_masks_and_shared_values_work_in_any_chunks(shelf, tmp_path, chunks):
    @cf.op(scope="group")
    def last_of_odd(seqs):
        return seqs.take((seqs.sample_index == 2) & (seqs.answer % 2 == 1))

    @cf.op(scope="batch")
    def count(seqs):
        cf.log("logprob", seqs.logprobs)
        return float(len(list(seqs)))

    def flow(models, batch):
        seqs = models.actor.generate(batch, n=3)
        kept = last_of_odd(seqs)
        models.shapes.note(cf.op(scope="row")(lambda total: total + 1)(count(kept)))
        with cf.when(every=2):
            centred = models.shapes.centre(cf.op(scope="row")(float)(seqs.sample_index))
        return {"doubled": models.shapes.double(models.reward.score(kept)), "centred": centred}

    settings = {"data": {"shuffle": False}, "schedule": {"chunks": chunks}}
    rows = run(shelf, tmp_path, flow, models={"shapes": {"role": f"{__name__}:Shapes"}}, **settings)
    assert rows[0]["shapes/noted"] == (3 + 1) / 2 and rows[0]["reward"] is not None and rows[0]["count/logprob"] < 0
    for row in samples(tmp_path):
        kept = row["sample_index"] == 2 and row["prompt_index"] % 2
        assert row["doubled"] == (pytest.approx(2 * row["reward"]) if kept else None)
        assert row["centred"] == (row["sample_index"] - 1 if row["step"] == 2 else None)


def test_a_step_whose_rows_are_all_dropped_trains_nothing(shelf, tmp_path):
    def flow(models, batch):
        kept = cf.op(scope="group")(lambda seqs: seqs.take([]))(models.actor.generate(batch, n=2))
        models.actor.train(losses.clip, kept, advantages=ops.whiten(models.reward.score(kept)), old=kept.logprobs)

    run(shelf, tmp_path, flow)
    assert len(samples(tmp_path)) == 16
    torch.testing.assert_close(weights(tmp_path / "export/actor"), weights(shelf.lm), rtol=0, atol=0)


def test_the_driver_and_its_payloads_leave_nothing_behind_over_200_steps(shelf, tmp_path):
    objects = []

    @cf.op(scope="batch")
    def census(_):
        gc.collect()
        objects.append(len(gc.get_objects()))

    def flow(models, batch):
        doubled = models.shapes.double(batch.answer)
        with cf.when(every=100):
            census(doubled)

    shapes = {"shapes": {"role": f"{__name__}:Shapes"}}
    cf.run(shelf.grpo(tmp_path, params=None, steps=201) | {"models": shapes}, flow, local=True)
    assert objects[1] - objects[0] < 50


@pytest.mark.parametrize("mini_batches", [1, 2])
def test_importance_weights_are_used_in_bfloat16_and_not_in_float32(shelf, tmp_path, mini_batches):
    for dtype in ("float32", "bfloat16"):
        settings = {"params": {"mini_batches": mini_batches}, "models": {"actor": {"dtype": dtype}}}
        (row,) = cf.run(shelf.grpo(tmp_path / dtype, steps=1, **settings), local=True)
        assert row.get("actor/importance_weight") == (pytest.approx(1, abs=0.05) if dtype == "bfloat16" else None)
