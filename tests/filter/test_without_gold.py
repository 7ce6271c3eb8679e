import jax.numpy as jnp
import numpy as np

from gfcr_jax import filter
from tests.support import applied, finished_pool, make_spec, scripted, with_tokens


def test_a_vote_labels_only_rows_with_no_gold_and_abstains_on_a_tie():
    def exact(completions, answer):
        return [float(text == gold) for text, gold in zip(completions, answer, strict=True)]

    def final_answer(text):
        return None if text == "0" else text

    reward = filter.reward(exact, final_answer=final_answer, without_gold=filter.majority_vote())
    spec = make_spec(reward, groups=5)
    answers = [[5, 5, 6, 7], [5, 5, 6, 6], [5, 6, 7, 8], [0, 0, 0, 5], [5, 5, 5, 6]]
    pool = with_tokens(finished_pool(spec), [[[each] for each in group] for group in answers])
    rows = [{"prompt": "p", "answer": gold} for gold in (None, None, None, None, "6")]
    _, pool, _ = applied(reward, pool, spec, rows=rows)
    np.testing.assert_array_equal(pool.outcome, [[1, 1, 0, 0], *[[np.nan] * 4] * 3, [0, 0, 0, 1]])


def test_a_reopened_group_keeps_the_answer_that_it_first_voted_for():
    reward = filter.reward(scripted, final_answer=str, without_gold=filter.majority_vote())
    spec = make_spec(reward, groups=1, size=6)
    pool = with_tokens(finished_pool(spec), [[[5], [5], [6], [6], [6], [6]]])
    earlier = np.arange(6)[None] < 2
    pool = pool.replace(scored=earlier, outcome=np.where(earlier, 1, pool.outcome), correct=earlier)
    _, pool, _ = applied(reward, pool, spec, rows=[{"prompt": "p", "answer": None}])
    assert pool.outcome.tolist() == [[1, 1, 0, 0, 0, 0]]


def test_a_verdict_that_starts_another_does_not_get_its_probability():
    # As "1" starts "10". The first token is surely 1, and then 0 follows with a chance of 0.9.
    judge = filter.self_judge("?", {"1": 0.1, "1 0": 1.0, "2": 0.2})
    reward = filter.reward(scripted, without_gold=judge)

    def score(pool, members):
        return jnp.log(jnp.array([0.9, 1, 1e-9]))[jnp.minimum(pool.tokens, 2)], None

    spec = make_spec(reward, groups=1, size=1)
    _, pool, _ = applied(
        reward, finished_pool(spec), spec, rows=[{"prompt": "p", "answer": None}], score=score
    )
    np.testing.assert_allclose(pool.outcome, [[0.1 * 0.1 + 0.9 * 1.0]], atol=1e-5)
