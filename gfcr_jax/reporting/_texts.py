"""Prompts and completions as the page shows them."""

import json
from collections.abc import Collection
from typing import Any


def prompt_text(prompt: Any) -> str:
    """A string as it is, and a conversation with one message a line."""
    if isinstance(prompt, list):
        return "\n".join(map(prompt_text, prompt))
    if isinstance(prompt, dict) and "role" in prompt:
        return f"{prompt['role']}: {prompt_text(prompt.get('content', ''))}"
    return prompt if isinstance(prompt, str) else json.dumps(prompt, ensure_ascii=False)


def shortened(text: str, limit: int) -> str:
    """Leaves out the middle, because an answer is at the end."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}\n[{len(text) - limit:,} characters left out]\n{text[-limit // 2 :]}"


def excerpt(text: str, among: Collection[str], width: int) -> str:
    """A piece of a long text that tells it from the others: from just before they part."""
    if len(text) <= width:
        return text
    long = {each for each in among if len(each) > width}
    first, last = min(long), max(long)  # what these two share, all share
    shared = next((at for at, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), len(first))
    start = max(shared - width // 4, 0) if len(long) > 1 else 0
    return f"{'...' if start else ''}{text[start : start + width]}{'...' if text[start + width :] else ''}"
