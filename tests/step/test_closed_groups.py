from gfcr_jax.core import Status
from gfcr_jax.step._closed_groups import describe_closed
from tests.support import finished_pool, make_spec, numbers, with_tokens


def test_a_worked_pool():
    pool = finished_pool(make_spec(groups=3), [[1, 1, 1, 1], [1, 0, 1, None], [0, 0, 0, 0]])
    tokens = [
        [[5], [5], [5, 0], [5]],  # a trailing 0 is no padding
        [[1, 2, 3], [1, 2, 3], [3, 2, 1], [1, 2, 3]],
        [[5], [4] * 4, [4] * 5, [4] * 8],  # another group's answer is no repeat
    ]
    metrics = numbers(describe_closed(with_tokens(pool, tokens)))
    assert (metrics["groups/all_correct"], metrics["groups/all_wrong"]) == (1, 1)
    assert [metrics[f"completions/length_up_to/{end}"] for end in (2, 4, 8)] == [5, 5, 2]
    assert (metrics["rollouts/judged"], metrics["rollouts/repeated"]) == (11, 3)
    assert metrics["rollouts/repeated/scored_differently"] == 1


def test_a_pruned_rollout_did_not_run_out_of_room():
    pool = finished_pool(make_spec(groups=1), [[0, 0, 0, 1]], lengths=[8, 3, 3, 8])
    pool = pool.replace(status=pool.status.at[0, :3].set(Status.TRUNCATED))
    assert numbers(describe_closed(pool))["completions/clipped_ratio"] == 0.25


def test_a_group_of_one_or_a_replayed_one_is_not_flat():
    pool = finished_pool(make_spec(groups=4), [[1, 1, 1, 1], [1, 0, 1, 0], [0, 0, 0, 0], [1, 1, 1, 1]])
    pool = pool.replace(status=pool.status.at[2, 1:].set(Status.EMPTY), reuses=pool.reuses.at[3].set(1))
    metrics = numbers(describe_closed(pool))
    counts = [
        metrics[f"groups/{name}"] for name in ("closed", "single", "replayed", "all_correct", "all_wrong")
    ]
    assert counts == [4, 1, 1, 1, 0]
    assert metrics["frac_reward_zero_std"] == 0.5
