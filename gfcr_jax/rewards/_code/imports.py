"""The imports and node classes that LeetCode and the graders of APPS provide to every solution."""

import ast
import builtins
import functools
import importlib
import importlib.util
import re

# Every public name of these is there. Where two have the same name, the later module wins.
_OPENED = """string re datetime statistics random copy typing functools collections itertools heapq bisect
    operator math"""
_OTHER_NAMES = {
    "sys": ("maxsize", "stdin", "stdout", "setrecursionlimit"),
    "fractions": ("Fraction",),
    "decimal": ("Decimal",),
    "sortedcontainers": ("SortedList", "SortedDict", "SortedSet"),
}
_MODULES = (*_OPENED.split(), "sys", "io", "json", "time", "fractions", "decimal", "queue", "array")
DEEP_RECURSION = "__import__('sys').setrecursionlimit(50_000)"

_NODE_CLASSES = {
    "ListNode": """
class ListNode:
    def __init__(self, val=0, next=None):
        self.val, self.next = val, next
""",
    "TreeNode": """
class TreeNode:
    def __init__(self, val=0, left=None, right=None):
        self.val, self.left, self.right = val, left, right
""",
}
# What LeetCodeDataset's tests call, for rows that have lost their header.
_NODE_HELPERS = {
    "list_node": """
def list_node(values):
    head = None
    for value in reversed(values):
        head = ListNode(value, head)
    return head
""",
    "is_same_list": """
def is_same_list(first, second):
    while first is not None and second is not None and first.val == second.val:
        first, second = first.next, second.next
    return first is None and second is None
""",
    "tree_node": """
def tree_node(values):
    nodes = [None if value is None else TreeNode(value) for value in values]
    children = iter(nodes[1:])
    for node in filter(None, nodes):
        node.left, node.right = next(children, None), next(children, None)
    return nodes[0] if nodes else None
""",
    "is_same_tree": """
def is_same_tree(first, second):
    if first is None or second is None:
        return first is second
    same_left = first.val == second.val and is_same_tree(first.left, second.left)
    return same_left and is_same_tree(first.right, second.right)
""",
}
HELPER_NAMES = frozenset(_NODE_HELPERS)


def node_definitions(names: set[str]) -> str:
    """Returns the source of the helpers among `names`, with the classes that they need."""
    helpers = [source for name, source in _NODE_HELPERS.items() if name in names]
    return "".join([*_NODE_CLASSES.values(), *helpers]) if helpers else ""


@functools.lru_cache(maxsize=256)
def header_in(text: str) -> str:
    """Returns the text as a prelude if it is only imports and definitions, like LeetCodeDataset's prompt."""
    if not re.match(r"(?:\s*#.*\n)*\s*(?:import|from) ", text):
        return ""
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError, RecursionError):
        return ""
    # Headers import sortedcontainers for every task, and few solutions need it.
    tree.body = [node for node in tree.body if all(map(_is_installed, _imported(node)))]
    # `from math import *` hides the `pow` that takes a modulus, which LeetCode itself leaves in place.
    return f"{ast.unparse(tree)}\nfrom builtins import pow"


def _imported(node: ast.stmt) -> list[str]:
    if isinstance(node, ast.ImportFrom):
        return [node.module or ""]
    return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []


def _is_installed(module: str) -> bool:
    return bool(module) and importlib.util.find_spec(module.partition(".")[0]) is not None


@functools.cache
def _homes() -> dict[str, str]:
    """Maps each usual name to its module."""
    homes: dict[str, str] = {}
    for name in _OPENED.split():
        module = importlib.import_module(name)
        public = getattr(module, "__all__", [member for member in vars(module) if member[0] != "_"])
        homes |= dict.fromkeys(public, name)
    for name, members in _OTHER_NAMES.items():
        homes |= dict.fromkeys(members if _is_installed(name) else (), name)
    return {member: name for member, name in homes.items() if member not in vars(builtins)}


def import_lines(names: set[str]) -> str:
    """Returns imports for those of `names` that are usual."""
    return "".join(f"from {_homes()[name]} import {name}\n" for name in sorted(names & _homes().keys()))


def with_usual_imports(prelude: str, program: str, tests_use: list[str]) -> str:
    """Adds the usual imports that the program mentions. All of them would slow every start."""
    words = set(re.findall(r"(?<![\w.])[A-Za-z]\w*", program))
    # `bisect`, `copy` and `datetime` name both a module and something in it.
    modules = {
        name
        for name, member in set(re.findall(r"(?<![\w.])([a-z]+)\.(\w+)", program))
        if name in _MODULES and hasattr(importlib.import_module(name), member)
    }
    if re.search(r"(?<![\w.])np\.", program):
        modules.add("numpy as np")
    if re.search(r"(?<![\w.])sortedcontainers\.", program) and _is_installed("sortedcontainers"):
        modules.add("sortedcontainers")
    nodes = "".join(source for name, source in _NODE_CLASSES.items() if name in words or name in tests_use)
    after = "".join(f"\nimport {name}" for name in sorted(modules))
    # `from __future__` has to come first.
    future = "".join(re.findall(r"^from __future__ .*\n", prelude, re.MULTILINE))
    return f"{future}{import_lines(words - modules)}{nodes}\n{prelude.replace(future, '')}{after}"
