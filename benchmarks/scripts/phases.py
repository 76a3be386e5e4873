"""agent-torch's command, with the seconds of each phase as its last line: phases.py cold|warm ARGUMENT..."""

import gc
import sys
import time

IMPORTS = {
    "libraries": ("argparse", "json", "pathlib", "attrs", "packaging.specifiers", "packaging.utils"),
    "modules": ("agent_torch.cli.main", "agent_torch.cli.resolve", "agent_torch.worker.description"),
    "requests": ("requests",) if sys.argv.pop(1) == "cold" else (),
}

# As the command does, which here would be after the imports.
gc.set_threshold(100_000)
seconds = {}
for phase, modules in IMPORTS.items():
    started = time.perf_counter()
    for module in modules:
        __import__(module)
    seconds[phase] = time.perf_counter() - started
started = time.perf_counter()
status = sys.modules["agent_torch.cli.main"].main()
seconds["work"] = time.perf_counter() - started
print(sys.modules["json"].dumps(seconds))
sys.exit(status)
