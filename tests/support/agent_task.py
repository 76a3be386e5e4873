"""Tasks for real daemons to run, which report what they saw."""

import json
import subprocess
import uuid

# Runs before each task's own program, on Python 3.6 too.
_REPORT = """\
import glob, json, os, re, sys
found = [path for folder in sys.path[::-1] for path in glob.glob(os.path.join(folder, "*.*-info"))]
stems = [os.path.basename(path).rpartition(".")[0].split("-") for path in found]
names = {{re.sub("[_.]+", "-", stem[0]).lower(): stem[1] for stem in stems if stem[1:]}}
with open({path!r}, "w") as report:
    json.dump({{"installed": names, "environ": dict(os.environ), "python": sys.executable}}, report)
"""


class Task:
    """An experiment on the server. ``installed``, ``environ`` and ``python`` are what its process saw."""

    def __init__(self, server, requirements, program, binary, environ, repository, fields):
        self._server = server
        working_dir = fields.pop("working_dir", ".")
        folder = server.folder / uuid.uuid4().hex
        self._report = folder.with_suffix(".json")
        script = {
            "binary": binary,
            "repository": "",
            "entry_point": "main.py",
            "working_dir": working_dir,
            "diff": _REPORT.format(path=str(self._report)) + program,
            "requirements": requirements,
        }
        if repository is not None:
            files = {**repository, f"{working_dir}/main.py": script["diff"]}
            script.update(repository=_commit(folder, files), branch="main", diff="")
        parameters = {
            name: {"section": "Environment", "name": name, "value": value} for name, value in environ.items()
        }
        fields = {"name": "test", "type": "training", "script": script, **fields}
        if parameters:
            fields["hyperparams"] = {"Environment": parameters}
        self.id = server.call("tasks.create", **fields)["id"]

    def field(self, name):
        """What the server holds now."""
        (task,) = self._server.call("tasks.get_all", id=[self.id], only_fields=[name])["tasks"]
        return task.get(name)

    @property
    def status(self):
        return self.field("status")

    @property
    def status_message(self):
        return self.field("status_message")

    @property
    def runtime(self):
        return self.field("runtime")

    @property
    def requirements(self):
        return self.field("script")["requirements"]

    @property
    def taken_at(self):
        """When it last left a queue."""
        return self._server.taken_at[self.id]

    @property
    def log(self):
        return "\n".join(self._server.consoles[self.id])

    @property
    def record(self):
        """The pip lines that the task holds now, after any write-back."""
        lines = self.requirements["pip"]
        return lines.splitlines() if isinstance(lines, str) else list(lines)

    @property
    def installed(self):
        """Versions by normalised name."""
        return self._seen("installed")

    @property
    def environ(self):
        return self._seen("environ")

    @property
    def python(self):
        return self._seen("python")

    def _seen(self, key):
        assert self._report.exists(), f"the task did not start:\n{self.log}"
        return json.loads(self._report.read_text())[key]


def _commit(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    git = ["git", "-C", str(folder), "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["checkout", "-b", "main"], ["add", "."], ["commit", "-m", "Add the task"]):
        subprocess.run([*git, *command], check=True, capture_output=True)
    return folder.as_uri()
