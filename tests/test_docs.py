"""The documentation's code runs, its links lead somewhere, and its reference is complete."""

import inspect
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import epkit_toolkit as toolkit
from epkit.sdk import DataType, hookspecs

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("p*/*/README.md"))]


def test_the_tutorial_runs_in_an_empty_folder(tmp_path):
    """A block that starts with a file's name is saved. Other Python, and `sh` blocks, are run."""
    text = (ROOT / "docs/writing-a-provider.md").read_text()
    blocks = re.findall(r"```(python|sh)\n(.*?)```", text, re.DOTALL)
    assert {language for language, _ in blocks} == {"python", "sh"}
    for language, code in blocks:
        if heading := re.match(r"# (\w+\.py)(, continued)?\n", code):
            with open(tmp_path / heading[1], "a" if heading[2] else "w") as file:
                file.write(code)
            continue
        lines = (["-m", *shlex.split(line, comments=True)] for line in code.splitlines())
        for arguments in lines if language == "sh" else [["-c", code]]:
            subprocess.run([sys.executable, "-B", *arguments], cwd=tmp_path, check=True)


def test_the_toolkits_examples_make_a_table():
    text = (ROOT / "docs/toolkit.md").read_text()
    blocks = [code for code in re.findall(r"```python\n(.*?)```", text, re.S) if "TABLE" in code]
    names = {name: getattr(toolkit, name) for name in ("Capture", "Op", "Pattern")}
    exec("\n".join(blocks), names := names | {"toolkit": toolkit, "np": np, "DataType": DataType})
    assert "`beta` is 1; `transA` is 0; `transB` is 1" in names["TABLE"].markdown()
    assert "mychip.Dense" in names["TABLE"].ops


def test_the_provider_in_the_readme_takes_its_nodes(tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    (provider,) = [block for block in blocks if "hookimpl" in block]
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 21]>
        g (float[2] x) => (float[2] y) { n = Neg (x)  y = Relu (n) }""")
    onnx.save(model, tmp_path / "model.onnx")
    usage = "print(session.run(None, {'x': np.float32([1, -2])})[0], session.last_run.providers)"
    printed = subprocess.check_output([sys.executable, "-c", provider + usage], cwd=tmp_path)
    assert printed.decode().strip() == "[0. 2.] ('rectifier', 'cpu')"


def test_the_reference_has_every_hook_with_its_arguments():
    rows = re.findall(r"^\| `(epkit_\w+)` \|(.*?)\|", (ROOT / "docs/hooks.md").read_text(), re.M)
    documented = {hook: re.findall(r"\w+", arguments) for hook, arguments in rows}
    specified = {name: hook for name, hook in vars(hookspecs).items() if name.startswith("epkit_")}
    assert documented == {
        name: list(inspect.signature(hook).parameters) for name, hook in specified.items()
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^):#]+)[)#]", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
