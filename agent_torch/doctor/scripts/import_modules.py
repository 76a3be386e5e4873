"""Imports modules in turn, until one fails. It runs in the target, which may be as old as 3.6.

import_modules.py FOLDER SECONDS MODULE...

It works in FOLDER, and ends with Python's own report of a time-out if one import takes more than SECONDS.
"""

import faulthandler
import json
import os
import sys
import traceback
from importlib import import_module

# An import may redirect the standard output.
_ANSWERS = os.dup(1)


def send(**answer: object) -> None:
    os.write(_ANSWERS, ("\nagent-torch-answer:" + json.dumps(answer) + "\n").encode())


def report(error: BaseException) -> None:
    """Send the first cause, as lazy packages wrap it in an error of their own."""
    files = []
    chain = [error]
    while error.__cause__ and error.__cause__ not in chain:
        error = error.__cause__
        chain.append(error)
    for link in chain:
        files += [frame.filename for frame in traceback.extract_tb(link.__traceback__)]
    missing = error.name if isinstance(error, ModuleNotFoundError) else None
    send(error=f"{type(error).__name__}: {error}", files=files, missing=missing)


def main(folder: str, seconds: str, *modules: str) -> None:
    os.chdir(folder)
    # Some packages read the arguments, and this script's neighbours must hide no module.
    del sys.argv[1:]
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(os.path.realpath(__file__))]
    for position, module in enumerate(modules):
        faulthandler.dump_traceback_later(float(seconds), exit=True)
        try:
            import_module(module)
        except BaseException as error:  # noqa: BLE001 (some packages call sys.exit)
            report(error)
            return
        send(imported=position + 1)


if __name__ == "__main__":
    main(*sys.argv[1:])
    # A package's threads and exit handlers must not keep us waiting.
    os._exit(0)
