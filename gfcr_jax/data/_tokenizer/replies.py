"""Writes the replies of a given conversation as the model would have to sample them."""

import itertools
import os
from collections.abc import Callable, Iterator, Sequence

from gfcr_jax.data._tokenizer.tokenizer import SLOT, Schema, Tokenizer
from gfcr_jax.data._tokenizer.turns import Message
from gfcr_jax.errors import require


def written_turns(
    tokenizer: Tokenizer,
    tools: Sequence[Schema],
    chat: Callable[[int], list[Message]],
    messages: Sequence[Message],
    after_turn: Callable[[Sequence[Message]], str],
) -> Iterator[tuple[bool, str]]:
    """Each stretch of text after the prompt, with whether the model writes it.

    A reply is rendered as the last of its conversation, since thinking models' templates cut earlier ones.

    Args:
        chat: The prompt and so many of `messages`, as the model is shown them.
        after_turn: What the template writes from the end of a reply's text to the start of the next.
    """
    replies = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
    for at, following in itertools.zip_longest(replies, replies[1:]):
        reply, closing = _reply(tokenizer, tools, chat(at), messages[at])
        if following is None:
            # A template that ignores `add_generation_prompt` opens another turn, which is no part of this one.
            asked = [{"role": "user", "content": "?"}]
            always_opens = tokenizer.render_whole(asked, tools) == tokenizer.render(asked, tools)
            ending = tokenizer.leading_markup(closing)
            yield True, reply.removesuffix(closing) + ending if always_opens and ending else reply
            return
        require(following > at + 1, "two assistant messages follow each other. Join them into one.")
        between = after_turn(messages[at + 1 : following])
        # Some templates end a whole conversation with more than they put after a turn.
        shared = os.path.commonprefix([closing, between])  # noqa: RUF071
        shared = shared if shared == closing else tokenizer.leading_markup(shared) or shared
        yield True, reply.removesuffix(closing) + shared if reply.endswith(closing) else reply
        yield False, between.removeprefix(shared)


def _reply(
    tokenizer: Tokenizer, tools: Sequence[Schema], earlier: list[Message], message: Message
) -> tuple[str, str]:
    """The reply's text from where sampling would start, and the template's ending that it includes."""
    is_begun = earlier[-1]["role"] == "assistant"
    earlier_turns = earlier[:-1] if is_begun else earlier
    _, closing = tokenizer.around_reply([*earlier_turns, {"role": "assistant", "content": SLOT}], tools)
    if is_begun:
        return message["content"] + closing, closing
    asked, whole = tokenizer.render(earlier, tools), tokenizer.render_whole([*earlier, message], tools)
    reply = whole.removeprefix(asked)
    if whole.startswith(asked) and _letters(message["content"]) in _letters(reply):
        return reply, closing
    # The template drops the reasoning, or opens the turn in another way when it samples.
    require(
        not message.get("tool_calls"),
        "the model's chat template does not write a tool call where the model would. Put the call in the "
        "message's content, as the model writes it.",
    )
    reasoning = message.get("reasoning_content") or message.get("thinking")
    text = f"<think>\n{reasoning}\n</think>\n\n{message['content']}" if reasoning else message["content"]
    if asked.rstrip().endswith("<think>"):
        text = text.lstrip().removeprefix("<think>").lstrip() if "</think>" in text else f"</think>\n\n{text}"
    return text + closing, closing


def _letters(text: str) -> str:
    return "".join(text.split())
