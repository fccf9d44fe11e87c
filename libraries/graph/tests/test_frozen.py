"""`frozen` behaves as `dataclass(frozen=True)` does."""

import copy
import dataclasses
import functools
import inspect
import pickle
from dataclasses import field

import pytest

from epkit.sdk import DataType, Device, TensorType, Value
from epkit_graph.support.frozen import frozen


def define(decorator, slots):
    @decorator(slots=slots)
    class Base:
        name: str
        size: int = 3
        secret: int = field(default=0, repr=False, kw_only=True)

    @decorator(slots=slots, kw_only=True)
    class Derived(Base):
        needed: int
        items: tuple = field(default_factory=tuple)

    return Base, Derived


@pytest.fixture(params=[False, True], ids=["dict", "slots"])
def pairs(request):
    standard = functools.partial(dataclasses.dataclass, frozen=True)
    return list(zip(define(frozen, request.param), define(standard, request.param), strict=True))


def test_signatures_are_the_standard_ones_before_any_instance_is_made(pairs):
    def described(cls):
        parameters = inspect.signature(cls).parameters.values()
        return [(each.name, each.kind, repr(each.default)) for each in parameters]

    for ours, standard in reversed(pairs):
        assert described(ours) == described(standard)


def test_instances_are_the_standard_ones(pairs):
    (base, _), (ours, standard) = pairs
    made, expected = (cls("a", needed=1, secret=2) for cls in (ours, standard))
    assert repr(made) == repr(expected)
    assert dataclasses.asdict(made) == dataclasses.asdict(expected)
    assert made == dataclasses.replace(made) != dataclasses.replace(made, secret=3)
    assert len({made, copy.deepcopy(made), base("a", secret=2)}) == 2
    with pytest.raises(dataclasses.FrozenInstanceError):
        made.name = "b"
    with pytest.raises(dataclasses.FrozenInstanceError):
        del made.name
    with pytest.raises(TypeError, match=r"Derived.__init__.* 'needed'"):
        ours("a")


def test_pickling_and_identity():
    for each in (TensorType(DataType.FLOAT, (1, "n")), Device("chip", index=2)):
        assert pickle.loads(pickle.dumps(each)) == each
    assert Value("x") != Value("x")
