import subprocess
import sys

PROGRAM = """\
import subprocess, sys
from agent_torch.plugin.log import hiding_credentials
try:
    with hiding_credentials():
        print("ours https://me:hunter2@a.test/x")
        child = "import os; os.write(2, b'child \\\\xff https://a.test/x?token=hunter2')"
        subprocess.run([sys.executable, "-c", child])
        raise KeyError
except KeyError:
    print(" after")
"""


def test_output_of_the_process_and_its_children_loses_its_credentials_and_nothing_else():
    output = subprocess.check_output([sys.executable, "-u", "-c", PROGRAM])
    assert output == b"ours https://****@a.test/x\nchild \xff https://a.test/x?token=**** after\n"
