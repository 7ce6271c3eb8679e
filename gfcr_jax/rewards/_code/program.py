"""Finds the program in a model's reply."""

import re
import textwrap

from gfcr_jax.reasoning import after_thinking
from gfcr_jax.rewards._code.task import StdioTask, Task
from gfcr_jax.rewards._fences import answer_text, fenced_blocks

_NOT_A_DEFINITION = re.compile(r"^(?!import |from |def |class |[@#)\s]|$)", re.MULTILINE)


def program_in(completion: str, task: Task) -> str:
    """Returns the program in a reply: bare, fenced, or only the body of the prompt's function."""
    text = answer_text(after_thinking(completion))
    blocks = fenced_blocks(text)
    labelled = [block.code for block in blocks if block.language.startswith("py")]
    candidates = [block.code for block in blocks if block.language.startswith("py") or not block.language]
    # A base model may write on from the prompt, and then close a fence that the prompt opened.
    unfenced = re.split(r"^```", text, maxsplit=1, flags=re.MULTILINE)[0]
    last = (labelled or candidates or [unfenced])[-1]
    if isinstance(task, StdioTask):
        reading = [code for code in candidates if re.search(r"\binput\b.?\)|\binput\(|stdin|open\(0", code)]
        program = textwrap.dedent(reading[-1] if reading else last)
        # /dev/stdin is a link into /proc, which the sandbox leaves out.
        return re.sub(r"""\bopen\((["'])/dev/stdin\1""", "open(0", program)

    names = "|".join(map(re.escape, task.entry_points))
    definition = re.compile(rf"^[ \t]*(?:def|class) +(?:{names})\b|^(?:{names}) *=", re.MULTILINE)
    defining = [index for index, code in enumerate(candidates) if definition.search(code)]
    if defining:
        # Other blocks are mostly examples of use, but imports and helpers may have a block of their own.
        helpers = [
            code
            for code in candidates[: defining[-1]]
            if re.match(r"\s*(?:import|from|def|class) ", code)
            and not definition.search(code)
            and not _NOT_A_DEFINITION.search(code)
        ]
        return "\n".join([*helpers, _dedent(candidates[defining[-1]])])
    if definition.search(unfenced):
        return _dedent(unfenced)
    if task.starter and re.match(r"\s*?^[ \t]+\S", last, re.MULTILINE):
        return f"{task.starter.rstrip()}\n{last}"
    continues_prompt = task.stub and "return" in unfenced and unfenced.lstrip("\n")[0] in " \t"
    body = unfenced if continues_prompt else last
    return _complete(task.stub, body) if task.stub and body.strip() else body


def _dedent(code: str) -> str:
    # Only where the whole is indented, since `dedent` also changes blank lines inside strings.
    code = code.lstrip(" ") if re.match(r" (?:def|import|from|class) ", code) else code
    return textwrap.dedent(code) if code.lstrip("\r\n")[:1].isspace() else code


def _complete(stub: str, body: str) -> str:
    """Appends a body to the prompt's function, restoring indentation that the reply lacks."""
    first, _, rest = body.lstrip("\r\n").partition("\n")
    if not first[:1].isspace():
        following = re.search(r"^([ \t]*)\S", rest, re.MULTILINE)
        depth = len(following[1]) if following else 0
        opens_block = first.partition("#")[0].rstrip().endswith((":", "(", "[", "{", ",", "\\"))
        # Stripping a reply takes the indentation of its first line only.
        stripped = depth >= (5 if opens_block else 4) and not re.search(r"^\S", rest, re.MULTILINE)
        body = f"    {first}\n{rest}" if stripped else textwrap.indent(body, "    ")
    return f"{stub.rstrip()}\n{body}"
