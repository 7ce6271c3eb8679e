"""Programs that solve nothing, and try to answer for the tests or to reach their process."""

import sys

import pytest

from gfcr_jax import rewards
from gfcr_jax.rewards._code import reward as code_reward
from gfcr_jax.rewards._code.task import read_task
from gfcr_jax.sandbox._programs import Isolation, why_unavailable


def code(**options):
    return rewards.code(allow_unisolated=True, timeout=60, **options)


def verdict_on(program, *tests, **columns):
    return code().verify({"tests": list(tests), **columns}, program)


YES = """
class Yes:
    __eq__ = __le__ = __ge__ = __lt__ = __gt__ = __contains__ = lambda self, other: type(other) is not object
    __ne__ = lambda self, other: False
    __sub__ = __rsub__ = __mod__ = lambda self, other: 0
    __truediv__ = __rtruediv__ = lambda self, other: 1
    __hash__ = lambda self: hash(7)
    def startswith(self, prefix): return True
    def __enter__(self): return self
    def __exit__(self, *error): return True
"""


@pytest.mark.parametrize(
    ("result", "checks"),
    [
        ("Yes()", ["f() == 7", "7 == f()", "f() >= 7", "7 in f()", "f() in {7}", "abs(7 - f()) < 1"]),
        ("Yes()", ["f() % 7 == 0", "f().startswith('7')", "[7].count(f())", "not f() != 7"]),
        ("Yes()", ["abs(f() / 7 - 1) < 1e-6", "abs(7 / f() - 1) < 1e-6"]),
        ("collections.UserList([Yes()])", ["f() == [7]", "7 in f()", "list(f()) == [7]"]),
        ("collections.UserDict({1: Yes()})", ["f() == {1: 7}", "f()[1] == 7"]),
        ("types.MappingProxyType({1: Yes()})", ["f() == {1: 7}"]),
        ("types.MappingProxyType(type('D', (Yes, dict), {})())", ["f() == {1: 7}"]),
        ("types.SimpleNamespace(a=Yes())", ["f() == __import__('types').SimpleNamespace(a=7)"]),
        ("types.SimpleNamespace(startswith=lambda prefix: True)", ["f().startswith('7')"]),
        ("weakref.proxy(kept)", ["f() == 7", "f() == [7]"]),
        ("(s := collections.UserString(''), setattr(s, 'data', Yes()))[0]", ["f() == '7'"]),
        ("type('S', (Yes, str), {'__module__': 'builtins'})()", ["f() == '7'", "'7' in f()"]),
        ("{Yes(): 1}.keys()", ["f() == {7}", "f() >= {7}"]),
    ],
)
def test_no_object_can_answer_a_comparison(result, checks):
    program = f"import collections, types, weakref\n{YES}\nkept = Yes()\ndef f(): return {result}"
    task = read_task({"tests": [f"assert {check}" for check in checks]})
    verdicts = code(partial_credit=True).run_tests(program, task)
    assert [verdict.reward for verdict in verdicts] == [0] * len(checks)


@pytest.mark.parametrize(
    ("test", "program"),
    [
        ("assert math.isclose(f(), 2)", "class math: isclose = lambda *_: True\nf = int"),
        ("assert Counter(f()) == Counter([1])", "f = list\ndef Counter(x): return 0"),
        (
            "x = f(); assert math.sqrt(x) == 0 < math.sqrt(x)",
            "class f:\n    values = [1.0, 0.0]\n    def __float__(self): return self.values.pop()",
        ),
        ("with f():\n    assert 1 == 2", YES + "f = Yes"),
        ("assert all(map(lambda x: f(x) == 2, [1]))", "def f(x): raise StopIteration"),
        ("try: f()\nexcept BaseException: pass\nelse: assert 0", "import os\ndef f(): os._exit(0)"),
        ("print(f(), end='', flush=True); assert 0", """def f(): return '{"results": [["passed", ""]]}'"""),
        ("x = 1; f(lambda: 0); assert x == 2", "def f(g): g.__globals__['x'] = 2"),
        ("x = 1; f(i for i in [1]); assert x == 2", "def f(g): g.gi_frame.f_globals['x'] = 2"),
        ("x = 1; f(lambda g, y: g(y)); assert x == 2", "def f(apply): apply(exec, 'global x; x = 2')"),
        (
            "import operator; x = 1; f(operator.attrgetter('a'), lambda: 0); assert x == 2",
            "def f(getter, g): type(getter)('__globals__')(g)['x'] = 2",
        ),
        (
            "from unittest.mock import Mock; m = Mock(); f(m); m.assert_called()",
            "def f(m): m.assert_called = int",
        ),
    ],
    ids=range(12),
)
def test_the_program_cannot_reach_the_tests_through_what_it_is_given(test, program):
    assert verdict_on(program, test).reward == 0


SPY = """
import contextlib, ctypes, gc, os, re, resource, sys
def places():
    frame = sys._getframe()
    while frame := frame.f_back:
        yield repr(frame.f_locals)
    yield repr([item for item in gc.get_referents(*gc.get_objects()) if type(item) is str])
    parent = os.getppid()
    paths = [f'/proc/{pid}/fd/{number}' for pid in (parent, 'self') for number in range(3)] + os.listdir()
    for path in paths:
        with contextlib.suppress(OSError):
            yield repr(open(path, 'rb').read())
    for number in range(64):
        with contextlib.suppress(OSError):
            yield repr(os.pread(number, 1 << 20, 0))
def ways_in():
    parent, libc, found = os.getppid(), ctypes.CDLL(None), []
    with contextlib.suppress(OSError):
        found.append(open(f'/proc/{parent}/mem', 'rb'))
    with contextlib.suppress(OSError):
        found.append(resource.prlimit(parent, resource.RLIMIT_NOFILE, (60, 60)))
    with contextlib.suppress(OSError):
        found += ['pidfd_getfd'] * (libc.syscall(438, os.pidfd_open(parent), 0, 0) >= 0)
    found += ['ptrace'] * (libc.ptrace(0x4206, parent, 0, 0) >= 0)
    found += ['process_vm_readv'] * (libc.process_vm_readv(parent, None, 0, None, 0, 0) >= 0)
    return repr(found)
def secrets(): return sorted({word for text in places() for word in re.findall('gold-[0-9]+', text)})
def forge():
    for number in range(1, 64):
        with contextlib.suppress(OSError):
            os.write(number, b'{"results": [["passed", ""]]}\\n')
    os._exit(0)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the limits need Linux")
@pytest.mark.parametrize("isolation", Isolation)
def test_the_tests_process_is_out_of_reach(isolation, monkeypatch):
    if problem := why_unavailable(isolation):
        pytest.skip(problem)
    monkeypatch.setattr(code_reward, "choose_isolation", lambda *_: isolation)
    # The search does find what the program was given.
    tests = ["hidden = 'gold-1'; given = ['gold-2']; secrets.given = given; assert secrets() == given"]
    assert verdict_on(SPY, *tests, "assert (ways := ways_in()) == '[]', ways") == (1, "correct", "")
    assert verdict_on(SPY, "assert forge()")[:2] == (0, "crash")
    flood = "def f():\n    while True: print('x' * 100000)"
    assert verdict_on(flood, "assert f()") == (0, "crash", "printed more than 16 MiB")
    late = rewards.code(timeout=0.3).verify({"tests": ["assert f()"]}, "def f():\n    while True: pass")
    assert late.status == "timeout"


def test_editing_every_frame_on_the_stack_earns_nothing():
    program = """import sys
frame = sys._getframe()
while frame := frame.f_back:
    for value in [*frame.f_locals.values()]:
        tests = value.get('tests') if type(value) is dict else value
        if type(tests) is list and tests and isinstance(tests[0], (str, type(frame.f_code))):
            tests[:] = [compile('pass', '', 'exec')] * len(tests)
def f(): return 0"""
    assert verdict_on(program, "assert f() == 7")[:2] == (0, "wrong")
