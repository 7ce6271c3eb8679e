"""The tables, against a NumPy model of what each page holds. No decoder runs."""

import functools

import jax
import numpy as np
import pytest

from gfcr_jax.engine import NO_PAGE, DecodeCore, SamplingRule, Sizes, Tuning
from gfcr_jax.engine._allocation import allocate, share_and_release
from gfcr_jax.engine._seating import seat
from gfcr_jax.engine._state import Requests, references
from tests.support import tiny_model

GROUPS, MEMBERS, PAGE, BURST, LONGEST = 3, 4, 4, 3, 30


@functools.cache
def compiled(shards, page_limit):
    tuning = Tuning(page_size=PAGE, burst=BURST, chunk_tokens=8, chunks=1, free_tokens=8)
    sizes = {"groups": GROUPS, "members": MEMBERS, "max_prompt_tokens": 10, "max_length": LONGEST}
    sizes = Sizes(**sizes, slots=6, tuning=tuning, shards=shards, page_limit=page_limit, reuse_kv=True)
    core = DecodeCore(
        config=tiny_model().config, dtype=np.float32, sizes=sizes, eos_ids=(), rule=SamplingRule()
    )

    def plan(state, tokens, serial, requests, longest_first):
        state = core.load(state, tokens, serial, requests)
        state = share_and_release(state, state.requests, sizes)
        seating = seat(state, state.requests, sizes, longest_first)
        state, allocation = allocate(state, state.requests, seating, sizes, BURST)
        return (
            state.replace(requests=None),
            allocation,
            seating.shard,
            references(state.table, shards * sizes.pages),
        )

    return sizes, jax.jit(lambda: core.empty().replace(pages=None))(), jax.jit(plan)


class World:
    """Sequences that come, fork, pause, change and go. A position's KV is the tuple of tokens up to it."""

    def __init__(self, seed, shards, page_limit):
        self.random = np.random.default_rng(seed)
        self.sizes, self.state, self.plan = compiled(shards, page_limit)
        self.kv = np.full((shards * self.sizes.pages, PAGE), None)
        self.tokens = np.zeros((GROUPS * MEMBERS, LONGEST), np.int32)
        self.serial = np.zeros(GROUPS * MEMBERS, np.int32)
        self.requests = jax.tree.map(np.array, Requests.idle(GROUPS * MEMBERS))
        for group in range(GROUPS):
            self.admit(group)

    def admit(self, group):
        members, requests = slice(group * MEMBERS, (group + 1) * MEMBERS), self.requests
        self.tokens[members], self.serial[members] = (
            self.random.integers(3, size=LONGEST),
            self.serial.max() + 1,
        )
        requests.prompt_length[members] = requests.length[members] = self.random.integers(1, 11)
        requests.end[members], requests.parent[members] = self.random.integers(12, LONGEST + 1, MEMBERS), -1
        requests.running[members] = self.random.random(MEMBERS) < 0.8

    def disturb(self):
        requests, one = self.requests, self.random.integers(GROUPS * MEMBERS)
        start = requests.prompt_length[one]
        match self.random.choice(["admit", "fork", "pause", "edit", "prompt", "nothing", "nothing"]):
            case "admit":
                self.admit(one // MEMBERS)
            case "fork":
                requests.parent[one] = self.random.integers(MEMBERS)
                parent = one - one % MEMBERS + requests.parent[one]
                self.tokens[one], requests.running[one] = self.tokens[parent], True
                requests.length[one] = self.random.integers(start, requests.length[parent] + 1)
            case "pause":
                requests.running[one] ^= True
            case "edit":
                self.tokens[one, self.random.integers(start, LONGEST)] += 1
            case "prompt":
                self.tokens[self.serial == self.serial[one], self.random.integers(start)] += 1
        requests.running[:] &= requests.length < requests.end

    def burst(self):
        requests, pages = self.requests, self.sizes.pages
        planned = self.plan(self.state, self.tokens.copy(), self.serial, requests, self.random.random() < 0.5)
        state, allocation, shard, counted = jax.tree.map(np.array, planned)
        holders = np.bincount(state.table[state.table != NO_PAGE], minlength=len(self.kv))
        np.testing.assert_array_equal(counted, holders)
        assert allocation.working.any() == requests.running.any()
        assert np.bincount(shard, allocation.working).max() <= self.sizes.seats

        for one in np.flatnonzero(allocation.working):
            for entry in allocation.first_copy[one] + np.arange(allocation.copies[one]):
                assert allocation.source[one, entry] not in state.table[allocation.source != state.table]
                self.kv[state.table[one, entry]] = self.kv[allocation.source[one, entry]]
        for one in np.flatnonzero(allocation.working):
            behind = requests.length[one] - 1 - state.computed[one]
            count = (
                self.random.integers(1, behind + 1)
                if behind
                else min(BURST, requests.end[one] - requests.length[one])
            )
            for position in state.computed[one] + np.arange(count):
                page = state.table[one, position // PAGE]
                assert (page // pages, holders[page]) == (shard[one], 1)
                self.kv[page, position % PAGE] = tuple(self.tokens[one, : position + 1])
                if not behind:
                    self.tokens[one, position + 1] = self.random.integers(3)
            state.computed[one] += count
            requests.length[one] += 0 if behind else count
        requests.running[:] &= requests.length < requests.end

        for one, computed in enumerate(state.computed):
            for position in range(computed):
                found = self.kv[state.table[one, position // PAGE], position % PAGE]
                assert found == tuple(self.tokens[one, : position + 1])
        self.state = state.replace(tokens=self.tokens.copy())


@pytest.mark.parametrize(("shards", "page_limit"), [(1, 9), (1, None), (3, 9)])
def test_every_sequence_reads_its_own_kv_through_admission_forks_edits_and_preemption(shards, page_limit):
    preemptions = copied = 0
    for seed in range(4):
        world = World(seed, shards, page_limit)
        assert page_limit in (None, world.sizes.least_pages)
        for _ in range(120):
            world.disturb()
            world.burst()
        for _ in range(400):
            if world.requests.running.any():
                world.burst()
        assert not world.requests.running.any()
        preemptions += world.state.usage.preemptions
        copied += world.state.usage.copied_tokens
    assert copied > 0
    assert (preemptions > 0) == (page_limit is not None)
