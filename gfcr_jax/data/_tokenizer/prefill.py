"""Opens the assistant's turn for a prompt that has already written the start of it."""

import re

_TAG = re.compile(r"</?(?:think|thinking|thought|reasoning|seed:think)>|\[/?THINK\]|◁/?think▷")
_LAST_TAGS = re.compile(rf"(?:(?:{_TAG.pattern})\s*){{1,2}}\Z")


def prefilled(before_message: str, generation_prompt: str, text: str) -> str:
    """Returns the conversation up to the opening of the assistant's turn, and then exactly `text`.

    A thinking model's template puts an empty reasoning block before an assistant's message, or cuts the
    message's own block out. Either would change what the model is to go on from.

    Args:
        before_message: What the template writes before the text of a final assistant message.
        generation_prompt: What it writes when that message is left out, for the model to write.
        text: The message's text.
    """
    if not text:
        return generation_prompt
    opening = _LAST_TAGS.sub("", before_message)
    asked = _LAST_TAGS.sub("", generation_prompt)
    tags = generation_prompt.removeprefix(asked)
    # `opening` may add a space or a channel's name. Mistral's drops the system message, so it is not used.
    if not opening.startswith(asked.rstrip()):
        opening = asked
    own_tag = _TAG.search(text)
    if own_tag and "/" not in own_tag[0]:
        return opening + text
    # The generation prompt's tags stay if they turn thinking off, or open the block that the text closes.
    return opening + (tags if "/" in tags or own_tag else "") + text
