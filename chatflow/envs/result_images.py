"""Shows the images in tools' results through a chat template that writes only the text of a result."""

from itertools import groupby

from chatflow.data.images import image_part, images_in, naming_images, text_part
from chatflow.tokenization.template import CALLING, IMAGE, QUESTION, RESULT, ChatTemplate, Message, Messages


def with_result_images_shown(template: ChatTemplate, chat: Messages) -> Messages:
    """Moves the images of tool results into a user's message after them, if the template would drop them.

    The results keep a name in each image's place.
    """
    if not any(images_in([each for each in chat if each["role"] == "tool"])) or template.learn(_shows_result_images):
        return chat
    shown: list[Message] = []
    for are_results, run in groupby(chat, lambda message: message["role"] == "tool"):
        messages = list(run)
        if are_results and (images := list(images_in(messages))):
            shown += [
                {**each, "content": naming_images(each["content"])} if any(images_in([each])) else each
                for each in messages
            ]
            shown.append({"role": "user", "content": list(map(image_part, images))})
        else:
            shown += messages
    return shown


def _shows_result_images(template: ChatTemplate) -> bool:
    result = {**RESULT, "content": [text_part(RESULT["content"]), IMAGE]}
    return RESULT["content"] in template.probe([QUESTION, CALLING, result])
