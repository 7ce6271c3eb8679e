"""Guidance and self-made curricula, each in a whole run of a model that can make use of it."""

import collections

import numpy as np
import pytest

import gfcr_jax as gfcr
from gfcr_jax import filter, generate, replay
from tests import toy_chat

pytestmark = [pytest.mark.full, pytest.mark.optimised]
HIDDEN = dict(zip(toy_chat.FAMILIES, toy_chat.SYMBOLS, strict=True))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(toy_chat.build(tmp_path_factory.mktemp("toy")))


def rows(letters, numbers, answer=lambda prompt: prompt[-1]):
    prompts = [f"{letter * 3}{number:02}" for letter in letters for number in numbers]
    return [{"prompt": prompt, "answer": answer(prompt)} for prompt in prompts]


def exact(completions, answer):
    return [float(text == gold) for text, gold in zip(completions, answer, strict=True)]


def last_digit(prompts, completions):
    return [float(text == prompt[-1]) for prompt, text in zip(prompts, completions, strict=True)]


def configured(model, *parts, recipe="grpo", **keys):
    config = gfcr.default_config()
    config.model, config.reward, config.steps, config.max_idle_steps = model, exact, 40, 0
    config.pipeline = lambda config: getattr(gfcr.recipes, recipe)(config).add(*parts)
    config.sampling.max_prompt_tokens, config.sampling.max_new_tokens = 16, 8
    config.optimizer.learning_rate, config.eval.every = 1e-3, 0
    config.update_from_flattened_dict({key.replace("__", "."): value for key, value in keys.items()})
    return config


def train(model, workdir, *parts, **keys):
    history = gfcr.train(configured(model, *parts, **keys), workdir)
    assert max(row.get("sampling/sampling_logp_difference/max", 0) for row in history) < 1e-4
    return history


def column(history, key):
    return np.array([row[key] for row in history if key in row])


def test_star_learns_from_hints_what_sampling_never_finds(model, tmp_path):
    train_rows, held_out = (rows("abcd", range(at, at + 10), lambda p: HIDDEN[p[0]]) for at in (0, 50))
    history = train(
        model,
        tmp_path,
        recipe="star",
        reasoning__hint=lambda row: row["answer"],
        data__train=train_rows,
        data__eval=held_out,
    )
    assert history[1]["accuracy"] < 0.05 and history[0]["eval/accuracy"] < 0.05
    assert history[1]["retry_with_hint/rescued"] == 1
    assert history[-1]["eval/accuracy"] > 0.9  # with no hint
    assert column(history, "retry_with_hint/groups")[-5:].sum() == 0


@pytest.mark.parametrize(
    ("letters", "labeller"),
    [("y", filter.majority_vote()), ("a", filter.self_judge("?", {"Y": 1, "N": 0}))],
    ids=["majority_vote", "self_judge"],
)
def test_a_model_improves_on_rows_with_no_gold(model, tmp_path, letters, labeller):
    def needs_gold(completions, answer):
        assert None not in answer
        return exact(completions, answer)

    # The second function has no weight: it only measures the truth.
    reward = filter.reward(
        [needs_gold, last_digit], [1, 0], correct_at=0.5, final_answer=str, without_gold=labeller
    )
    wrong_gold = rows(letters, range(80, 100), lambda prompt: "P")
    history = train(
        model,
        tmp_path,
        reward=reward,
        data__train=rows(letters, range(80), lambda _: None),
        data__eval=wrong_gold,
        optimizer__learning_rate=3e-4,
    )
    truth = column(history, "rewards/last_digit/mean")
    assert truth[-5:].mean() > truth[:2].mean() + 0.25
    assert column(history, "eval/accuracy").tolist() == [0, 0]  # evaluation goes by gold alone


def test_the_policy_proposes_tasks_and_only_new_middling_ones_are_trained_on(model, tmp_path):
    seen, verdicts = collections.defaultdict(list), collections.defaultdict(list)

    def reward(prompts, completions, answer, trainer_state):
        scores = exact(completions, answer)
        for prompt, score in zip(prompts, scores, strict=True):
            seen[prompt].append(trainer_state.global_step)
            verdicts[prompt].append(score)
        return scores

    proposer = replay.propose_tasks(
        lambda seed, reply, rng: {"prompt": reply, "answer": reply[-1:]},
        ask=lambda seed: "!",
        count=4,
        max_share=0.2,
    )
    train_rows, held_out = rows("x", range(32)), rows("y", range(60))
    keys = {
        "data__train": train_rows,
        "data__eval": held_out,
        "optimizer__learning_rate": 1e-5,
        "batch__group_size": 16,
    }
    keys |= {"recipe": "april", "reward": reward, "steps": 120}
    parts = proposer, replay.reuse_correct()
    history = train(model, tmp_path, *parts, **keys)
    total = {
        name: column(history, f"propose_tasks/{name}").sum()
        for name in ("kept", "too_easy", "too_hard", "share_held_out")
    }
    assert total["kept"] == 8  # a fifth of the table
    assert min(total.values()) > 0

    # Held-out prompts reach the verifier in the two evaluations, and at no other time.
    assert all(seen.pop(row["prompt"]) == [0, 120] for row in held_out)
    drawn_again = [
        p
        for p, steps in seen.items()
        if len(set(steps)) > 4 and p not in {row["prompt"] for row in train_rows}
    ]
    assert sum(prompt.startswith("yyy") for prompt in drawn_again) >= 5

    stored = list(gfcr.stored_rollouts(configured(model, *parts, **keys), tmp_path))
    tasks = {each["prompt_id"]: each for each in stored if each["store"] == "propose_tasks"}
    assert list(tasks) == list(range(32, 40))
    for index, task in tasks.items():
        assert task["answer"] == task["prompt"][-1] and 0.3 <= task["success_rate"] <= 0.8
        assert task["seed_prompt_id"] < index and task["step"] in seen[task["prompt"]]
    # The data is solved already, so what teaches is proposed: a fifth of the 8 groups of a step.
    assert np.concatenate([verdicts[row["prompt"]] for row in train_rows]).mean() > 0.95
    assert 0.3 < np.concatenate([verdicts[task["prompt"]] for task in tasks.values()]).mean() < 0.8
    assert column(history, "groups/informative")[-40:].mean() > 1
    answers = [each for each in stored if each["store"] == "reuse_correct" and each["prompt_id"] in tasks]
    assert answers and all(each["completion"] == each["prompt"][-1] for each in answers)


def test_skills_of_similar_tasks_raise_the_success_rate(model, tmp_path):
    helped = []

    def note(state, pool, context):
        def on_host(rollouts):
            helped.extend(
                (each.row["prompt"], each.prompt, context.host.completions([each])[0] == each.row["answer"])
                for each in rollouts
            )
            return [0] * len(rollouts)

        return (
            state,
            context.host.for_rollouts(on_host, np.int32(0), pool, pool.finished[:, None] & pool.assisted)[1],
            {},
        )

    data = rows("abcd", range(12), lambda prompt: str(toy_chat.FAMILIES.index(prompt[0])))
    parts = replay.retrieve_skills(strength=0.5), gfcr.Transform(name="note", apply=note)
    keys = {"data__train": data, "optimizer__learning_rate": 0.0, "steps": 30}
    history = train(model, tmp_path, *parts, **keys)
    skills = list(gfcr.stored_rollouts(configured(model, *parts, **keys), tmp_path))
    assert sum(skill["reuses"] for skill in skills) == column(history, "retrieve_skills/groups").sum()
    assert all(skill["completion"] == str(toy_chat.FAMILIES.index(skill["prompt"][0])) for skill in skills)
    assert column(history, "accuracy").mean() < 0.2  # of the groups with no help
    assert np.mean([right for *_, right in helped[len(helped) // 2 :]]) > 0.6
    assert all(shown[0]["content"] != task == shown[-1]["content"] for task, shown, _ in helped)


@pytest.mark.parametrize("scheduler", ["in_step", "driver"])
def test_each_kind_of_guidance_helps_and_gets_no_loss(model, tmp_path, scheduler):
    results, turns = collections.defaultdict(list), []

    def note(state, pool, context):
        def on_host(rollouts):
            for each in rollouts:
                kind = (
                    "reflect"
                    if len(each.turns) > 1
                    else "few_shot"
                    if isinstance(each.prompt, list)
                    else "hint"
                    if each.prompt != each.row["prompt"]
                    else "none"
                )
                results[kind].append(context.host.completions([each])[0] == each.row["answer"])
                turns.extend(len(tokens) for speaker, tokens in each.turns if speaker == "model")
            return [0] * len(rollouts)

        return (
            state,
            context.host.for_rollouts(on_host, np.int32(0), pool, pool.finished[:, None] & pool.fresh)[1],
            {},
        )

    # The model knows one kind at a time, so each takes a quarter of the prompts.
    def one_in_four(index):
        return lambda rate: np.arange(len(rate)) % 4 == index

    parts = (
        generate.few_shot([{"prompt": "ddd00", "completion": "7"}], strength=one_in_four(0)),
        generate.hint("answer", strength=one_in_four(1)),
        generate.reflect("r", strength=one_in_four(2)),
        gfcr.Transform(name="note", apply=note),
    )
    keys = {
        "steps": 4,
        "optimizer__learning_rate": 0.0,
        "learner__skip_zero_advantage": False,
        "sampling__scheduler": scheduler,
    }
    history = train(model, tmp_path, *parts, data__train=rows("abc", range(7, 100, 10)), **keys)
    rates = {kind: np.mean(each) for kind, each in results.items()}
    assert rates.pop("none") < 0.3
    assert rates.keys() == {"few_shot", "hint", "reflect"} and min(rates.values()) > 0.9
    # A quarter of a step's 64 rollouts have two turns. A turn is a digit and its end, bar a rare slip.
    assert len(turns) == 4 * 80 and np.mean(turns) == pytest.approx(2, abs=0.05)
    assert column(history, "tokens/trained").sum() == sum(turns)
