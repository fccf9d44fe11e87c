"""A whole short-lived program: import a runtime, open a model, answer once, and exit.

It is run as a script, and imports nothing that such a program would not.
"""

import importlib
import os
import sys

import numpy as np


def main(runtime: str, model: str, threads: str, feeds_folder: str, outputs_folder: str) -> None:
    module = importlib.import_module(runtime)
    options = module.SessionOptions()
    options.intra_op_num_threads = int(threads)
    session = module.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    feeds = {
        arg.name: np.load(os.path.join(feeds_folder, f"{arg.name.encode().hex()}.npy"))
        for arg in session.get_inputs()
    }
    for number, output in enumerate(session.run(None, feeds)):
        np.save(os.path.join(outputs_folder, f"{number}.npy"), output)


if __name__ == "__main__":
    main(*sys.argv[1:])
