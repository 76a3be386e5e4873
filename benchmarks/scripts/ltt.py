"""light-the-torch, which has no option for its index: ltt.py INDEX_URL ARGUMENT..."""

import sys

from light_the_torch import _patch
from light_the_torch._cli import main

index_url = sys.argv.pop(1)
_patch.get_index_urls = lambda backends, channel: [f"{index_url}/{backend}" for backend in sorted(backends)]
sys.exit(main())
