"""Starting each runtime's worker on a language model, and asking them in turn."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from benchmarks.llm.models import folder_of
from benchmarks.processes import ROOT, WorkerProcess, rotated

RUNTIMES = ("epkit", "onnxruntime", "llama.cpp")
TEXT = Path(__file__).with_name("text.txt")


class Harness:
    """Keeps the workers of one model at a time, and collects what went wrong."""

    def __init__(
        self, runtimes: Sequence[str], peers_python: str, threads: int, turns: int, scratch: Path
    ) -> None:
        self.runtimes = runtimes
        self.threads = threads
        self.turns = turns
        self.versions: dict[str, str] = {}
        self.problems: list[str] = []
        self._peers_python = peers_python
        self._scratch = scratch
        self._workers: dict[str, WorkerProcess] = {}
        self._models: dict[str, str] = {}
        self._playing: list[str] = []

    def use(self, models: Mapping[str, str]) -> None:
        """From now on ask these runtimes, as far as they were chosen, each with its model."""
        self._playing = [runtime for runtime in self.runtimes if runtime in models]
        for runtime in self._playing:
            if self._models.get(runtime) != models[runtime]:
                self._start(runtime, models[runtime])

    def ask(self, job: str, *, turn: int = 0, **arguments: object) -> dict[str, Any]:
        """The reply of each runtime that has not failed. `worker.Jobs` has the jobs."""
        replies = {}
        for runtime in rotated(self._playing, turn):
            replies[runtime] = self._workers[runtime].ask([job, arguments])
        return self._without_failures(replies)

    def take_turns(self, job: str, **arguments: object) -> dict[str, list[float]]:
        """The replies of each runtime, turn by turn."""
        turns = [self.ask(job, turn=turn, **arguments) for turn in range(self.turns)]
        return {runtime: [replies[runtime] for replies in turns] for runtime in turns[-1]}

    def last_logits(self) -> dict[str, Any]:
        files = {runtime: self._scratch / f"{runtime}.npy" for runtime in self._playing}
        for runtime, path in files.items():
            self._workers[runtime].ask(["save_logits", {"path": str(path)}])
        return {runtime: np.load(path) for runtime, path in self._without_failures(files).items()}

    def close(self) -> None:
        for worker in self._workers.values():
            worker.close()
        self._workers, self._models = {}, {}

    def _start(self, runtime: str, model: str) -> None:
        if old := self._workers.pop(runtime, None):
            old.close()
        folder = folder_of(model)
        if not folder.exists():
            build = [self._peers_python, "-m", "benchmarks.llm.models", model]
            subprocess.run(build, cwd=ROOT, check=True)
        tokens_file = self._scratch / "tokens.npy"
        tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        np.save(tokens_file, np.array(tokenizer.encode(TEXT.read_text()).ids, np.int64))

        python = sys.executable if runtime == "epkit" else self._peers_python
        arguments = (runtime, folder, self.threads, tokens_file)
        log = self._scratch / f"{runtime}.log"
        worker = WorkerProcess(python, "benchmarks.llm.worker", arguments, log)
        self._workers[runtime], self._models[runtime] = worker, model
        if version := worker.reply():
            self.versions[runtime] = version

    def _without_failures(self, replies: Mapping[str, Any]) -> dict[str, Any]:
        """A runtime that failed sits out the rest of the scenario, and starts anew for the next."""
        for runtime in replies:
            if failure := self._workers[runtime].failure:
                self.problems.append(f"{runtime} failed on {self._models.pop(runtime)}: {failure}")
                self._playing.remove(runtime)
        return {runtime: replies[runtime] for runtime in self._playing}
