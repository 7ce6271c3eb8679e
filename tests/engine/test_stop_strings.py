"""Stop strings are held to the plain definition: decode each prefix, and look for the strings in it."""

import contextlib
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gfcr_jax import UserError
from gfcr_jax.core import Origin, Rollout, Status
from gfcr_jax.engine._stop.automaton import stop_strings
from gfcr_jax.replay import speculate
from gfcr_jax.replay._speculate import EARLIER_ANSWERS
from gfcr_jax.serving._scheduler import DriverScheduler
from gfcr_jax.serving._servicer import up_to_stop
from tests import stop_support
from tests.support import ListRows, Sampling, make_host, tiny_model

STRINGS = [["a"], [" a"], ["aab"], ["abab", "\n\n"], ["é"], ["aéb", "  "], ["b a", "bb\n"], ["<ctl>", "aa"]]
STOP = ["aa", "b\n", " b", "é"]
PROMPTS = [[3, 4, 1], [5], [1, 1, 8, 6], [2, 2, 6, 2], [4, 10]]  # most hold a stop string, or start one
VOCAB = 18  # two more than the tokenizer has


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return stop_support.byte_level(tmp_path_factory.mktemp("bytes"))


def first_end(tokenizer, tokens, strings):
    """The length at which the tokens first hold one of the strings, or None."""
    for end in range(1, len(tokens) + 1):
        text, spelled = tokenizer.decode([tokens[:end]])[0], tokenizer.spell(tokens[:end])
        if any(string in (spelled if string == "<ctl>" else text) for string in strings):
            return end
    return None


@pytest.mark.parametrize("family", [stop_support.byte_level, stop_support.sentencepiece])
def test_a_turn_ends_at_the_token_that_completes_a_string_and_its_text_with_the_string(family, tmp_path):
    tokenizer, rng = family(tmp_path), np.random.default_rng(0)
    turns = rng.integers(1, VOCAB, (150, 14))
    if family is stop_support.sentencepiece:  # its decoder blots out a whole run of bytes if one is stray
        turns[turns == 13] = 1
        turns[:, 1:][turns[:, :-1] == 12] = 13
        turns[:, 1:][(turns[:, 1:] == 13) & (turns[:, :-1] != 12)] = 1
    for strings in STRINGS:
        stop, host = (
            stop_strings(strings, tokenizer, VOCAB),
            make_host(ListRows([{}]), tokenizer, stop=strings),
        )
        expected = [first_end(tokenizer, turn.tolist(), strings) for turn in turns]
        assert any(expected), strings
        for turn, end in zip(turns, expected, strict=True):
            assert next((n for n in range(1, 15) if stop.read_on_host(turn[:n])[1]), None) == end
            if end and "<ctl>" not in strings:
                (text,) = host.texts([turn[:end].tolist()])
                assert tokenizer.decode([turn[:end]])[0].startswith(text)
                assert text.endswith(tuple(strings)) and not any(each in text[:-1] for each in strings)


def test_reading_a_turns_end_gives_the_state_of_reading_all_of_it(tokenizer):
    stop = stop_strings(["aaba", "<ctl>a"], tokenizer, VOCAB)
    turns = jnp.array(np.random.default_rng(0).choice([1, 1, 2, 3, 15, 16], (200, 20)))
    states, completes = jax.jit(stop.steps)(jnp.tile(stop.blank, (200, 1)), turns)
    matched, completed = jax.jit(stop.read)(turns, jnp.zeros(200, int), jnp.full(200, 20))
    np.testing.assert_array_equal(matched, states[:, -1])
    np.testing.assert_array_equal(completed, completes[:, -1])
    assert 0 < completed.sum() < 200


def test_a_control_token_hides_its_text_from_strings_that_do_not_spell_it(tokenizer, caplog):
    assert not stop_strings(["ctl"], tokenizer, VOCAB).read_on_host(np.array([15]))[1]
    assert "cannot spell the stop string 'ctl'" in caplog.text
    assert stop_strings(["ab"], tokenizer, VOCAB).read_on_host(np.array([1, 15, 2]))[1]


@pytest.mark.parametrize("value", [[""], "", ["a", 1], [["a"]], 7, {"a": 1}, b"a", ["\ud83d"]])
def test_bad_values_are_refused(value, tokenizer):
    with pytest.raises(UserError, match=r"sampling\.stop"):
        stop_strings(value, tokenizer, VOCAB)


def test_a_lone_string_is_one_string_and_none_cost_nothing(tokenizer):
    assert stop_strings("ab", tokenizer, VOCAB).strings == ("ab",)
    assert stop_strings([], None, VOCAB) is stop_strings(None, None, VOCAB) is None


def test_a_string_that_was_forced_on_the_model_does_not_cut_its_text(tokenizer):
    rollout = Rollout(row={}, prompt="a", id=0, tokens=[9, 2, 9], origin=[Origin.FORCED, 0, 0])
    assert make_host(ListRows([{}]), tokenizer, stop=["\n\n"]).completions([rollout]) == ["b\n\nabb\n\n"]


def test_served_text_ends_with_the_string():
    pieces = [([1], "x<"), ([2], "/"), ([3], "a>yz")]
    assert list(up_to_stop(iter(pieces), ("</a>", "z"))) == [*pieces[:2], ([3], "a>")]


def sampling(tokenizer, strings, slots=6, **engine):
    rig = Sampling(PROMPTS, model=tiny_model(vocab_size=VOCAB), size=8, tokens=8, slots=slots, **engine)
    rig.engine.core = dataclasses.replace(rig.engine.core, stop=stop_strings(strings, tokenizer, VOCAB))
    return rig


@pytest.fixture(scope="module")
def plain(tokenizer):
    return sampling(tokenizer, [])


@pytest.fixture(scope="module")
def stopping(tokenizer):
    return sampling(tokenizer, STOP)


@pytest.fixture(scope="module", params=["in_step", "driver"])
def decode(request, stopping):
    """Decodes a pool. With `afresh`, the slots are lost first, as when a run resumes."""

    def in_step(pool, until=2**20, afresh=False):
        pool = pool.replace(decode_state=stopping.engine.core.empty()) if afresh else pool
        return stopping.decode(pool, until=until)

    def driver(pool, until=None, afresh=False):
        if afresh:
            scheduler.set_stream(stopping.table, jax.random.key(0))
        return scheduler(pool, until_groups=until)

    if request.param == "in_step":
        yield in_step
        return
    with contextlib.closing(DriverScheduler(stopping.engine, jax.devices()[:1])) as scheduler:
        scheduler.set_stream(stopping.table, jax.random.key(0))
        scheduler.swap(lambda device: stopping.model, 0)
        yield driver


def assert_cut(found, free, tokenizer, *, turn_start=0):
    """`found` must be `free`, which heeded no stop strings, cut at the first in each rollout's last turn."""
    found, free, cuts = jax.device_get(found), jax.device_get(free), 0
    for at in np.ndindex(free.length.shape):
        tokens = free.tokens[at][: free.length[at]].tolist()
        end = first_end(tokenizer, tokens[turn_start:], STOP)
        expected = (tokens[: turn_start + end], Status.STOPPED) if end else (tokens, free.status[at])
        assert (found.tokens[at][: found.length[at]].tolist(), found.status[at]) == expected
        cuts += end is not None
    assert 5 < cuts < free.length.size


def started(rig, tokens=(), origin=Origin.SAMPLED):
    pool = rig.start(2.0)
    return pool.extend(pool.fresh, jnp.array(tokens), len(tokens), origin) if tokens else pool


@pytest.mark.parametrize("afresh", [False, True])
def test_rollouts_stop_at_the_very_token_through_pauses(decode, plain, tokenizer, afresh):
    pool = started(plain)
    for until in range(1, len(PROMPTS) + 1):
        pool = decode(pool, until, afresh)
    assert_cut(pool, plain.decode(started(plain)), tokenizer)


def test_a_string_at_the_last_token_of_the_budget_is_no_truncation(decode, plain, tokenizer):
    pool = started(plain).replace(budget=jnp.full((len(PROMPTS), 8), 3, jnp.int32))
    assert_cut(decode(pool, afresh=True), plain.decode(pool), tokenizer)


@pytest.mark.parametrize(
    ("origin", "turn_start"),
    [(Origin.SHARED, 0), (Origin.FORCED, 0), (Origin.ENVIRONMENT, 2), (Origin.GUIDANCE, 2)],
)
def test_a_string_may_begin_in_a_forks_prefix_but_not_in_anothers_turn(
    decode, plain, tokenizer, origin, turn_start
):
    pool = started(plain, [2, 1], origin)
    assert_cut(decode(pool, afresh=True), plain.decode(pool), tokenizer, turn_start=turn_start)


@pytest.mark.parametrize("origin", [Origin.SHARED, Origin.STEERED, Origin.FORCED, Origin.ENVIRONMENT])
def test_a_whole_string_that_a_rollout_is_given_ends_it_only_if_the_model_wrote_it(decode, plain, origin):
    pool = decode(started(plain, [1, 1], origin), afresh=True)
    assert np.all((pool.length == 2) == (origin in (Origin.SHARED, Origin.STEERED)))


@pytest.mark.slow
def test_drafts_past_a_string_are_not_kept(plain, tokenizer):
    free, drafting = (
        plain.decode(started(plain)),
        sampling(tokenizer, STOP, slots=4, draft=speculate(3).draft),  # so few that every pass drafts
    )
    truth = jnp.where(free.token_mask, free.tokens, -1)
    pool = drafting.decode(started(drafting).replace(columns={EARLIER_ANSWERS: truth}))
    assert_cut(pool, free, tokenizer)
    assert pool.decode_state.usage.accepted > 10


def test_stop_strings_add_nothing_to_a_checkpoint(plain, stopping):
    kept = stopping.decode(started(stopping), until=1).decode_state
    assert jax.tree.structure(kept) == jax.tree.structure(plain.engine.core.empty())
