import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gfcr_jax import UserError
from gfcr_jax.data import load_prompts, load_tokenizer

BOS, TURN, END = 0, 3, 4
TEMPLATE_TOKENS = 8  # what the test template adds to one user message


@pytest.fixture
def chat(tokenizer_folder):
    return load_tokenizer(tokenizer_folder())


@pytest.fixture
def plain(tokenizer_folder):
    return load_tokenizer(tokenizer_folder(adds="$A", chat_template=None))


def load(source, tokenizer, **options):
    return load_prompts(source, tokenizer, **{"max_prompt_tokens": 64, **options})


def test_tokens_are_flat_and_rows_share_their_keys(plain):
    prompts = load([{"question": "ab", "answer": 7}, {"question": "c", "answer": "x", "tests": [1]}], plain)
    assert (prompts.tokens.dtype, prompts.offsets.dtype) == (np.int32, np.int64)
    assert (prompts.tokens.tolist(), prompts.offsets.tolist(), len(prompts)) == ([97, 98, 99], [0, 2, 3], 2)
    assert prompts.column_names == ("prompt", "answer", "question", "original_answer", "tests")
    assert prompts.rows(np.array([1, 0])) == [
        {"prompt": "c", "answer": "x", "question": "c", "original_answer": "x", "tests": [1]},
        {"prompt": "ab", "answer": "7", "question": "ab", "original_answer": 7, "tests": None},
    ]
    prompts.rows([1])[0]["tests"].append("a reward's edit")
    assert prompts.rows([1])[0]["tests"] == [1]
    with pytest.raises(IndexError):
        prompts.rows([-1])


def test_rows_stay_aligned_across_batches_and_threads(plain):
    prompts = load([str(n) if n % 7 else f"{n:099}" for n in range(3000)], plain)
    expected = [str(n) for n in range(3000) if n % 7]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda i: prompts.rows([i])[0]["prompt"], range(len(prompts)))) == expected
    assert [
        bytes(ids.tolist()).decode() for ids in np.split(prompts.tokens, prompts.offsets[1:-1])
    ] == expected


def test_length_is_counted_after_templating(chat, write):
    path = write("p.jsonl", [{"prompt": "x" * (length - TEMPLATE_TOKENS)} for length in (32, 33)])
    prompts = load(path, chat, max_prompt_tokens=32)
    assert (prompts.offsets.tolist(), prompts.num_read, prompts.num_overlong) == ([0, 32], 2, 1)
    assert "2 rows read, 1 kept, 1 dropped as over 32 tokens (line 2)" in prompts.summary
    with pytest.raises(UserError, match=r"p.jsonl, line 2: the prompt is 33 tokens.*max_prompt_tokens"):
        load(path, chat, max_prompt_tokens=32, overlong="error")
    with pytest.raises(UserError, match=r"every prompt is over .* the shortest has 33"):
        load(path, chat, max_prompt_tokens=32, template=lambda row: row["prompt"] + "!")


def verl_rows(copies):
    return [
        {
            "prompt": [{"role": "user", "content": f"{n}+1"}],
            "reward_model": {"ground_truth": str(n + 1)},
            "extra_info": {"index": f"{copy}-{n}", "split": "train"},
        }
        for copy in range(copies)
        for n in range(10)
    ]


def test_copies_collapse_to_one_index_each(chat):
    prompts, once = load(verl_rows(100), chat), load(verl_rows(1), chat)
    assert (len(prompts), prompts.num_duplicates, prompts.num_conflicts) == (10, 990, 0)
    assert "1,000 rows read, 10 kept" in prompts.summary
    assert "990 duplicates dropped (row 11, row 12, row 13, ...)" in prompts.summary
    assert prompts.fingerprint == once.fingerprint
    kept = load(verl_rows(3), chat, duplicates="keep")
    assert (len(kept), kept.num_duplicates) == (30, 20)


@pytest.mark.parametrize("column", ["answer", "test_list", "db_id"])
def test_one_prompt_with_other_content_is_kept_and_reported(plain, column):
    prompts = load([{"id": n, "prompt": "q", column: value} for n, value in enumerate("abab")], plain)
    assert [row[column] for row in prompts.rows(range(len(prompts)))] == ["a", "b"]
    assert (prompts.num_conflicts, prompts.num_duplicates) == (1, 2)
    assert "1 repeat a prompt with another answer or other columns (row 2)" in prompts.summary


def test_fingerprint_follows_content_not_format(plain, write):
    rows = [{"prompt": "a", "answer": 1}, {"prompt": "b", "answer": 2}]
    fingerprint = load(rows, plain).fingerprint
    assert load(write("p.csv", "answer;prompt\r\n1;a\r\n2;b\r\n"), plain).fingerprint == fingerprint
    others = [
        load(rows[::-1], plain),
        load([rows[0], {"prompt": "b", "answer": 3}], plain),
        load(rows, plain, system_prompt="s"),
    ]
    assert len({fingerprint, *(other.fingerprint for other in others)}) == 4


def test_rewards_see_the_templated_string_and_the_model_sees_a_chat(chat):
    prompts = load([{"question": "{q}"}], chat, template=lambda row: row["prompt"] + "!", system_prompt="S")
    assert prompts.rows([0]) == [{"prompt": "{q}!", "answer": None, "question": "{q}"}]
    assert prompts.tokens.tolist() == [BOS, TURN, *b"s:S", END, TURN, *b"u:{q}!", END, TURN, *b"a:"]


def test_a_system_prompt_goes_before_plain_text_and_before_a_rows_own(chat):
    assert load(["q"], chat, chat="never", system_prompt="S").tokens.tolist() == [BOS, *b"S\n\nq"]
    own = [{"role": "system", "content": "own"}, {"role": "user", "content": "q"}]
    assert load([own], chat, system_prompt="S").tokens.tolist()[:11] == [BOS, TURN, *b"s:S\n\nown", END]


def test_mentioning_a_special_token_does_not_pass_for_a_rendered_chat(chat):
    assert load(["<think> or <|turn|>?"], chat).tokens.tolist()[:4] == [BOS, TURN, *b"u:"]


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (["a", [{"role": "user", "content": "b"}]], {}, "row 2: .* no chat template"),
        (["a", "caf\xe9", "b"], {}, "row 2: the tokenizer cannot encode"),
        (["a"], {"template": lambda row: row["schema"]}, "row 1: .* KeyError: 'schema'"),
        (["a"], {"template": lambda row: None}, "row 1: the prompt template returned None"),
        (["a"], {"template": "Solve {prompt}"}, "Give a function"),
        (["a"], {"chat": "yes"}, "'auto' or 'never'"),
        ([{"prompt": "a", "check": lambda: 1}], {}, "row 1: the row cannot be stored"),
        ([], {}, "no rows"),
    ],
)
def test_mistakes_name_the_row(plain, rows, options, message):
    with pytest.raises(UserError, match=message):
        load(rows, plain, **options)


def test_memory_does_not_grow_with_rows_times_the_longest(plain):
    rows = (str(n) if n else "x" * 20_000 for n in range(5_000))
    tracemalloc.start()
    prompts = load(rows, plain, max_prompt_tokens=20_000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(prompts) == 5_000
    assert peak < 10e6  # padding would take 400 MB
