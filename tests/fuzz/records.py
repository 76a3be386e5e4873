"""Fuzzes the readers of lock files, projects and conda's files.

python -m tests.fuzz.records [uv | pylock | "poetry 2.1" | ...] -max_total_time=600
"""

import sys

import atheris

with atheris.instrument_imports(include=["agent_torch.record"]):
    from agent_torch.record import conda_env, formats, poetry_lock, pylock, pyproject, uv_lock  # noqa: F401

from agent_torch import InputError
from tests.record.samples import EVERY_FORMAT
from tests.requirements.helpers import worker

FORMATS = [name for name in sys.argv if name in EVERY_FORMAT] or list(EVERY_FORMAT)
SAMPLES = [next(iter(EVERY_FORMAT[name].values())) for name in FORMATS]
WORKER = worker("h100")


def read(data):
    """Random bytes are rarely TOML, so they are spliced into a sound file."""
    source = atheris.FuzzedDataProvider(data)
    text = source.PickValueInList(SAMPLES)
    while source.remaining_bytes():
        start = source.ConsumeIntInRange(0, len(text))
        end = start + source.ConsumeIntInRange(0, 30)
        text = text[:start] + source.ConsumeUnicodeNoSurrogates(source.ConsumeIntInRange(0, 20)) + text[end:]
    try:
        lines = formats.read_record(text).for_worker(WORKER).flattened()
    except InputError:
        return
    assert all(len(line.code.splitlines()) == 1 for line in lines)


if __name__ == "__main__":
    atheris.Setup([*(each for each in sys.argv if each not in FORMATS), "-timeout=60"], read)
    atheris.Fuzz()
