"""JetStream's `Orchestrator` service over our Driver.

The stock servicer checks nothing, so one bad request would fail in a Driver thread and end the server.
"""

import functools
import itertools
import logging
import queue
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from gfcr_jax.data import Tokenizer
from gfcr_jax.engine import import_jetstream
from gfcr_jax.errors import UserError, require
from gfcr_jax.serving._driver import Driver, Sequence, Tokens, host_request
from gfcr_jax.serving._engine import DriverEngine

messages = import_jetstream("core.proto.jetstream_pb2")
services = import_jetstream("core.proto.jetstream_pb2_grpc")
grpc = services.grpc  # a missing grpcio has been reported by now, with the fix

_REQUESTS_PER_SLOT = 8  # each holds a thread while it waits


class Servicer:
    """Owns a Driver from construction until `driver.stop()`.

    Args:
        engine: Its `max_length` holds the longest prompt and `max_new_tokens`.
        tokenizer: For text requests.
        max_new_tokens: The most that a request may ask for, and what it gets by default.
        temperature: 0 is greedy.
        seed: A request's random stream depends on this and on its place in the order of arrival.
        chat: Whether text becomes a user's message when the tokenizer has a chat template.
        truncate: Whether a request that is too long is cut to fit, as JetStream's own server does.
    """

    def __init__(
        self,
        engine: DriverEngine,
        tokenizer: Tokenizer,
        *,
        max_new_tokens: int,
        temperature: float,
        seed: int,
        chat: bool,
        truncate: bool = False,
    ):
        self.core, self.tokenizer = engine.core, tokenizer
        self.max_new_tokens, self.temperature, self.seed = max_new_tokens, temperature, seed
        self.chat, self.truncate = chat and tokenizer.has_chat_template, truncate
        self.capacity = _REQUESTS_PER_SLOT * engine.max_concurrent_decodes
        self.failed = threading.Event()
        self._places = threading.Semaphore(self.capacity)
        self._arrivals = itertools.count()
        self._encoding = threading.Lock()  # a fast tokenizer refuses two threads at once
        self._inboxes: set[queue.SimpleQueue[int | None]] = set()
        self.driver = Driver(engine, on_error=self._end_all_requests)

    def warm_up(self) -> None:
        """Compiles the engine, so that no client waits for that."""
        list(self._complete([0], budget=1, arrival=0, on_cancel=lambda callback: True))
        self.driver.raise_if_failed()

    def HealthCheck(self, request: Any, context: Any) -> Any:
        return messages.HealthCheckResponse(is_live=self.driver.live and not self.failed.is_set())

    def Decode(self, request: Any, context: Any) -> Iterator[Any]:
        try:
            prompt, budget = self._read(request)
        except UserError as error:
            _log_refusal(str(error))
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        if not self._places.acquire(blocking=False):
            context.abort(
                grpc.StatusCode.RESOURCE_EXHAUSTED, f"{self.capacity} requests are open. Try again."
            )
        try:
            tokens = self._complete(prompt, budget, next(self._arrivals), context.add_callback)
            is_text = request.HasField("text_content")
            pieces = text_pieces(tokens, self.tokenizer) if is_text else (([token], "") for token in tokens)
            for ids, text in up_to_stop(pieces, self.core.stop.strings) if self.core.stop else pieces:
                yield messages.DecodeResponse(stream_content={"samples": [{"token_ids": ids, "text": text}]})
        finally:
            self._places.release()
        if self.failed.is_set():
            context.abort(grpc.StatusCode.INTERNAL, "The engine failed. The server's log has the cause.")

    def _read(self, request: Any) -> tuple[list[int], int]:
        """The prompt's ids and the budget."""
        require(not request.session_cache, "session_cache is not supported. Send the whole prompt.")
        budget = min(request.max_tokens, self.max_new_tokens) if self.truncate else request.max_tokens
        require(
            0 <= budget <= self.max_new_tokens,
            f"max_tokens is {budget}, but must be from 1 to {self.max_new_tokens}, or 0 for the most. "
            "For more, start the server with a larger --max-new-tokens.",
        )
        prompt, text = list(request.token_content.token_ids), request.text_content.text
        if text:
            wrap = self.chat and not self.tokenizer.is_rendered_chat(text)
            with self._encoding:
                (prompt,) = self.tokenizer.encode_prompts(
                    [[{"role": "user", "content": text}] if wrap else text]
                )
        require(prompt, "The prompt is empty. Set text_content.text or token_content.token_ids.")
        longest, vocab = self.core.sizes.max_length - self.max_new_tokens, self.core.config.vocab_size
        prompt = prompt[-longest:] if self.truncate else prompt
        require(
            len(prompt) <= longest,
            f"The prompt has {len(prompt)} tokens, and this server takes {longest}. Shorten it, or start the "
            "server with a larger --max-prompt-tokens or with --truncate.",
        )
        outside = [token for token in prompt if not 0 <= token < vocab]
        require(
            not outside, f"The prompt has the ids {outside[:5]}, but the model's run from 0 to {vocab - 1}."
        )
        return prompt, budget or self.max_new_tokens

    def _complete(self, prompt: list[int], budget: int, arrival: int, on_cancel: Any) -> Iterator[int]:
        """The completion's ids, without its EOS. They end early if the Driver fails."""
        inbox: queue.SimpleQueue[int | None] = queue.SimpleQueue()

        def receive(sequence: Sequence, tokens: Tokens, ended: bool) -> None:
            for token in tokens.ids:
                if token not in self.core.eos_ids:
                    inbox.put(token)
            if ended:
                inbox.put(None)

        seed = np.array([self.seed, arrival % 2**32], np.uint32)
        matched = self.core.stop.blank if self.core.stop else None
        request = host_request(
            seed,
            self.temperature,
            generated=0,
            budget=budget,
            serial=arrival % 2**31,
            matched=matched,
        )
        sequence = Sequence(np.array(prompt, np.int32), request, receive)

        def cancel() -> None:
            sequence.abort()
            inbox.put(None)

        self._inboxes.add(inbox)
        try:
            if on_cancel(cancel) and not self.failed.is_set():
                self.driver.place_request_on_prefill_queue(sequence)
                yield from iter(inbox.get, None)
        finally:
            self._inboxes.discard(inbox)

    def _end_all_requests(self) -> None:
        self.failed.set()
        for inbox in self._inboxes.copy():
            inbox.put(None)


@functools.lru_cache(maxsize=1024)
def _log_refusal(reason: str) -> None:
    """A client may retry without end and show nothing, so the server gives each reason, and only once."""
    logging.getLogger("gfcr_jax").warning("Refused a request: %s", reason)


def text_pieces(tokens: Iterator[int], tokenizer: Tokenizer) -> Iterator[tuple[list[int], str]]:
    """Groups a stream of ids into pieces of whole characters, whose texts add up to the completion.

    Each piece is decoded together with the one before, or some tokenizers would drop its leading space.
    """
    before: list[int] = []
    piece: list[int] = []

    def text_of_piece() -> str:
        known, whole = tokenizer.decode([before, before + piece])
        return whole[len(known) :]

    for token in tokens:
        piece.append(token)
        text = text_of_piece()
        if not text.endswith("\N{REPLACEMENT CHARACTER}"):
            yield piece, text
            before, piece = piece if text else before + piece, []
    if piece:
        yield piece, text_of_piece()


def up_to_stop(
    pieces: Iterator[tuple[list[int], str]], stop: tuple[str, ...]
) -> Iterator[tuple[list[int], str]]:
    """Leaves out the text that the last token wrote past a stop string."""
    recent, longest = "", max(map(len, stop))
    for ids, text in pieces:
        both = recent + text
        end = min((both.index(string) + len(string) for string in stop if string in both), default=None)
        yield ids, both[len(recent) : end]
        recent = both[-longest:]
