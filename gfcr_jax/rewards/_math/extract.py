"""Finds the final answer in a solution. There is no fall-back to the last number: that rewards guessing."""

import collections
import itertools
import re
from typing import NamedTuple

from gfcr_jax.reasoning import after_thinking, with_opening
from gfcr_jax.rewards._math.latex import closing_brace, is_prose, normalize
from gfcr_jax.rewards._math.numbers import parse_number
from gfcr_jax.rewards._math.second_guess import first_guess, second_guess, without_conversion
from gfcr_jax.rewards._reward import is_too_long

# These bound the work done in the calling process on a degenerate completion.
MAX_ANSWER_CHARS = 1000
_MAX_MARKERS = 64
_MAX_NEW_QUESTIONS = 8

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?![a-zA-Z]) {0,3}")
_MARKER = re.compile(
    r"(?P<tag><answer>)"
    r"|(?P<label>(?<![^\W_])(?<![^\W_]_)answer[*_ }\"]{0,4}[:\uff1a=]"
    r"|^[#*_ ]{0,8}(?:final )?answer[*_ ]{0,4}$"
    r"|(?<!解)答案?[*_ ]{0,4}[:\uff1a]|【答案】|^[#*_ ]{0,8}(?:最终)?答案[*_ ]{0,4}$)"
    r"|(?P<hashes>(?<!#)#{3,4}(?!#))"
    r"|(?P<phrase>(?:\b(?:the|my|our|final|correct) answer(?: to (?:the|this|your) \w{1,12})?|^answer)"
    r" (?:is|(?:would|will|must|should) be)\b[*_]{0,2}:?"
    r"|\b(?:(?:correct|final) answers are|correct (?:option|choice) is|correct (?:options|choices) are)\b"
    r"[*_]{0,2}:?"
    r"|(?:答案(?:应该?|就)?(?:[是为选]|等于)|最终结果[是为]|正确的?选项[是为]|故填"
    r"|(?:故|所以|因此|应)选(?![择取出项]))[*_]{0,2}[:\uff1a]?)",
    re.IGNORECASE | re.MULTILINE,
)
# A base model, or one that misses its end token, goes on to make up the next question.
_NEXT_TURN = (
    r"<\|(?:endoftext|im_end|im_start|eot_id|end_of_text|user)\|>|\[INST\]|You are an AI assistant"
    r"|<\uff5c(?:User|end\u2581of\u2581sentence)\uff5c>|<(?:start|end)_of_turn>|<eos>"
    r"|(?:^|(?<=[.$}。])|(?<=\\[)\]]))[#* ]{0,8}(?i:user|human|用户)\*{0,2}[:\uff1a]|^user$"
)
_NEW_QUESTION = re.compile(
    rf"(?P<turn>{_NEXT_TURN})|</s>"
    r"|(?:^|(?<=[.$}。])|(?<=\\[)\]]))[#*\[ ]{0,8}"
    r"(?i:(?:new |next |another |follow-up )?(?:question|problem|exercise)|example(?= ?#?\d)|"
    r"instruction|input|task|(?-i:Q)|问题?|题目)(?: ?#?\d{1,3}[.)]?)?"
    r"(?:\*{0,2}[:\uff1a\]]|\*{0,2}$|(?<=\d[.)])\*{0,2} )",
    re.MULTILINE,
)
_DISPLAY = re.compile(r"\$\$.+?\$\$|\\\[.+?\\\]", re.DOTALL)
_SENTENCE_END = re.compile(
    r"\.[*_]{0,2}\s+(?![,\d])|<\||</|。|[,\uff0c] ?(?:因为|其中|即|所以|理由|而?不是)"
    r"|[,;]? \(?(?:which|because|since|as|so|after|where|when|given)\b| \([a-z]{2,} "
    r"|, (?:found|obtained|computed|calculated|reached|using|meaning)\b"
)
_HEADING_NUMBER = re.compile(r"\W{0,3}\d+(?:[.):][* ]+[^\W\d]|(?:\.\d+)?(?: [A-Z][a-z]+){1,4}\n+.)")
_FIRST_STEP = re.compile(r"[*_ ]*\n\s*\W{0,2}1[.)][* ]+[^\W\d]")
_SUPPOSED = re.compile(
    r"(?:\b(?:if|whether|suppose|assume|assuming|doubt)|(?:\bnot|n't) (?:think|believe|sure))"
    r"(?: that)?(?: the)? $|(?:如果|假设|假如|若|是否|不认为|不确定)(?:最终|正确)?$",
    re.IGNORECASE,
)
# "5. Or maybe 6." is one hedged answer, and so is a column of numbers.
_ALTERNATIVE = re.compile(
    r"\W+(?:(?:or|maybe|perhaps)\b|或|还是|也?可能).{0,24}\d|(?:\n[-\d./]+(?=\n|$))+", re.IGNORECASE
)
_UNDECIDED = re.compile(
    r"\b(?:one|any|either) of (?:these|those|them|the above)(?: \w+)? (?:is|must|could|might|should)\b"
    r"|(?:not|n't) (?:tell|decide|know|say|sure) which\b",
    re.IGNORECASE,
)
_RUN_ON = re.compile(r"(-?[\d,./]+)(?: [A-Z][a-z]* [a-z]|(?: [a-zA-Z,']+){10})")
# "The answer is that she has 5" states a number. "The answer is what is left of 5" does not.
_STATEMENT = re.compile(
    r"(?:that|therefore|thus|then|simply|just|indeed|exactly|approximately|about|equal to)\b"
)
_NUMBER_IN_PROSE = re.compile(
    r"-?(?:\\frac\{\d+\}\{\d+\}|\.?\d(?:[\d,./]*\d)?)%?(?: (?:thousand|[mb]illion))?"
)
_QUALIFIER = re.compile(
    r"\b(?:not|no|never|or|than|least|most|between|over|under|above|below|maybe|perhaps|might|could|if|"
    r"negative|minus|plus|times|twice|half|root|squared|cubed|factorial|pi|wrong|incorrect|"
    r"step|first|add|subtract|multiply|divide|let|by)\b|n't"
    r"|[不没非或负倍半万亿]|可能|也许|大于|小于|至少|至多|最多|最少|以[上下内]|如果|先"
    r"|[加减乘除]以?[上去]? ?0",
    re.IGNORECASE,
)
_HEDGE = re.compile(
    r"\b(?:or|maybe|perhaps|possibly|might|could|alternatively|either|option|guess|candidate|"
    r"possible answer|(?:also|another) possib\w+)\b|或|还是|可能|也许",
    re.IGNORECASE,
)
_CORRECTION = re.compile(
    r"\b(?:final|finally|wrong|mistake|error|incorrect|correct|correction|wait|actually|no|oops|instead|"
    r"therefore|thus|hence|so|re-?(?:count|check|comput|calculat|do)\w*)\b|最终|不对|错|更正|所以|因此|重新",
    re.IGNORECASE,
)
_NAME_BEFORE = re.compile(r"(?<![\w\\])([a-zA-Z]) ?= ?(?:\$|\\\()? ?\Z")
_EITHER = re.compile("[A-J](?: or [A-J])+")
_FILLER = re.compile(r"\\[a-zA-Z]+|\b(?:and|also|answer|[a-z]|\d{1,2})\b|[\W_和]|答案", re.IGNORECASE)


class _Mark(NamedTuple):
    start: int
    end: int
    answer: str | None  # None where the text stops inside the mark.
    kind: str | None = "box"


def marked_answer(completion: str) -> str | None:
    r"""Returns the normalised answer that a completion marks as final.

    A later mark replaces an earlier one, but marks that are offered side by side come back as one list.
    Named boxes, as in `y = \boxed{8}, x = \boxed{5}`, are read as named coordinates. The marks include
    "the correct option is", a JSON key `"answer"`, and the Chinese `答:` (with either colon) and `故选`.
    """
    if is_too_long(completion):
        return None
    return _marked(after_thinking(_before_new_question(completion)))


def _marked(text: str) -> str | None:
    boxes = _boxes(text)
    after = boxes[-1].end if boxes else 0
    values, sentences = _worded_marks(text, after)
    if boxes:
        # Words replace a box only with a number: "our answer is $17 \cdot 44$" may just be checking it.
        values = [mark for mark in values if _may_replace_box(mark)]
    if values and boxes and _hedges(text[after : values[0].start]):
        values = boxes + values
    marks = values or boxes or sentences
    if not marks or marks[-1].answer is None:
        return None
    answers, is_hedged = [marks[-1].answer], False
    if marks is boxes:
        preceding, boxed, following = text[: marks[-1].start], answers[0], text[after : after + 120]
        if other := second_guess(boxed, following) or first_guess(preceding, boxed, following):
            answers, is_hedged = [other, boxed], True
    undecided = _UNDECIDED.search(text, marks[-1].end, marks[-1].end + 80)
    for later, earlier in itertools.pairwise(reversed(marks)):
        gap = text[earlier.end : later.start]
        hedges = bool(undecided) or _hedges(gap)
        is_listed = _only_separates(gap) or _repeats_claim(text, earlier, later)
        if earlier.answer is None or not (hedges or (earlier.kind == later.kind and is_listed)):
            break
        answers.append(earlier.answer)
        is_hedged = is_hedged or hedges
    if marks is boxes and not is_hedged:
        answers = _with_names(text, boxes[::-1], answers)
    distinct = {parse_number(answer) or answer.replace(" ", ""): answer for answer in reversed(answers)}
    listed = ", ".join(distinct.values())
    if is_hedged and _EITHER.fullmatch(either := normalize(" or ".join(distinct.values()))):
        return either  # As a list, it would answer a question that has several right choices.
    return listed if len(distinct) == 1 or len(listed) <= MAX_ANSWER_CHARS else None


def _with_names(text: str, boxes: list[_Mark], answers: list[str]) -> list[str]:
    """Keeps the names in "y = [8] and x = [5]", since the order of the boxes need not be the tuple's."""
    found = [_NAME_BEFORE.search(text, max(box.start - 16, 0), box.start) for box in boxes[: len(answers)]]
    names = [match[1] for match in found if match]
    if len(answers) < 2 or len(set(names)) < len(answers):
        return answers
    return [f"{name}={answer}" for name, answer in zip(names, answers, strict=True)]


def final_answer(completion: str) -> str | None:
    """Returns the marked answer, or the whole completion if that is nothing but a value."""
    if is_too_long(completion):
        return None
    text = after_thinking(_before_new_question(completion))
    return _marked(text) or _bare(text.strip())


def _before_new_question(completion: str) -> str:
    """Cuts the completion where it has answered, and goes on to a question of its own."""
    completion = with_opening(completion)  # A slice would forget that the prompt opened a block.
    # Questions that the model asks itself while reasoning are part of the reasoning.
    start = completion.find("</think>") + 1
    if start and "<think>" in completion[:start].lstrip()[1:]:
        start = 0  # That block may belong to a later question.
    for match in itertools.islice(_NEW_QUESTION.finditer(completion, start), _MAX_NEW_QUESTIONS):
        text = after_thinking(completion[: match.start()]).strip()
        answer = _marked(text) or _bare(text)
        is_marked_word = answer and answer.isalpha() and _MARKER.search(text)
        # Before any answer, "Question:" only restates the task.
        has_answered = answer and (_is_value(answer) or _BOX.search(text) or is_marked_word)
        if has_answered or (match["turn"] and text):
            return completion[: match.start()]
    return completion


def _bare(text: str) -> str | None:
    if "\n" in text or len(text) > MAX_ANSWER_CHARS or _BOX.search(text) or _MARKER.search(text):
        return None
    answer = normalize(text)
    return answer if _is_value(answer) or (answer.isalpha() and len(answer) < 30) else None


def _boxes(text: str) -> list[_Mark]:
    boxes: list[_Mark] = []
    for match in collections.deque(_BOX.finditer(text), _MAX_MARKERS):
        if boxes and match.start() < boxes[-1].end:
            continue  # A box inside a box.
        window = text[match.end() : match.end() + MAX_ANSWER_CHARS]
        if window.startswith("{"):
            close = closing_brace(window, 0)
            if close is None:
                boxes.append(_Mark(match.start(), match.end(), None))
                continue
            content, length = window[1:close], close + 1
        elif unbraced := re.match(r"-?\d+(?:\.\d+)?", window):
            content, length = unbraced[0], unbraced.end()
        else:
            continue
        # An empty box is the model repeating its instructions.
        if answer := normalize(content):
            boxes.append(_Mark(match.start(), match.end() + length, answer))
    return boxes


def _worded_marks(text: str, start: int) -> tuple[list[_Mark], list[_Mark]]:
    """Returns the marks that hold a value, and those that hold a sentence. Values take priority."""
    values, sentences = list[_Mark](), list[_Mark]()
    for match in collections.deque(_MARKER.finditer(text, start), _MAX_MARKERS):
        window = text[match.end() : match.end() + MAX_ANSWER_CHARS]
        if _FIRST_STEP.match(window) or _SUPPOSED.search(text[max(match.start() - 32, 0) : match.start()]):
            continue
        if re.search("option|choice", match[0]) and values and parse_number(values[-1].answer or ""):
            continue  # "The answer is 36. So the correct option is D" does not take the 36 back.
        if match["tag"]:
            content, closed, _ = window.partition("</answer>")
            if not closed or _MARKER.search(content):
                continue
            length = len(content) + len(closed)
        else:
            content, length = _first_sentence(window)
        if match["hashes"] and (_HEADING_NUMBER.match(window.lstrip()) or _MARKER.search(content)):
            continue
        if '"' in match[0]:  # A key of a JSON object.
            content = re.sub(r'^"(.*?)".*|^([^,}]*).*', r"\1\2", content).replace("\\\\", "\\")
        answer = without_conversion(normalize(content))
        if match["hashes"] and (run_on := _RUN_ON.match(answer)):
            answer = run_on[1]
        end = match.end() + length
        if _is_value(answer) or (match["tag"] and answer and not is_prose(answer)):
            values.append(_Mark(match.start(), end, answer, match.lastgroup))
        elif match["hashes"] and (" " in answer or text[end:].strip()):
            continue  # A Markdown heading.
        elif re.search(r"\w", answer):
            number = None if match["phrase"] and not _STATEMENT.match(answer) else _only_number(answer)
            if _goes_on(content, window[length:]):
                number = None
            sentences.append(_Mark(match.start(), end, number or answer, match.lastgroup))
    return values, sentences


def _first_sentence(window: str) -> tuple[str, int]:
    """Returns what a marker introduces, and how far into `window` it reaches."""
    # The marker's own closing markup, as in "**Answer:** 5", belongs to neither.
    rest = re.sub(r"^[*_]{0,2} ?\}?(?=\s|\d)", "", window).lstrip()
    skipped = len(window) - len(rest)
    if display := _DISPLAY.match(rest):
        return display[0], skipped + display.end()
    line = rest.partition("\n")[0]
    if len(window) == MAX_ANSWER_CHARS and line == rest and not _SENTENCE_END.search(line):
        return "", 0  # Cut by the window, so it is not what was written.
    sentence = _SENTENCE_END.split(line, maxsplit=1)[0]
    if alternative := _ALTERNATIVE.match(rest, len(sentence)):
        sentence = rest[: max(alternative.end(), len(line))]
    return sentence, skipped + len(sentence)


def _goes_on(sentence: str, following: str) -> bool:
    """Whether a sentence is only the start of the working: it is cut short, or the next has numbers too."""
    line, line_break, _ = following.partition("\n")
    if re.match(r"\.\s.*\d", line):
        return True
    unfinished = not line_break and not re.search(r"[.!>]\W*$", sentence + line)
    return unfinished and bool(re.search(r", |\b(?:and|then|but)\b", sentence + line))


def _may_replace_box(mark: _Mark) -> bool:
    number = parse_number(mark.answer or "")
    # "### 2 ways to check" is a heading.
    return mark.kind == "tag" or (number is not None and not (mark.kind == "hashes" and " " in number.unit))


def _repeats_claim(text: str, earlier: _Mark, later: _Mark) -> bool:
    """Whether two marks are introduced as the answer in the same words, with nothing else between them."""
    words = re.findall(r"\w+", text[earlier.end : later.start].lower())
    if not 0 < len(words) <= 5 or "answer" not in text[earlier.end : later.end].lower():
        return False
    words_before = re.findall(r"\w+", text[max(earlier.start - 80, 0) : earlier.start].lower())
    return words_before[-len(words) :] == words


def _is_value(answer: str) -> bool:
    return parse_number(answer) is not None or (bool(re.search(r"\w", answer)) and not is_prose(answer))


def _only_number(sentence: str) -> str | None:
    """Reads "She has 18 eggs left" as 18, unless anything else in it could change the meaning."""
    numbers = _NUMBER_IN_PROSE.findall(sentence)
    rest = _NUMBER_IN_PROSE.sub("0", sentence)
    if len(numbers) != 1 or _QUALIFIER.search(rest) or re.search(r"[\\^+*/<>=]|0[\w!]|\w0", rest, re.ASCII):
        return None
    with_unit = sentence[sentence.index(numbers[0]) :]
    return with_unit if parse_number(with_unit) else numbers[0]


def _hedges(gap: str) -> bool:
    return len(gap) < 80 and bool(_HEDGE.search(gap)) and not _CORRECTION.search(gap)


def _only_separates(gap: str) -> bool:
    """Whether the text between two marks is just the punctuation and labels of a list."""
    return len(gap) < 40 and not _FILLER.sub("", gap)
