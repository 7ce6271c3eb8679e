import subprocess
import sys

import numpy as np
import pytest

from gfcr_jax import UserError
from gfcr_jax.data import load_prompts, load_tokenizer

BOS, EOS, PAD, TURN, END, THINK, END_THINK = range(7)
HI = [{"role": "user", "content": "hi"}]
HI_IDS = [BOS, TURN, *b"u:hi", END, TURN, *b"a:"]


def test_eos_ids_are_the_union_of_every_file(tokenizer_folder):
    folder = tokenizer_folder(generation_config={"eos_token_id": [1, 106]}, config={"eos_token_id": 4})
    assert load_tokenizer(folder).eos_ids == (1, 106, 4)


def test_eos_id_zero_in_a_nested_config_counts(tokenizer_folder):
    folder = tokenizer_folder(config={"text_config": {"eos_token_id": 0}})
    assert load_tokenizer(folder).eos_ids == (1, 0)


def test_template_and_tokenizer_give_one_bos(tokenizer_folder):
    tokenizer = load_tokenizer(tokenizer_folder())
    rendered = "<s><|turn|>u:hi<|end|><|turn|>a:"
    assert tokenizer.encode_prompts([HI, rendered]) == [HI_IDS, HI_IDS]
    for prompt in (HI, "hi", rendered, rendered.removeprefix("<s>")):
        assert load_prompts([prompt], tokenizer, max_prompt_tokens=32).tokens.tolist() == HI_IDS


@pytest.mark.parametrize(
    ("adds", "start"), [("<s> $A", [BOS]), ("$A", []), ("<s> $A </s>", [BOS]), ("$A </s>", [])]
)
def test_plain_text_gets_bos_where_due_and_never_eos(tokenizer_folder, adds, start):
    assert load_tokenizer(tokenizer_folder(adds=adds)).encode_prompts(["hi"]) == [[*start, *b"hi"]]


def test_a_final_assistant_message_is_continued(tokenizer_folder):
    chat = [*HI, {"role": "assistant", "content": "so"}]
    assert load_tokenizer(tokenizer_folder()).encode_prompts([chat, HI]) == [[*HI_IDS, *b"so"], HI_IDS]


def test_decode_drops_control_tokens_and_keeps_tags(tokenizer_folder):
    tokenizer = load_tokenizer(tokenizer_folder())
    ids = np.array([BOS, THINK, *b"a .", END_THINK, *b"4", END, EOS, PAD, 500])
    assert tokenizer.decode([ids, []]) == ["<think>a .</think>4", ""]
    assert tokenizer.decode([]) == tokenizer.encode_prompts([]) == []
    assert tokenizer.vocab_size == 128


def test_a_template_that_refuses_is_a_user_error(tokenizer_folder):
    tokenizer = load_tokenizer(
        tokenizer_folder(chat_template="{{ raise_exception('roles must alternate') }}")
    )
    with pytest.raises(UserError, match="roles must alternate"):
        tokenizer.encode_prompts([HI])


def test_the_order_in_which_several_templates_are_found_does_not_matter(tokenizer_folder):
    named = [{"name": "default", "template": "one"}, {"name": "tool_use", "template": "two"}]
    first, second = (load_tokenizer(tokenizer_folder(chat_template=each)) for each in (named, named[::-1]))
    assert first.template_source == second.template_source
    assert "two" in first.template_source


def test_unusable_folders_are_named(tokenizer_folder, tmp_path):
    with pytest.raises(UserError, match="no such folder"):
        load_tokenizer(tmp_path / "absent")
    with pytest.raises(UserError, match="no end-of-sequence"):
        load_tokenizer(tokenizer_folder(eos=None))
    folder = tokenizer_folder()
    (folder / "tokenizer.json").write_text("{")
    with pytest.raises(UserError, match="cannot load the tokenizer"):
        load_tokenizer(folder)


def test_loading_is_silent_and_imports_no_framework(tokenizer_folder):
    script = (
        "import sys; from gfcr_jax.data import load_tokenizer, load_prompts;"
        "load_prompts(['hi'], load_tokenizer(sys.argv[1]), max_prompt_tokens=32);"
        "print([name for name in ('jax', 'torch', 'tensorflow') if name in sys.modules])"
    )
    result = subprocess.run(
        [sys.executable, "-c", script, tokenizer_folder()], capture_output=True, text=True
    )
    assert (result.stdout, result.stderr) == ("[]\n", "")


@pytest.mark.hub
def test_a_real_tokenizer_agrees_with_transformers():
    import transformers

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    reference = transformers.AutoTokenizer.from_pretrained(name)
    expected = reference.apply_chat_template(HI, add_generation_prompt=True)["input_ids"]
    tokenizer = load_tokenizer(name)
    assert tokenizer.eos_ids == (2,)
    for prompt in ("hi", HI, reference.decode(expected)):
        assert load_prompts([prompt], tokenizer, max_prompt_tokens=64).tokens.tolist() == expected
