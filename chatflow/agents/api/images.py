"""The images of a request. Only inline data is taken: the endpoint fetches no URL, and reads no path or stored file."""

from typing import NamedTuple

from chatflow.agents.api import limits
from chatflow.agents.api.fields import Fields
from chatflow.agents.chat import BadRequest, ChatRequest, ChatSession
from chatflow.envs.content import Content, image_parts
from chatflow.envs.image_reader import UnusableImage

ONLY_INLINE = "the endpoint fetches no URL and reads no path or stored file, so send the image's own data in base64"


class EncodedImage(NamedTuple):
    """An image as a request has it, until `read_images` has checked it."""

    text: str
    """A data URL, or base64."""
    place: str


def require_input(part: Fields, role: str) -> None:
    """Refuses an image in a message that is neither the user's nor a tool's."""
    if role not in ("user", "tool"):
        part.refuse("type", "an image must be in a message of the user or in a tool's result")


def at_url(holder: Fields, name: str) -> Content:
    """The image whose URL is in a field. That is not quoted in an error, since it may hold a signature."""
    if (url := holder.require(name, str))[:5].lower() != "data:":
        holder.fail(name, f'must be a URL that begins with "data:": {ONLY_INLINE}.', "invalid_image_url")
    return in_field(holder, name, url)


def in_field(holder: Fields, name: str, text: str) -> Content:
    return [{"type": "image", "image": EncodedImage(text, holder.place_of(name))}]


async def read_images(request: ChatRequest, session: ChatSession) -> None:
    """Puts an `ImageRef` into each image's part, in place, so that a stored response does not keep the base64."""
    parts = [part for message in request.messages for part in image_parts(message["content"])]
    if len(parts) > limits.MAX_IMAGES:
        raise BadRequest(f"The request has {len(parts):,} images, and the limit is {limits.MAX_IMAGES:,}.")
    for part in parts:
        if isinstance(encoded := part["image"], EncodedImage):
            try:
                part["image"] = await session.read_image(encoded.text)
            except UnusableImage as error:
                fault = f"`{encoded.place}` is an image that cannot be used: {error}."
                raise BadRequest(fault, encoded.place, "invalid_image") from None
