import asyncio
import subprocess
import sys
import threading
from typing import Literal

import pytest

from gfcr_jax import UserError
from gfcr_jax.environments import calculator, python_tool, tools
from gfcr_jax.sandbox import Clock, TimedCall


def search(query: str, limit: int | None = None, tags: list[str] = (), by: Literal["a", "b"] = "a") -> dict:
    """Finds pages.

    Args:
        query: What to
            look for.
        limit: At most this many.
        tags: Kinds.
        by: The order.
    """
    return {"query": query, "limit": limit}


def results(functions, action, row=None, seconds=30):
    environment = tools(functions)()
    environment.reset(row or {})
    reply = TimedCall(Clock(seconds), environment.step, action).result(grace=30)
    return [message["content"] for message in reply.observation], reply.errors, reply.timeouts


def test_the_schema_is_the_one_that_transformers_writes():
    from transformers.utils import get_json_schema

    expected = get_json_schema(search)
    del expected["function"]["return"]
    assert tools([search]).schemas == [expected]


def test_an_argument_needs_no_description_and_the_row_needs_no_hint():
    def move(row, steps: int, *, to: str = "") -> object:
        """Moves.

        Along the track.

        Args:
            to: Where.
        """

    properties = {"steps": {"type": "integer"}, "to": {"type": "string", "description": "Where."}}
    assert tools([move]).schemas[0]["function"] == {
        "name": "move",
        "description": "Moves.\n\nAlong the track.",
        "parameters": {"type": "object", "properties": properties, "required": ["steps"]},
    }


def test_tuples_and_a_docstrings_choices_are_checked(call):
    def mark(at: tuple[int, str], colour: str = "red") -> str:
        """Marks.

        Args:
            colour: Its colour (choices: ["red", "blue"])
        """
        return "marked"

    wrong = [{"at": [1]}, {"at": [1, 2]}, {"at": [1, "a"], "colour": "green"}]
    action = "".join(call("mark", **each) for each in [*wrong, {"at": [1, "a"], "colour": "blue"}])
    texts, errors, _ = results([mark], action)
    assert (texts[-1], errors) == ("marked", len(wrong))


def test_each_mistake_of_the_model_is_an_observation(call):
    wrong = [
        (call("serch"), "no tool 'serch'; the tools are search"),
        (call("search"), "needs 'query'"),
        (call("search", query="q", page=1), "no argument 'page'"),
        (call("search", query=1), '"type": "string"'),
        (call("search", query="q", limit=True), '"type": "integer"'),
        (call("search", query="q", tags=[1]), '"items"'),
        (call("search", query="q", by="c"), '"enum"'),
        ("<tool_call>{</tool_call>", "not valid JSON"),
    ]
    action = "".join(text for text, _ in wrong) + call("search", query="é", limit=None)
    (*texts, last), errors, _ = results([search], action)
    assert [part for text, (_, part) in zip(texts, wrong, strict=True) if part not in text] == []
    assert (last, errors) == ('{"query": "é", "limit": null}', len(wrong))


def test_the_row_is_passed_but_cannot_be_seen_or_set(call):
    def title(row: dict) -> str:
        """Gives the title."""
        return row["title"]

    assert tools([title]).schemas[0]["function"]["parameters"]["properties"] == {}
    (given, forged), *_ = results([title], call("title") + call("title", row={}), {"title": "Emma"})
    assert given == "Emma" and "no argument 'row'" in forged


def test_calls_run_at_once_and_one_that_fails_or_hangs_spares_the_others(call):
    barrier, release, cancelled = threading.Barrier(2), threading.Event(), threading.Event()

    def act(how: str) -> str:
        """Acts."""
        {"meet": barrier.wait, "hang": release.wait, "exit": sys.exit, "raise": lambda: 1 / 0}[how]()
        return "met"

    async def wait(seconds: float) -> float:
        """Waits."""
        if seconds < 0:
            sys.exit()
        try:
            await asyncio.sleep(seconds)
        except asyncio.CancelledError:
            cancelled.set()
        return seconds

    action = "".join(call("act", how=how) for how in ("hang", "meet", "meet", "exit", "raise"))
    action += "".join(call("wait", seconds=seconds) for seconds in (-1, 0, 999))
    texts, errors, timeouts = results([act, wait], action, seconds=0.5)
    release.set()
    late, raised = "Error: no result within 0.5 s", "Error: ZeroDivisionError: division by zero"
    assert texts == [
        late,
        "met",
        "met",
        "Error: SystemExit",
        raised,
        "Error: RuntimeError: SystemExit",
        "0",
        late,
    ]
    assert (errors, timeouts) == (3, 2) and cancelled.wait(10)


def test_a_hung_tool_does_not_keep_the_process_alive_and_jax_is_not_imported(call):
    script = f"""
import sys, threading
from gfcr_jax.environments import _episodes, _session, tools
def hang():
    "Hangs."
    threading.Event().wait()
session = _session.Session(tools([hang]), {{}}, 0.3, "tool")
print(session.step({call("hang")!r}).timeouts, "jax" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=60) == "1 False\n"


def test_functions_that_cannot_be_tools_are_refused():
    def silent(a: int): ...
    def untyped(a):
        """."""

    def starred(*a: int):
        """."""

    def odd(a: set[int]):
        """."""

    def cell(row: int):
        """."""

    for functions, message in [
        (search, "list of functions"),
        ([], "is empty"),
        ([lambda: 0], "with `def`"),
        ([search, search], "Two tools"),
        ([python_tool], r"call it first: python_tool\(\)"),
        ([silent], "no docstring"),
        ([untyped], "no type hint"),
        ([starred], "named parameters"),
        ([odd], "cannot write in JSON"),
        ([cell], "reserved"),
    ]:
        with pytest.raises(UserError, match=message):
            tools(functions)


@pytest.mark.parametrize(
    ("expression", "result"),
    [
        (" 2 + 3 * -4", "-10"),
        ("2^10 % 1000", "24"),
        ("0.1 + 0.2", "0.3"),
        ("10**20 / 4", "25000000000000000000"),
        ("7 / 2", "3.5"),
        ("round(sqrt(2) * pi, 2) + factorial(3)", "10.44"),
    ],
)
def test_the_calculator(expression, result):
    assert calculator(expression) == result


@pytest.mark.parametrize(
    "expression",
    [
        *("", "1/0", "1 +", "(-1)**0.5", "1e999", "'a' * 9", "True", "().__class__", "print(1)", "1 << 99"),
        *("9**9**9", "2**9999 * 2**9999", "factorial(10**9)", "round(5, -10**9)", "comb(10**9, 10**8)"),
        *("-" * 999 + "x", "(" * 499 + "1" + ")" * 499, "1+" * 9999 + "1"),
    ],
    ids=lambda expression: expression[:20],
)
def test_the_calculator_refuses_what_is_not_small_arithmetic(expression):
    with pytest.raises((ValueError, ArithmeticError)):
        calculator(expression)


def test_a_tool_that_returns_an_image_stops_the_run(call):
    image = pytest.importorskip("PIL.Image").new("RGB", (2, 2))

    def plot() -> object:
        """Draws."""
        return image

    with pytest.raises(UserError, match="plot returned an image"):
        results([plot], call("plot"))

    def look(picture: type(image)) -> str:
        """Looks."""

    with pytest.raises(UserError, match="takes media as `picture`"):
        tools([look])
