"""Real virtual environments whose packages are written by the test."""

import sys
import venv


class VirtualEnvironment:
    def __init__(self, prefix, **options):
        venv.create(prefix, symlinks=True, **options)
        self.python = str(prefix / "bin" / "python")
        self.site = prefix / "lib" / "python{}.{}".format(*sys.version_info) / "site-packages"

    def write(self, path, content=""):
        file = self.site / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return file

    def add(self, name, version, *requires):
        headers = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {line}" for line in requires)]
        info = f"{name.replace('-', '_')}-{version}.dist-info"
        return self.write(f"{info}/METADATA", "\n".join([*headers, "", "Version: 0 is only prose"])).parent
