"""Answers prompts with a model, or with a run as it was trained.

One prompt's answer is printed as it is. Otherwise each line is JSON, with `prompt` and `completion`.

examples:
  gfcr sample HuggingFaceTB/SmolLM2-135M-Instruct "Name a river."
  gfcr sample runs/gsm8k --data test.jsonl --temperature 0.7 > answers.jsonl
"""

import argparse
import json
from typing import Any

import gfcr_jax as gfcr
from gfcr_jax.errors import require

_PASSED_ON = (
    *("max_new_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed", "stop"),
    *("system_prompt", "chat", "dtype"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face name or folder, or a run's workdir")
    add("prompts", nargs="*", metavar="PROMPT", help="text to answer")
    add("--image", action="append", metavar="FILE", help="show it at <image>, or else first; repeatable")
    add("--data", metavar="FILE", help="answer this file's prompts, and print its other columns too")
    add("--prompt-column", metavar="NAME", help="the file's prompt column, if its name is not a usual one")
    add("--encoding", metavar="NAME", help="the file's text encoding, such as cp1252, if it is read wrongly")
    add("--max-new-tokens", type=int, metavar="N", help="default: the run's, or 256")
    add("--temperature", type=float, metavar="T", help="default: 0, which is greedy")
    add("--top-k", type=int, metavar="K", help="default: 0, which keeps every token")
    add("--top-p", type=float, metavar="P", help="default: 1")
    add("--min-p", type=float, metavar="P", help="default: 0")
    add("--repetition-penalty", type=float, metavar="X", help="default: 1, which is none")
    add("--seed", type=int, metavar="N", help="default: 0")
    add("--stop", action="append", metavar="TEXT", help="end an answer with this string; repeatable")
    add("--system-prompt", metavar="TEXT", help="default: the run's")
    add("--chat", choices=["auto", "never"], help="whether text goes through the chat template")
    add("--dtype", choices=["float32", "bfloat16"], help="default: float32 on CPU, otherwise bfloat16")


def run(args: argparse.Namespace) -> None:
    from gfcr_jax.data import read_rows, to_json_value, with_descriptions

    require(bool(args.prompts) != bool(args.data), "Give either prompts after the model, or --data FILE.")
    require(not (args.image and args.data), "--image goes with prompts. With --data, use an `images` column.")
    rows = [{"prompt": _with_images(each, args.image)} for each in args.prompts]
    rows = rows or list(read_rows(args.data, prompt_column=args.prompt_column, encoding=args.encoding))
    options = {name: value for name in _PASSED_ON if (value := getattr(args, name)) is not None}
    texts = gfcr.sample(args.model, [row["prompt"] for row in rows], **options)
    if len(args.prompts) == 1:
        print(texts[0])
        return
    for row, text in zip(rows, texts, strict=True):
        print(json.dumps(with_descriptions(row) | {"completion": text}, default=to_json_value))


def _with_images(text: str, paths: list[str] | None) -> Any:
    """The images fill the text's tags, or else come first."""
    images = [{"type": "image", "path": path} for path in paths or ()]
    if not images:
        return text
    first, *rest = text.split("<image>") if "<image>" in text else [""] * len(images) + [text]
    require(len(rest) == len(images), f"A prompt has {len(rest)} <image> tag(s). Give one --image for each.")
    parts = [{"type": "text", "text": first}]
    for image, after in zip(images, rest, strict=True):
        parts += [image, {"type": "text", "text": after}]
    return [{"role": "user", "content": parts}]
