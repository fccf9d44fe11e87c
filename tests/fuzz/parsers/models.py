"""Damaged ONNX files: the scanner, and everything between it and a first run."""

import threading

import onnx
from google.protobuf.message import DecodeError, Message

import epkit
from epkit_graph.load import wire
from epkit_graph.load.storage import MemoryStorage
from tests.fuzz.parsers import corpus
from tests.fuzz.parsers.mutations import damage_bytes, damage_protobuf

_RUN_SECONDS = 1
_FIELDS = onnx.TensorProto.DESCRIPTOR.fields_by_number


def _damaged(rng, data):
    if rng.random() < 0.25:
        return damage_bytes(rng, data)
    return damage_protobuf(rng, data, onnx.ModelProto.DESCRIPTOR)


def scanner(folder):
    """What the scanner cuts out, put back, is what protobuf reads from the same bytes."""
    samples = corpus.samples()[:2]

    def trial(rng):
        data = _damaged(rng, rng.choice(samples).model)
        try:
            expected = onnx.ModelProto.FromString(data)
        except DecodeError:
            expected = None
        try:
            found = onnx.ModelProto.FromString(wire.skeleton(MemoryStorage(data)))
            _put_back(found, data)
        except DecodeError as error:
            assert expected is None, "only the skeleton is damaged"
            raise epkit.InvalidModel(str(error)) from error
        assert expected is not None, "the scanner hides damage"
        assert found.SerializeToString() == expected.SerializeToString()

    return trial


def _put_back(message, data):
    if isinstance(message, onnx.TensorProto):
        for entry in [each for each in message.external_data if each.key == wire.SPAN_KEY]:
            number, offset, length = map(int, entry.value.split())
            message.external_data.remove(entry)
            message.ClearField(_FIELDS[number].name)
            message.MergeFromString(wire._delimited(number, data[offset : offset + length]))
    for field, value in message.ListFields():
        if field.message_type:
            for child in [value] if isinstance(value, Message) else value:
                _put_back(child, data)


def models(folder):
    """A session opens, describes itself and runs."""
    samples = [*corpus.samples(), corpus.with_external_data(folder)]
    options = epkit.SessionOptions(enable_compile_cache=False)

    def trial(rng):
        sample = rng.choice(samples)
        (folder / "model.onnx").write_bytes(_damaged(rng, sample.model))
        with epkit.InferenceSession(folder / "model.onnx", options, ["cpu"]) as session:
            describe(session)
            run_briefly(session, sample.feeds)

    for sample in samples:  # Each must be intact, or its trials would all end at the same door.
        (folder / "model.onnx").write_bytes(sample.model)
        with epkit.InferenceSession(folder / "model.onnx", options, ["cpu"]) as session:
            session.run(None, sample.feeds)
    return trial


def describe(session):
    arguments = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
    return repr([session, arguments, session.get_modelmeta()]), session.placement.to_dict()


def run_briefly(session, feeds):
    """A loop that is told to run 2**62 times is right to take long, but must stop when asked."""
    options = epkit.RunOptions()
    timer = threading.Timer(_RUN_SECONDS, setattr, (options, "terminate", True))
    timer.start()
    try:
        return session.run(None, feeds, options)
    finally:
        timer.cancel()
