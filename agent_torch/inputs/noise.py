"""What gets saved or pasted along with a list of packages: warnings, notices, prompts and code fences."""

from __future__ import annotations

import re

from agent_torch.facts.stack import in_stack

_MESSAGES = (
    r"(?:WARNING|DEPRECATION|warning|Note|hint): |\[notice\] |warning +libmamba ",
    r"You (?:are using pip version|should consider upgrading) ",
    r"Using (?:C?Python|PyPy) \d|Resolved \d+ packages? in ",
    r"List of packages in environment: ",
)
# As in `(venv) me@host:~/repo$`, `[me@host repo]#`, `me@host repo %`, `PS C:\repo>` and `In [1]:`.
_PLACE = r"[\w.-]+@[\w.-]+[: ][^$#%\n]{0,200}|\[[^\]\n]{1,200}\]|(?:PS )?(?:[A-Z]:\\|[~/])[^$#%>\n]{0,200}"
_PROMPT = rf"(?:\([^)\n]{{1,200}}\) ?){{0,2}}(?:(?:{_PLACE}|(?:ba|z)?sh-[\d.]+)? ?[$#%>\u276f]|In \[\d+\]:) ?"
# No command that installs is among them, as its packages would be lost.
_LISTING = (
    r"[!%]?(?:\S{1,200} (?:-m )?)?\S{0,200}?\b(?:pip[\d.]*|conda|mamba|micromamba)(?:\.exe)? "
    r"(?:freeze|list|export|env export)\b"
)
_AFTER_A_PROMPT = r"(?:cat|type|cd|source|conda activate) |$"
_NOISE = re.compile(
    "|".join([*_MESSAGES, rf"(?:{_PROMPT})?{_LISTING}", rf"{_PROMPT}(?:{_AFTER_A_PROMPT})", r"```\w*$"])
)
# An interrupted pip leaves a folder such as `~umpy`, which is then listed as `~umpy` or `-umpy`.
_LEFTOVER = re.compile(r"(?:~|-(?!-))([\w.~-]*)(?:==| +)\d[\w.+!]*")
# Python's own warnings end with the line that has raised them. Those of conda take several.
_WARNING_START = re.compile(r"\S.{0,300}\.py:\d+: \w*Warning: ")
_WARNING_END = re.compile(r" +(?:warnings\.)?warn\(")


def is_noise(code: str) -> bool:
    """Whether a line, without its comment, is something that tools and terminals print around a list."""
    code = code.replace("\xa0", " ")
    if leftover := _LEFTOVER.fullmatch(code):
        return not in_stack(leftover[1].lower())
    return bool(_NOISE.match(code) or _WARNING_START.match(code) or _WARNING_END.match(f" {code}"))


def without_noise(text: str) -> str:
    """Blank the lines that are noise, so that the others keep their numbers."""
    lines, start = text.split("\n"), None
    for number, line in enumerate(lines):
        if _WARNING_START.match(line):
            start = number
        elif start is not None and _WARNING_END.match(line):
            lines[start:number] = [""] * (number - start)
            start = None
        if not line.lstrip().startswith(("#", "- ")) and is_noise(line.strip()):
            lines[number] = ""
    return "\n".join(lines)
