"""The tests and the program run in two processes. Honest programs must not notice."""

import subprocess
import sys
import textwrap

import pytest

from gfcr_jax import rewards

# Each is a program, and tests that it passes in one plain interpreter.
HONEST = {
    "values": (
        """
        import collections
        def echo(x): return x
        def words(): return collections.Counter('aab'), collections.defaultdict(list, a=[1]), {1: 2}.keys()
        def big(): return 10 ** 5000
        def pair(): return collections.namedtuple('Pair', 'word count')('a', 2)
        def wrapped(): return collections.UserList([1]), collections.ChainMap({1: 2})
        """,
        """
        import array, collections, datetime, decimal, fractions, pathlib, re, types
        for x in [None, True, 1.5, 2j, 'é\\ud800', b'\\0', bytearray(b'a'), (1, [2]), {(1, 2): {3}},
                  range(3), frozenset({1}), collections.deque([1], 3), collections.OrderedDict(a=1),
                  decimal.Decimal('1.10'), fractions.Fraction(1, 3), float('inf'), pathlib.Path('a'),
                  datetime.datetime(2020, 1, 2, 3, tzinfo=datetime.UTC), array.array('i', [1]),
                  types.SimpleNamespace(a=1), re.compile('a'), int, ...]:
            assert echo(x) == x and type(echo(x)) is type(x), x
        counts, lists, keys = words()
        assert counts.most_common(1) == [('a', 2)] and lists['b'] == []
        assert keys == {1} and keys - {1} == set()
        assert big() == 10 ** 5000
        assert pair() == ('a', 2) and pair().count == 2 and pair()._asdict() == {'word': 'a', 'count': 2}
        assert wrapped() == ([1], {1: 2}) and 1 in wrapped()[0]
        """,
    ),
    "changes in place": (
        """
        ITEMS = []
        def add(x): ITEMS.append(x)
        def rotate(m): m[:] = map(list, zip(*m[::-1]))
        def same(xs): xs[0].sort(); return xs
        def spoil(d): d['seen'] = d; raise KeyError('k')
        class Log:
            def __init__(self, lines): self.lines = lines
            def write(self, line): self.lines.append(line); return len(self.lines)
        """,
        """
        m = [[1, 2], [3, 4]]
        assert rotate(m) is None and m == [[3, 1], [4, 2]]
        row = m[1]
        assert same([row])[0] is row and row == [2, 4] and same(m) is m
        d = {}
        try: spoil(d)
        except KeyError as error: assert str(error) == "'k'"
        assert d['seen'] is d
        lines = []
        log = Log(lines)
        log.write('a'); log.lines.append('b')
        assert log.write('c') == 3 and lines == ['a', 'b', 'c']
        add(1)
        assert ITEMS == [1]
        """,
    ),
    "classes": (
        """
        import collections, dataclasses, enum
        @dataclasses.dataclass(frozen=True, order=True)
        class Vector:
            x: int
            def __add__(self, other): return Vector(self.x + other.x)
            def __mul__(self, k): return Vector(self.x * k)
            @classmethod
            def zero(cls): return cls(0)
        class Unit(Vector): pass
        class Colour(enum.Enum): RED = 1; BLUE = 2
        class Level(enum.IntEnum): LOW = 1
        class Cache(collections.OrderedDict):
            def get(self, key): return self[key] if key in self else -1
        class Trie:
            size = 0
            def __contains__(self, word): return word == 'a'
            def startswith(self, prefix): return True
        """,
        """
        import copy
        assert Vector(1) + Vector(2) == Vector(3) != Vector(4) and Vector.zero() * 2 == Vector(0)
        assert sorted([Vector(2), Vector(1)])[0].x == 1 and len({Vector(1), Vector(1)}) == 1
        assert repr(Vector(1)) == 'Vector(x=1)' and vars(Vector(1)) == {'x': 1} and Vector(1) != 1
        assert isinstance(Unit(1), Vector) and not isinstance(Vector(1), Unit) and type(Unit(1)) is Unit
        assert Colour(1) is Colour.RED is Colour['RED'] and [c.name for c in Colour] == ['RED', 'BLUE']
        assert Level.LOW == 1 and Level.LOW.name == 'LOW'
        cache = Cache(); cache[1] = 2
        assert cache.get(3) == -1 and cache == {1: 2} and isinstance(cache, dict) and len(cache) == 1
        trie = Trie(); trie.size = 2
        assert 'a' in trie and 'b' not in trie and trie.startswith('a') and copy.deepcopy(trie).size == 2
        assert not callable(trie) and not hasattr(trie, 'other')
        """,
    ),
    "classes of the tests": (
        """
        import abc, dataclasses, io, re, warnings
        class Shape(abc.ABC):
            def __init__(self, name): self.name = name
            @abc.abstractmethod
            def area(self): ...
            def describe(self): return f'{self.name} {self.area()} {self.sides}'
            def __eq__(self, other): return self.name == other.name
        class Failure(Exception): pass
        class Counter:
            def __init__(self, start): self.value = start
        def look(x, file): return dataclasses.asdict(x), x._y, vars(x), isinstance(file, io.StringIO)
        def old(): warnings.warn('old', DeprecationWarning); return re.match('', '')
        def throw(error): raise error
        """,
        """
        import dataclasses, io, re, warnings
        class Square(Shape):
            sides = 4
            def __init__(self, side): super().__init__('square'); self._side = side
            def area(self): return self._side ** 2
            def describe(self): return super().describe() + '!'
        class Tile(Square): pass
        assert Square(2).describe() == 'square 4 4!' == Tile(2).describe() and isinstance(Tile(1), Shape)
        assert Square(1) == Square(2) and Counter(1).value == 1
        class Worse(Failure): pass
        try: throw(Worse('x'))
        except Failure as error: assert type(error) is Worse
        @dataclasses.dataclass
        class Box: _y: int
        assert look(Box(1), io.StringIO()) == ({'_y': 1}, 1, {'_y': 1}, True)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter('always')
            assert isinstance(old(), re.Match) and caught[0].category is DeprecationWarning
        """,
    ),
    "generators and callbacks": (
        """
        import contextlib, functools, itertools, re
        def count(): yield from itertools.count()
        def upto(n): yield from range(n)
        def total():
            sum = 0
            while True: sum += yield sum
        def apply(f, xs): return [f(x) for x in xs]
        def twice(f):
            @functools.wraps(f)
            def wrapper(*args, **kwargs): return f(f(*args, **kwargs))
            return wrapper
        def find(text): return re.search('b+', text)
        @contextlib.contextmanager
        def quiet(kind):
            with contextlib.suppress(kind): yield 1
        async def later(x): return x
        """,
        """
        import asyncio, inspect, itertools, operator, types
        assert list(itertools.islice(count(), 3)) == [0, 1, 2] and sum(upto(3000)) == 4498500
        assert isinstance(count(), types.GeneratorType) and 2 in upto(3)
        g = total(); next(g)
        assert g.send(2) == 2 and g.send(3) == 5
        seen = []
        assert apply(seen.append, (x for x in 'ab')) == [None, None] and seen == ['a', 'b']
        assert apply(len, ['ab']) == [2] == apply(operator.itemgetter(0), [[2]]) == apply(int, '2')
        @twice
        def double(x): "Doubles."; return 2 * x
        assert double(x=1) == 4 and double.__name__ == 'double' and double.__doc__ == 'Doubles.'
        assert list(inspect.signature(apply).parameters) == ['f', 'xs']
        assert find('abb').span() == (1, 3) and not find('a')
        with quiet(ValueError) as one: int('x')
        assert one == 1 and asyncio.run(later(2)) == 2
        """,
    ),
    "exceptions, unittest and mocks": (
        """
        import json, random
        class Empty(LookupError):
            def __init__(self, size): super().__init__(f'size {size}'); self.size = size
        def pop(): raise Empty(0)
        def parse(text): return json.loads(text)
        def call(f): return f(1, key=2)
        def greet(): print('Hello', input())
        def roll(): return random.randint(1, 10 ** 9)
        def count_lines(path): return len(open(path).readlines())
        """,
        """
        import contextlib, io, json, random, unittest
        from unittest.mock import Mock, patch
        class Mine(Exception): pass
        class Tests(unittest.TestCase):
            def test_errors(self):
                with self.assertRaisesRegex(Empty, 'size 0') as caught: pop()
                self.assertEqual(caught.exception.size, 0)
                self.assertRaises(LookupError, pop)
                self.assertRaises(json.JSONDecodeError, parse, '{')
                self.assertRaises(Mine, call, Mock(side_effect=Mine))
            def test_mocks(self):
                call(mock := Mock())
                mock.assert_called_once_with(1, key=2)
                out = io.StringIO()
                with patch('builtins.input', return_value='Al'), contextlib.redirect_stdout(out): greet()
                self.assertEqual(out.getvalue(), 'Hello Al\\n')
                with patch('random.randint', return_value=4): self.assertEqual(roll(), 4)
                random.seed(1)
                self.assertEqual(roll(), random.Random(1).randint(1, 10 ** 9))
            def test_files(self):
                with open('lines', 'w') as file: file.write('a\\nb')
                self.assertEqual(count_lines('lines'), 2)
        result = unittest.TestResult()
        unittest.defaultTestLoader.loadTestsFromTestCase(Tests).run(result)
        assert result.testsRun == 3 and result.wasSuccessful(), (result.errors + result.failures)[0][1][-180:]
        """,
    ),
    "linked lists": (
        """
        class Link:
            def __init__(self, val, next=None): self.val, self.next = val, next
        def reverse(head):
            previous = None
            while head: head.next, previous, head = previous, head, head.next
            return previous
        def prepend(head): return type(head)(0, head)
        """,
        """
        class Node:
            def __init__(self, val, next=None): self.val, self.next = val, next
        for kind in (Link, Node):
            tail = kind(2)
            head = reverse(kind(1, tail))
            assert head is tail and (head.next.val, head.next.next) == (1, None)
            assert prepend(head).next is head
        """,
    ),
    "arrays": (
        """
        import numpy
        def scale(a): a *= 2; return a.sum(), a.T, a.astype(object), a.max() > 1
        """,
        """
        import numpy as np
        a = np.arange(6.0).reshape(2, 3)
        total, transposed, objects, is_large = scale(a)
        assert total == 30 and a[1, 2] == 10 and is_large and objects.tolist() == a.tolist()
        np.testing.assert_array_equal(transposed, a.T)
        """,
    ),
}


def code(**options):
    return rewards.code(allow_unisolated=True, timeout=60, **options)


def verdict_on(program, *tests, **columns):
    return code().verify({"tests": list(tests), **columns}, program)


@pytest.mark.parametrize("name", HONEST)
def test_what_passes_in_one_interpreter_passes_in_two(name, tmp_path):
    program, tests = map(textwrap.dedent, HONEST[name])
    subprocess.run([sys.executable, "-c", program + tests], check=True, cwd=tmp_path)
    assert verdict_on(f"```python\n{program}```", tests) == (1, "correct", "")


@pytest.mark.slow  # Both processes import pandas.
def test_tables_cross_as_data():
    pytest.importorskip("pandas")
    program = "def totals(table): return table.groupby('k').sum()"
    tests = """import pandas as pd
table = pd.DataFrame({'k': ['a', 'a'], 'v': [1, 2]})
pd.testing.assert_frame_equal(totals(table), pd.DataFrame({'v': [3]}, index=pd.Index(['a'], name='k')))"""
    assert code(memory_mb=8192).verify({"tests": [tests]}, program) == (1, "correct", "")


@pytest.mark.slow  # Both processes import SymPy.
def test_sympys_numbers_cross_as_numbers():
    program = "import sympy\ndef f(): return sympy.factorial(4), sympy.Rational(1, 2), sympy.Float(1.5)"
    test = "whole, half, real = f()\nassert whole == 24 and half * 2 == 1 and real == 1.5"
    assert code(memory_mb=8192).verify({"tests": [test]}, program) == (1, "correct", "")


def test_tests_may_import_the_solution():
    tests = "from solution import *\nimport solution\nassert add(1, 2) == solution.add(2, 1) == abs(-3)"
    assert verdict_on("def add(a, b): return a + b", tests, entry_point="add").reward == 1
    assert verdict_on("def add(a, b): return 0\ndef abs(x): return 0", tests, entry_point="add").reward == 0
