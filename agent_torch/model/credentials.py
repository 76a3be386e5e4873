"""Keeping credentials out of everything that is shown or stored."""

from __future__ import annotations

import re

# `git@` is the account that every user of a git server shares.
_USER_INFO = re.compile(r"(?<=://)(?!git@[^/\s@]*(?:[/\s]|$))[^/\s]+@")
_LEADING_USER_INFO = re.compile(r"^([\w+.-]+://)([^/]*)@")
_SECRET_PARAMETER = re.compile(
    r"([?&][\w.-]{0,40}(?:token|key|secret|password|signature|credential|sig|auth)=)[^&#\s'\"]+",
    re.IGNORECASE,
)


def hide_credentials(text: str) -> str:
    """Any text, with the secrets of each URL in it starred out."""
    return _SECRET_PARAMETER.sub(r"\1****", _USER_INFO.sub("****@", text))


def without_user_info(url: str) -> str:
    return _LEADING_USER_INFO.sub(r"\1", url)


def user_info_in(url: str) -> str:
    """``user:password`` as the URL spells it, or nothing."""
    found = _LEADING_USER_INFO.match(url)
    return found[2] if found else ""
