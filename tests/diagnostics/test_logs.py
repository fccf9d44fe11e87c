import logging

import pytest

import epkit
from epkit import sdk
from epkit.diagnostics import listen
from epkit.sdk.events import Interest, Log
from tests.diagnostics.support import FEEDS, Plain, Recorder, chain


@pytest.mark.parametrize("name", ["epkit.provider.chip", "epkit.provider", "epkit", None])
def test_set_level_on_any_ancestor_reaches_the_vendor_at_once(chip, session, name):
    logger = logging.getLogger(name)
    before = logger.level
    try:
        logger.setLevel(logging.DEBUG)
        assert chip.log_levels == [logging.WARNING, logging.DEBUG]
    finally:
        logger.setLevel(before)
    assert chip.log_levels == [logging.WARNING, logging.DEBUG, logging.WARNING]


def test_a_native_thread_logs_to_standard_handlers(session, caplog):
    with caplog.at_level(logging.DEBUG, "epkit.provider.chip"):
        session.run(None, FEEDS)
    assert ("epkit.provider.chip", logging.DEBUG, "queue 3 is stalled") in caplog.record_tuples


def test_listeners_overlap_and_the_application_sees_no_difference(chip, session, caplog):
    info, debug = (Recorder(Interest(log_level=level)) for level in (logging.INFO, logging.DEBUG))
    with listen(info):
        with listen(debug):
            chip.vendor_log(logging.DEBUG, "both are here")
            chip.vendor_log(logging.INFO, "still both")
        chip.vendor_log(logging.DEBUG, "only one is left")
        chip.vendor_log(logging.ERROR, "for everyone")
    assert chip.log_levels == [30, 20, 10, 20, 30]
    assert [log.message for log in debug.of(Log)] == ["both are here", "still both"]
    assert [log.message for log in info.of(Log)] == ["still both", "for everyone"]
    assert caplog.messages == ["for everyone"]


def test_a_level_set_under_a_listener_outlasts_it(chip, session):
    with listen(Recorder(Interest(log_level=logging.DEBUG))):
        sdk.get_logger("chip").setLevel(logging.ERROR)
        assert chip.log_levels[-1] == logging.DEBUG
    assert chip.log_levels[-1] == logging.ERROR


def test_a_listener_hears_a_disabled_logger(chip, session, caplog, monkeypatch):
    monkeypatch.setattr(sdk.get_logger("chip"), "disabled", True)  # As dictConfig does.
    recorder = Recorder()
    with listen(recorder):
        chip.vendor_log(logging.ERROR, "too hot")
    assert [log.message for log in recorder.of(Log)] == ["too hot"]
    assert caplog.messages == []


def test_a_failing_log_hook_does_not_reach_the_caller_of_set_level(chip, caplog):
    class Touchy(Plain):
        @sdk.hookimpl
        def epkit_log(self, level):
            if level == 7:
                raise RuntimeError("no such level")

    epkit.register_provider("touchy", Touchy())
    try:
        with epkit.InferenceSession(chain(), providers=["touchy"]):
            sdk.get_logger("touchy").setLevel(7)
    finally:
        sdk.get_logger("touchy").setLevel(logging.NOTSET)
        epkit.unregister_provider("touchy")
    assert "no such level" in caplog.text
