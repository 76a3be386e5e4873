"""Fuzzes the reader of what workers publish, which may raise nothing: anyone can tag a worker.

python -m tests.fuzz.profiles -max_total_time=600
"""

from tests.fuzz.pages import fuzz

SEEDS = (
    b'2026-01-01 agent-torch:1:{"leaves_tasks":true,"pythons":["3.11"],"settings":{"backend":"cu126",'
    b'"cuda_ceiling":"12.4","fail_on":["conflict"],"nearest":true},"worker":{"accelerator":"cuda",'
    b'"arch":"x86_64","devices":["7.5"],"driver":"535.1","format":1,"glibc":"2.35","os":"linux",'
    b'"python":"3.11"}}',
)


def check(data):
    from agent_torch.fleet.profiles import METADATA_PREFIX, id_of, remembered_profiles

    for kind in remembered_profiles({METADATA_PREFIX: data.decode(errors="replace")}):
        assert id_of(kind)
        assert str(kind.worker)


if __name__ == "__main__":
    fuzz(check, SEEDS)
