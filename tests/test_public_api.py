"""The public API is what `public_api.txt` says, and the documentation names all of it."""

import re
from pathlib import Path

import pytest

from tests import public_api

DOCS = Path(__file__).parent.parent / "docs"


@pytest.fixture(scope="module")
def sections():
    return public_api.describe()


def test_the_api_is_as_pinned(sections):
    """After an addition, run `python tests/public_api.py`. Anything else breaks programs."""
    assert public_api.as_text(sections).splitlines() == public_api.PINNED.read_text().splitlines()


def code_in(text):
    """The words and flags that are set as code."""
    spans = re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL)
    return set(re.findall(r"(?<![\w-])-[\w-]+|\w+", " ".join(spans)))


def test_every_name_is_documented(sections):
    documented = code_in("\n".join(page.read_text() for page in DOCS.glob("*.md")))
    missing = [
        f"{module}: {named[1]}"
        for module, lines in sections.items()
        for line in lines
        if module != "command line"
        and (named := re.match(r"(?:class |enum |    \.(?!__))?(\w+)", line))
        and named[1] not in documented
    ]
    assert missing == []


def test_every_flag_is_documented_with_its_command(sections):
    rows = dict(re.findall(r"^\| `(epkit.*?)`(.*)", (DOCS / "api.md").read_text(), re.MULTILINE))
    flags = {}
    for line in sections["command line"]:
        if command := re.match(r"epkit( [a-z]+)?", line):
            own = flags[command[0]] = set()
        else:
            own.update(re.findall(r"-[\w-]+", line))
    listed = {
        command: {word for word in code_in(rows[command]) if word[0] == "-"} for command in flags
    }
    assert listed == flags
