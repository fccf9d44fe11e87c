"""Chats with a model from onnxruntime-genai's builder. docs/language-models.md explains it."""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer, TextStreamer

import epkit


class Decoder:
    """A sequence of tokens, whose cache is bound as both past and present."""

    def __init__(self, folder: Path, capacity: int) -> None:
        config = json.loads((folder / "genai_config.json").read_text())["model"]
        self.stop_tokens = np.ravel(config["eos_token_id"]).tolist()
        self.capacity = min(capacity, config["context_length"])
        self._session = epkit.InferenceSession(folder / config["decoder"]["filename"])
        self._inputs = {each.name: each.shape for each in self._session.get_inputs()}
        self._sizes = {"batch_size": 1, "kv_cache_dim": config["decoder"]["head_size"]}
        self._clear()

    def generate(self, prompt: list[int], most: int) -> Iterator[int]:
        """The most likely tokens, one by one. What the cache already has is not computed again."""
        if prompt[: len(self._tokens)] != self._tokens:
            self._clear()
        new = prompt[len(self._tokens) :]
        for _ in range(min(most, self.capacity - len(prompt))):
            token = self._feed(new)
            if token in self.stop_tokens:
                return
            yield token
            new = [token]

    def _clear(self) -> None:
        self._tokens: list[int] = []
        self._binding = self._session.io_binding()
        self._binding.bind_output("logits")
        for name, shape in self._inputs.items():
            if name.startswith("past"):  # Such as past_key_values.0.key, for present.0.key.
                sizes = [
                    size if isinstance(size, int) else self._sizes.get(str(size), self.capacity)
                    for size in shape or ()
                ]
                cache = epkit.OrtValue.ortvalue_from_numpy(np.zeros(sizes, np.float32))
                self._binding.bind_ortvalue_input(name, cache)
                self._binding.bind_ortvalue_output(f"present.{name.partition('.')[2]}", cache)

    def _feed(self, new: list[int]) -> int:
        positions = np.arange(len(self._tokens), len(self._tokens) + len(new))
        self._tokens += new
        self._binding.bind_cpu_input("input_ids", np.array([new], np.int64))
        # The mask's length tells the model how much of the cache is in use.
        self._binding.bind_cpu_input("attention_mask", np.ones((1, len(self._tokens)), np.int64))
        if shape := self._inputs.get("position_ids"):
            repeats = (3, 1, 1) if len(shape) == 3 else (1, 1)  # Qwen3.5 has three axes of them.
            self._binding.bind_cpu_input("position_ids", np.tile(positions, repeats))
        self._session.run_with_iobinding(self._binding)
        return int(self._binding.get_outputs()[0].numpy()[0, -1].argmax())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with genai_config.json, built for the CPU")
    parser.add_argument("--capacity", type=int, default=2048, help="of the whole chat, in tokens")
    parser.add_argument("--max-tokens", type=int, default=256, help="of each answer")
    options = parser.parse_args()
    if not (options.folder / "genai_config.json").is_file():
        parser.error(f"{options.folder} has no genai_config.json")
    decoder = Decoder(options.folder, options.capacity)
    tokenizer = AutoTokenizer.from_pretrained(options.folder)
    streamer = TextStreamer(tokenizer)

    messages = []
    for line in sys.stdin:
        messages.append({"role": "user", "content": line.strip()})
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        if len(prompt) >= decoder.capacity:
            sys.exit(f"The chat has outgrown its capacity of {decoder.capacity} tokens.")
        answer = []
        for token in decoder.generate(prompt, options.max_tokens):
            answer.append(token)
            streamer.put(np.array([token]))
        streamer.end()
        messages.append({"role": "assistant", "content": tokenizer.decode(answer)})


if __name__ == "__main__":
    main()
