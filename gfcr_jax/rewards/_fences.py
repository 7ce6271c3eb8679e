"""Finds the code in a Markdown reply."""

import re
from typing import NamedTuple

_OPENING = re.compile(r"(?P<before>[^`]*)(?P<fence>`{3,}) ?(?P<language>[\w+#-]*)(?P<after>.*)")


class Block(NamedTuple):
    """A fenced block. Its language is in lower case, and empty if none is named."""

    language: str
    code: str


def fenced_blocks(text: str) -> list[Block]:
    """Returns the fenced blocks that are not blank, in order. The last may be unclosed."""
    blocks = []
    lines = iter(text.replace("\r\n", "\n").split("\n"))
    for line in lines:
        if not (opening := _OPENING.match(line)):
            continue
        fence, language = opening["fence"], opening["language"].lower()
        if fence in opening["after"]:  # All on one line.
            code = (opening["language"] + opening["after"]).partition(fence)[0]
            code = re.sub(r"^(?:sql|sqlite|python)\s", "", code, flags=re.IGNORECASE)
            blocks.append(Block("", code.strip()))
            continue
        # A block inside a list item is indented along with its fence.
        margin = opening["before"] if opening["before"].isspace() else ""
        body = []
        for inner in lines:
            if inner.lstrip().startswith(fence):
                break
            code = inner.removeprefix(margin)
            body.append(code.rstrip("`") if inner.endswith(fence) else code)
            if inner.endswith(fence):
                break
        blocks.append(Block(language, "\n".join(body)))
    return [block for block in blocks if block.code.strip()]


def answer_text(text: str) -> str:
    """Returns what is inside the last `<answer>` tags, or all the text if there are none."""
    return text.rpartition("<answer>")[2].partition("</answer>")[0]
