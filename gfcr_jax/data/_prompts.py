"""Takes a data set from its rows, through templates, to token ids."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from gfcr_jax.data._images.marks import MARK, texts_of, without_marks
from gfcr_jax.data._prompt_set import Entry, PromptSet, PromptSetBuilder
from gfcr_jax.data._readers.named_sources import listed_sources, named_sources
from gfcr_jax.data._readers.sources import Source, source_name
from gfcr_jax.data._rows.reader import PlacedRows
from gfcr_jax.data._tokenizer.chat import PromptFormat
from gfcr_jax.data._tokenizer.tokenizer import Schema, Tokenizer
from gfcr_jax.data._values import Prompt, as_prompt, is_missing
from gfcr_jax.errors import UserError, require

_BATCH_ROWS = 1024
_BATCH_BYTES = 2**20


def load_prompts(
    source: Source | Mapping[str, Source],
    tokenizer: Tokenizer,
    *,
    max_prompt_tokens: int,
    prompt_column: str | None = None,
    answer_column: str | None = None,
    encoding: str | None = None,
    system_prompt: str | None = None,
    template: Callable[[dict[str, Any]], Prompt] | None = None,
    chat: str = "auto",
    tools: Sequence[Schema] = (),
    overlong: str = "drop",
    duplicates: str = "drop",
) -> PromptSet:
    """Reads, templates and tokenises every prompt. The caller shows the result's `summary`.

    Args:
        source: Anything that `read_rows` takes, or a dict of such sources by name.
        tokenizer: From `load_tokenizer`.
        max_prompt_tokens: The longest prompt to keep, counted after all templating.
        prompt_column: As in `read_rows`.
        answer_column: As in `read_rows`.
        encoding: As in `read_rows`.
        system_prompt: Text that the model sees before every prompt. Rows do not show it.
        template: Maps a row to the prompt that replaces its own, as text or messages.
        chat: "auto" sends a string through the chat template as a user message, if there is a template and
            the string is not its output already. "never" leaves strings plain.
        tools: JSON schemas of the tools to show with every prompt, in transformers' `get_json_schema` form.
        overlong: "drop" counts and leaves out prompts over the limit; "error" stops at the first.
        duplicates: "drop" keeps the first of equal rows; "keep" only counts them, for evaluation sets.

    Raises:
        UserError: A row is broken or ambiguous, or no prompt is left.
    """
    _check_choice("chat", chat, ("auto", "never"))
    _check_choice("overlong", overlong, ("drop", "error"))
    _check_choice("duplicates", duplicates, ("drop", "keep"))
    if template is not None and not callable(template):
        raise UserError(f"template is {template!r}. Give a function from a row to its prompt.")

    if (images := tokenizer.image_processor) and images.placeholder in (system_prompt or ""):
        raise UserError(f"data.system_prompt has {images.placeholder}, the model's placeholder. Remove it.")

    is_chosen = template is not None or prompt_column is not None
    format = PromptFormat(
        tokenizer, system_prompt=system_prompt, chat=chat, tools=tools, has_chosen_prompts=is_chosen
    )
    builder = PromptSetBuilder(format, max_prompt_tokens, overlong == "drop", duplicates == "drop")

    def entries(part: Source, name: str) -> Iterator[Entry]:
        files = None if format.images is None else format.images.files
        rows = PlacedRows(part, prompt_column, answer_column, encoding=encoding, images=files)
        for place, row in rows:
            try:
                if template is not None:
                    made, where = _apply_template(template, row), f"{name}, {place}"
                    row["prompt"] = (
                        rows.images.templated(made, row["prompt"], where) if rows.images else as_prompt(made)
                    )
                _check_places_of_images(row["prompt"], tokenizer)
                entry = builder.admit(place, format.shown(row["prompt"]), row)
            except UserError as error:
                raise UserError(f"{name}, {place}: {error}") from error.__cause__
            if entry is not None:
                yield entry

    sources = named_sources("train", source) or {"train": source}
    for label, each in sources.items():
        for part in listed_sources(each):
            name = source_name(part)
            name += f" {label!r}" if len(sources) > 1 and not isinstance(part, str | os.PathLike) else ""
            with builder.reading(label, name):
                for batch in _batches(entries(part, name)):
                    for entry, ids in zip(batch, _encode(batch, format, name), strict=True):
                        builder.add(entry, ids)
    return builder.finish()


def _check_choice(option: str, value: str, choices: tuple[str, str]) -> None:
    require(value in choices, f"{option} is {value!r}. Set it to {choices[0]!r} or {choices[1]!r}.")


def _apply_template(template: Callable[[dict[str, Any]], Prompt], row: dict[str, Any]) -> Any:
    try:
        prompt = template(dict(row))
    except UserError:
        raise
    except Exception as error:
        raise UserError(
            f"the prompt template raised {type(error).__name__}: {error}. The row has the columns "
            f"{', '.join(row)}; change the template or the row."
        ) from error
    if is_missing(prompt):
        raise UserError(f"the prompt template returned {prompt!r}. Return text or a list of messages.")
    return prompt


def _check_places_of_images(prompt: Prompt, tokenizer: Tokenizer) -> None:
    if tokenizer.image_processor is None:
        return
    placeholder = tokenizer.image_processor.placeholder
    require(
        not any(placeholder in text for text in texts_of(prompt)),
        f"the prompt's text has {placeholder}, the model's own placeholder, with no image for it. Remove it, "
        "or write <image> and give the image in an `images` column.",
    )
    require(
        not (
            isinstance(prompt, str)
            and MARK.match(prompt)
            and tokenizer.is_rendered_chat(without_marks(prompt, ""))
        ),
        "the prompt is already in the model's chat format, so write <image> in it where each image goes.",
    )


def _batches(entries: Iterable[Entry]) -> Iterator[list[Entry]]:
    batch: list[Entry] = []
    size = 0
    for entry in entries:
        batch.append(entry)
        size += len(entry.pickled_row)
        if len(batch) == _BATCH_ROWS or size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _encode(batch: list[Entry], format: PromptFormat, name: str) -> list[list[int]]:
    try:
        return format.encode_shown([entry.shown for entry in batch])
    except UserError as error:
        if len(batch) == 1:
            raise UserError(f"{name}, {batch[0].place}: {error}") from None
    return [_encode([entry], format, name)[0] for entry in batch]  # one by one, to name the row at fault
