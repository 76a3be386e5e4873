"""Cold and warm times as dots on a logarithmic axis. The colours suit a light page and a dark one."""

import math
from html import escape

WIDTH, LEFT, RIGHT, TOP, ROW = 780, 290, 700, 78, 34
TEXT, OURS, THEIRS = "#767d87", "#2f7fe0", "#767d87"


def chart(title, rows):
    """``rows`` maps names to cold and warm seconds. The first is ours."""
    times = [seconds for pair in rows.values() for seconds in pair]
    low, high = math.floor(math.log10(min(times))), max(1, math.log10(max(times)))
    bottom = TOP + ROW * len(rows) - ROW // 2

    def x(seconds):
        return round(LEFT + (math.log10(seconds) - low) / (high - low) * (RIGHT - LEFT), 1)

    parts = [
        _text(12, 24, title, extra='font-size="15" font-weight="600"'),
        _dot(LEFT, 44, THEIRS, filled=False) + _text(LEFT + 11, 48, "warm cache"),
        _dot(LEFT + 115, 44, THEIRS, filled=True) + _text(LEFT + 126, 48, "cold cache"),
    ]
    for tick in (10.0**power for power in range(low, math.floor(high) + 1)):
        parts.append(f'<path d="M{x(tick)} {TOP - ROW // 2}V{bottom}" stroke="{TEXT}" opacity=".25"/>')
        label = f"{tick:g} s" if tick >= 1 else f"{tick * 1000:g} ms"
        parts.append(_text(x(tick), bottom + 17, label, "middle"))
    parts.append(_text((LEFT + RIGHT) / 2, bottom + 36, "median wall time, logarithmic", "middle"))
    for number, (name, (cold, warm)) in enumerate(rows.items()):
        y, colour = TOP + ROW * number, THEIRS if number else OURS
        style = f'fill="{colour}"' + ' font-weight="600"' * (number == 0)
        least, most = sorted((cold, warm))
        start, end = x(least) + 5, max(x(most) - 5, x(least) + 5)
        parts += [
            _text(12, y + 4, name, extra=style),
            f'<path d="M{start:g} {y}H{end:g}" stroke="{colour}" stroke-width="2"/>',
            _dot(x(warm), y, colour, filled=False) + _dot(x(cold), y, colour, filled=True),
            _text(x(least) - 11, y + 4, _duration(least), "end", style),
            _text(x(most) + 11, y + 4, _duration(most), extra=style),
        ]
    size = f'width="{WIDTH}" height="{bottom + 48}" viewBox="0 0 {WIDTH} {bottom + 48}"'
    font = f'font-family="Helvetica, Arial, sans-serif" font-size="13" fill="{TEXT}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font} role="img"><title>{escape(title)}</title>'
    return "\n".join([head, *parts, "</svg>", ""])


def _duration(seconds):
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1000:.0f} ms"


def _text(x, y, words, anchor="start", extra=""):
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" {extra}>{escape(words)}</text>'


def _dot(x, y, colour, *, filled):
    fill = colour if filled else "none"
    return f'<circle cx="{x}" cy="{y}" r="5" fill="{fill}" stroke="{colour}" stroke-width="2"/>'
