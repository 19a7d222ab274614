"""What reward functions and judges get of a row's images."""

from dataclasses import replace

import pytest

from chatflow.config.schema import ModelConfig
from chatflow.data.image_files import inline_image
from chatflow.data.image_store import ImageStore
from chatflow.data.images import InlineBytes, image_part
from chatflow.rewards.functions import RewardFunctions
from tests.data.pictures import encoded, noise
from tests.rewards.judge_server import judge_server
from tests.rewards.rows import sampled

FUNCTIONS = """
from PIL import Image

def red(prompts, completions, images, **kwargs):
    for prompt, own, image in zip(prompts, images, kwargs["image"]):
        assert isinstance(image, Image.Image) and prompt[0]["content"][0]["image"] == own[0] == image
    scores = [own[0].getpixel((0, 0))[0] for own in images]
    images[0][0].paste((0, 0, 0), (0, 0, 4, 4))
    return scores

def width(solution_str, image, **kwargs):
    return image.width
"""


def row_with(ref):
    prompt = [{"role": "user", "content": [image_part(ref), {"type": "text", "text": "What?"}]}]
    return sampled(0, "a", prompt=prompt, image=ref, images=[ref])


def score(rows, *entries):
    functions = RewardFunctions(ModelConfig(role="reward", functions=entries), "models.reward")
    try:
        return functions.score(rows).parts
    finally:
        functions.close()


@pytest.mark.parametrize("processes", [None, 1])
def test_a_function_gets_its_own_pil_images_and_decodes_only_what_it_uses(tmp_path, processes):
    (file := tmp_path / "seeing.py").write_text(FUNCTIONS)
    store = ImageStore()  # whose file another process has to reach
    slots = [store.add(encoded(noise(seed)), 0, 1) for seed in (0, 0, 1)]
    store.check(1000, str)
    rows = [row_with(store.ref(slot)) for slot in slots]
    red = {"function": f"{file}:red", "processes": processes, "batch_size": 1}
    assert score(rows, red) == {"red": [noise(seed).getpixel((0, 0))[0] for seed in (0, 0, 1)]}
    unreadable = replace(inline_image(noise(0)), source=InlineBytes(b""))
    assert score([row_with(unreadable)], {"function": f"{file}:width", "processes": processes}) == {"width": [12]}


def test_a_judge_reads_a_word_in_an_images_place():
    with judge_server() as server:
        params = {"base_url": server.url, "model": "wise", "rubric": "{prompt}|{images}|{completion}"}
        assert score([row_with(inline_image(noise(0)))], {"function": "judge", "params": params}) == {"judge": [1]}
    assert server.requests[0].body["messages"][-1]["content"] == '[image]What?|["[image]"]|a'
