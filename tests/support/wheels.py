"""Tiny wheels that real installers accept."""

import base64
import hashlib
import io
import re
import zipfile

from packaging.utils import parse_wheel_filename


def wheel_metadata(filename, requires=()):
    name, version = filename.split("-")[:2]
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    extras = dict.fromkeys(re.findall(r"""extra == ['"]([\w.-]+)""", " ".join(requires)))
    lines += [f"Provides-Extra: {extra}" for extra in extras]
    return "\n".join([*lines, *(f"Requires-Dist: {line}" for line in requires), ""])


def build_wheel(filename, requires=(), files=None):
    """A wheel's bytes, the same each time. Its package has ``__version__``, unless ``files`` replaces it."""
    name, version = filename.split("-")[:2]
    info = f"{name}-{version}.dist-info"
    tags = "".join(f"Tag: {tag}\n" for tag in sorted(map(str, parse_wheel_filename(filename)[3])))
    contents = {
        f"{name}/__init__.py": f"__version__ = {version!r}\n",
        f"{info}/METADATA": wheel_metadata(filename, requires),
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nGenerator: tests\nRoot-Is-Purelib: false\n{tags}",
        **(files or {}),
    }
    contents = {path: data.encode() if isinstance(data, str) else data for path, data in contents.items()}
    record = "".join(record_row(path, data) for path, data in contents.items())
    contents[f"{info}/RECORD"] = f"{record}{info}/RECORD,,\n".encode()
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as wheel:
        for path, data in contents.items():
            wheel.writestr(zipfile.ZipInfo(path), data)
    return archive.getvalue()


def record_row(path, data):
    digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
    return f"{path},sha256={digest},{len(data)}\n"
