"""What each key accepts. A reader takes a HOCON value or a variable's text, and raises ValueError."""

from __future__ import annotations

import datetime
import math
import os
import re
import string
from pathlib import Path
from typing import Any, Callable, Mapping
from urllib.parse import urlsplit

from agent_torch.model.findings import Code, enumerated
from agent_torch.model.versions import Backend, backend_named

Reader = Callable[[object], object]

_TRUE = ("true", "yes", "on", "1")
_FALSE = ("false", "no", "off", "0")
_OLDEST_CUDA = (7,)
_MAX_TIMEOUT = 3600
# HOCON's units, and the usual short forms. Their case counts, as `M` may be meant for months.
_SECONDS_IN = {
    **dict.fromkeys(["ms", "milli", "millis", "millisecond", "milliseconds"], 0.001),
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], 3600),
    **dict.fromkeys(["d", "day", "days"], 24 * 3600),
    **dict.fromkeys(["w", "week", "weeks"], 7 * 24 * 3600),
}


def _word(value: object) -> str:
    return str(value).strip().lower()


def _one_of(*words: str) -> Reader:
    def read(value: object) -> str:
        if _word(value) not in words:
            raise ValueError(f"expected {enumerated(words, 'or')}")
        return _word(value)

    return read


def text(value: object) -> str:
    if isinstance(value, Path):
        return str(value)
    if not isinstance(value, str):
        raise ValueError("expected text, in quotes")
    return value.strip()


def boolean(value: object) -> bool:
    word = _word(value)
    if word not in _TRUE + _FALSE:
        raise ValueError("expected true or false")
    return word in _TRUE


def backend(value: object) -> Backend | None:
    name = _word(value)
    if name == "auto":
        return None
    named = backend_named(name)
    if named is None or str(named) != name or _is_too_old(named):
        raise ValueError("expected auto, cpu, xpu, or a name such as cu126 or rocm6.4")
    return named


def _is_too_old(named: Backend) -> bool:
    return named.kind == "cuda" and named.toolkit < _OLDEST_CUDA


def xla(value: object) -> str:
    word = _word(value)
    if word not in ("auto", *_TRUE, *_FALSE):
        raise ValueError("expected auto, on or off")
    return word if word == "auto" else "on" if word in _TRUE else "off"


def on_refusal(value: object) -> str:
    action, _, queue = map(str.strip, str(value).partition(":"))
    if action.lower() == "queue" and queue:
        return f"queue:{queue}"
    if _word(value) not in ("auto", "fail"):
        raise ValueError('expected auto, fail or "queue:NAME"')
    return _word(value)


def as_of(value: object) -> str:
    word = _word(value)
    if word in ("auto", "now"):
        return word
    try:
        return datetime.date.fromisoformat(word).isoformat()
    except ValueError:
        raise ValueError("expected auto, now, or a date such as 2024-12-29") from None


def codes(value: object) -> tuple[Code, ...]:
    words = " ".join(items(value)).lower().replace(",", " ").replace("_", "-").split()
    try:
        return tuple(sorted(set(map(Code, words))))
    except ValueError:
        raise ValueError(f"expected some of {', '.join(Code)}") from None


def seconds(value: object) -> float:
    number = _duration(value, "seconds")
    if not 0 < number <= _MAX_TIMEOUT:
        raise ValueError(f"expected a number of seconds above 0 and up to {_MAX_TIMEOUT}")
    return number


def minutes(value: object) -> float | None:
    if _word(value) == "never":
        return None
    number = _duration(value, "minutes")
    if not 0 <= number < math.inf:
        raise ValueError("expected a number of minutes, a time such as 90s or 1.5h, or never")
    return number


def gigabytes(value: object) -> float:
    number = _number(value)
    if not 0 <= number < math.inf:
        raise ValueError("expected a number of gigabytes, or 0 for none")
    return number


def cuda_version(value: object) -> tuple[int, int]:
    """Read the agent's spellings: ``12.4``, ``12.4.1``, ``124``, and ``0`` for no CUDA."""
    word = str(value).strip()
    if word == "0":
        return (0, 0)
    match = re.fullmatch(r"(\d{1,2})\.(\d{1,2})(?:\.\d+)*|([7-9]|\d\d)(\d)|(\d{1,2})", word, re.ASCII)
    if not match:
        raise ValueError("expected a CUDA version such as 12.4")
    major, minor = [*filter(None, match.groups()), "0"][:2]
    return int(major), int(minor)


def path(value: object) -> str:
    """Make a path absolute, because the agent changes directory while it builds."""
    return os.path.abspath(os.path.expanduser(os.path.expandvars(text(value))))


def worker(value: object) -> str:
    return os.path.expanduser(text(value))


def url(value: object) -> str:
    address = text(value)
    if "://" not in address and os.path.isdir(path(address)):
        return Path(path(address)).as_uri()
    try:
        parts = urlsplit(address)
        has_place = parts.path if parts.scheme == "file" else parts.hostname and parts.port != 0
    except ValueError:
        raise ValueError("expected a valid host and port; percent-encode a password") from None

    if parts.scheme not in ("http", "https", "file") or not has_place:
        raise ValueError("expected a URL that starts with https://, http:// or file://, or a folder")
    if " " in address or not address.isprintable():
        raise ValueError("expected a URL without spaces or control characters")
    return address.rstrip("/")


def optional_urls(value: object) -> tuple[str, ...]:
    return tuple(dict.fromkeys(url(item) for item in items(value)))


def urls(value: object) -> tuple[str, ...]:
    addresses = optional_urls(value)
    if not addresses:
        raise ValueError("expected at least one URL")
    return addresses


def locations(value: object) -> tuple[str, ...]:
    """Read folders and URLs. Pages keep a trailing slash: their relative links depend on it."""
    return tuple(
        url(item) + "/" * item.endswith("/") if "://" in item else path(item) for item in items(value)
    )


def items(value: object) -> list[str]:
    """Read a list, or split text at spaces as pip splits its variables, unless it is one existing path."""
    if isinstance(value, (list, tuple)):
        return [item for item in map(text, value) if item]
    return [text(value)] if os.path.exists(path(value)) else text(value).split()


def _duration(value: Any, unit: str) -> float:
    """Read a time, in the unit that a bare number has. NaN for anything else."""
    # HOCON makes a timedelta of an unquoted `10m`, or a relativedelta where it finds dateutil.
    if hasattr(value, "days"):
        start = datetime.datetime.min
        try:
            return float((start + value - start).total_seconds() / _SECONDS_IN[unit])
        except (OverflowError, ValueError):
            return math.nan
    written = str(value).strip()
    number = written.rstrip(string.ascii_letters)
    return _number(number) * _SECONDS_IN.get(written[len(number) :] or unit, math.nan) / _SECONDS_IN[unit]


def _number(value: object) -> float:
    try:
        return float(str(value))
    except ValueError:
        return math.nan


KEYS: Mapping[str, Reader] = {
    "enabled": boolean,
    "worker": worker,
    "backend": backend,
    "index_url": urls,
    "storage_url": url,
    "find_links": locations,
    "extensions_url": url,
    "extension_indexes": optional_urls,
    "table": path,
    "cache_dir": path,
    "timeout": seconds,
    "wheel_cache_gb": gigabytes,
    "offline": boolean,
    "nearest": boolean,
    "mend": boolean,
    "strict": boolean,
    "fail_on": codes,
    "xla": xla,
    "xla_device": _one_of("auto", "tpu", "cuda", "cpu"),
    "verify": boolean,
    "mode": _one_of("apply", "report"),
    "on_refusal": on_refusal,
    "degrade_after": minutes,
    "as_of": as_of,
    "pod_package": text,
    "python": _one_of("auto", "installed", "agent"),
    "python_url": url,
}
