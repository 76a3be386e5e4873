"""Enough of torch and torch_xla, in plain Python, for the doctor's script. A test installs it as ``torch``.

SMALL_GPUS is the number of devices, and SMALL_FAULT what goes wrong.
"""

import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

GPUS, FAULT = int(os.environ.get("SMALL_GPUS", "0")), os.environ.get("SMALL_FAULT")
if FAULT == "import":
    raise ImportError("libcudnn.so.9: cannot open shared object file")
if FAULT == "hang":
    time.sleep(600)


class Tensor:
    def __init__(self, rows, device="cpu"):
        self.rows, self.device = rows, device

    def to(self, device):
        if device != "cpu" and FAULT == "kernels":
            raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
        if device != "cpu" and FAULT == "crash":
            os.kill(os.getpid(), 9)
        return Tensor(self.rows, device)

    def cpu(self):
        return self

    def reshape(self, *shape):
        return Tensor([value for row in self.rows for value in row]) if shape == (-1,) else self

    def tolist(self):
        return self.rows

    def numpy(self):
        if FAULT == "numpy":
            raise RuntimeError("Numpy is not available")

    def __matmul__(self, other):
        error = float("nan") if FAULT == "wrong" and self.device.endswith(":1") else 0
        columns = list(zip(*other.rows))
        return Tensor([[error + sum(map(float.__mul__, row, it)) for it in columns] for row in self.rows])


def conv2d(image, weight):
    taps = [(i, j, value) for i, row in enumerate(weight.rows) for j, value in enumerate(row)]
    span = range(len(image.rows) - len(weight.rows) + 1)
    return Tensor([[sum(image.rows[y + i][x + j] * w for i, j, w in taps) for x in span] for y in span])


class Distributed:
    """Its processes meet in the folder of the store, as real ones do in its file."""

    def is_available(self):
        return FAULT != "undistributed"

    is_gloo_available = is_nccl_available = is_available

    def init_process_group(self, backend, init_method, rank, world_size):
        if FAULT == "rank" and rank == 1:
            raise RuntimeError("NCCL error: unhandled system error")
        self.folder, self.rank, self.size = Path(init_method[len("file://") :]).parent, rank, world_size

    def all_reduce(self, value):
        (self.folder / f"{self.rank}_{value.rows[0]}").touch()
        while len(os.listdir(self.folder)) < self.size:
            time.sleep(0.01)
        if FAULT != "sum":
            value.rows = [sum(float(name.partition("_")[2]) for name in os.listdir(self.folder))]

    def destroy_process_group(self):
        pass


tensor = Tensor
nn = SimpleNamespace(functional=SimpleNamespace(conv2d=conv2d))
cuda = xpu = SimpleNamespace(init=lambda: None, device_count=lambda: GPUS, set_device=lambda index: None)
backends = SimpleNamespace(mps=SimpleNamespace(is_available=lambda: bool(GPUS)))
sys.modules["torch.distributed"] = Distributed()
sys.modules["torch_xla.core.xla_model"] = SimpleNamespace(
    get_xla_supported_devices=lambda: [f"{os.environ['PJRT_DEVICE']}:{index}" for index in range(GPUS)],
    xla_device=lambda: "xla:0",
    REDUCE_SUM="sum",
    all_reduce=lambda _, value: value if FAULT == "sum" else Tensor([sum(range(GPUS + 1)), GPUS]),
)
sys.modules["torch_xla.distributed.xla_multiprocessing"] = SimpleNamespace(
    spawn=lambda replica: list(map(replica, range(GPUS)))
)
