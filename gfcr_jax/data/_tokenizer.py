"""A model's tokenizer, with the rules for BOS, EOS and chat templates in one place."""

import datetime
import functools
import json
import logging
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from gfcr_jax._errors import UserError
from gfcr_jax.data._template_settings import TemplateSettings
from gfcr_jax.data._values import Prompt

Schema = dict[str, Any]  # of a tool, as transformers' `get_json_schema` writes it

_GENERIC_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")
_CLOSING_TAG = re.compile(r"</.+>|\[/.+\]")
_TAG = re.compile(r"<.+>|\[.+\]")


class Tokenizer:
    """Turns prompts into token ids, and completions back into text. Made by `load_tokenizer`.

    Attributes:
        eos_ids: Every id that ends a completion, the tokenizer's own first.
        has_chat_template: Whether prompts may be lists of messages.
        template_source: The text of the chat template, or of all of them if there are several.
        vocab_size: The number of tokens, added ones included. A model's embedding may have more rows.
    """

    def __init__(self, backend: Any, eos_ids: Iterable[int], settings: TemplateSettings):
        self.eos_ids: tuple[int, ...] = tuple(dict.fromkeys(eos_ids))
        self.has_chat_template: bool = bool(backend.chat_template)
        templates = backend.chat_template or ""
        if isinstance(templates, dict):  # in whatever order the file system listed them
            templates = dict(sorted(templates.items()))
        self.template_source: str = str(templates)
        self.vocab_size: int = len(backend)
        self._backend = backend
        self._settings = settings
        self._start_ids = _ids_added_before_text(backend)
        self._control_ids = _control_ids(backend) | set(self.eos_ids)

    def encode_prompts(self, prompts: Sequence[Prompt], tools: Sequence[Schema] = ()) -> list[list[int]]:
        """Tokenises strings as they are, and lists of messages through the chat template.

        A string gets one BOS if the tokenizer adds one, and a chat gets what its template writes. No EOS is
        appended. A chat that ends in an assistant message is continued; any other opens the assistant's turn.
        """
        if not prompts:
            return []
        texts = [prompt if isinstance(prompt, str) else self.render(prompt, tools) for prompt in prompts]
        try:
            encoded = self._backend(
                texts, add_special_tokens=False, return_attention_mask=False, verbose=False
            )
        except Exception as error:  # the tokenizers library raises plain Exception
            raise UserError(
                f"the tokenizer cannot encode the prompt ({error}). Use only characters that it knows."
            ) from None
        start = self._start_ids
        return [
            start + ids if isinstance(prompt, str) and ids[: len(start)] != start else ids
            for prompt, ids in zip(prompts, encoded["input_ids"], strict=True)
        ]

    def encode(self, text: str) -> list[int]:
        """Tokenises a piece of a response, and adds nothing to it."""
        try:
            return self._backend(text, add_special_tokens=False, verbose=False)["input_ids"]
        except Exception as error:  # the tokenizers library raises plain Exception
            raise UserError(
                f"The tokenizer cannot encode {text!r:.80} ({error}). Use only characters that it knows."
            ) from None

    def decode(self, sequences: Iterable[Iterable[int]]) -> list[str]:
        """Returns each sequence's text without control tokens. Paired tags such as `<think>` stay."""
        return [
            self._backend.decode(
                [token for token in map(int, ids) if token not in self._control_ids],
                skip_special_tokens=False,
                clean_up_tokenization_spaces=False,
            )
            for ids in sequences
        ]

    def spell(self, ids: Iterable[int]) -> str:
        """Returns the text of the ids, control tokens and all."""
        return self._backend.decode(
            list(map(int, ids)), skip_special_tokens=False, clean_up_tokenization_spaces=False
        )

    def encode_continuation(self, text: str) -> list[int]:
        """Like `encode`, but without the space that SentencePiece puts at the start of a text."""
        eos = self.eos_ids[0]
        ids = self.encode(self.spell([eos]) + text)
        # Some EOS tokens swallow the whitespace after them, and some are not matched in text at all.
        return ids[1:] if ids[:1] == [eos] and self.spell(ids[1:]) == text else self.encode(text)

    def encodable(self, text: str) -> str:
        """Returns the text without the characters that the tokenizer refuses."""
        text = text.encode(errors="replace").decode()
        if self._can_encode(text):
            return text
        text = text.translate({ord(c): None for c in set(text) if not self._can_encode(c)})
        return text if self._can_encode(text) else ""

    def _can_encode(self, text: str) -> bool:
        try:
            self.encode(text)
        except UserError:
            return False
        return True

    @functools.cached_property
    def markup(self) -> frozenset[str]:
        """The tokens that give a chat its structure: the special ones, and tags that the template writes."""
        return frozenset(
            token.content
            for index, token in self._backend.added_tokens_decoder.items()
            if token.special
            or index in self._control_ids
            or (_TAG.fullmatch(token.content) and token.content in self.template_source)
        )

    def is_rendered_chat(self, text: str) -> bool:
        """Whether the text opens as the chat template's output does, and so must not go through it again."""
        return self.has_chat_template and text.lstrip().startswith(self._chat_openings)

    def render(self, messages: list[dict[str, Any]], tools: Sequence[Schema] = ()) -> str:
        """Returns what the chat template writes for the messages, ready for the assistant to go on."""
        if not self.has_chat_template:
            raise UserError(
                "the prompt is a list of messages, but the model's tokenizer has no chat template. "
                "Use an instruction-tuned model, or make the prompts plain text."
            )
        is_continued = messages[-1]["role"] == "assistant"
        try:
            return self._backend.apply_chat_template(
                messages,
                tools=list(tools) or None,
                tokenize=False,
                add_generation_prompt=not is_continued,
                continue_final_message=is_continued,
                **self._settings.arguments(list(tools) or None),
            )
        except Exception as error:  # a template is a program, and can fail in any way
            roles = ", ".join(message["role"] for message in messages)
            raise UserError(
                f"the model's chat template refuses messages with the roles {roles} ({error}). "
                "Change the messages to suit it."
            ) from None

    @functools.cached_property
    def _chat_openings(self) -> tuple[str, ...]:
        # Only the opening counts: an ordinary prompt may well mention a token such as <think>.
        bos = self._backend.bos_token or ""
        openings = [bos]
        added = sorted(self._backend.get_added_vocab(), key=len, reverse=True)
        for roles in (["user"], ["system", "user"]):
            try:
                rendered = self.render([{"role": role, "content": "text"} for role in roles])
            except UserError:
                continue
            rendered = rendered.lstrip().removeprefix(bos).lstrip()
            marker = re.match(r"<[^<>\s]+>|\[[^\[\]\s]+\]", rendered)  # such as Llama 2's [INST], not a token
            openings.append(next(filter(rendered.startswith, added), marker[0] if marker else ""))
        return tuple(filter(None, openings))


def vocabulary_of(tokenizer: Tokenizer) -> dict[str, int]:
    """The id of every token, added ones included."""
    return tokenizer._backend.get_vocab()


def _ids_added_before_text(backend: Any) -> list[int]:
    """Asks the tokenizer by example, since `add_bos_token` is often absent or wrong."""
    added = set(backend.added_tokens_decoder)
    for token in range(len(backend)):
        text = "" if token in added else backend.decode([token])
        if not text.strip():
            continue
        encoded = backend(text, return_special_tokens_mask=True)
        if 0 in encoded["special_tokens_mask"]:
            return encoded["input_ids"][: encoded["special_tokens_mask"].index(0)]
    return []


def _control_ids(backend: Any) -> set[int]:
    added = backend.added_tokens_decoder
    closing_tags = {token.content for token in added.values() if _CLOSING_TAG.fullmatch(token.content)}
    tags = closing_tags | {tag.replace("/", "", 1) for tag in closing_tags}
    special = {index for index, token in added.items() if token.special and token.content not in tags}
    return special | {backend.bos_token_id, backend.pad_token_id} - {None}


def load_tokenizer(
    name_or_folder: str | os.PathLike[str],
    *,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    now: datetime.datetime | None = None,
) -> Tokenizer:
    """Loads the tokenizer of a Hugging Face model name or folder. No code from the model is run.

    Args:
        name_or_folder: The model.
        chat_template_kwargs: Given to the chat template whenever it is rendered, such as Qwen3's
            `{"enable_thinking": False}`. A name that the template never reads is refused.
        now: The moment that the template's `strftime_now` sees. By default, that of this call.
    """
    name = os.path.expanduser(name_or_folder)  # noqa: PTH111 (Path would drop a leading "./")
    if not Path(name).is_dir() and not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise UserError(f"{name}: no such folder. Give a model's folder, or its Hugging Face name.")
    transformers = _import_transformers()
    try:
        # AutoTokenizer imports PyTorch wherever it is installed, which takes seconds. A tokenizer that
        # names the generic class is fully described by its own files, and has no need of it.
        is_generic = _read_json(name, "tokenizer_config.json").get("tokenizer_class") in _GENERIC_CLASSES
        loader = transformers.PreTrainedTokenizerFast if is_generic else transformers.AutoTokenizer
        backend = loader.from_pretrained(name, trust_remote_code=False)
        configs = [_read_json(name, "generation_config.json"), _read_json(name, "config.json")]
    except Exception as error:  # missing, gated and damaged files each raise a type of their own
        raise UserError(
            f"{name}: cannot load the tokenizer ({str(error).strip()}). Check the name, or that the folder "
            "has tokenizer.json and tokenizer_config.json. For a gated model, run `hf auth login`."
        ) from None
    # With no vocabulary file, transformers builds a tokenizer of special tokens alone and says nothing.
    if len(backend) <= len(backend.all_special_ids):
        raise UserError(f"{name}: the tokenizer has no vocabulary. Add the model's tokenizer.json.")

    configs.append(configs[-1].get("text_config") or {})
    declared = [backend.eos_token_id, *(config.get("eos_token_id") for config in configs)]
    eos_ids = [i for ids in declared for i in (ids if isinstance(ids, list) else [ids]) if isinstance(i, int)]
    if not eos_ids:
        raise UserError(f"{name}: no end-of-sequence token is declared. Set eos_token_id in config.json.")
    return Tokenizer(backend, eos_ids, TemplateSettings(backend, chat_template_kwargs, now))


def _import_transformers() -> Any:
    def is_relevant(record: logging.LogRecord) -> bool:
        return "PyTorch was not found" not in record.getMessage()

    logger = logging.getLogger("transformers")
    logger.addFilter(is_relevant)
    try:
        import transformers
    finally:
        logger.removeFilter(is_relevant)
    return transformers


def _read_json(name: str, filename: str) -> dict[str, Any]:
    """Returns one of the model's JSON files, or {} when it has no such file."""
    path = Path(name, filename)
    if not Path(name).is_dir():
        import huggingface_hub

        try:
            path = Path(huggingface_hub.hf_hub_download(name, filename))
        except huggingface_hub.errors.EntryNotFoundError:
            return {}
    return json.loads(path.read_bytes()) if path.is_file() else {}
