"""Operators on text. They are Python, which knows Unicode; patterns are RE2's, as ONNX requires."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from epkit.sdk import Array, InvalidModel, Node
from epkit_cpu._python_steps import Function
from epkit_cpu._registry import in_python

_CASE_CHANGES: dict[str, Callable[[str], str]] = {
    "NONE": str,
    "LOWER": str.lower,
    "UPPER": str.upper,
}
# A run of plain characters, which `re` finds just as RE2 does but with far less overhead per match.
_SIMPLE_RUN = re.compile(r"\[(?:a-z|A-Z|0-9|[A-Za-z0-9_'])+\]\+")
_START_MARK, _END_MARK = "\x02", "\x03"


def _texts(x: Any) -> list[str]:
    if not isinstance(x, np.ndarray) or x.dtype != object:
        raise ValueError("expected a tensor of strings")
    texts: list[str] = x.reshape(-1).tolist()
    return texts


def _padded(rows: Sequence[Sequence[str]], shape: tuple[int, ...], padding: str) -> Array:
    """Lists of unequal length, along a new last axis."""
    width = max(map(len, rows), default=0)
    table = np.full((len(rows), width), padding, object)
    for target, row in zip(table, rows, strict=True):
        target[: len(row)] = row
    return table.reshape(*shape, width)


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _compile(node: Node, pattern: str, *, longest: bool = False) -> Any:
    """A pattern over UTF-8. RE2 takes linear time, whatever the pattern and the text."""
    import re2

    options = re2.Options()
    options.log_errors = False
    options.longest_match = longest
    try:
        return re2.compile(_encoded(pattern), options)
    except re2.error as error:
        cause = f"the pattern {pattern!r} is not valid: {error}"
        raise InvalidModel(cause, node=node.name) from None


@in_python("StringConcat")
def _concat(node: Node) -> Function:
    def concat(a: Array, b: Array) -> list[Array]:
        return [np.asarray(a + b, object)]

    return concat


@in_python("StringSplit")
def _split(node: Node) -> Function:
    delimiter = node.attributes.get("delimiter") or None
    limit = node.attributes.get("maxsplit", -1)

    def split(x: Array) -> list[Array]:
        rows = [text.split(delimiter, limit) for text in _texts(x)]
        counts = np.array([len(row) for row in rows], np.int64)
        return [_padded(rows, x.shape, ""), counts.reshape(x.shape)]

    return split


@in_python("StringNormalizer")
def _normalizer(node: Node) -> Function:
    change_case = _CASE_CHANGES.get(node.attributes["case_change_action"])
    if change_case is None:
        raise InvalidModel("case_change_action must be NONE, LOWER or UPPER", node=node.name)
    fold = _CASE_CHANGES["NONE" if node.attributes["is_case_sensitive"] else "LOWER"]
    stopwords = frozenset(map(fold, node.attributes.get("stopwords", ())))

    def normalize(x: Array) -> list[Array]:
        if x.ndim == 0 or x.shape[:-1] not in ((), (1,)):
            raise ValueError(f"expected the shape [n] or [1, n], got {list(x.shape)}")
        kept = [change_case(text) for text in _texts(x) if fold(text) not in stopwords]
        return [np.array(kept or [""], object).reshape(*x.shape[:-1], -1)]

    return normalize


@in_python("RegexFullMatch")
def _full_match(node: Node) -> Function:
    pattern = _compile(node, node.attributes.get("pattern", ""))

    def full_match(x: Array) -> list[Array]:
        matches = [pattern.fullmatch(_encoded(text)) is not None for text in _texts(x)]
        return [np.array(matches, bool).reshape(x.shape)]

    return full_match


def _between(separator: Any, text: bytes) -> list[bytes]:
    """The pieces of `text` between the matches of a pattern."""
    cuts = [0, *(at for match in separator.finditer(text) if match[0] for at in match.span())]
    return [text[start:end] for start, end in zip(cuts[::2], [*cuts[1::2], None], strict=True)]


def _token_finder(node: Node) -> Callable[[str], list[str]]:
    attributes = node.attributes
    expression, separators = attributes.get("tokenexp", ""), attributes.get("separators", ())
    shortest = attributes["mincharnum"]
    if not (expression or separators) or shortest < 1:
        cause = "Tokenizer needs tokenexp or separators, and a positive mincharnum"
        raise InvalidModel(cause, node=node.name)
    if separators == ("",) or expression == ".":
        return list
    if not separators and _SIMPLE_RUN.fullmatch(expression):
        runs = re.compile(expression)
        return lambda text: [token for token in runs.findall(text) if len(token) >= shortest]
    patterns = [_compile(node, pattern, longest=True) for pattern in separators or [expression]]

    def find(text: str) -> list[str]:
        pieces = [_encoded(text)]
        if separators:
            for pattern in patterns:
                pieces = [part for piece in pieces for part in _between(pattern, piece)]
        else:
            pieces = [match[0] for match in patterns[0].finditer(pieces[0])]
        tokens = (piece.decode(errors="surrogateescape") for piece in pieces)
        return [token for token in tokens if len(token) >= shortest]

    return find


@in_python("com.microsoft.Tokenizer")
def _tokenizer(node: Node) -> Function:
    find = _token_finder(node)
    marks, padding = node.attributes["mark"], node.attributes["pad_value"]

    def tokenize(x: Array) -> list[Array]:
        rows = [find(text) for text in _texts(x)]
        if marks and any(rows):
            rows = [[_START_MARK, *row, _END_MARK] for row in rows]
        return [_padded(rows, x.shape, padding)]

    return tokenize
