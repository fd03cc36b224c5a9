"""Points and axes in the coordinates of a small SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 480, 250, 60, 18, 12, 42


@dataclass(frozen=True)
class Series:
    name: str
    points: Sequence[tuple[float, float]]
    colour: str = "main"
    line: bool = True
    dots: bool = True
    marks: Sequence[str] = field(default_factory=list)
    """Short texts, one beside each point."""


def _ticks(values: Sequence[float], most: float) -> list[float]:
    low, high = min(values), max(values)
    pad = 0 if high - low > 1e-9 else abs(high) / 20 or 1
    low, high = low - pad, min(high + pad, max(most, high))
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = next(power * f for f in (1, 2, 5, 10) if (high - low) / (power * f) <= 5)
    return [
        i * step for i in range(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)
    ]


def _tick_name(value: float, *, share: bool) -> str:
    return f"{round(100 * value, 6):g}%" if share else f"{round(value, 9):,.10g}"


def chart(
    title: str, caption: str, axes: tuple[str, str], series: Sequence[Series], shares: str = ""
) -> dict[str, Any]:
    """`shares` names the axes that are in percent: `x`, `y` or `xy`."""
    points = [[p for p in own.points if all(map(math.isfinite, p))] for own in series]
    xs, ys = (
        _ticks([p[axis] for own in points for p in own] or [0], 1 if name in shares else math.inf)
        for axis, name in enumerate("xy")
    )

    def place(x: float, y: float) -> tuple[float, float]:
        across, up = (x - xs[0]) / (xs[-1] - xs[0]), (y - ys[0]) / (ys[-1] - ys[0])
        left, top = LEFT + across * (WIDTH - LEFT - RIGHT), TOP + (1 - up) * (HEIGHT - TOP - BOTTOM)
        return round(left, 1), round(top, 1)

    return {
        "title": title,
        "caption": caption,
        "axes": axes,
        "size": (WIDTH, HEIGHT),
        "box": (LEFT, TOP, WIDTH - RIGHT, HEIGHT - BOTTOM),
        "xs": [(place(x, 0)[0], _tick_name(x, share="x" in shares)) for x in xs],
        "ys": [(place(0, y)[1], _tick_name(y, share="y" in shares)) for y in ys],
        "series": [
            (own, [place(*p) for p in kept])
            for own, kept in zip(series, points, strict=True)
            if kept
        ],
    }
