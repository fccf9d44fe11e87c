"""The calls that may abort, as a script: `_child.py NATIVE_MODULE COMMAND ARGUMENT...`.

It imports nothing of epkit, so that it starts quickly. The last line of its output is the answer.
"""

import importlib.util
import json
import resource
import sys
from typing import Any


def devices(native: Any) -> object:
    return native.device_fingerprints()


def target(native: Any, fingerprint: str) -> object:
    return json.loads(native.describe_target(int(fingerprint)))


def rehearse(native: Any, fingerprint: str, library: str) -> object:
    """Read the xmodel on standard input, and run its DPU subgraphs once if a library is named."""
    model = native.Model(sys.stdin.buffer.read())
    model.ops()
    for index, (_, _, attributes) in enumerate(model.subgraphs()):
        if attributes.get("device") != "DPU":
            continue
        if (found := attributes.get("dpu_fingerprint", 0)) != int(fingerprint):
            raise ValueError(
                f"it was compiled for {attributes.get('dpu_name')} (fingerprint {found:#x}), "
                f"but the target's fingerprint is {int(fingerprint):#x} (see the option `target`)"
            )
        if library:
            native.Runner(model, index, library).execute()
    return None


def main(path: str, command: str, *arguments: str) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    spec = importlib.util.spec_from_file_location("_native", path)
    assert spec is not None
    assert spec.loader is not None
    native = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(native)
    try:
        answer = globals()[command](native, *arguments)
    except Exception as error:
        sys.exit(str(error) or type(error).__name__)
    print(f"\n{json.dumps(answer)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
