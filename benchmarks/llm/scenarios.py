"""What is measured on SmolLM2-135M, and the target of each figure."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from benchmarks.agreement import TOLERANCE, relative_error
from benchmarks.llm.figures import Figure, Target
from benchmarks.llm.harness import Harness

_CAPACITY = 8192
_PROMPT = 512
_STEPS_IN_A_TURN = 24
_ONNX_RUNTIMES = ("epkit", "onnxruntime")


@dataclass(frozen=True)
class _Form:
    """One form of the model.

    Attributes:
        models: The model of each runtime that has this form.
        capacity: Of the buffer that is bound as past and present. `None` for a growing cache.
        tolerance: Of epkit's logits, as a relative L2 error against onnxruntime's.
    """

    title: str
    models: Mapping[str, str]
    capacity: int | None = _CAPACITY
    tolerance: float = TOLERANCE

    @property
    def onnx_models(self) -> dict[str, str]:
        return {runtime: self.models[runtime] for runtime in _ONNX_RUNTIMES}


# In 4 bits every product rounds its input to int8, so a tie that goes the other way spreads.
_INT4 = _Form(
    "4 bits",
    dict.fromkeys(_ONNX_RUNTIMES, "smollm2-int4") | {"llama.cpp": "smollm2-q4_0"},
    tolerance=0.15,
)
_FLOAT32 = _Form("float32", dict.fromkeys(_ONNX_RUNTIMES, "smollm2-fp32"))
_OPTIMUM = _Form("optimum's export", dict.fromkeys(_ONNX_RUNTIMES, "smollm2-optimum"), None)

_AHEAD = Target("onnxruntime", lowest=1.1)
_FASTER_PEER = "the faster peer"
# llama.cpp's weights are quantized apart, so this shows only that it runs the same model.
_LLAMA_CPP_PERPLEXITY = 0.25


def prompt(harness: Harness, form: _Form, target: Target, batch: int = 1) -> Iterator[Figure]:
    length = _PROMPT // batch
    harness.use(form.models)
    harness.ask("start", batch=batch, capacity=form.capacity, cached=length)  # Also the warm-up.
    title = f"{form.title}: {batch} prompts" if batch > 1 else f"{form.title}: prompt"
    times = harness.take_turns("prompt", length=length)
    yield _speed(harness, f"{title} of {length}", form, times, target)


def decoding(
    harness: Harness, form: _Form, target: Target, batch: int = 1, cached: int = _PROMPT
) -> Iterator[Figure]:
    harness.use(form.models)
    harness.ask("start", batch=batch, capacity=form.capacity, cached=cached)
    title = f"{form.title}: decoding after {cached:,}" + (f", batch {batch}" if batch > 1 else "")
    times = harness.take_turns("decode", steps=_STEPS_IN_A_TURN)
    yield _speed(harness, title, form, times, target)


def _speed(
    harness: Harness, title: str, form: _Form, times: Mapping[str, Sequence[float]], target: Target
) -> Figure:
    """Tokens per second, after checking the last logits that were timed."""
    logits = harness.last_logits()
    if "epkit" in logits and "onnxruntime" in logits:
        error = relative_error([logits["epkit"]], [logits["onnxruntime"]])
        if error > form.tolerance:
            harness.problems.append(
                f"{title}: epkit's logits have a relative error of {error:.2g}, "
                f"where {form.tolerance:.2g} is allowed"
            )
    ratio = None
    peers = ["onnxruntime", "llama.cpp"] if target.beside == _FASTER_PEER else ["onnxruntime"]
    if times.keys() >= {"epkit", *peers}:
        ratio = min(_median_ratio(times[peer], times["epkit"]) for peer in peers)
    speeds = {runtime: 1 / statistics.median(turns) for runtime, turns in times.items()}
    return Figure(f"{title}, tokens/s", speeds, 1, ratio, target)


def _median_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> float:
    """Turn by turn, since a shared host has slow spells and the cache grows between turns."""
    return statistics.median(a / b for a, b in zip(numerators, denominators, strict=True))


def _epkit_ratio(numerators: Mapping[str, float], denominator: float | None) -> float | None:
    return numerators["epkit"] / denominator if "epkit" in numerators and denominator else None


def capacity(harness: Harness) -> Iterator[Figure]:
    harness.use(_INT4.onnx_models)
    times = harness.ask("compare_capacities", capacities=[1024, 8192], cached=_PROMPT, steps=100)
    small, large = ({name: 1000 * pair[index] for name, pair in times.items()} for index in (0, 1))
    yield Figure("4 bits: a token at capacity 1,024, ms", small, 2)
    ratio, target = _epkit_ratio(large, small.get("epkit")), Target("the row above", 0.95, 1.05)
    yield Figure("4 bits: a token at capacity 8,192, ms", large, 2, ratio, target)


def memory(harness: Harness) -> Iterator[Figure]:
    harness.close()  # What an earlier scenario allocated must not count.
    harness.use(_INT4.onnx_models)
    harness.ask("start", batch=1, capacity=_CAPACITY, cached=32)
    first, last = (harness.ask("memory_after", steps=steps) for steps in (32, 2000))
    before, after, peak = (
        {runtime: reply[kind] / 1e6 for runtime, reply in replies.items()}
        for replies, kind in ((first, "resident"), (last, "resident"), (last, "peak"))
    )
    no_more = Target("onnxruntime", highest=1)
    ratio = _epkit_ratio(before, before.get("onnxruntime"))
    yield Figure("4 bits: memory after 64 tokens, MB", before, 0, ratio, no_more)
    ratio, flat = _epkit_ratio(after, before.get("epkit")), Target("the row above", highest=1.01)
    yield Figure("4 bits: memory 2,000 tokens later, MB", after, 0, ratio, flat)
    ratio = _epkit_ratio(peak, peak.get("onnxruntime"))
    yield Figure("4 bits: peak memory, loading included, MB", peak, 0, ratio, no_more)


def greedy(harness: Harness, form: _Form) -> Iterator[Figure]:
    steps = 64
    harness.use(form.models)
    harness.ask("start", batch=1, capacity=form.capacity)
    chosen = harness.ask("greedy", prompt_length=48, steps=steps)
    equal = {}
    if "epkit" in chosen and "onnxruntime" in chosen:
        pairs = zip(chosen["epkit"], chosen["onnxruntime"], strict=True)
        equal["epkit"] = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
        equal["onnxruntime"] = steps
    title = f"{form.title}: greedy tokens equal to onnxruntime's"
    figure = Figure(title, equal, 0, _epkit_ratio(equal, steps), Target("onnxruntime", 1, 1))
    if figure.met is False:
        harness.problems.append(f"{form.title}: greedy token {equal['epkit'] + 1} differs")
    yield figure


def perplexity(harness: Harness) -> Iterator[Figure]:
    """Both ways, since a prompt and a single token take different kernels."""
    ways = [("in one prompt", _PROMPT, _INT4.onnx_models), ("token by token", 1, _INT4.models)]
    for way, at_once, models in ways:
        harness.use(models)
        harness.ask("start", batch=1, capacity=_CAPACITY)
        values = harness.ask("perplexity", length=_PROMPT, at_once=at_once)
        expected = values.get("onnxruntime")
        ratio, target = _epkit_ratio(values, expected), Target("onnxruntime", 0.99, 1.01)
        figure = Figure(f"4 bits: perplexity, {way}", values, 2, ratio, target)
        if figure.met is False:
            harness.problems.append(f"{figure.title}: epkit's is not within 1% of onnxruntime's")
        if expected and not abs(values.get("llama.cpp", expected) / expected - 1) < (
            _LLAMA_CPP_PERPLEXITY
        ):
            harness.problems.append(f"{figure.title}: llama.cpp's is that of another model")
        yield figure


# Those of one model are together, so that it is opened once.
SCENARIOS: dict[str, Callable[[Harness], Iterator[Figure]]] = {
    "memory": memory,
    "prompt": partial(prompt, form=_INT4, target=Target("onnxruntime", lowest=2)),
    "decode": partial(decoding, form=_INT4, target=Target(_FASTER_PEER, lowest=1.5)),
    "long": partial(decoding, form=_INT4, target=_AHEAD, cached=4000),
    "batch-prompt": partial(prompt, form=_INT4, target=_AHEAD, batch=4),
    "batch-decode": partial(decoding, form=_INT4, target=_AHEAD, batch=4),
    "capacity": capacity,
    "perplexity": perplexity,
    "float-prompt": partial(prompt, form=_FLOAT32, target=_AHEAD),
    "float-decode": partial(decoding, form=_FLOAT32, target=_AHEAD),
    "float-greedy": partial(greedy, form=_FLOAT32),
    "optimum-prompt": partial(prompt, form=_OPTIMUM, target=_AHEAD),
    "optimum-decode": partial(decoding, form=_OPTIMUM, target=_AHEAD),
    "optimum-greedy": partial(greedy, form=_OPTIMUM),
}
