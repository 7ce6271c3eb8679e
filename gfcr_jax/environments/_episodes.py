"""Answers the model's turns. An environment that is missing or out of date is rebuilt from the transcript."""

import contextlib
import dataclasses
import pickle
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from gfcr_jax.data import Prompt, PromptFormat, Tokenizer
from gfcr_jax.environments._background import Background, Permits
from gfcr_jax.environments._observations import shortened
from gfcr_jax.environments._protocol import Environment, Reply, declared
from gfcr_jax.environments._session import Session
from gfcr_jax.errors import require
from gfcr_jax.rewards import message_text
from gfcr_jax.sandbox import map_in_threads


class Episode(NamedTuple):
    """A rollout whose last turn is the model's, and awaits an answer."""

    key: int
    row: dict[str, Any]
    prompt: Prompt
    turns: list[tuple[str, list[int]]]  # ("model" | "environment" | "guidance", ids)
    room: int  # tokens left before the limit
    asked_before: bool = False  # whether this turn was submitted already, here or before a resume


class Answer(NamedTuple):
    """What follows an episode's last turn."""

    tokens: list[int]  # none when done; otherwise fewer than `room`, so that the model can go on
    total_reward: float  # of the whole episode so far
    done: bool  # also when lost, at the turn limit, or out of room
    lost: bool  # its environment is gone, and could not be brought back
    errors: int
    timeouts: int
    at_turn_limit: bool  # the environment would have gone on


_LOST = Answer([], 0.0, done=True, lost=True, errors=0, timeouts=0, at_turn_limit=False)


class _Exchange(NamedTuple):
    action: str
    last_token: int
    observation: list[int]


@dataclasses.dataclass
class _Live:
    session: Session
    row: dict[str, Any]
    history: list[_Exchange]
    total_reward: float = 0.0


@dataclasses.dataclass(eq=False)
class Episodes:
    """Steps many episodes at once, each in an environment of its own, while the caller goes on.

    An answer that awaits collection is only a cache. Where it is missing, the turn is answered again.
    """

    make: Callable[[], Environment]
    format: PromptFormat
    tokenizer: Tokenizer
    max_turns: int
    timeout: float
    max_observation_tokens: int
    permits: Permits
    replayable: bool
    read_action: Callable[[str, Prompt, list[tuple[str, list[int]]]], str] = lambda message, *_: message

    def __post_init__(self) -> None:
        self._stateless = bool(declared(self.make, "stateless", False))
        self._live: dict[int, _Live] = {}
        self._calls = Background[Answer](self.permits)

    def openings(self, rows: list[dict[str, Any]]) -> list[str | None]:
        """Returns the text that each row's environment adds to its prompt."""

        def opening(row: dict[str, Any]) -> str | None:
            with self.permits.one():
                session = self._open(row)
                has_tools = session.has_tools
                session.close()
            require(
                self.format.tools or not has_tools,
                "The environment has tools, but its factory has no `schemas`, so no prompt would show them. "
                "Set them on the class, and give the class or a functools.partial of it.",
            )
            require(
                not (self._stateless and session.opening),
                "The environment is marked stateless, so its reset cannot add to the prompt. Return None "
                "from reset and put the text in data.template, or remove the mark.",
            )
            return session.opening

        return map_in_threads(opening, rows, threads=self.permits.count)

    def submit(self, episodes: list[Episode], live: Collection[int]) -> None:
        """Starts to answer each episode, unless that has begun. Discards the others that are not `live`."""
        kept = {*live, *(episode.key for episode in episodes)}
        self._calls.keep_only(kept)
        for key in list(self._live):
            if key not in kept and key not in self._calls and (left := self._live.pop(key, None)):
                self._calls.start(Session.close, left.session)
        for episode in episodes:
            if not _same_turn(self._calls.request(episode.key), episode):
                would_repeat = episode.asked_before and not self.replayable
                self._calls.submit(episode.key, (lambda _: _LOST) if would_repeat else self._answer, episode)

    def answered(self, keys: Collection[int], *, at_least_one: bool) -> list[int]:
        """Those of the submitted episodes that `collect` would not wait for."""
        return self._calls.ended(keys, at_least_one=at_least_one)

    def collect(self, keys: Collection[int]) -> list[Answer]:
        """Waits for the answers to these submitted episodes."""
        try:
            return [self._calls.collect(key) for key in keys]
        except BaseException:
            self.close()  # The answers are gone, so no environment matches its transcript any more.
            raise

    def close(self) -> None:
        """Closes every environment, once its step has ended. A later `submit` makes new ones."""
        self._calls.close()
        map_in_threads(self._close, list(self._live), threads=self.permits.count)

    def _close(self, key: int) -> None:
        if live := self._live.pop(key, None):
            live.session.close()

    def _open(self, row: dict[str, Any]) -> Session:
        return Session(self.make, row, self.timeout, "tool" if self.format.tools else "user")

    def _answer(self, episode: Episode) -> Answer:
        *history, (action, last_token, _) = self._exchanges(episode)
        live = self._environment(episode, [] if self._stateless else history)
        if live is None:
            self._close(episode.key)
            return _LOST
        reply = live.session.step(action)
        live.total_reward += reply.reward
        at_turn_limit = not reply.done and len(history) + 1 >= self.max_turns
        tokens = [] if reply.done or at_turn_limit else self._tokens(episode.prompt, reply, last_token)
        if len(tokens) >= episode.room:
            tokens = []
        live.history.append(_Exchange(action, last_token, list(tokens)))
        if self._stateless or not tokens:
            self._close(episode.key)
        done = not tokens
        return Answer(tokens, live.total_reward, done, False, reply.errors, reply.timeouts, at_turn_limit)

    def _exchanges(self, episode: Episode) -> list[_Exchange]:
        """Returns each action with the observation that it got, and then the action that awaits one."""
        exchanges: list[_Exchange] = []
        since: list[tuple[bool, list[int]]] = []
        for index, (kind, ids) in enumerate([*episode.turns, ("environment", [])]):
            if kind != "environment":
                since.append((kind == "model", ids))
                continue
            if since and since[-1][0]:
                # The whole message, since guidance may have written its start.
                message = self.format.messages(episode.prompt, since)[-1]["content"]
                action = self.read_action(message, episode.prompt, episode.turns[:index])
                exchanges.append(_Exchange(action, int(since[-1][1][-1]), list(ids)))
            since = []
        return exchanges

    def _environment(self, episode: Episode, history: list[_Exchange]) -> _Live | None:
        """Returns an environment that has been through the history, or None if there cannot be one."""
        live = self._live.get(episode.key)
        if live is not None:
            if live.history == history and _same_row(live.row, episode.row):
                return live
            self._close(episode.key)
        if history and not self.replayable:
            return None
        live = self._live[episode.key] = _Live(self._open(episode.row), episode.row, history)
        opening, prompt = live.session.opening, episode.prompt
        texts = [prompt] if isinstance(prompt, str) else map(message_text, prompt)
        require(
            not opening or any(opening in text for text in texts),
            f"The environment's reset returned {opening!r:.80}, but other text for the same row before. A "
            "group shares its prompt, so the text must depend on the row alone: put a seed in the row.",
        )
        for action, last_token, observation in history:
            reply = live.session.step(action)
            if reply.done or self._tokens(episode.prompt, reply, last_token) != observation:
                return None
            live.total_reward += reply.reward
        return live

    def _tokens(self, prompt: Prompt, reply: Reply, last_token: int) -> list[int]:
        """Never empty, or the transcript would not show that the environment had a turn."""
        assert not isinstance(reply.observation, str)
        texts = [message["content"] for message in reply.observation]
        texts = shortened(texts, self.max_observation_tokens, self.format.count_tokens)
        messages = []
        for message, text in zip(reply.observation, texts, strict=True):
            # With no template, nothing else would set one result off from the next.
            if message["role"] == "tool" and not self.format.is_chat(prompt):
                text = f"\n<tool_response>\n{text}\n</tool_response>\n"
            messages.append({**message, "content": text})
        return self.format.next_turn(prompt, messages, last_token) or [self.tokenizer.eos_ids[0]]


def _same_turn(first: Episode | None, second: Episode) -> bool:
    if first is None or (first.turns, first.prompt) != (second.turns, second.prompt):
        return False
    return _same_row(first.row, second.row)


def _same_row(first: dict[str, Any], second: dict[str, Any]) -> bool:
    with contextlib.suppress(ValueError):  # an array in a column
        if first == second:
            return True
    return pickle.dumps(first) == pickle.dumps(second)  # NaN equals itself here
