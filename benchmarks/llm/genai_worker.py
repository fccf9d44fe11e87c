"""Generates with onnxruntime-genai, on whichever runtime is named `onnxruntime`.

The argument is a model's folder. A request has a prompt, as text or as tokens, and a number of
tokens to add. The reply has those tokens, their text, and the seconds of each after the first.
"""

from __future__ import annotations

import sys
import time
from typing import Any

import numpy as np
import onnxruntime_genai as genai

from benchmarks.processes import replying, requests


def generate(model: Any, prompt: str | list[int], count: int) -> dict[str, Any]:
    tokenizer = genai.Tokenizer(model) if isinstance(prompt, str) else None
    given = tokenizer.encode(prompt) if tokenizer else np.array(prompt, np.int32)
    length = len(given) + count
    parameters = genai.GeneratorParams(model)
    parameters.set_search_options(max_length=length, min_length=length, do_sample=False)
    generator = genai.Generator(model, parameters)
    generator.append_tokens(given)
    generator.generate_next_token()
    start = time.perf_counter()
    while not generator.is_done():
        generator.generate_next_token()
    seconds = time.perf_counter() - start
    tokens = generator.get_sequence(0)[len(given) :]
    text = tokenizer.decode(tokens) if tokenizer else None
    return {"tokens": tokens.tolist(), "text": text, "seconds": seconds / (len(tokens) - 1)}


def main() -> None:
    with replying() as reply:
        model = genai.Model(sys.argv[1])
        reply("ready")
        for request in requests():
            reply(generate(model, *request))


if __name__ == "__main__":
    main()
