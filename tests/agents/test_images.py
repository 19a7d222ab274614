"""Whole runs in which agents and environments show images, against plain transformers."""

import io

import numpy as np
import pytest
import torch

import chatflow as cf
from chatflow import losses, ops
from chatflow.data.image_files import inline_image
from chatflow.data.image_tokens import PlacedImage
from scripts.harness.families import load_plain
from scripts.harness.runs import assert_same_update, samples, write_rows
from scripts.harness.vision import picture, plain_logits
from tests import plain
from tests.agents.clients import agent_config, episodes, training, user

SHOWN = [picture(10), picture(11), picture(12, 16, 32)]
COMMAND = """
import json, os, sys, urllib.request
row = json.load(sys.stdin)
body, key = json.dumps({"messages": row["prompt"]}).encode(), {"x-api-key": os.environ["OPENAI_API_KEY"]}
urllib.request.urlopen(urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, key)).read()
print(row["sample_index"] + row["images"][0].startswith("data:image/"))
"""


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Rows with equal text and a picture each, of which one is in a format that no API takes."""
    folder, images = tmp_path_factory.mktemp("pictures"), []
    for seed, kind in enumerate(("jpeg", "tiff")):
        picture(seed).open().save(file := io.BytesIO(), kind)
        (folder / f"a.{kind}").write_bytes(file.getvalue())
        images.append(inline_image(file.getvalue()))
    rows = [{"prompt": [user("See.")], "images": [f"a.{kind}"]} for kind in ("jpeg", "tiff")]
    return write_rows(folder / "rows.jsonl", rows), images


def run(shelf, folder, path, rows, flow, **changes):
    config = agent_config(shelf, folder, data={"train": rows, "prompts_per_step": 2}, **changes)
    config["models"]["actor"]["path"] = path
    (metrics,) = cf.run(config, flow, local=True)
    assert [row["env_error"] for row in samples(folder) if row["env_error"]] == [] and metrics["logprob_gap"] < 1e-4
    written = b"".join(file.read_bytes() for file in (folder / "samples").glob("*.jsonl"))
    assert b"iVBOR" not in written and b"89504e47" not in written and b"/9j/" not in written  # of a PNG and a JPEG


def assert_as_plain(path, folder, images_of):
    """Each trained token's log-prob, and GRPO's update. `images_of(row)` are those that its model was shown."""
    model, rewards, loss, count = load_plain(path), {}, 0, 0
    before = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    for (_, prompt, _), rows in episodes(folder).items():
        rewards.setdefault(prompt, []).append(rows[0]["reward"])
    for row in samples(folder):
        ids, start = torch.tensor(row["prompt_ids"] + row["completion_ids"]), len(row["prompt_ids"])
        images = [PlacedImage(image, np.zeros(0, np.int64)) for image in images_of(row)]
        logprobs = (plain_logits(model, ids, images)[start - 1 : -1] / 0.8).log_softmax(-1)
        trained = logprobs.gather(1, ids[start:, None])[torch.tensor(row["completion_mask"]).bool(), 0]
        torch.testing.assert_close(trained, torch.tensor(row["logprobs"]), atol=1e-4, rtol=0)
        group = torch.tensor(rewards[row["prompt_index"]])
        loss, count = loss - (row["reward"] - group.mean()) / (group.std() + 1e-6) * trained.sum(), count + len(trained)
    language = [weight for name, weight in model.named_parameters() if "language_model" in name or "text_model" in name]
    plain.sgd({*language, model.lm_head.weight}, loss / count, 0.05)
    assert_same_update(
        before, dict(load_plain(folder / "export/actor").named_parameters()), dict(model.named_parameters())
    )


@pytest.mark.needs("openai", "anthropic")
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_an_agent_s_branches_with_images_are_sampled_and_trained_as_in_transformers(
    shelf, tmp_path, vision_model, data, family
):
    from tests.agents.api.test_images import APIS

    command, (rows, own) = cf.Command(["python", "-c", COMMAND]), data

    def through_client(row, endpoint):
        """Its second turn is asked for twice, with equal text and another image."""
        client = APIS[row["sample_index"]](endpoint, with_tools=False)
        chat = [client.user(client.at_data_url(row["images"][0]))]
        chat += client.ask(chat)
        longer = [*chat, client.user(client.image(SHOWN[0].read()))]
        client.ask([*longer, *client.ask(longer), client.user(client.image(SHOWN[2].read()))])
        client.ask([*chat, client.user(client.image(SHOWN[1].read()))])
        return row["sample_index"]

    def agent(row, endpoint):
        return (through_client if row["sample_index"] < 3 else command)(row, endpoint)

    def images_of(row):
        later = {1: [], 3: [SHOWN[1]], 5: [SHOWN[0], SHOWN[2]]}[len(row["env_transcript"])]
        return [own[row["prompt_index"]], *later]

    run(shelf, tmp_path, vision_model(family), rows, training(agent, n=4))
    assert [len(branches) for branches in episodes(tmp_path).values()] == [2, 2, 2, 1] * 2
    assert sorted({row["reward"] for row in samples(tmp_path)}) == [0, 1, 2, 4]
    assert_as_plain(vision_model(family), tmp_path, images_of)


@pytest.mark.parametrize("family", ["idefics3", "qwen3_5"])
def test_an_environment_s_images_are_trained_as_in_transformers_and_reach_rewards_as_pil_images(
    shelf, tmp_path, vision_model, data, family
):
    (rows, own), given = data, []

    class Slides(cf.Env):
        def start(self, row):
            self.index, self.left = row["sample_index"], [SHOWN[row["sample_index"] % 2].open(), SHOWN[2].open()]
            return [*row["prompt"], user(["And:", row["images"][0]])]

        def step(self, text):
            return (["Next.", self.left.pop(0)], 0) if self.left else (None, self.index)

    def reward(completions, env_reward):
        given.extend(completion[3]["content"][1]["image"].tobytes() for completion in completions)
        return env_reward

    def flow(models, batch):
        seqs = models.actor.generate(batch, n=3, env=Slides)
        advantages = ops.group_advantages(models.reward.score(seqs))
        models.actor.train(losses.clip, seqs, advantages=advantages, old=seqs.logprobs)

    run(shelf, tmp_path, vision_model(family), rows, flow, models={"reward": {"role": "reward", "functions": [reward]}})
    assert given == [SHOWN[2].open().tobytes()] * 6
    assert_as_plain(
        vision_model(family),
        tmp_path,
        lambda row: [*[own[row["prompt_index"]]] * 2, SHOWN[row["sample_index"] % 2], SHOWN[2]],
    )
