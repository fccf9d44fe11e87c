"""The layout tracker, with a provider whose tensors are numpy arrays."""

import random

import numpy as np
import pytest

from epkit_toolkit import LayoutTracker, channels_first, channels_last, inverse_order


class Tensor:
    def __init__(self, contents):
        self.contents = contents


class Provider:
    def __init__(self, **options):
        self.emitted = []
        self.layouts = LayoutTracker(self.emit, **options)

    def emit(self, source, order):
        self.emitted.append(order)
        return Tensor(source.contents.transpose(order))


def image(rank=4):
    shape = range(2, 2 + rank)
    return Tensor(np.arange(np.prod(shape)).reshape(shape))


@pytest.mark.parametrize("rank", [3, 4, 5])
def test_an_operator_between_two_convolutions_stays_channels_last(rank):
    layouts, convolved = Provider().layouts, image(rank)
    restored = layouts.transpose(convolved, channels_first(rank))
    order = layouts.preferred_order(image(rank), restored)
    assert layouts.transpose(restored, order) is convolved

    activated = Tensor(-convolved.contents)
    result = layouts.transpose(activated, inverse_order(order))
    np.testing.assert_array_equal(result.contents, -restored.contents)
    assert layouts.transpose(result, channels_last(rank)) is activated


@pytest.mark.parametrize("order", [(0, 1), (1, 0), (0, 2, 3, 1), (0, 1, 3, 2)])
def test_other_transposes_give_no_preference(order):
    layouts = Provider().layouts
    assert layouts.preferred_order(layouts.transpose(image(len(order)), order)) is None


def test_any_sequence_of_transposes_is_right_and_emits_each_order_once():
    chance, provider, source = random.Random(0), Provider(), image()
    pairs = [(source, source.contents)]
    for _ in range(300):
        (tensor, expected), order = chance.choice(pairs), chance.sample(range(4), 4)
        result = provider.layouts.transpose(tensor, order)
        np.testing.assert_array_equal(result.contents, expected.transpose(order), strict=True)
        assert result is source or provider.layouts.origin(result)[0] is source
        pairs.append((result, expected.transpose(order)))
    assert len(provider.emitted) == len(set(provider.emitted)) == 23


def test_the_result_of_a_shortcut_is_no_transpose_until_it_is_recorded():
    source, folded = image(), image()
    provider = Provider(shortcut=lambda tensor, order: folded)
    assert provider.layouts.transpose(source, channels_first(4)) is folded
    assert (provider.emitted, provider.layouts.preferred_order(folded)) == ([], None)
    provider.layouts.record(folded, source, channels_first(4))
    assert provider.layouts.preferred_order(folded) == channels_last(4)
