import re
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import pytest

import gfcr_jax as gfcr
from gfcr_jax import objectives, quickstart
from gfcr_jax.configuration import leaves
from gfcr_jax.training._job import Job
from gfcr_jax.training._method import build_optimizer, resolve_recipe
from tests.support import small_config

KEYS = {key for key, _ in leaves(gfcr.default_config())}

# Each of these changes the traced step.
STEP_KEYS = {
    "dtype": "bfloat16",
    "pipeline": "april",
    "objective": "cispo",
    "reward": gfcr.filter.reward(quickstart.reward, correct_at=0.5),
    "checkpoint.poll_every": 0,
    "batch.groups": 2,
    "batch.group_size": 3,
    "batch.max_groups": 9,
    "sampling.max_new_tokens": 9,
    "sampling.temperature": 0.7,
    "sampling.top_k": 3,
    "sampling.top_p": 0.9,
    "sampling.min_p": 0.1,
    "sampling.repetition_penalty": 1.2,
    "learner.num_iterations": 2,
    "sampling.slots": 5,
    "sampling.kv_bytes": 2e5,
    "sampling.attention": "bucketed",
    "learner.minibatches": 2,
    "learner.microbatch_tokens": 96,
    "learner.kl_weight": 0.1,
    "learner.correction": "mask_stale",
    "learner.correction_cap": 3.0,
    "learner.skip_zero_advantage": False,
    "learner.remat": True,
    "learner.attention": "dense",
    "lora.rank": 3,
    "lora.alpha": 7.0,
    "lora.targets": "q_proj,v_proj",
}
OPTIMIZER_KEYS = {"algorithm": "sgd", "learning_rate": 0.5, "warmup_updates": 3, "max_grad_norm": 0.0}
# Each of these changes the prompts.
DATA_KEYS = {
    "data.train": [{"prompt": str(n), "answer": "1"} for n in range(4)],
    "data.prompt_column": "other",
    "data.answer_column": "other",
    "data.template": lambda row: row["prompt"] + "=",
    "sampling.max_prompt_tokens": 4,
}
# Where the effect of each of the others is shown.
ELSEWHERE = {
    "test_train.py": "model seed steps max_idle_steps data.eval eval.every checkpoint.every checkpoint.keep "
    "checkpoint.kv",
    "test_evaluate.py": "eval.max_prompts",
    "test_config.py": "data.solution_column data.encoding "
    "data.system_prompt data.chat data.overlong platform devices sampling.scheduler "
    "driver.devices driver.run_ahead",
    "test_members.py": "replay.capacity",
    "test_profile.py": "warm_start token_budget",
    "test_learning.py": "data.category_column reasoning.start reasoning.end reasoning.separator "
    "reasoning.step_reward reasoning.has_answer",
    "test_sharding.py": "mesh.data mesh.fsdp mesh.tensor mesh.learner_tensor mesh.rules",
    "test_run_length.py": "epochs optimizer.schedule learner.reference_every learner.reference_mix",
    "test_images.py": "data.image_options data.image_cache_bytes",
    "test_distill.py": "teacher",
    "test_runs.py": "environment learner.routing_replay",
    "test_trees.py": "tree.interval tree.branches",
    "test_self_evolving.py": "reasoning.hint",
    "test_stops.py": "log.groups",
    "test_sinks.py": "log.sinks log.trace_step",
    "test_checkpoints.py": "checkpoint.keep_best",
    "test_check.py": "check.model check.prompts",
    "test_several_sources.py": "data.weights",
    "test_template_settings.py": "data.chat_template_kwargs",
    "test_where_answers_end.py": "sampling.stop",
}


def test_every_key_is_tested_and_documented():
    covered = {*STEP_KEYS, *DATA_KEYS, *(f"optimizer.{key}" for key in OPTIMIZER_KEYS)}
    assert covered | set(" ".join(ELSEWHERE.values()).split()) == KEYS
    page = (Path(__file__).parents[2] / "docs" / "configuration.md").read_text()
    assert set(re.findall(r"^\| `([\w.]+)` \|", page, re.MULTILINE)) == KEYS


def traced_step(**keys):
    algorithm = gfcr.build(small_config(**{"lora.rank": 2} | keys))
    policy, params = algorithm._load(0)  # `init` would compile
    state = jax.eval_shape(algorithm.program.first_state, params, 0)
    return re.sub(r"0x\w+", "", str(algorithm.program.step.trace(state, policy, algorithm.prompts).jaxpr))


@pytest.fixture(scope="module")
def baseline():
    assert traced_step() == traced_step()
    return traced_step()


@pytest.mark.full
@pytest.mark.parametrize("key", STEP_KEYS)
def test_a_key_changes_the_step(key, baseline):
    changed = traced_step(**{key: STEP_KEYS[key]}) != baseline
    assert changed


@pytest.mark.parametrize("key", OPTIMIZER_KEYS)
def test_a_key_changes_the_update(key):
    def moves(config):
        optimizer, params = build_optimizer(config.optimizer), jnp.ones(())
        first, state = optimizer.update(jnp.array(5.0), optimizer.init(params), params)
        return float(first), float(optimizer.update(jnp.array(0.5), state, params)[0])

    assert moves(small_config(**{f"optimizer.{key}": OPTIMIZER_KEYS[key]})) != moves(small_config())


def test_warm_up_and_any_optax_optimiser():
    config = gfcr.default_config()
    config.optimizer.algorithm, config.optimizer.warmup_updates = optax.sgd(1.0), 3
    optimizer = build_optimizer(config.optimizer)
    state, moves = optimizer.init(0.0), []
    for _ in range(5):
        move, state = optimizer.update(jnp.array(-1.0), state, 0.0, value=1.0)
        moves.append(float(move))
    assert moves == [0.25, 0.5, 0.75, 1, 1]


@pytest.mark.parametrize(
    "algorithm", [lambda lr: optax.sgd(lr), lambda lr: optax.MultiSteps(optax.sgd(lr), 1)]
)
def test_an_optimiser_may_name_its_learning_rate_as_it_likes(algorithm):
    optimizer, one = build_optimizer(small_config(optimizer__algorithm=algorithm).optimizer), jnp.ones(())
    assert float(optimizer.update(one, optimizer.init(one), one, value=one)[0]) == pytest.approx(-1e-3)


@pytest.mark.parametrize("key", DATA_KEYS)
def test_a_key_changes_the_prompts(key):
    def fingerprint(keys):
        rows = [{"prompt": "1" * n, "answer": "1", "other": "2" * n} for n in range(1, 7)]
        return Job(small_config(**{"data.train": rows} | keys)).training_set().fingerprint

    assert fingerprint({key: DATA_KEYS[key]}) != fingerprint({})


def test_the_chat_keys_change_the_tokens():
    def first_prompt(**keys):
        job = Job(small_config(data__train=["1", "2", "3", "4"], **keys))
        job.tokenizer._backend.chat_template = "{% for m in messages %}#{{ m.content }}{% endfor %}="
        job.tokenizer.has_chat_template = True
        prompts = job.training_set()
        return job.tokenizer.decode([prompts.tokens[: prompts.offsets[1]]])[0]

    found = first_prompt(), first_prompt(data__chat="never"), first_prompt(data__system_prompt="9")
    assert found == ("#1=", "1", "#9#1=")


def test_the_users_keys_win_over_the_recipes():
    assert resolve_recipe(small_config(pipeline="gspo")).minibatches == 4
    assert "answer_agreement" in resolve_recipe(small_config(pipeline="SEED-GRPO", reward="math")).chain.name
    mine = objectives.dapo(clip_high=0.5)
    recipe = resolve_recipe(small_config(pipeline="gspo", learner__minibatches=1, objective=mine))
    assert (recipe.minibatches, recipe.objective) == (1, mine)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model": None}, "Set config.model"),
        ({"data.train": None}, "Set config.data.train"),
        ({"pipeline": "aprl"}, "Did you mean 'april'"),
        ({"pipeline": "sec", "data.category_column": "level"}, "'level', but the data has only"),
        ({"pipeline": "prm"}, "set config.reasoning.step_reward"),
        ({"pipeline": "seed_grpo", "reward": "code"}, "final_answer=f"),
        ({"pipeline": "segment_replay", "data.solution_column": "steps"}, "reads the column 'steps'"),
        ({"pipeline": "adaptthink", "reasoning.start": "1", "reasoning.end": "12"}, "different tokens"),
        ({"pipeline": lambda config: None}, "It gave None"),
        ({"pipeline": gfcr.generate.sync()}, "needs one gfcr.filter.reward"),
        (
            {"pipeline": lambda c: gfcr.recipes.grpo(c).add(gfcr.generate.april())},
            "generators april and sync",
        ),
        ({"pipeline": "april", "batch.max_groups": 4}, "launches 8 groups at once"),
        ({"objective": objectives.dapo}, "a name or an Objective"),
        ({"optimizer.algorithm": "adamm"}, "Did you mean 'adam"),
        ({"optimizer.algorithm": optax.adam(1.0)}, "would ignore optimizer.learning_rate"),
        ({"optimizer.learning_rate": "fast"}, "a number from 0 up"),
        ({"sampling.temperature": 0.0}, "would all be the same"),
        ({"sampling.top_p": float("nan")}, "top_p"),
        ({"sampling.scheduler": "vllm"}, "'in_step', 'driver'"),
        ({"driver.devices": 1}, "need sampling.scheduler"),
        ({"driver.run_ahead": 1}, "need sampling.scheduler"),
        ({"platform": "rocm"}, "jax.rocm7-local"),
        ({"devices": 3}, "3 devices were asked for"),
        ({"steps": None}, "config.steps is None"),
        ({"batch.group_size": 1}, "no advantage"),
        ({"batch.groups": 25}, "only 24 usable prompts"),
        ({"learner.minibatches": 5}, "at most batch.groups"),
        ({"learner.microbatch_tokens": 50}, "takes 71"),
        ({"lora.alpha": 8.0}, "Set lora.rank"),
        ({"reward": lambda completions, solution: []}, "'solution', which the data lacks"),
        ({"sampling.max_new_tokens": 81}, "more than the model's context of 128"),
        ({"sampling.max_prompt_tokens": 47, "data.overlong": "error"}, "48 tokens, over the limit of 47"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(keys, message, tmp_path):
    with pytest.raises(gfcr.UserError, match=message):
        gfcr.train(small_config(**keys), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_data_encoding_overrides_the_detected_one(tmp_path):
    file = tmp_path / "rows.csv"
    file.write_bytes("prompt,answer\n1,привет\n".encode("koi8-r"))
    job = Job(small_config(data__train=file, data__eval=file, data__encoding="koi8-r"))
    assert job.datasets.training.rows([0])[0]["answer"] == "привет"
    assert job.datasets.held_out_prompts() == ["1"]
