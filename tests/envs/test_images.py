"""Images in an environment's prompt, observations and tools' results."""

import base64
import io
import json
import math
from functools import cache

import numpy as np
import pytest
from PIL import Image

import chatflow as cf
from chatflow.data import image_files
from chatflow.data.image_tokens import placed_images
from chatflow.data.images import image_part, images_in
from chatflow.envs.adapters.openenv_text import observation_content
from chatflow.tokenization.tokenizer import Tokenizer
from scripts.harness.vision import IMAGE_ID, picture
from tests.chats import TEMPLATES, message
from tests.envs.playing import play
from tests.envs.serving import serving

ONE, TWO = picture(1), picture(2, 32, 32)
CALL = '<tool_call>\n{"name": "look", "arguments": {}}\n</tool_call>'


def encoded(image):
    return base64.b64encode(image.read()).decode()


def url(image):
    return f"data:image/png;base64,{encoded(image)}"


def text(words):
    return {"type": "text", "text": words}


def seen(content):
    """Content with each image as the name of the one that has its pixels."""
    names = {image.open().tobytes(): name for name, image in (("ONE", ONE), ("TWO", TWO))}
    parts = [text(content)] if isinstance(content, str) else content
    return "".join(part["text"] if "text" in part else f"<{names[part['image'].open().tobytes()]}>" for part in parts)


@pytest.fixture(scope="module")
def tokenizer_with(vision_model):
    @cache
    def load(template=None):
        tokenizer = Tokenizer.load(vision_model("qwen3_vl"), with_vision=True)
        tokenizer.hf.chat_template = template or tokenizer.hf.chat_template
        return tokenizer

    return load


@pytest.fixture
def tokenizer(tokenizer_with):
    return tokenizer_with()


def turns(tokenizer, *texts):
    return [each + tokenizer.hf.eos_token for each in texts]


def showing(value, prompt=None):
    """An environment that gives `value` as its tool's result, and as the observation after a turn that says "More"."""

    class Showing(cf.Env):
        tools = (cf.Tool({"name": "look"}, lambda: value),)

        def start(self, row):
            return prompt(row) if callable(prompt) else prompt

        def step(self, said):
            return (value, 0) if said == "More" else (None, 1)

    return Showing


FORMS = {
    "PIL": lambda: ONE.open(),
    "PIL with alpha": lambda: ONE.open().convert("RGBA"),
    "TRL": lambda: {"type": "image", "image": Image.open(io.BytesIO(ONE.read()))},
    "bytes": lambda: {"type": "image", "image": ONE.read()},
    "chat completions": lambda: {"type": "image_url", "image_url": {"url": url(ONE), "detail": "low"}},
    "Responses": lambda: {"type": "input_image", "image_url": url(ONE)},
    "Anthropic": lambda: {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": encoded(ONE)},
    },
    "MCP": lambda: {"type": "image", "data": encoded(ONE), "mimeType": "image/png"},
    "MCP's resource": lambda: {"type": "resource", "resource": {"blob": encoded(ONE), "mimeType": "image/png"}},
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("alone", [True, False])
def test_an_image_in_any_form_reaches_the_model_from_start_step_and_a_tool(tokenizer, form, alone):
    value = FORMS[form]() if alone else ["a", text("b"), FORMS[form](), "c"]
    played = play(tokenizer, *turns(tokenizer, "More", CALL, "End"), env=showing(value, prompt=value))
    contents = [each["content"] for each in (*played.result.prompt, *played.result.transcript[1::2])]
    assert list(map(seen, contents)) == ["<ONE>" if alone else "a\nb<ONE>c"] * 3 and played.result.reward == 1
    for ids in played.fed:
        (placed,) = placed_images(ids)
        assert placed.image.open() == ONE.open() and len(placed.places) == ids.count(IMAGE_ID) == 6


def test_a_result_that_holds_images_is_json_around_them_and_other_data_stays_json(tokenizer):
    hits = [{"type": "image", "url": "https://example.com/a.png"}, {"type": "image"}]
    page = {"shots": [ONE.open(), {"type": "image_url", "image_url": url(TWO)}], "title": "A"}
    for result, shown in (hits, json.dumps(hits)), (page, '{"shots": [<ONE>, <TWO>], "title": "A"}'):
        assert seen(play(tokenizer, *turns(tokenizer, CALL, "End"), env=showing(result)).results[0]) == shown


def test_start_gets_the_row_s_images_as_pil_images_and_may_return_them_change_them_or_name_them(tokenizer):
    row = {"prompt": [message("user", [image_part(ONE), text("Go.")])], "images": [ONE]}

    def prompt(given):
        assert given["images"][0].tobytes() == ONE.open().tobytes()
        given["images"][0].paste("red", (0, 0, 4, 4))
        return [*given["prompt"], message("user", [{"type": "image"}, {"type": "image", "image": given["images"][0]}])]

    kept, named, changed = images_in(play(tokenizer, "a", env=showing("", prompt), row=row).result.prompt)
    assert kept == named == ONE and changed.open().getpixel((0, 0)) == (255, 0, 0)


def test_a_canvas_that_is_drawn_on_again_leaves_earlier_observations_alone_and_an_equal_one_is_stored_once(
    tokenizer, monkeypatch
):
    written, as_png = [], image_files.as_png
    monkeypatch.setattr(image_files, "as_png", lambda image: written.append(1) or as_png(image))

    class Painting(cf.Env):
        canvas = Image.new("RGB", (16, 16))

        def step(self, said):
            self.canvas.paste(said, (0, 0, 16, 16))
            return self.canvas, 0

    played = play(tokenizer, *turns(tokenizer, "red", "blue", "red", "red"), env=Painting)
    colours = [image.open().getpixel((0, 0)) for image in images_in(played.result.transcript)]
    assert colours == [(255, 0, 0), (0, 0, 255), (255, 0, 0)] and len(written) == 2


def test_a_class_for_trl_adds_images_to_the_prompt_and_returns_them_from_tools(tokenizer):
    class Screen:
        def reset(self, images, **_):
            self.first = images[0]
            return [{"type": "image", "image": TWO.open()}, text("Now.")]

        def look(self):
            """Looks."""
            return [{"type": "image", "image": self.first}, text("Before.")]

    played = play(tokenizer, *turns(tokenizer, CALL, "End"), env=Screen, row={"prompt": "Go.", "images": [ONE]})
    assert seen(played.result.prompt[0]["content"]) == "Go.<TWO>Now." and seen(played.results[0]) == "<ONE>Before."
    assert len(placed_images(played.ids)) == 2


@pytest.mark.needs("mcp")
def test_an_mcp_server_s_images_reach_the_model_also_with_an_error(tokenizer):
    from mcp.types import CallToolResult, ImageContent, TextContent

    from tests.envs.mcp_server import FastMCP

    server, failures = FastMCP("screen", log_level="CRITICAL"), iter([False, True, False])
    blocks = [
        TextContent(type="text", text="Here:"),
        ImageContent(type="image", data=encoded(ONE), mimeType="image/png"),
    ]

    @server.tool()
    def look() -> CallToolResult:
        return CallToolResult(content=blocks, isError=next(failures))

    with serving(server.streamable_http_app()) as address:
        screen = cf.MCP(f"{address}/mcp")

        class Task(cf.Env):
            tools = (screen,)

            async def step(self, said):
                return {"More": await screen.call("look") if said == "More" else None, "Again": blocks}.get(said), 0

        played = play(tokenizer, *turns(tokenizer, CALL, CALL, "More", "Again", "End"), env=Task)
    shown = [seen(each["content"]) for each in played.result.transcript[1::2]]
    assert shown == ["Here:<ONE>", "Error: Here:<ONE>", "Here:<ONE>", "Here:<ONE>"] and played.count("tool_errors") == 1


@pytest.mark.needs("openenv")
def test_an_openenv_server_s_screens_reach_the_model(tokenizer, monkeypatch):
    monkeypatch.setenv("GRADIO_ANALYTICS_ENABLED", "False")
    monkeypatch.setenv("FASTMCP_CHECK_FOR_UPDATES", "off")
    from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app

    class Key(Action):
        key: str

    class Screen(Observation):
        screenshot: str
        title: str

    class Game(Environment):
        state = State()

        def reset(self, seed=None):
            return Screen(screenshot=encoded(ONE), title="Start")

        def step(self, action):
            return Screen(screenshot=url(TWO), title=action.key, done=action.key == "End")

    def chosen(fields):
        return [fields["title"], {"type": "image", "image": fields["screenshot"]}]

    with serving(create_fastapi_app(Game, Key, Screen)) as address:
        for observation, shown in (None, ["Go.<ONE>Start", "<TWO>Up"]), (chosen, ["Go.\n\nStart<ONE>", "Up<TWO>"]):
            played = play(tokenizer, *turns(tokenizer, "Up", "End"), env=cf.OpenEnv(address, observation=observation))
            assert [seen(each["content"]) for each in (played.result.prompt[0], played.result.transcript[1])] == shown


@pytest.mark.parametrize(
    ("fields", "shown"),
    [
        ({"screen": "ONE", "hint": "Go.", "metadata": {"answer": "TWO"}}, "<image>Go."),
        ({"screen": "data:text/plain,a"}, "data:text/plain,a"),
        ({"screens": [{"png": "ONE"}], "score": 3}, '{"screens": [{"png": <image>}], "score": 3}'),
    ],
)
def test_an_openenv_observation_shows_its_fields_that_are_images(fields, shown):
    content = observation_content(json.loads(json.dumps(fields).replace("ONE", encoded(ONE)).replace("TWO", url(TWO))))
    assert (content if isinstance(content, str) else "".join(part.get("text", "<image>") for part in content)) == shown


def test_a_long_result_loses_text_first_and_never_a_part_of_an_image(tokenizer):
    small, large = map(tokenizer.image_tokens, (ONE, TWO))
    env, script = showing(["~" * 50, TWO.open(), "^" * 50, ONE.open()]), turns(tokenizer, CALL, "End")
    for limit, shown in (
        (small + large + 100, "~" * 50 + "<TWO>" + "^" * 50 + "<ONE>"),
        (small + large + 10, "~" * 10 + "<TWO><ONE>\n[cut: 90 more characters]"),
        (small + 2, "~~<ONE>\n[cut: 98 more characters and 1 image]"),
        (1, "~\n[cut: 99 more characters and 2 images]"),
    ):
        assert seen(play(tokenizer, *script, env=env, max_result_tokens=limit).results[0]) == shown


@pytest.mark.parametrize("turn", [CALL, "More"])
def test_an_observation_is_cut_to_the_context_with_whole_images(tokenizer, turn):
    env, script = showing(["~" * 500, *[TWO.open()] * 4]), turns(tokenizer, turn, "End")
    whole = play(tokenizer, *script, env=env)
    kept = set()
    for room in range(50, 270, 14):
        context = len(whole.fed[0]) + len(whole.sampled[0]) + room
        played = play(tokenizer, *script, env=env, context=context, max_new_tokens=len(whole.sampled[0]))
        placed = placed_images(played.ids)
        assert len(played.ids) <= context and played.ids.count(IMAGE_ID) == 16 * len(placed)
        assert len(placed) == len(list(images_in(played.result.transcript)))
        kept.add(len(placed))
    assert len(kept) > 2 and 4 in kept


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ({"type": "image", "image": ONE.read()[:200]}, "it is damaged or cut short"),
        (Image.open(io.BytesIO(ONE.read()[:200])), "it is damaged, cut short or closed"),
        (Image.new("1", (12_000, 12_000)), "it has 12,000 × 12,000 pixels, over data.max_image_pixels"),
        (Image.new("RGB", (600, 2)), "cannot take an image of 600 × 2 pixels"),
        ({"type": "image_url", "image_url": {"url": "http://127.0.0.1:1/a.png"}}, "fetches no URL and reads no path"),
        ({"type": "image", "image": __file__}, "fetches no URL and reads no path"),
        ({"type": "image", "image": np.zeros((8, 8, 3), np.uint8)}, "it is of the type ndarray; give a PIL image"),
    ],
    ids=["file", "PIL", "large", "narrow", "URL", "path", "array"],
)
def test_an_unusable_image_fails_its_episode_and_says_where_it_came_from(tokenizer, value, cause):
    for where, turn, prompt in (
        ("its prompt", "", value),
        ("an observation", "More", None),
        ("the result of look", CALL, None),
    ):
        result = play(tokenizer, *turns(tokenizer, turn, "End"), env=showing(value, prompt)).result
        assert result.error.startswith(f"an image in {where} cannot be used: ") and cause in result.error
        assert result.finish_reason == "error" and math.isnan(result.reward)


def test_a_prompt_whose_images_cannot_be_truncated_fails_only_its_episode(tokenizer):
    env, data = showing("", [TWO.open()] * 9), {"max_prompt_tokens": 100, "long_prompts": "truncate"}
    assert (
        "an image is never cut" in play(tokenizer, "a", env=env, data=data, context=100, max_new_tokens=9).result.error
    )


def test_an_image_needs_a_model_that_reads_it_and_a_chat(shelf, tokenizer):
    of_text = Tokenizer.load(shelf.lm, with_vision=True)
    error = play(of_text, *turns(of_text, CALL, "End"), env=showing(ONE.open())).result.error
    assert "the result of look cannot be used: the model reads no images, because" in error

    class Plain(cf.Env):
        def step(self, said):
            return ONE.open(), 0

    assert "give the prompt as messages" in play(tokenizer, "a", "b", env=Plain, row={"prompt": "Go."}).result.error


@pytest.mark.needs("trl")
def test_an_episode_is_what_a_real_template_writes_and_that_numbers_its_images(tokenizer_with):
    tokenizer = tokenizer_with(TEMPLATES["qwen3_vl"].read_text().replace("<|im_end|>", tokenizer_with().hf.eos_token))
    row = {"prompt": [message("user", [image_part(TWO)])], "chat_template_kwargs": {"add_vision_id": True}}
    played = play(tokenizer, *turns(tokenizer, "More", CALL, "More", "End"), env=showing(["a", ONE.open()]), row=row)
    tools = [{"type": "function", "function": showing("").tools[0].schema}]
    chat = [*row["prompt"], *played.result.transcript]
    written = tokenizer.hf.apply_chat_template(chat, tools=tools, add_vision_id=True, tokenize=False)
    assert "Picture 4" in written and tokenizer.decode(played.ids, special=True) == "<s>" + written.removesuffix("\n")


@pytest.mark.needs("trl")
def test_a_result_s_images_follow_it_if_the_template_writes_only_its_text(tokenizer_with):
    source = TEMPLATES["qwen3_vl"].read_text().replace("<|im_end|>", tokenizer_with().hf.eos_token)
    before, of_results = source.split('message.role == "tool"')
    tokenizer = tokenizer_with(before + 'message.role == "tool"' + of_results.replace("<|image_pad|>", ""))
    played = play(tokenizer, *turns(tokenizer, CALL, "End"), env=showing(["a", ONE.open()]))
    result, _, after = tokenizer.decode(played.fed[1], special=True).partition("</tool_response>")
    assert result.endswith("a[image]\n") and "user\n<|vision_start|><|image_pad|><|vision_end|>" in after
    assert seen(played.results[0]) == "a<ONE>"
