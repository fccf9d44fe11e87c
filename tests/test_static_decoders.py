"""A decoder on a provider that needs static shapes, with and without buckets."""

import numpy as np
import pytest

import epkit
from benchmarks import static_chip
from tests import tiny_decoder
from tests.tiny_decoder import CACHES, CAPACITY, Conversation, bucketed, two_turns

pytestmark = pytest.mark.filterwarnings("error::epkit.ThrashingWarning")


@pytest.fixture
def chip():
    with static_chip.registered() as provider:
        yield provider


def on(provider, options=None, **parts):
    return epkit.InferenceSession(tiny_decoder.model(**parts), options, [provider], strict=True)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-4, strict=True)


@pytest.mark.parametrize("device", ["cpu", static_chip.NAME])
def test_one_plan_for_decoding_and_one_for_each_prompt_bucket(chip, device):
    assert_close(two_turns(on(static_chip.NAME, bucketed()), device), two_turns(on("cpu")))
    assert chip.plans == 3


@pytest.mark.parametrize(
    "buckets", [{}, {"tokens": ()}, {"total": ()}, {"total": (8, 16, 64)}, {"tokens": (2, 8)}]
)
def test_any_buckets_leave_a_cache_in_place_right(buckets):
    """With the last ones, the padding of the last token would not fit."""
    session = on("cpu", bucketed(**buckets))
    if buckets.get("tokens"):
        with pytest.raises(epkit.InvalidInput, match="'total' is 33 once 'tokens' is padded to 2"):
            two_turns(session)
    else:
        assert_close(two_turns(session), two_turns(on("cpu")))


def test_without_buckets_the_warning_names_the_mask(chip):
    with pytest.raises(epkit.ThrashingWarning, match="'total' grew by one"):
        two_turns(on(static_chip.NAME))
    assert chip.plans == 8


def test_prompts_of_unequal_lengths_in_one_batch(chip):
    ids, mask = np.arange(10).reshape(2, 5), np.array([[1, 1, 1, 0, 0], [1] * 5])

    def logits(session):
        talk = Conversation(session, batch=2)
        prompt = talk.feed(ids, mask)[mask == 1]
        return np.vstack([prompt, *(talk.feed(ids[:, [step]])[:, 0] for step in range(3))])

    assert_close(logits(on(static_chip.NAME, bucketed())), logits(on("cpu")))
    fixed = bucketed(tokens=())
    fixed.add_free_dimension_override_by_name("tokens", 5)
    prompts = (Conversation(on("cpu", each), batch=2).feed(ids, mask) for each in (fixed, None))
    assert_close(*prompts)


@pytest.mark.parametrize("capacity", [0, CAPACITY])
def test_caches_that_are_fed_back_keep_their_unpadded_shapes(chip, capacity):
    options = bucketed()
    options.add_dimension_buckets("past", [CAPACITY])
    sessions = on(static_chip.NAME, options), on("cpu")
    caches, total = [[np.zeros((1, 2, capacity, 16), np.float32)] * 4] * 2, 0
    for count in (5, 1, 1, 3, 1):
        total += count
        feeds = {"ids": np.full((1, count), total), "mask": np.ones((1, total), np.int64)}
        names = [f"past_{each}" for each in CACHES]
        (logits, *caches[0]), (expected, *caches[1]) = (
            session.run(None, feeds | dict(zip(names, own, strict=True)))
            for session, own in zip(sessions, list(caches), strict=True)
        )
        assert_close(logits, expected)
        assert caches[0][3].shape == caches[1][3].shape
        assert_close(caches[0][3][:, :, :total], caches[1][3][:, :, :total])
    assert chip.plans == 3


def test_a_compiled_file_holds_every_plan(chip, tmp_path, monkeypatch):
    shapes, path = {"batch": 1, "past": CAPACITY}, tmp_path / "decoder.epkit"
    options = bucketed()
    epkit.compile(
        tiny_decoder.model(),
        path,
        providers=[static_chip.NAME],
        sess_options=options,
        shapes=shapes,
    )
    monkeypatch.setattr(static_chip.toolkit.StepList, "__init__", None)
    assert_close(two_turns(epkit.InferenceSession(path)), two_turns(on("cpu")))


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"head": "logits = ReduceMean(h2, axes)"}, "'logits' has no place for each token"),
        ({"last": "first = Gather<axis = 1>(ids, one) last = Cast<to = 6>(first)"}, "cannot trace"),
    ],
)
def test_padding_that_would_corrupt_a_decoder_is_refused(parts, message):
    with pytest.raises(epkit.InvalidOption, match=message):
        on("cpu", bucketed(), **parts)


def test_a_mask_that_is_declared_as_a_sum_cannot_be_padded_in_its_middle():
    """This attention would append after the real past, and not after the padded one."""
    model, options = tiny_decoder.model(), epkit.SessionOptions()
    model.graph.input[1].type.tensor_type.shape.dim[1].dim_param = "past + tokens"
    options.add_dimension_buckets("past", [8])
    with pytest.raises(epkit.InvalidOption, match="could corrupt that cache"):
        epkit.InferenceSession(model, options)
