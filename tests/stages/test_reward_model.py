import json
import shutil

import numpy as np
import pytest

import gfcr_jax as gfcr
from tests.support import small_config

TEMPLATE = "{% for m in messages %}{{ m.role[0] }}>{{ m.content }}<|turn|>{% endfor %}<|end|>"


@pytest.mark.torch
def test_a_reward_model_gives_what_transformers_does_in_training_and_evaluation(stand_in_model, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 24, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 8}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 130, "initializer_range": 0.3}
    judge = transformers.Qwen3ForSequenceClassification(
        transformers.Qwen3Config(num_labels=1, pad_token_id=0, **sizes)
    )
    judge.save_pretrained(tmp_path / "judge")
    tokenizer = transformers.AutoTokenizer.from_pretrained(stand_in_model, chat_template=TEMPLATE)
    tokenizer.save_pretrained(tmp_path / "judge")

    def expected(line):
        messages = [
            {"role": "user", "content": line["prompt"]},
            {"role": "assistant", "content": line["completion"]},
        ]
        ids = tokenizer.apply_chat_template(messages, return_tensors="pt", return_dict=True)
        return 0.5 + judge(**ids).logits.item()

    rows = [f"Say {'hi ' * n}" for n in range(6)]
    keys = {"data__train": rows[:4], "data__eval": rows[4:], "sampling__max_new_tokens": 6, "steps": 1}
    reward = [lambda completions, **columns: [0.5] * len(completions), str(tmp_path / "judge")]
    config = small_config(model=stand_in_model, reward=reward, **keys)
    assert "rewards/judge/mean" in gfcr.train(config, tmp_path / "run")[-1]
    for name in ("rollouts", "evaluations"):
        lines = list(map(json.loads, (tmp_path / "run" / f"{name}.jsonl").read_text().splitlines()))
        assert len(lines) >= 4
        np.testing.assert_allclose([line["reward"] for line in lines], list(map(expected, lines)), atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, "is a language model.*rewards.judge"),
        (
            {"architectures": ["DebertaV2ForSequenceClassification"], "model_type": "deberta-v2"},
            "function of your own",
        ),
    ],
)
def test_a_model_that_cannot_be_a_reward_is_refused(changes, message, stand_in_model, tmp_path):
    file = shutil.copytree(stand_in_model, tmp_path / "judge") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    with pytest.raises(gfcr.UserError, match=message):
        gfcr.build(small_config(reward=str(tmp_path / "judge")))
