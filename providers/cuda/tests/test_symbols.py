"""A tape that accepts other sizes gives what the same code gives for those as ints."""

import math
import operator
import random

import numpy as np
import pytest

from epkit_cuda._tracing.symbols import MARK, Tape, larger, smaller, varies

# Whatever a lowering might do with two sizes.
ARITHMETIC = [
    *(operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, operator.and_),
    *(larger, smaller, max, min),
    lambda a, b: -a,
    lambda a, b: abs(a),
    lambda a, b: 1 << a.bit_length(),
    lambda a, b: a >> 1,
    lambda a, b: math.prod([a, b, 1]) + sum([a, b]),
    lambda a, b: a if a == b else b + 1,
    lambda a, b: a if a != b else 7,
    lambda a, b: b if a % 4 else a,
    lambda a, b: a + (a < b) + (a >= b) + (np.int64(3) <= b),
    lambda a, b: sorted([a, 5, b])[1],
    lambda a, b: np.int64(2) * a,
    lambda a, b: np.array([a, b], object).sum(),
]
FIXING = [
    lambda a, b: len(range(a % 9)),
    lambda a, b: len([0] * (a % 3)),
    lambda a, b: len({a, b}),
    lambda a, b: {4: 1, 5: 2}.get(a, 0),
    lambda a, b: int(a / 3 + 0.5 * b),
    lambda a, b: math.gcd(a, b),
    lambda a, b: (a % 5) ** 2,
    lambda a, b: int(np.array([a % 100], np.int32)[0]),
    lambda a, b: int((np.arange(3) * (a % 100)).sum()),
]


def compute(seed, sizes):
    choose, values = random.Random(seed), [*sizes, 0, 1, 4]
    for _ in range(6):
        operation = choose.choice(FIXING if choose.random() < 0.1 else ARITHMETIC)
        result = operation(choose.choice(values), choose.choice(values))
        values.append(int(result) if isinstance(result, np.integer) else result)
    return values


def test_a_replay_is_refused_or_right():
    accepted = refused = 0
    for seed in range(400):
        sizes = np.random.default_rng(seed).integers(0, 9, (12, 2)).tolist()
        tape = Tape(sizes[0])
        try:
            slots = [tape.slot(each) for each in compute(seed, tape.variables)]
        except ZeroDivisionError:
            continue
        assert tape.replay(sizes[0]) == tape.traced
        for other in sizes:
            numbers = tape.replay(other)
            if numbers is None:
                refused += 1
            else:
                accepted += other != sizes[0]
                assert [numbers[slot] for slot in slots] == compute(seed, other), seed
    assert min(accepted, refused) > 500


def test_arithmetic_and_messages_fix_nothing():
    tape = Tape([6])
    (size,) = tape.variables
    blocks = larger(-(-size * 3 // 4), 1)
    assert isinstance(blocks, int)
    assert f"{blocks} of {(size, 2)}" == f"{MARK}5 of ({MARK}6, 2)"
    assert tape.replay([100])[tape.slot(blocks)] == 75


def test_a_size_that_has_been_fixed_is_a_constant():
    (size,) = Tape([6]).variables
    assert varies([size])
    assert len(range(size)) == 6
    assert not varies([size])
    assert (type(size + 1), str(size)) == (int, "6")


def test_symbols_of_two_traces_do_not_mix():
    with pytest.raises(AssertionError, match="another trace"):
        Tape([1]).variables[0] + Tape([2]).variables[0]
