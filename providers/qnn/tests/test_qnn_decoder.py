"""A decoder with a shared cache, which QNN takes through decompositions."""

from unittest import mock

import numpy as np
from qnn_testing import SIMULATOR

import epkit
from epkit_qnn._session import Session
from tests import tiny_decoder


def test_one_graph_for_decoding_and_one_for_each_prompt_bucket():
    model = tiny_decoder.model()
    expected = tiny_decoder.two_turns(epkit.InferenceSession(model, providers=["cpu"]))
    for graphs in (3, 0):  # The second session finds them in the cache.
        session = epkit.InferenceSession(model, tiny_decoder.bucketed(), [SIMULATOR], strict=True)
        with mock.patch.object(
            Session, "compile", autospec=True, side_effect=Session.compile
        ) as spy:
            logits = tiny_decoder.two_turns(session)
        assert spy.call_count == graphs
        np.testing.assert_allclose(logits, expected, atol=0.01 * np.abs(expected).max())
