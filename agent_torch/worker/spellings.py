"""How people and programs spell the values of a worker's fields, and the usual form of each."""

from __future__ import annotations

import re
from typing import Mapping

import attrs

from agent_torch.model.findings import enumerated


@attrs.frozen
class Spelling:
    """The values of one field.

    expected: for error messages.
    forms: each pattern, with the template of its usual form. They are tried in order.
    words: the usual forms, where there are few enough to suggest one.
    survives_as_number: whether the value is intact after JSON or HOCON has read it as a float.
    """

    expected: str
    forms: Mapping[str, str]
    words: tuple[str, ...] = ()
    survives_as_number: bool = False

    def usual(self, value: object) -> str | None:
        """Give the usual form of a value; None if it is none of this field's."""
        if not isinstance(value, (str, int, float)):
            return None
        squeezed = "".join(str(value).lower().split())
        for pattern, template in self.forms.items():
            if match := re.fullmatch(pattern, squeezed, re.ASCII):
                return match.expand(template)
        return None


def _one_of(**patterns: str) -> Spelling:
    forms = {pattern: word for word, pattern in patterns.items()}
    return Spelling(enumerated(patterns, "or"), forms, words=tuple(patterns), survives_as_number=True)


SYSTEM = _one_of(linux="linux2?", windows="win(dows|32|64)?", macos="mac(os)?x?|osx|darwin")
ARCH = _one_of(x86_64="x86[-_]?64|amd64|x64", aarch64="aarch64|arm64")
# The one macOS wheel serves Apple's GPU too.
ACCELERATOR = _one_of(cpu="cpu|none|mps", cuda="cuda|nvidia", rocm="rocm|hip", xpu="xpu", tpu="tpu")
FLAG = _one_of(true="true", false="false")

PYTHON = Spelling(
    'a version such as "3.11", "3.11.7" or "3.13t"',
    {
        r"(?:c?python)?([23]\.\d{1,2}(?:\.\d{1,2})?)(?:(?:a|b|rc)\d)?(t?)": r"\1\2",
        r"(?:cp|py)([23])(\d{1,2})(t?)": r"\1.\2\3",
    },
)
GLIBC = Spelling('a version such as "2.35", or null for musl', {r"(?:glibc)?(2\.\d{1,3})(\.\d+)?": r"\1"})
MACOS = Spelling(
    'a version such as "14.5"', {r"([1-9]\d\.\d{1,2})(\.\d{1,2})?": r"\1", r"([1-9]\d)": r"\1.0"}
)
DRIVER = Spelling(
    'the version of the NVIDIA driver (not of CUDA), such as "550.90.07"',
    {r"r?([1-9]\d{2,3}(?:\.\d{1,3}){0,2})": r"\1"},
)
DRIVER_CUDA = Spelling('a CUDA version such as "12.4"', {r"([1-9]\d?\.\d)": r"\1"}, survives_as_number=True)

DEVICES = {
    "cuda": Spelling(
        'a compute capability such as "8.6"',
        {
            r"(?:sm[-_]?|compute[-_]?)?([1-9]\d?)\.(\d)[af]?": r"\1.\2",
            r"(?:sm[-_]?|compute[-_]?)([1-9]\d?)(\d)[af]?": r"\1.\2",
            # A bare 12 could be 12.0, and a bare 86 could not be 86.0.
            r"([2-9]|1\d)(\d)": r"\1.\2",
        },
        survives_as_number=True,
    ),
    "rocm": Spelling('a gfx target such as "gfx942"', {r"(gfx\d{1,2}[\da-f]{2})(:[a-z:+-]+)?": r"\1"}),
    "xpu": Spelling('an Intel family such as "pvc" or "bmg"', {r"([a-z][a-z\d-]{1,15})": r"\1"}),
    "tpu": Spelling(
        'a TPU generation such as "v4" or "v5e"',
        {
            r"(?:tpu[-_]?)?v5lite(pod)?(-\d+)?": "v5e",
            r"(?:tpu[-_]?)?v?(\d{1,2}x)(-\d+)?": r"\1",
            r"(?:tpu[-_]?)?v?(\d{1,2}[a-z]?)(-\d+)?": r"v\1",
        },
    ),
}
