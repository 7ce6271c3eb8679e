import json

import pytest

from gfcr_jax import UserError, quickstart
from gfcr_jax.cli import main
from gfcr_jax.data import PlacedRows, load_prompts, load_tokenizer, read_rows

FRENCH = "Combien coûte un café à la crème préféré?"
RUSSIAN = "Сколько будет два плюс два? Ответ запишите одним числом и объясните решение."
CHINESE = "小明有三个苹果。他吃了两个以后还有多少个苹果。请用一个数字回答这个问题。"
CODE_PAGES = [
    ("cp1250", "Ile jabłek zostało, jeśli Małgosia miała pięć i zjadła trzy? Podaj odpowiedź liczbą."),
    ("cp1251", RUSSIAN),
    ("cp1252", "Größe: 3 m² für 20 €, ½ davon. ¿Cuántos años? Où est l\u2019élève créée à 30°C?"),
    ("cp1252", FRENCH),
    ("cp932", "りんごが三つあります。二つ食べると、残りはいくつになりますか。答えを数字で書いてください。"),
    ("gbk", CHINESE),
]
UNICODE = [(name, CHINESE + "上") for name in ("utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32")]
ASCII_ROWS = f"{'What is two and two? ' * 500}\t4\n" * 120  # over a megabyte


def table(prompt, encoding, before=""):
    return f"prompt\tanswer\n{before}{prompt}\t4\n".encode(encoding)


def last_prompt(path, **options):
    return list(read_rows(path, **options))[-1]["prompt"]


@pytest.mark.parametrize("before", ["", ASCII_ROWS], ids=["short", "late"])
@pytest.mark.parametrize(
    ("encoding", "prompt"), [*CODE_PAGES, *UNICODE, ("utf-8", "é")], ids=lambda text: text[:9]
)
def test_the_encoding_is_detected_wherever_the_first_accent_is(write, caplog, encoding, prompt, before):
    assert last_prompt(write("a.tsv", table(prompt, encoding, before))) == prompt
    assert ("data.encoding" in caplog.text) == ((encoding, prompt) in CODE_PAGES)


def test_ascii_with_control_characters_is_text(write, caplog):
    assert last_prompt(write("a.csv", b"prompt\n\x1b[31mred\n\x1a")) == "\x1b[31mred"
    assert not caplog.text


@pytest.mark.parametrize("encoding", ["mac_roman", "cp850"])
def test_a_rare_code_page_gets_a_warning_and_can_be_named(write, caplog, capsys, encoding):
    path = write("a.tsv", table(FRENCH, encoding))
    assert last_prompt(path, encoding=encoding) == FRENCH
    assert next(iter(PlacedRows(path, None, None, encoding=encoding)))[1]["prompt"] == FRENCH
    assert main(["data", str(path), "--encoding", encoding]) == 0
    assert json.loads(capsys.readouterr().out)["prompt"] == FRENCH
    assert not caplog.text
    last_prompt(path)
    assert "data.encoding" in caplog.text + capsys.readouterr().err


def test_load_prompts_takes_the_encoding(write):
    path = write("a.csv", f"prompt,note\n12,{FRENCH}\n".encode("cp850"))
    prompts = load_prompts(path, load_tokenizer(quickstart.MODEL), max_prompt_tokens=48, encoding="cp850")
    assert prompts.rows([0])[0]["note"] == FRENCH


def test_a_byte_that_does_not_decode_is_refused_before_any_row(write):
    with pytest.raises(UserError, match=r"a\.tsv, line 2: the text is not valid utf-8.*data\.encoding"):
        next(read_rows(write("a.tsv", table(FRENCH, "cp1252")), encoding="utf-8"))
    content = table(RUSSIAN, "utf-8", before=f"{RUSSIAN}\t4\n" * 9000) + b"caf\xe9\t4\n"
    with pytest.raises(UserError, match=r"a\.tsv, line 9003: the text is not valid utf-8"):
        next(read_rows(write("a.tsv", content)))


@pytest.mark.parametrize("encoding", ["utf-16", "utf-32", "ascii"])
def test_a_wrong_encoding_is_refused(write, encoding):
    with pytest.raises(UserError, match=rf"not valid {encoding}.*data\.encoding"):
        last_prompt(write("a.tsv", table(FRENCH, "utf-8")), encoding=encoding)


@pytest.mark.parametrize("encoding", ["utf-9", "base64", "", 1252])
def test_an_unknown_encoding_is_refused(write, encoding):
    with pytest.raises(UserError, match=r"data\.encoding .* not a text encoding"):
        last_prompt(write("a.csv", "prompt\nq\n"), encoding=encoding)
