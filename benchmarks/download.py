"""Peak memory of a 2 GB download into the wheel cache that is interrupted three times. Linux only.

    python benchmarks/download.py

Exits with 1 if a downloading process reaches 100 MB.
"""

import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.downloads.large import interrupted_download

MEGABYTES = 2000
LIMIT_MB = 100


def main():
    with tempfile.TemporaryDirectory() as cache:
        started = time.monotonic()
        served, path, peaks = interrupted_download(cache, blocks=MEGABYTES)
        seconds = time.monotonic() - started
        print(f"file: {path.stat().st_size / 1e6:.0f} MB, verified")
    print("requests began at:", ", ".join(f"{start / 1e6:.0f} MB" for start in served.starts))
    print(f"time: {seconds:.1f} s, with the server on this machine and its own hashing of the file")
    print(f"peak resident memory: {max(peaks) / 1e6:.0f} MB (limit {LIMIT_MB} MB)")
    return int(max(peaks) >= LIMIT_MB * 1e6)


if __name__ == "__main__":
    sys.exit(main())
