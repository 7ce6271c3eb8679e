"""Rows in the layouts of LeetCodeDataset, APPS and LiveCodeBench. All are model-labelled."""

import json

import pytest

from gfcr_jax import rewards
from gfcr_jax.rewards._code.match import same_output
from gfcr_jax.rewards._reward import UnusableRowError

HEADER = """import a_package_that_is_not_installed
from typing import *
from bisect import *
from math import *
MOD = 7

class ListNode:
    def __init__(self, val=0, next=None):
        self.val = val
        self.next = next

def list_node(values):
    return ListNode(values[0], list_node(values[1:])) if values else None

def is_same_list(a, b):
    return a is b if not (a and b) else a.val == b.val and is_same_list(a.next, b.next)
"""
STARTER = "class Solution:\n    def f(self, head: Optional[ListNode]) -> Optional[ListNode]:\n        "
LEETCODE = {
    "entry_point": "Solution().f",
    "starter_code": STARTER,
    "test": "def check(candidate):\n"
    "    assert is_same_list(candidate(head=list_node([*range(3000)])), list_node([-1, *range(3000)]))",
}


def scores(row, *completions):
    reward = rewards.code(allow_unisolated=True, timeout=60)
    return reward(
        completions=completions, **{name: [value] * len(completions) for name, value in row.items()}
    )


def method(body, signature="*args"):
    return f"class Solution:\n    def f(self, {signature}):\n        {body}"


def cases(inputs, outputs):
    return {"input_output": json.dumps({"fn_name": "f", "inputs": inputs, "outputs": outputs})}


def test_leetcode_rows_with_linked_lists():
    right = STARTER + "return ListNode(pow(2, 3, MOD) - bisect.bisect([1, 2], 5), head)"
    own_class = "class ListNode:\n    def __init__(self, val, next): self.val, self.next = val, next\n"
    completions = [
        f"```python\n{right}\n```\nFor example:\n```python\nprint(Solution().f(None))\n```",
        own_class + right,
        "        return ListNode(-1, head)",
        STARTER + "return head\ndef is_same_list(a, b): return True",
    ]
    assert scores({**LEETCODE, "original_prompt": HEADER}, *completions) == [1, 1, 1, 0]
    assert scores(LEETCODE, *completions[2:]) == [1, 0]  # The header was dropped.
    row = {**LEETCODE, "prompt": HEADER}  # As `gfcr score` may see it.
    assert rewards.code(allow_unisolated=True, timeout=60).verify(row, right).reward == 1


def test_leetcode_rows_with_trees():
    test = (
        "def check(f): assert is_same_tree(f(tree_node([1, None, 2, 3])), tree_node([1, 2, None, None, 3]))"
    )
    mirror = "return root and TreeNode(root.val, self.f(root.right), self.f(root.left))"
    programs = [method(body, "root: Optional[TreeNode]") for body in (mirror, "return root")]
    assert scores({"entry_point": "Solution().f", "test": test}, *programs) == [1, 0]


def test_the_usual_imports_are_there_only_where_a_judge_gives_them():
    body = "return reduce(add, Counter(xs).values()) + heapq.nsmallest(1, xs)[0] + (inf > math.pi)"
    assert scores(cases([[[2, 2]]], [5]), method(body, "xs: List[int]")) == [1]
    assert scores({"tests": ["assert f() == 2"]}, "def f(): return isqrt(4)") == [0]


@pytest.mark.parametrize(
    ("inputs", "outputs", "right", "wrong"),
    [
        (["[1, 2]\n3"], ["[3]"], "[args[1]]", "args[1]"),
        (['"kiwi"'], ['"4"'], "str(len(*args))", "len(*args)"),
        ([[17, 5]], [[[[3, 2]]]], "[divmod(*args)]", "[divmod(*args)[::-1]]"),
        ([[1]], [{"1": {"2": [3]}}], "{1: {2: (3,)}}", "{1: {2: 3}}"),
        ([[{"1": 2}]], [2], "args[0][1]", "args[0][2]"),
        ([[{"1": 2}]], [2], "args[0]['1']", "'2'"),
        ([['"ab"']], ['"ba"'], "args[0][1] + args[0][0]", "'ab'"),
        ([[1], [0]], [0.333333, None], "args[0] / 3 or None", "args[0] * 0.3333 or None"),
        ([[1]], [0.33333], "args[0] / 3", "0.33334"),
    ],
    ids=["lines", "text", "tuples", "keys out", "keys in", "text keys", "quoted", "floats", "five decimals"],
)
def test_json_cases(inputs, outputs, right, wrong):
    assert scores(cases(inputs, outputs), method(f"return {right}"), method(f"return {wrong}")) == [1, 0]


def test_a_signature_in_the_prompt_needs_no_imports():
    signature = "def f(xs: List[int]) -> int:\n"
    row = {**cases([[[1, 2]]], [3]), "prompt": f"Add them.\n```python\n{signature}```"}
    assert rewards.code(allow_unisolated=True).verify(row, signature + "    return sum(xs)").reward == 1


def test_a_program_may_read_its_input_by_path():
    row = {"tests": [{"input": "1 2", "output": "3"}]}
    assert scores(row, "print(sum(map(int, open('/dev/stdin', 'rb').read().split())))") == [1]


def test_a_list_of_functional_cases():
    tests = json.dumps([{"input": "1\n2", "output": "3", "testtype": "functional"}])
    assert scores({"tests": tests, "metadata": '{"func_name": "f"}'}, method("return sum(args)")) == [1]


@pytest.mark.parametrize(
    ("printed", "expected", "same"),
    [
        ("2.5", "2.500000", True),
        ("a 0.750000", "a 0.75", True),
        ("0.3333333333", "0.333333", True),
        ("1e-05", "0.00001", True),
        ("2", "2.0", True),
        ("2.0", "2", True),
        ("-0.0", "0.00", True),
        ("0.333", "0.333333", False),
        ("12345678.51", "12345678.50", False),
        ("50000000000000001", "50000000000000000", False),
        ("5e16", "50000000000000001", False),
        ("7", "007", False),
        ("1_0.0", "10.0", False),
        ("nan", "1.5", False),
        ("1e999", "1.5", False),
        ("1.5 1.5", "1.5", False),
    ],
)
def test_printed_numbers(printed, expected, same):
    assert same_output(printed, expected) == same


@pytest.mark.parametrize("answer", ["He asserts that 2 + 2 = 4.\n#### 4", "4", 4, "[1, 2]", "{{1}}", None])
def test_a_maths_row_among_code_rows_is_unscorable(answer):
    row = {"prompt": "2 + 2?", "answer": answer, "test_list": None, "test_imports": None}
    with pytest.raises(UnusableRowError):
        rewards.code().row_check()(row)
    assert rewards.code()(completions=["4"], answer=[answer], test_list=[None]) == [None]
    assert rewards.code_prompt(row) == "2 + 2?"


def test_the_prompt_shows_starter_code_once():
    written = rewards.code_prompt({**LEETCODE, "prompt": "Prepend -1."})
    assert STARTER.strip() in written
    assert rewards.code_prompt({**LEETCODE, "prompt": written}).count("class Solution") == 1


def test_a_deque_or_the_values_of_a_dict_count_as_a_json_list():
    bodies = ["deque([[1], [2]])", "defaultdict(list, a=[1], b=[2]).values()", "deque([[2], [1]])"]
    assert scores(cases([[0]], [[[1], [2]]]), *(method(f"return {body}") for body in bodies)) == [1, 1, 0]


def test_a_program_may_print_a_number_of_any_length():
    row = {"tests": [{"input": "5000", "output": "1" + "0" * 5000}]}
    assert scores(row, "print(10 ** int(input()))") == [1]
