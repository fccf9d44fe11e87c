"""A bar chart, as SVG, of epkit's speed beside the faster peer on each model."""

from __future__ import annotations

from html import escape

from benchmarks.report import Section

_WIDTH, _LABELS, _VALUES, _ROW, _MARGIN = 720, 270, 60, 24, 34


def as_svg(section: Section) -> str:
    speeds = [(row.model.title, speed) for row in section.rows if (speed := row.speed())]
    scale = (_WIDTH - _LABELS - _VALUES) / max([1.0, *(speed for _, speed in speeds)])
    bottom = _MARGIN + _ROW * len(speeds)
    setup = f"{section.setup.threads} threads, batch {section.setup.batch}"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{bottom + _MARGIN}" '
        'font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        _text(_LABELS, 20, f"epkit's speed as a multiple of the faster peer's ({setup})"),
    ]
    for index, (title, speed) in enumerate(speeds):
        top, length = _MARGIN + _ROW * index, round(speed * scale)
        parts += [
            _text(_LABELS - 8, top + 14, title, anchor="end"),
            f'<rect x="{_LABELS}" y="{top}" width="{length}" height="18" fill="#4a7fb5"/>',
            _text(_LABELS + max(length, round(scale)) + 6, top + 14, f"{speed:.2f}x"),
        ]
    level = _LABELS + round(scale)
    parts += [
        f'<path d="M{level} {_MARGIN - 4}V{bottom}" stroke="black" stroke-dasharray="3 3"/>',
        _text(level, bottom + 16, "the peer", anchor="middle"),
        "</svg>",
    ]
    return "\n".join(parts) + "\n"


def _text(x: int, y: int, text: str, anchor: str = "start") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(text)}</text>'
