"""Tokenizers of each family over a few awkward tokens, and a model that can write only given words."""

import json

import tokenizers
from tokenizers import decoders, pre_tokenizers

import gfcr_jax as gfcr
from gfcr_jax import data, models
from tests.support import tiny_model


def _save(folder, backend, template=None, special=("<end>",)):
    backend.add_special_tokens(list(special))
    backend.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<end>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return data.load_tokenizer(folder)


def _numbered(names):
    return {name: index for index, name in enumerate(["<end>", *names])}


def byte_level(folder):
    """In its spelling, U+0120 is a space, U+010A a line break, and U+00C3 U+00A9 the bytes of an e acute."""
    names = ["a", "b", "ab", "ba", "aab", "Ġ", "Ġa", "Ċ", "bĊĊa", "Ã", "©", "©b", "aÃ", "Ã©", "<ctl>"]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(_numbered(names), []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return _save(folder, backend, special=("<end>", "<ctl>"))


def sentencepiece(folder):
    names = ["a", "b", "ab", "ba", "▁", "▁a", "▁▁b", "b▁a", "\n", "b\n\na", "é", "<0xC3>", "<0xA9>", "<ctl>"]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(_numbered(names), [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    backend.decoder = decoders.Sequence(steps)
    return _save(folder, backend, special=("<end>", "<ctl>"))


def characters(folder, template=None):
    """Every byte is a token, and so are the tags of a chat."""
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE(_numbered(sorted(pre_tokenizers.ByteLevel.alphabet())), [])
    )
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return _save(folder, backend, template, ("<end>", "<|turn|>", "<think>", "</think>"))


def word_config(folder, words, template=None):
    """One short step with a random model, whose tokens are `words` and are decoded with spaces between."""
    models.save(tiny_model(vocab_size=len(words) + 1), folder)
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(_numbered(words), unk_token=words[0]))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    _save(folder, backend, template)
    config = gfcr.default_config()
    config.model, config.steps, config.batch.groups, config.batch.group_size = str(folder), 1, 4, 4
    config.sampling.max_prompt_tokens, config.sampling.max_new_tokens = 8, 12
    return config
