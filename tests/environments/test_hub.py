"""A real chat model's episode, against its own chat template."""

import json

import pytest

import gfcr_jax as gfcr
from gfcr_jax.environments import calculator, tools

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def said(role, content):
    return {"role": role, "content": content}


def example(a, b):
    call = json.dumps({"name": "calculator", "arguments": {"expression": f"{a} * {b}"}})
    return [
        said("user", f"What is {a} times {b}?"),
        said("assistant", f"<tool_call>\n{call}\n</tool_call>"),
        said("tool", str(a * b)),
        said("assistant", f"It is {a * b}."),
    ]


@pytest.mark.full
@pytest.mark.hub
def test_an_episode_of_smollm2_is_what_its_chat_template_writes():
    import transformers

    prompt, episodes = [*example(73, 418), *example(905, 64), said("user", "What is 382 times 917?")], []

    def reward(transcripts, completion_ids, **columns):
        episodes.extend(zip(transcripts, completion_ids, strict=True))
        return [0.0] * len(transcripts)

    config = gfcr.default_config()
    config.model, config.environment, config.reward = MODEL, [calculator], reward
    config.data.eval = [{"prompt": prompt}]
    config.sampling.max_prompt_tokens, config.sampling.max_new_tokens, config.sampling.slots = 400, 96, 1
    gfcr.evaluate(config, samples=0)

    ((messages, ids),) = episodes
    print(messages)
    assert [message["role"] for message in messages] == ["assistant", "tool", "assistant"]
    assert messages[1]["content"] == str(382 * 917)

    format = gfcr.data.PromptFormat(gfcr.data.load_tokenizer(MODEL), tools=tools([calculator]).schemas)
    # This template knows no tools, so the system message describes them, and results are user messages.
    system = format.shown(prompt)[0]
    assert '"name": "calculator"' in system["content"]
    chat = [
        said("user", f"<tool_response>\n{m['content']}\n</tool_response>") if m["role"] == "tool" else m
        for m in [system, *prompt, *messages]
    ]
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    expected = tokenizer.apply_chat_template(chat, return_dict=False)
    assert format.encode(prompt) + list(ids) + tokenizer.encode("\n") == expected
