"""Keeping credentials, and control characters, out of everything that is shown or stored.

A secret is known by its place in a URL, not by its name: all user info, and every value of a query.
"""

from __future__ import annotations

import re
from typing import Sequence

_URL = re.compile(r"\w[\w+.-]{0,20}://\S+")
_AFTER_SCHEME = re.compile(r"((?:\+\w{1,9})?://)((?:(?!(?:\+\w{1,9})?://)\S)*)")
# A URL that was given in place of a file has lost a slash.
_LOGIN_IN_PATH = re.compile(r"(?<=http:/)[^\s/]+@|(?<=https:/)[^\s/]+@")
_QUERY = re.compile(r"(/[^\s/?]*\?)([^\s#\"<>]+)")
_SERVER = r"(?:[\w.-]+|\[[\w:.%]+\])(?::\d{1,5})?"
_SOUND_SERVER = re.compile(rf"{_SERVER}|\$\{{\w+\}}(?::\d{{1,5}})?|")
# What follows an `@` in a path may also be a version, or in a repository's URL a branch.
_SHORT_NAME = re.compile(r"[a-z][\w-]*(?:/|$)", re.IGNORECASE)
_DOMAIN = re.compile(
    r"(?:(?:[\w-]+\.)+[a-z][\w-]*|(?:\d+\.){3}\d+|[\w-]+(?=:\d))(?::\d+)?(?:/|$)", re.IGNORECASE
)
_SWITCH = re.compile(r"true|false|[01]?|\$\{\w+\}", re.IGNORECASE)
_VARIABLE_LOGIN = re.compile(r"(?:[^:@]*:)?\$\{\w+\}")
_STYLE = re.compile(r"\x1b\[[0-9;?]*[mKhl]")
# All of C0 and C1 but tab and line feed, and the marks that reorder text.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Text for a terminal or a log: its control characters are spelled out."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def safe_output(text: str) -> str:
    """Another program's output, without secrets or colours. A progress bar's states become lines."""
    return printable(hide_credentials(re.sub(r"\r\n?", "\n", _STYLE.sub("", text))))


def hide_credentials(text: str) -> str:
    """Any text, with the secrets of each URL in it starred out."""
    text = _LOGIN_IN_PATH.sub("****@", _AFTER_SCHEME.sub(_starred_login, text))
    return _QUERY.sub(_starred_query, text)


def excerpt(text: str, length: int = 200) -> str:
    """The start of a text, for a message. Secrets go first: a cut before its ``@`` would disguise a login."""
    return hide_credentials(text)[:length]


def without_secrets(url: str) -> str:
    """A URL that may be stored. Variables stay, and so do switches such as ``?raw=true``."""
    login = user_info_in(url)
    is_account = login == "git" or (":" not in login and url.partition("://")[0].endswith("ssh"))
    if not (is_account or _VARIABLE_LOGIN.fullmatch(login)):
        url = without_user_info(url)
    address, mark, fragment = url.partition("#")
    address, _, query = address.partition("?")
    kept = [part for part in query.split("&") if "=" in part and _SWITCH.fullmatch(part.partition("=")[2])]
    return address + "?" * bool(kept) + "&".join(kept) + mark + fragment


def has_secrets(text: str) -> bool:
    """Whether a URL in the text has a secret that is spelled out, and not left to a variable."""
    return any(without_secrets(url) != url for url in _URL.findall(text))


def is_signed(url: str) -> bool:
    """Whether its query holds a secret, which uv would keep in its cache, unlike a login."""
    return has_secrets(without_user_info(url))


def without_added_secrets(text: str, original: str) -> str:
    """A rewritten text, whose URLs keep only the secrets that the original has too, in full or starred."""
    known = set(map(_login_and_query, _URL.findall(f"{original} {hide_credentials(original)}")))
    return _URL.sub(
        lambda url: url[0] if _login_and_query(url[0]) in known else without_secrets(url[0]), text
    )


def _login_and_query(url: str) -> tuple[str, str]:
    return user_info_in(url), without_user_info(url).partition("#")[0].partition("?")[2]


def without_user_info(url: str) -> str:
    login = user_info_in(url)
    return url.replace(f"://{login}@", "://", 1) if login else url


def user_info_in(url: str) -> str:
    """``user:password`` as the URL spells it, or nothing."""
    scheme, _, rest = url.partition("://")
    return _login(rest) if re.fullmatch(r"[\w+.-]+", scheme) else ""


def _login(rest: str, looks_like_server: Sequence[re.Pattern[str]] = ()) -> str:
    """The user info at the start of what follows ``://``. People paste passwords with a raw ``/``.

    ``bob:123/secret@host`` is also a sound address with a port, so it counts only if what follows the ``@``
    matches one of ``looks_like_server``.
    """
    authority = rest.partition("/")[0]
    login, _, server = authority.rpartition("@")
    later = rest.find("@", len(authority))
    if not authority or later < 0:
        return login
    later += len(rest[later:].partition("/")[0].rpartition("@")[0])
    if not _SOUND_SERVER.fullmatch(re.split(r"[?#]", server)[0]):
        return rest[:later]
    if "?" in rest[:later]:
        return login
    may_be_a_password = ":" in server and not login
    is_doubtful = "." not in server or may_be_a_password
    is_server = any(pattern.match(rest, later + 1) for pattern in looks_like_server)
    return rest[:later] if is_doubtful and is_server else login


def _starred_login(found: re.Match[str]) -> str:
    """In doubt it hides too much, which costs nothing where a URL is only shown."""
    login = _login(found[2], [_DOMAIN, _SHORT_NAME] if found[1] == "://" else [_DOMAIN])
    # `git@` is the account that every user of a git server shares.
    return found[0] if login in ("", "git") else f"{found[1]}****{found[2][len(login) :]}"


def _starred_query(found: re.Match[str]) -> str:
    # What ends the sentence or the bracket around a URL is no part of it.
    query = found[2].rstrip(".,:;)]}'")
    parts = [
        f"{part.partition('=')[0]}=****" if "=" in part.rstrip("=") else "****" for part in query.split("&")
    ]
    return found[1] + "&".join(parts) + found[2][len(query) :] if query else found[0]
