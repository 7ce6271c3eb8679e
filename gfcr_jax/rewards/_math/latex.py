"""Removes the differences in how an answer is typeset that do not change what it means."""

import re

HAN = "\u4e00-\u9fff"  # Chinese characters, as a range for a regular expression.
_UNICODE = str.maketrans(
    {
        **dict.fromkeys("\u2212\u2010\u2011\u2012\u2013\u2014\uff0d", "-"),
        **dict.fromkeys("\u00a0\u2009\u202f~", " "),
        **dict.fromkeys("€£¥₹`\u200b\u2705\u2713\u2714\ufe0f", ""),
        **{chr(code + 0xFEE0): chr(code) for code in range(ord("!"), ord("~"))},  # Full-width forms.
        "、": ",",
        "\uffe5": "",
        "≠": r"\ne ",
        "∈": r"\in ",
        "\u2a7d": r"\le ",
        "\u2a7e": r"\ge ",
        "\u211d": r"\mathbb{R}",
        "\u2223": "|",
        "\u2032": "'",
        "△": r"\triangle ",
        "∠": r"\angle ",
        "\u00d7": r"\times ",
        "\u222a": r"\cup ",
        "\u2044": "/",
        "。": ".",
        "º": "°",
        "℃": "°C",
        "℉": "°F",
        "¢": r"\text{ cents}",
        "·": r"\cdot ",
        "÷": "/",
        "±": r"\pm ",
        "π": r"\pi ",
        "∞": r"\infty ",
        "≤": r"\le ",
        "≥": r"\ge ",
        "½": r"\frac{1}{2}",
        "⅓": r"\frac{1}{3}",
        "⅔": r"\frac{2}{3}",
        "¼": r"\frac{1}{4}",
        "¾": r"\frac{3}{4}",
        "²": "^2",
        "³": "^3",
    }
)
_OR = r",? ?(?:\\text ?\{,? ?(?:or|或者?) ?\}|\bor\b|或者?|\\vee\b) ?"
_AND = r",? ?(?:\\text ?\{,? ?(?:and|且) ?\}|\band\b|且|\\wedge\b) ?"
_INEQUALITY = re.compile(r"[<>]|\\[lgn]e(?![a-zA-Z])")
_SYSTEM = re.compile(
    r"(?:\\\{ ?)?\\begin\{(?:cases|aligned|array\} ?\{[lcr]+)\}(.*)\\end\{(?:cases|aligned|array)\}"
)
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"(?<=[\d)])\*\*(?=[\d(])", "^"),
        (r"(?<=\b[a-z])\*\*(?=\d)", "^"),
        (r"\*\*|__|\\?\$|(?<!\\)\\[()\[\]]", ""),
        (
            r"\\(?:left|right|middle|[bB]igg?[lr]?|displaystyle|textstyle|euro|pounds|textdollar)(?![a-zA-Z])",
            "",
        ),
        (r"(?<!\\)\\$", ""),
        (r"\\leq(?:slant|q)?(?![a-zA-Z]) ?|<=", r"\\le "),
        (r"\\geq(?:slant|q)?(?![a-zA-Z]) ?|>=", r"\\ge "),
        (r"\\neq(?![a-zA-Z]) ?", r"\\ne "),
        (r"\\lt(?![a-zA-Z])", "<"),
        (r"\\gt(?![a-zA-Z])", ">"),
        (r"\\[lr]vert(?![a-zA-Z]) ?", "|"),
        (r"(?<![\w})])\+ ?(?=\\infty)", ""),
        (r"\\thinspace ?|\{\\,\}", r"\\,"),
        (r"^\{-\}", "-"),
        (r"(?<=\d)(?:\{,\}|,\\! ?|,?\\[, ;])(?=\d{3}(?!\d))", ","),
        (r"(?<![\d(\[,.])(?<!\\\{)([1-9]\d{0,2}),(\d{3})(?= ?\\(?:pi|sqrt))", r"\1\2"),
        (r"(?<=\d) ?\\equiv ?(?=\d)", " = "),
        (r"(?<!\\)\\!", ""),
        (r"(?<!\\)\\[,;: ]|\\q?quad", " "),
        (r"\\[dtc]frac", r"\\frac"),
        (r"\\frac ?(\d|\{[^{}]*\}) ?(\d)", r"\\frac\1{\2}"),
        (r"\\frac ?(\d)", r"\\frac{\1}"),
        (r"\\sqrt ?(\d)", r"\\sqrt{\1}"),
        (r"√ ?(\d+|[a-z])", r"\\sqrt{\1}"),
        (r"(?:√|(?<![\\a-z])sqrt) ?\(([^()]*)\)", r"\\sqrt{\1}"),
        (r"(?<![\\a-zA-Z])pi\b", r"\\pi"),
        (r"\^ ?\{ ?\\circ ?\}|\^ ?\\circ|\\(?:text)?degree\b", "°"),
        (r"(?<=\d)\^(?:\{o\}|o\b)", "°"),
        (r"\\(?:text)?color ?\{\w+\}|\\(?:[lL]arge|[hH]uge)\b", ""),
        (r"\\langle ?(.*?) ?\\rangle", r"(\1)"),
        (r"\\varnothing|\\\{ ?\\\}", r"\\emptyset"),
        (r"\\%", "%"),
        (r"\\(?:bf|rm|it)(?![a-zA-Z]) ?", ""),
        (r"^\\textbf ?\{ ?[(\[](\d{1,3}(?:,\d{3})*)[)\]] ?\}$", r"\1"),
        (r"\\(?:mbox|textrm|textnormal|textit|textbf|textsf|texttt|mathrm)(?![a-zA-Z])", r"\\text"),
        (r"\\text ?\{([^{}]*)\\text ?\{([^{}]*)\}([^{}]*)\}", r"\\text{\1\2\3}"),
        (r"(?i)^(?:\\text ?\{ ?all real numbers ?\}|all real numbers)\.?$", r"\\mathbb{R}"),
        (r"^(?:\\text ?\{)?(\d\d?:\d\d) ?(?:\\text ?\{ ?)?[aA]\.? ?[mM]\.?\}?$", r"\1\\text{ am}"),
        (r"^(?:\\text ?\{)?(\d\d?:\d\d) ?(?:\\text ?\{ ?)?[pP]\.? ?[mM]\.?\}?$", r"\1\\text{ pm}"),
        (r"\\text ?\{\s*\}", " "),
        (r"\( ?\\text ?\{ ?([A-J]) ?\} ?\)", r"(\1)"),
        (r"(?<=[①-⑨])[ ,和]+(?=[①-⑨])", ""),  # Numbered statements, listed with or without commas.
        (r"^(?:\\text ?\{ ?(?:USD?|EUR|Rs\.?) ?\}|USD|EUR|Rs\.?) ?(?=\d)", ""),
        (r"(?i)^\\text ?\{ ?(?:the )?(?:final )?answer(?: is)?:? ?\}:?", ""),
        (r"(?<=\d)(?:\^\{?(?:\\text ?\{)?(?:st|nd|rd|th)\}{0,2}|st|nd|rd|th)$", ""),
        (r"\\text ?\{([-+\d.,/%() ①-⑨]*)\}", r"\1"),
    ]
]
_LISTED = re.compile(
    r",? ?\\text ?\{,? ?(?:and|or|或者?|和) ?\} ?|(?<=[\d})\]]),? (?:and|or) (?=[-\d\\(\[]|[a-z] ?=)"
    r"|(?<=[\da-zA-Z})\]]),? ?(?:或者?|和) ?(?=[-\d\\(\[a-zA-Z])"
)
# "B or D" is a hedge, where "B and D" is an answer.
_EITHER_CHOICE = re.compile(
    r"(?:\(?[A-J]\)?(?:, ?|,? ?(?:or|或者?) ?))*\(?[A-J]\)?,? ?(?:or|或者?) ?\(?[A-J]\)?"
)
# Answer keys set a number as they would a choice: "(418)".
_NUMBER_IN_BRACKETS = re.compile(r"\( ?(-?(?:[\d./]+|\\frac\{\d+\}\{\d+\})%?) ?\)")
_STYLE = re.compile(r"\\(?:boxed|fbox|mathbf|boldsymbol|bm|mathit|underline) ?(?=\{)")
_TEXT = re.compile(r"\\text ?\{([^{}]*)\}")
_NOT_WORDS = re.compile(
    r"\\(?:begin|end|text|operatorname) ?\{[^{}]*\}|\\[a-zA-Z]+"
    r"|\b(?:(?:arc)?(?:sin|cos|tan)|cot|sec|csc|log|exp|mod)\b"
)
# Three letters with a vowel; "xyz" and "abc" are products.
_WORD = re.compile(
    r"\b(?!abc\b|abcd\b)(?=[a-z]*[aeiou]|yes)[a-z]{3,}\b|\b(?:is|it|to|of|no|or)\b", re.IGNORECASE
)


def normalize(answer: str) -> str:
    """Returns the answer without delimiters, emphasis, currency signs or variant spellings of commands."""
    text = " ".join(answer.translate(_UNICODE).split())
    while (style := _STYLE.search(text)) and (close := closing_brace(text, style.end())):
        text = text[: style.start()] + text[style.end() + 1 : close] + text[close + 1 :]
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    if _INEQUALITY.search(text):  # Here, "and" and "or" do more than list things.
        text = re.sub(_AND, r" \\land ", re.sub(_OR, r" \\lor ", text))
    if _EITHER_CHOICE.fullmatch(choices := without_text_commands(text).strip(" .")):
        return " or ".join(re.findall("[A-J]", choices))
    text = " ".join(_LISTED.sub(", ", text).split()).strip(" *_:")
    if not text.endswith("..."):
        text = text.rstrip(" .,;*_")
    while text.startswith("{") and closing_brace(text, 0) == len(text) - 1:
        text = text[1:-1].strip()
    if bracketed := _NUMBER_IN_BRACKETS.fullmatch(text):
        text = bracketed[1]
    if system := _SYSTEM.fullmatch(text):
        rows = [row.replace("&=", "=").strip(" ,.;") for row in system[1].split(r"\\") if row.strip()]
        if all(row.count("=") == 1 and "&" not in row for row in rows):
            text = ", ".join(rows)
    # Only the escaped sign is surely money: a bare one may open a formula.
    if r"\$" in answer and re.fullmatch(r"-?[\d,.]+", text):
        return text + r"\text{ dollars}"
    return text


def without_text_commands(answer: str) -> str:
    r"""Replaces each `\text{...}` by its content."""
    return " ".join(_TEXT.sub(r" \1 ", answer).split())


def count_words(answer: str) -> int:
    """Counts the words that are not commands, function names or typeset text."""
    return len(_WORD.findall(_NOT_WORDS.sub(" ", answer)))


def is_prose(answer: str) -> bool:
    """Whether there are words among the mathematics."""
    return count_words(answer) > 0 or bool(re.search(f"[{HAN}]", _NOT_WORDS.sub(" ", answer)))


def closing_brace(text: str, opening: int) -> int | None:
    """Returns the index of the brace that closes the one at `opening`."""
    depth = 0
    for match in re.finditer(r"\\.|[{}]", text[opening:]):
        depth += {"{": 1, "}": -1}.get(match[0], 0)
        if depth == 0:
            return opening + match.start()
    return None


def split_outside_brackets(text: str, separator: str) -> list[str] | None:
    """Splits at a character where no bracket is open. Returns None if the brackets do not balance."""
    parts, depth, start = [], 0, 0
    for index, character in enumerate(text):
        depth += (character in "([{") - (character in ")]}")
        if depth < 0:
            return None
        if depth == 0 and character == separator:
            parts.append(text[start:index].strip())
            start = index + 1
    return None if depth else [*parts, text[start:].strip()]
