"""Prints the seconds that agent_torch.pth costs a process. Run it with -S: pth.py SITE_PACKAGES"""

import site
import sys
import time

folder = sys.argv[1]
sys.path.append(folder)
# Every process does this, which lists the folder whether or not we are in it.
site.execusercustomize()
started = time.perf_counter()
# Python reads a virtual environment's .pth files twice.
for _ in range(2):
    site.addpackage(folder, "agent_torch.pth", set())
seconds = time.perf_counter() - started
assert sys.modules["_agent_torch_hook"].is_armed()
print(seconds)
