import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import onnx
import pytest

from epkit_tools.cli import main


@dataclass
class Done:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def is_one_error(self, *words):
        (line,) = (line for line in self.err.splitlines() if not line.startswith("made-up"))
        return self.status > 0 and line.startswith("error: ") and all(w in line for w in words)


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        return Done(status, *capsys.readouterr())

    return run


@pytest.fixture
def model_file(tmp_path):
    def save(text, opsets='"" : 21'):
        model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{opsets}]> {text}")
        onnx.save(model, tmp_path / "model.onnx")
        return tmp_path / "model.onnx"

    return save


@pytest.fixture
def flawed_installed(tmp_path, monkeypatch):
    """Installs flawed_provider.py as `flawed`, for this process and its children."""
    site = tmp_path / "site"
    metadata = site / "flawed-1.0.dist-info"
    metadata.mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("flawed_provider.py"), site)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: flawed\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[epkit.providers]\nflawed = flawed_provider\n")
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site))
    return site
