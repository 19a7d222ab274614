"""Images in requests, from the real clients to a real episode's session, whose model always says "Ok"."""

import base64
import threading
from types import SimpleNamespace

import pytest
from PIL import Image

from chatflow.agents.api import limits
from chatflow.data import image_files
from chatflow.data.image_files import as_png
from chatflow.data.image_tokens import placed_images
from chatflow.data.images import ImageRef
from chatflow.flow.leaves import replace_leaves
from chatflow.tokenization.tokenizer import Tokenizer
from scripts.harness.vision import picture
from tests.agents.api.endpoints import ScriptedEpisode, answer_on
from tests.agents.scripted import Scripted

pytestmark = pytest.mark.needs("openai", "anthropic")
ONE, TWO, THREE = map(picture, range(3))
CALL = '<tool_call>\n{"name": "look", "arguments": {}}\n</tool_call>'


def encoded(data):
    return base64.b64encode(data).decode()


class Chat:
    """Each API's class has its client's forms of an image, of a request and of a tool's result."""

    path, place = "chat/completions", "messages[0].content[1].image_url.url"

    tools = ({"type": "function", "function": {"name": "look"}},)

    def __init__(self, endpoint, with_tools=True):
        import openai

        self.tools = self.tools if with_tools else ()
        self.client, self.refusal = (
            openai.OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key),
            openai.BadRequestError,
        )

    def image(self, data):
        return self.at_data_url(f"data:image/png;base64,{encoded(data)}")

    def at_data_url(self, url):
        return self.link(url)

    def link(self, url):
        return {"type": "image_url", "image_url": {"url": url, "detail": "auto"}}

    def user(self, image):
        return {"role": "user", "content": [{"type": "text", "text": "See:"}, image]}

    def ask(self, history):
        return [self.client.chat.completions.create(model="m", messages=history, tools=self.tools).choices[0].message]

    def result(self, turn, image):
        return {"role": "tool", "tool_call_id": turn.tool_calls[0].id, "content": [image]}


class Responses(Chat):
    path, place = "responses", "input[0].content[1].image_url"
    tools = ({"type": "function", "name": "look"},)

    def link(self, url):
        return {"type": "input_image", "image_url": url, "detail": "auto"}

    def user(self, image):
        return {"role": "user", "content": [{"type": "input_text", "text": "See:"}, image]}

    def ask(self, history, **settings):
        self.last = self.client.responses.create(model="m", input=history, tools=self.tools, **settings)
        return self.last.output

    def result(self, turn, image):
        return {"type": "function_call_output", "call_id": turn.call_id, "output": [image]}


class Messages(Chat):
    path, place = "messages", "messages[0].content[1].source."
    tools = ({"name": "look", "input_schema": {"type": "object", "properties": {}}},)

    def __init__(self, endpoint, with_tools=True):
        import anthropic

        self.tools = self.tools if with_tools else ()
        self.client = anthropic.Anthropic(base_url=endpoint.anthropic_base_url, api_key=endpoint.api_key)
        self.refusal = anthropic.BadRequestError

    def at_data_url(self, url):
        source = {"type": "base64", "media_type": url[5:].partition(";")[0], "data": url.partition(",")[2]}
        return {"type": "image", "source": source}

    def link(self, url):
        return {"type": "image", "source": {"type": "url", "url": url}}

    def ask(self, history):
        self.last = self.client.messages.create(model="m", messages=history, tools=self.tools, max_tokens=99)
        return [{"role": "assistant", "content": self.last.content}]

    def result(self, turn, image):
        return {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": turn["content"][0].id, "content": [image]}],
        }


APIS = [Chat, Responses, Messages]


@pytest.fixture(scope="module")
def tokenizer(vision_model):
    return Tokenizer.load(vision_model("qwen3_vl"), with_vision=True)


@pytest.fixture
def begin(served, tokenizer):
    def begin(api, tokenizer=tokenizer, **settings):
        model = Scripted(tokenizer, **settings)
        model.say("Ok" + tokenizer.hf.eos_token)
        model.session.requests = None
        episode = ScriptedEpisode(served, model.session)
        return api(episode.endpoint), model, episode

    return begin


@pytest.fixture
def decoded(monkeypatch):
    """Notes each decoding, and holds it while `may_go_on` is clear."""
    noted = SimpleNamespace(count=0, begun=threading.Event(), may_go_on=threading.Event())
    noted.may_go_on.set()
    checked_size = image_files.checked_size

    def noting(*arguments):
        noted.count += 1
        noted.begun.set()
        assert noted.may_go_on.wait(60)
        return checked_size(*arguments)

    monkeypatch.setattr(image_files, "checked_size", noting)
    return noted


def images_of(model):
    return [[placed.image for placed in placed_images(ids)] for ids in model.rollouts]


@pytest.mark.parametrize("history", ["extend", "template"])
@pytest.mark.parametrize("api", APIS)
def test_a_resent_history_goes_on_without_decoding_again_and_another_image_forks(
    begin, decoded, tokenizer, api, history
):
    client, model, _ = begin(api, history=history)
    one, two, three = (client.image(image.read()) for image in (ONE, TWO, THREE))
    model.say(CALL + tokenizer.hf.eos_token)
    chat = [client.user(one), *client.ask([client.user(one)])]
    model.say("Ok" + tokenizer.hf.eos_token)
    longer = [*chat, client.result(chat[-1], two)]
    client.ask([*longer, *client.ask(longer), client.user(one)])
    assert images_of(model) == [[ONE, TWO, ONE]] and decoded.count == 2
    client.ask([*chat, client.result(chat[-1], three)])
    client.ask([client.user(three), *longer[1:]])
    assert images_of(model)[1:] == [[ONE, THREE], [THREE, TWO]] and decoded.count == 3
    assert [branch.trained_from > 0 for branch in model.branches].count(True) == 1 and len(set(model.seeds)) == 5


def test_a_stored_response_goes_on_with_its_images_and_holds_no_base64(begin, served):
    client, model, episode = begin(Responses)
    client.ask([client.user(client.image(ONE.read()))])
    client.ask([client.user(client.image(TWO.read()))], previous_response_id=client.last.id)
    assert images_of(model) == [[ONE, TWO]]
    stored, held = served.server._episodes[episode.endpoint.api_key].responses.stored[client.last.id], []
    assert "iVBOR" not in str(replace_leaves(stored.items, ImageRef, held.append)) and held == [ONE, TWO]


def test_the_count_of_tokens_has_an_image_s(begin):
    client, _, _ = begin(Messages)
    counts = []
    for image in ONE, picture(0, 32, 32):
        chat = [client.user(client.image(image.read()))]
        counts.append(client.client.messages.count_tokens(model="m", messages=chat, tools=client.tools).input_tokens)
        client.ask(chat)
        assert counts[-1] == client.last.usage.input_tokens
    assert counts[1] - counts[0] == 16 - 6


def test_the_endpoint_answers_others_while_an_image_is_decoded(begin, decoded):
    client, model, episode = begin(Chat)
    decoded.may_go_on.clear()
    waiting = episode.send(client.path, {"messages": [client.user(client.image(ONE.read()))]})
    assert decoded.begun.wait(60)
    client.ask([{"role": "user", "content": "Hi"}])
    decoded.may_go_on.set()
    assert answer_on(waiting).status == 200 and images_of(model) == [[], [ONE]]


@pytest.mark.parametrize("api", APIS)
def test_an_image_that_is_not_inline_or_not_usable_gets_400_in_the_api_s_form(begin, shelf, tmp_path, api):
    (file := tmp_path / "a.png").write_bytes(ONE.read())
    client, model, episode = begin(api)
    of_text, _, _ = begin(api, Tokenizer.load(shelf.lm, with_vision=True))
    links = f"{episode.endpoint.base_url}/models?signature=SECRET", file.as_uri(), str(file)
    for asker, image, cause in (
        *((client, client.link(link), "fetches no URL and reads no path") for link in links),
        (client, client.image(ONE.read()[:200]), "damaged or cut short"),
        (client, client.image(str(file).encode()), "cannot be read as an image"),
        (client, client.image(b""), "it is empty"),
        (
            client,
            client.image(as_png(Image.new("1", (1001, 1000)))),
            "1,001 × 1,000 pixels, over data.max_image_pixels",
        ),
        (client, client.image(as_png(Image.new("1", (600, 2)))), "cannot take an image of 600 × 2 pixels"),
        (of_text, client.image(ONE.read()), "the model reads no images"),
    ):
        with pytest.raises(client.refusal) as refused:
            asker.ask([client.user(image)])
        error = refused.value.response.json()["error"]
        assert error["message"].startswith(f"`{api.place}") and cause in error["message"]
        assert error["type"] == "invalid_request_error" and "SECRET" not in error["message"]
    image = client.image(ONE.read())
    for chat, cause in (
        ([client.user(image) | {"role": "assistant"}], "must be in a message of the user"),
        ([client.user(image) | {"role": "system"}], "must be in a message of the user"),
        ([{"role": "user", "content": [image] * (limits.MAX_IMAGES + 1)}], "the limit is 1,000"),
    ):
        with pytest.raises(client.refusal, match=cause):
            client.ask(chat)
    assert model.rollouts == []


def test_a_stored_file_is_refused(begin):
    for api, image in (
        (Responses, {"type": "input_image", "file_id": "file-1"}),
        (Messages, {"type": "image", "source": {"type": "file", "file_id": "file-1"}}),
    ):
        client, _, _ = begin(api)
        with pytest.raises(client.refusal, match="reads no path or stored file"):
            client.ask([client.user(image)])


def test_images_that_fill_the_context_say_so(begin):
    client, _, _ = begin(Chat, context=1000)
    with pytest.raises(client.refusal, match="prompt is too long") as refused:
        client.ask([{"role": "user", "content": [client.image(ONE.read())] * 900}])
    assert refused.value.code == "context_length_exceeded"
