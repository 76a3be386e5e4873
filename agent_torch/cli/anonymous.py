"""Text that may be published: without credentials, and without names that tell whose machine it is."""

from __future__ import annotations

import contextlib
import getpass
import os
import re
import socket
from typing import Iterable, Iterator

from agent_torch.model.credentials import safe_output, without_user_info
from agent_torch.model.settings import DEFAULT_STORAGE_URL, PYTORCH_HOSTS

_PUBLIC_HOSTS = (*PYTORCH_HOSTS, DEFAULT_STORAGE_URL.partition("://")[2])
_URL = re.compile(r"""\b[a-z][\w+]{0,20}://[^\s"'`<>()]*[^\s"'`<>().,:;]""")
_PATH = re.compile(r"""(?:(?<![\w./\\>-])|(?<=-[IL]))(?:~?/|[A-Za-z]:\\)[\w.@][^\s"'`<>(),:;]*""")
_SYSTEM_FOLDERS = ("/usr/", "/lib/", "/lib64/", "/dev/", "/sys/", "/proc/", "/opt/rocm", "/opt/intel/")
_TELLING_FILE = re.compile(r"[\w.%+-]+\.(?:whl|tar\.gz|py|so(?:\.\d+)*|dll|dylib)|python[\d.]*")
# As urllib3 and the collectives name a peer. Without a port, four numbers are more likely a version.
_PEER = re.compile(r"(?<=host=')[^']+|\b\d{1,3}(?:\.\d{1,3}){3}(?=\]?[:<]\d)")


def anonymous(text: str, known: Iterable[str] = ()) -> str:
    """Of a private URL or path, leave at most the name of a wheel, a library or a script.

    known: more text with URLs, such as settings. Their hosts are hidden where they stand alone, too.
    """
    hosts = {*_private_hosts(text), *(host for other in known for host in _private_hosts(other))}
    text = _URL.sub(_shortened_url, safe_output(text))
    home = os.path.expanduser("~").rstrip("/\\")
    if home:
        # A home may have spaces in it, or lie in a system folder.
        text = re.sub(rf"{re.escape(home)}(?![\w-])", "/home/user", text)
    text = _PEER.sub("<host>", _PATH.sub(_shortened_path, text))
    for name in sorted(filter(None, {*hosts, socket.gethostname().partition(".")[0]}), key=len, reverse=True):
        text = re.sub(rf"{_word(name)}(?:\.[A-Za-z][\w-]*)*", "<host>", text)
    for name in _user_names():
        text = re.sub(_word(name), "<user>", text)
    return text


def _word(name: str) -> str:
    return rf"(?<![A-Za-z0-9<]){re.escape(name)}(?![A-Za-z0-9])"


def _user_names() -> Iterator[str]:
    # A container's user may have no name.
    with contextlib.suppress(KeyError, OSError):
        yield getpass.getuser()
    yield from filter(None, [os.environ.get("SUDO_USER")])


def _host_in(url: str) -> str:
    return re.split(r"[/:?#]", without_user_info(url).partition("://")[2])[0]


def _private_hosts(text: str) -> set[str]:
    return set(map(_host_in, _URL.findall(text))).difference(_PUBLIC_HOSTS)


def _shortened_url(found: re.Match[str]) -> str:
    url = found[0]
    return url if _host_in(url) in _PUBLIC_HOSTS else f"<url>{_file_in(re.split('[?#]', url)[0])}"


def _shortened_path(found: re.Match[str]) -> str:
    path = found[0]
    return path if path.startswith(_SYSTEM_FOLDERS) else f"<path>{_file_in(path)}"


def _file_in(location: str) -> str:
    name = re.split(r"[/\\]", location)[-1]
    return f"/{name}" if _TELLING_FILE.fullmatch(name) else ""
