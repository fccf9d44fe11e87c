"""Scores Parquet files with an ONNX model on a Ray cluster. docs/production.md explains it."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import ray

import epkit


class Scorer:
    """Ray makes one in each worker, so each worker chooses from the list by what it has."""

    def __init__(self, model: bytes, providers: Sequence[str] | None, threads: int) -> None:
        options = epkit.SessionOptions(intra_op_num_threads=threads)
        self._session = epkit.InferenceSession(model, options, providers)
        self._inputs = [each.name for each in self._session.get_inputs()]
        self._outputs = [each.name for each in self._session.get_outputs()]

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        """The columns that the model reads give way to its outputs, and to who computed them."""
        feeds = {name: _stacked(batch[name]) for name in self._inputs}
        results = self._session.run(None, feeds)
        run = self._session.last_run
        assert run is not None
        return {
            **{name: column for name, column in batch.items() if name not in feeds},
            **dict(zip(self._outputs, results, strict=True)),
            "providers": np.full(len(results[0]), "+".join(run.providers)),
        }


def _stacked(column: Any) -> Any:
    """Ray gives a column of lists as an array of arrays."""
    return np.stack(column) if column.dtype == object else column


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="an ONNX file without external data")
    parser.add_argument("source", help="Parquet files, with a column for each input of the model")
    parser.add_argument("destination", help="a folder for the results")
    parser.add_argument("-p", "--provider", action="append", help="in order of priority")
    parser.add_argument("--address", default="auto", help="of a running cluster")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--cpus", type=int, default=1, help="for each worker")
    parser.add_argument("--batch", type=int, default=256, help="rows in each run")
    arguments = parser.parse_args()

    ray.init(address=arguments.address)
    rows = ray.data.read_parquet(arguments.source)
    # Ray hands out whole blocks, and would read small files into one for a single worker.
    scored = rows.repartition(target_num_rows_per_block=arguments.batch).map_batches(
        Scorer,
        fn_constructor_args=(arguments.model.read_bytes(), arguments.provider, arguments.cpus),
        compute=ray.data.ActorPoolStrategy(size=arguments.workers),
        num_cpus=arguments.cpus,
        batch_size=arguments.batch,
    )
    scored.write_parquet(arguments.destination)


if __name__ == "__main__":
    main()
