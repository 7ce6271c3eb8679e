import json

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from gfcr_jax import models as gfcr_models
from gfcr_jax.checkpoint._model_traits import changes, traits_of
from gfcr_jax.data import load_tokenizer
from gfcr_jax.data._tokenizer.digest import behaviour_digest
from tests.data.byte_tokenizer import MERGES, backend, save

TEXT = "the  cat\n\tof 12 é "
SIZES = {"hidden_size": 8, "mlp_size": 8, "num_layers": 1, "num_heads": 1, "num_kv_heads": 1, "head_size": 8}
CONFIG = gfcr_models.DecoderConfig(vocab_size=300, max_positions=8, **SIZES)


def traits(folder, **options):
    return traits_of(CONFIG, load_tokenizer(folder, **options))


def having(**parts):
    made = backend()
    for name, part in parts.items():
        setattr(made, name, part)
    return made


@pytest.mark.parametrize(
    ("label", "config"),
    [
        ("LlamaTokenizerFast", {}),
        ("LlamaTokenizer", {"model_type": "qwen2"}),
        (None, {"tokenizer_class": "LlamaTokenizer"}),
        (None, {}),
    ],
)
def test_a_byte_level_tokenizer_keeps_its_rules_under_llama_s_name(tmp_path, label, config):
    made = backend()
    tokenizer = load_tokenizer(save(tmp_path, made, config=config, tokenizer_class=label))
    assert tokenizer.encode(TEXT) == made.encode(TEXT).ids
    assert tokenizer.decode([made.encode(TEXT).ids]) == [TEXT]


def test_dropout_does_not_make_prompts_random(tmp_path):
    assert load_tokenizer(save(tmp_path, backend(dropout=1.0))).encode(TEXT) == backend().encode(TEXT).ids


OTHERWISE = {
    "a merge fewer": lambda: backend(MERGES[:-1]),
    "merges in another order": lambda: backend([MERGES[1], MERGES[0], *MERGES[2:]]),
    "lower case": lambda: having(normalizer=normalizers.Lowercase()),
    "NFC": lambda: having(normalizer=normalizers.NFC()),
    "stripped": lambda: having(normalizer=normalizers.Strip()),
    "a prefix space": lambda: having(pre_tokenizer=pre_tokenizers.ByteLevel(add_prefix_space=True)),
    "single digits": lambda: having(
        pre_tokenizer=pre_tokenizers.Sequence([pre_tokenizers.Digits(True), backend().pre_tokenizer])
    ),
    "BOS": lambda: having(post_processor=processors.TemplateProcessing("<s> $A", None, [("<s>", 263)])),
    "decoder": lambda: having(decoder=decoders.Fuse()),
    "a token that takes spaces": lambda: backend(special=["<e>", AddedToken("<s>", rstrip=True)]),
}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return traits(save(tmp_path_factory.mktemp("model"), backend(), chat_template="{{ mood }}"))


@pytest.mark.parametrize("change", OTHERWISE)
def test_resume_notices_other_rules_for_one_vocabulary(tmp_path, stored, change):
    found = traits(save(tmp_path, OTHERWISE[change](), chat_template="{{ mood }}"))
    assert changes(stored, found) == "how the tokenizer splits text into tokens or joins them again"
    assert changes({name: trait for name, trait in stored.items() if name != "tokenization"}, found) == ""


def test_the_same_rules_in_other_files_are_no_change(tmp_path, stored):
    wrapped = having(
        normalizer=normalizers.Sequence([]),
        pre_tokenizer=pre_tokenizers.Sequence([backend().pre_tokenizer]),
        post_processor=processors.ByteLevel(trim_offsets=False),
    )
    wrapped.enable_truncation(4)
    folder = save(tmp_path / "a", wrapped, eos=["<s>"], chat_template="{{ mood }}", pad_token="<e>")
    described = json.loads((folder / "tokenizer.json").read_bytes())
    described["model"]["merges"] = [" ".join(pair) for pair in MERGES]
    (folder / "tokenizer.json").write_text(json.dumps(described))
    load_tokenizer(folder)._backend.save_pretrained(tmp_path / "b")
    assert traits(folder, chat_template_kwargs={"mood": "calm"}) == traits(tmp_path / "b") == stored


def test_stored_runs_still_match_the_digest(stored):
    assert stored["tokenization"] == "9d5593691a7a9e790b0033eac5c7d98e584f5bf9ff79149fd2d1ac59195dfd94"


def test_a_unigram_model_s_scores_count_but_not_their_last_digit(tmp_path):
    def digest(score):
        made = Tokenizer(models.Unigram([("<e>", 0.0), ("a", -1.0), ("aa", score)], unk_id=0))
        return behaviour_digest(load_tokenizer(save(tmp_path, made)))

    assert digest(-1.5) == digest(-1.5 - 1e-15) != digest(-1.75)
