"""A byte-level BPE tokenizer, as current models have, in a folder of its own."""

import json

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

MERGES = [("t", "h"), ("h", "e"), ("th", "e"), ("Ġ", "the"), ("1", "2"), ("Ġ", "Ġ")]


def backend(merges=MERGES, special=("<e>", "<s>"), plain=(), **options):
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, MERGES)]
    made = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges, **options))
    made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = decoders.ByteLevel()
    made.add_special_tokens(list(special))
    made.add_tokens([AddedToken(token, normalized=False) for token in plain])
    return made


def save(folder, made, eos=("<e>",), config=None, **settings):
    folder.mkdir(exist_ok=True)
    made.save(str(folder / "tokenizer.json"))
    files = {
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": eos[0],
            **settings,
        },
        "config.json": {
            "model_type": "llama",
            "eos_token_id": list(map(made.token_to_id, eos)),
            **(config or {}),
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder
