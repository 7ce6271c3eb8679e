"""Image models from rows to log-probs, against transformers."""

import dataclasses
import json
import shutil

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from safetensors.numpy import load_file

import gfcr_jax as gfcr
from gfcr_jax import cli, data, models
from gfcr_jax.errors import StepFailed, UserError
from gfcr_jax.vision import FeatureCache, Images
from tests.checkpoint.support import assert_same_run, lines
from tests.families.pictures import FIXTURES, IMAGE_TYPES, REPLY, ROWS
from tests.families.tasks import keys
from tests.image_support import picture
from tests.support import Sampling, finished_pool, make_spec, packed_forward, small_config, table, with_tokens

GAP = "sampling/sampling_logp_difference/max"


def prompts_of(folder, rows=ROWS, **options):
    return data.load_prompts(rows, data.load_tokenizer(str(folder), **options), max_prompt_tokens=4096)


def as_table(prompts):
    lists = [ids.tolist() for ids in np.split(prompts.tokens, prompts.offsets[1:-1])]
    return lists, table(lists).replace(images=Images.of(prompts.images, FeatureCache(2**28, [])))


def learner_logprobs(model, prompts, pool=None, reply=REPLY):
    lists, prompt_table = as_table(prompts)
    if pool is None:
        pool = finished_pool(make_spec(groups=len(lists), size=1, tokens=len(reply)))
        pool = with_tokens(pool, [[reply]] * len(lists))
    longest = max(map(len, lists))
    forward = dataclasses.replace(packed_forward(longest + 32), prompt_width=longest)
    return jax.jit(forward)(model, pool, prompt_table, pool.token_mask)[0]


def marked(*quick):
    return [
        pytest.param(name, marks=pytest.mark.slow if name in quick else pytest.mark.full)
        for name in IMAGE_TYPES
    ]


@pytest.mark.parametrize("model_type", marked("qwen3_vl"))
def test_learner_and_sampler_match_transformers(model_type):
    model, prompts = models.load(FIXTURES / model_type), prompts_of(FIXTURES / model_type)
    expected = np.load(FIXTURES / "expected.npz")[model_type]
    assert np.abs(expected[0] - expected[1]).max() > 1e-3  # the same words about another picture
    np.testing.assert_allclose(learner_logprobs(model, prompts)[:, 0], expected, atol=1e-4)

    lists, prompt_table = as_table(prompts)
    rig = Sampling(lists, model=model, size=2, tokens=6)
    rig.table = prompt_table
    pool = rig.decode()
    np.testing.assert_allclose(pool.behaviour_logprobs, learner_logprobs(model, prompts, pool), atol=1e-4)
    assert prompt_table.images.host.cache.take_counts()[0] == len(prompts.images.grids)


@pytest.mark.parametrize("model_type", IMAGE_TYPES)
def test_an_export_has_the_same_tensors_and_reads_images_alike(model_type, tmp_path):
    source = FIXTURES / model_type
    model = models.load(source)
    models.save(model, tmp_path, source=source, dtype="bfloat16")
    assert load_file(tmp_path / "model.safetensors").keys() == load_file(source / "model.safetensors").keys()
    jax.tree.map(np.testing.assert_array_equal, models.load(tmp_path), model)
    np.testing.assert_array_equal(prompts_of(tmp_path).tokens, prompts_of(source).tokens)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("smolvlm", {"do_image_splitting": False, "max_image_size": {"longest_edge": 4}}),
        ("qwen2_5_vl", {"min_pixels": 16, "max_pixels": 32}),
        ("qwen3_5", {"min_pixels": 16, "max_pixels": 32}),
    ],
)
def test_an_export_reads_images_with_the_options_that_it_is_given(model_type, options, tmp_path):
    source = FIXTURES / model_type
    models.save(models.load(source), tmp_path, source=source, image_options=options)
    wanted = prompts_of(source, image_options=options).tokens.tolist()
    assert prompts_of(tmp_path).tokens.tolist() == wanted != prompts_of(source).tokens.tolist()
    if model_type == "smolvlm":
        assert json.loads((tmp_path / "processor_config.json").read_text())["image_seq_len"] == 1


@pytest.mark.torch
@pytest.mark.full
def test_a_tile_that_is_no_whole_number_of_patches_matches_transformers():
    from tests.families.make_fixtures import reply_logprobs

    source, options = FIXTURES / "smolvlm", {"max_image_size": {"longest_edge": 9}}
    ours = learner_logprobs(models.load(source), prompts_of(source, image_options=options))[:, 0]
    np.testing.assert_allclose(ours, reply_logprobs(source, image_options=options), atol=1e-4)


@pytest.mark.torch
@pytest.mark.parametrize("model_type", marked())
def test_transformers_and_peft_load_a_trained_model(model_type, tmp_path):
    import peft
    import transformers

    from tests.families.make_fixtures import reply_logprobs

    source = FIXTURES / model_type
    graph, adapters, rest = nnx.split(
        models.add_lora(models.load(source), rank=2, alpha=4), nnx.LoRAParam, ...
    )
    model = nnx.merge(graph, jax.tree.map(lambda weight: weight + 0.1, adapters), rest)
    models.save(model, tmp_path / "merged", source=source)
    models.save(model, tmp_path / "adapter", source=source, adapter_only=True)
    base = transformers.AutoModelForImageTextToText.from_pretrained(source, dtype="float32")
    shutil.copytree(source, tmp_path / "peft")
    peft.PeftModel.from_pretrained(base, tmp_path / "adapter").merge_and_unload().save_pretrained(
        tmp_path / "peft"
    )
    ours = learner_logprobs(model, prompts_of(source))[:, 0]
    for folder in "merged", "peft":
        np.testing.assert_allclose(reply_logprobs(tmp_path / folder), ours, atol=1e-4)


@pytest.mark.hub
@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("HuggingFaceTB/SmolVLM-256M-Instruct", {"do_image_splitting": False}),
        (
            "HuggingFaceTB/SmolVLM-256M-Instruct",
            {"size": {"longest_edge": 512}, "max_image_size": {"longest_edge": 256}},
        ),
    ],
)
def test_smolvlm_matches_transformers(name, options):
    from tests.families.make_fixtures import reply_logprobs

    rows = [{"prompt": "What is this?", "images": [picture(0, 40, 20)]}, {"prompt": "Hello.", "images": []}]
    prompts = prompts_of(name, rows, image_options=options)
    reply = prompts.format.tokenizer.encode(" A blurred pattern of many colours, with no object in it.")
    ours = learner_logprobs(models.load(name), prompts, reply=reply)[:, 0]
    gap = np.abs(ours - reply_logprobs(name, rows, reply, image_options=options)).max()
    print(f"{name} with {options}: the largest log-prob difference is {gap:.1e}")
    assert gap < 1e-3


def algorithm(prompts, model, *parts, **settings):
    def length(completions, **columns):
        return [len(set(text)) for text in completions]

    chain = gfcr.chain(
        *parts or (gfcr.generate.sync(), gfcr.filter.reward(length), gfcr.filter.group_advantage())
    )
    settings = {"groups": 2, "group_size": 2, "max_new_tokens": 4} | settings
    return gfcr.Algorithm(model, prompts, chain, gfcr.objectives.grpo(), optax.sgd(0.01), **settings)


def stored_pictures(folder, count=2):
    for seed in range(count):
        picture(seed).save(folder / f"{seed}.png")
    return [{"prompt": "what?", "image": str(folder / f"{n}.png"), "answer": "a"} for n in range(count)]


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "pipeline", "scheduler"),
    [
        ("qwen3_vl_moe", "grpo", "in_step"),
        ("qwen3_vl_moe", "grpo", "driver"),
        ("idefics3", "dots", "in_step"),  # which reads prompts before it samples
        ("idefics3", "sft", "in_step"),  # in which the learner is the first to read them
    ],
)
def test_an_image_that_goes_missing_stops_the_step_and_leaves_no_trace(family, pipeline, scheduler, tmp_path):
    settings = keys(f"images-{family}", tmp_path / "model", pipeline=pipeline, batch__groups=4)
    settings |= {"data__train": stored_pictures(tmp_path, 4), "sampling__scheduler": scheduler}
    settings |= {"data.solution_column": "answer"} if pipeline == "sft" else {}
    with gfcr.build(small_config(**settings | {"data.image_cache_bytes": 1})) as run:
        (tmp_path / "1.png").rename(tmp_path / "moved.png")
        with pytest.raises(StepFailed, match=r"row 2.*1\.png") as failure:
            run.step(run.init())
        (tmp_path / "moved.png").rename(tmp_path / "1.png")
        state, metrics = run.step(failure.value.state)
        assert (metrics["step"], metrics["updates"]) == (1, 1) and metrics.get(GAP, 0) < 1e-4
        state = jax.device_get(state)
        jax.tree.map(np.testing.assert_array_equal, state, run.step(run.init())[0])


@pytest.mark.full
def test_gfcr_sample_shows_an_image_first_or_at_its_tag(tmp_path, capsys):
    picture(0).save(path := tmp_path / "a.png")
    source, options = str(FIXTURES / "idefics3"), ["--image", str(path), "--max-new-tokens", "4"]
    assert cli.main(["sample", source, *options, "what?", "<image>what?", "what<image>?"]) == 0
    plain, tagged, later = map(json.loads, capsys.readouterr().out.splitlines())
    assert plain["completion"] == tagged["completion"]
    assert [part.get("text") for part in later["prompt"][0]["content"]] == ["what", None, "?"]
    assert cli.main(["sample", source, *options, "<image><image>"]) == 2


def test_a_model_or_a_teacher_that_cannot_see_is_refused():
    prompts, model = prompts_of(FIXTURES / "idefics3"), models.load(FIXTURES / "idefics3")
    blind = models.Decoder(dataclasses.replace(model.config, tower=None))
    with pytest.raises(UserError, match="no vision tower"):
        algorithm(prompts, blind)
    with pytest.raises(UserError, match="images, which the teacher cannot read"):
        algorithm(
            prompts,
            model,
            gfcr.generate.sync(),
            gfcr.filter.reward(lambda completions: [0]),
            gfcr.filter.distill(blind),
        )


@pytest.mark.full
def test_the_cache_changes_only_the_work_and_the_options_belong_to_the_run(tmp_path):
    settings = keys("images-idefics3", tmp_path / "model", pipeline="grpo", steps=8, eval__max_prompts=2)
    settings |= {"data.eval": settings["data__train"], "data.image_options": {"do_image_splitting": False}}
    encoded = {}
    for size in 2**20, 1:
        gfcr.train(small_config(**settings | {"data.image_cache_bytes": size}), tmp_path / str(size))
        encoded[size] = sum(
            row.get("images/encoded", 0) for row in lines(tmp_path / str(size) / "metrics.jsonl")
        )
    assert_same_run(tmp_path / "1", tmp_path / str(2**20))
    assert encoded[2**20] == 32 and encoded[1] > 64  # two epochs of 32 pictures, one tile each
    assert [bool(row.get("thumbnails")) for row in lines(tmp_path / "1" / "evaluations.jsonl")] == [
        1,
        1,
        0,
        0,
    ]
    gfcr.export(tmp_path / "1", tmp_path / "export")
    assert len(prompts_of(tmp_path / "export", settings["data__train"]).images.grids) == 32
    with pytest.raises(UserError, match="other training prompts"):
        gfcr.train(small_config(**settings | {"data.image_options": None, "steps": 9}), tmp_path / "1")
