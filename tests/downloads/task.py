"""A task that wants wheels from the cache: ``python -m tests.downloads.task CACHE URL#sha256=HEX...``.

It says "ready", waits for a line on stdin, prints each wheel's path, and lives until stdin closes.
"""

import sys

from agent_torch.downloads.store import Store
from agent_torch.model.settings import Settings
from agent_torch.model.wheel import wheel_at

if __name__ == "__main__":
    cache, *urls = sys.argv[1:]
    wheels = [wheel_at(url.partition("#")[0], sha256=url.partition("#sha256=")[2] or None) for url in urls]
    settings = Settings(index_url=(wheels[0].url.partition("/whl")[0],), cache_dir=cache, wheel_cache_gb=10)
    print("ready", flush=True)
    sys.stdin.readline()
    for stored in Store(settings, lambda line: print(line, file=sys.stderr)).fetch(wheels).values():
        print(stored.path, flush=True)
    sys.stdin.read()
