"""Makes torch work, and prints what happened. It runs in the target, which may be as old as 3.6.

exercise_torch.py compute KIND
exercise_torch.py all-reduce KIND BACKEND RANK SIZE URL
exercise_torch.py all-reduce-xla
"""

import json
import os
import sys
from importlib import import_module
from typing import Any

_SIDE, _KERNEL = 16, 3


def send(**answer: object) -> None:
    # One write, so that the lines of several replicas do not mix.
    os.write(1, ("\nagent-torch-answer:" + json.dumps(answer) + "\n").encode())


def matrix(side: int, seed: int) -> "list[list[float]]":
    """Small whole numbers, which bfloat16 and TF32 multiply exactly."""
    return [
        [float((seed + 3 * row + row * column + column**2) % 5 - 2) for column in range(side)]
        for row in range(side)
    ]


def expected_results() -> "list[float]":
    left, right, kernel = matrix(_SIDE, 0), matrix(_SIDE, 1), matrix(_KERNEL, 2)
    side, taps, positions = range(_SIDE), range(_KERNEL), range(_SIDE - _KERNEL + 1)
    product = [sum(left[row][k] * right[k][column] for k in side) for row in side for column in side]
    convolution = [
        sum(left[row + i][column + j] * kernel[i][j] for i in taps for j in taps)
        for row in positions
        for column in positions
    ]
    return product + convolution


def results_on(torch: Any, device: str) -> "list[float]":
    """A matrix product and a convolution, which on a GPU exercise its BLAS and its DNN library."""
    left, right, kernel = (
        torch.tensor(values).to(device) for values in (matrix(_SIDE, 0), matrix(_SIDE, 1), matrix(_KERNEL, 2))
    )
    image, weight = left.reshape(1, 1, _SIDE, _SIDE), kernel.reshape(1, 1, _KERNEL, _KERNEL)
    results = (left @ right, torch.nn.functional.conv2d(image, weight))
    return [value for result in results for value in result.cpu().reshape(-1).tolist()]


def devices_of(torch: Any, kind: str) -> "list[str]":
    if kind == "cpu":
        return ["cpu"]
    if kind == "mps":
        return ["mps"] if hasattr(torch.backends, "mps") and torch.backends.mps.is_available() else []
    if kind == "xla":
        return list(import_module("torch_xla.core.xla_model").get_xla_supported_devices() or [])
    module = getattr(torch, kind)
    if kind == "cuda":
        module.init()  # It raises with the reason, where the count would only be 0.
    return [f"{kind}:{index}" for index in range(module.device_count())]


def compute(kind: str) -> None:
    torch = import_module("torch")
    send(imported=True)
    devices, expected = devices_of(torch, kind), expected_results()
    send(devices=devices)
    for device in devices:
        send(device=device)
        results = results_on(torch, device)
        # Written so that NaN counts as wrong.
        if len(results) != len(expected) or not all(abs(a - b) < 0.01 for a, b in zip(results, expected)):
            send(wrong=True)
            return
    send(finished=True)
    if kind == "cpu":
        try:
            torch.tensor([1.0]).numpy()
        except (ImportError, RuntimeError) as error:
            send(numpy_error=str(error))


def all_reduce(kind: str, backend: str, rank: str, size: str, url: str) -> None:
    torch, distributed = import_module("torch"), import_module("torch.distributed")
    is_built = getattr(distributed, f"is_{backend}_available", None)
    if not distributed.is_available() or not (is_built and is_built()):
        send(unavailable=True)
        return
    device = "cpu"
    if kind != "cpu":
        device = f"{kind}:{rank}"
        getattr(torch, kind).set_device(int(rank))
    distributed.init_process_group(backend, init_method=url, rank=int(rank), world_size=int(size))
    value = torch.tensor([int(rank) + 1.0]).to(device)
    distributed.all_reduce(value)
    send(**{"sum " + rank: value.cpu().tolist()[0]})
    distributed.destroy_process_group()


def xla_replica(index: int) -> None:
    model = import_module("torch_xla.core.xla_model")
    value = import_module("torch").tensor([index + 1.0, 1.0]).to(model.xla_device())
    total, replicas = model.all_reduce(model.REDUCE_SUM, value).cpu().tolist()
    # A TPU slice has replicas on other hosts too.
    send(**{f"sum {index}": total, "replicas": int(replicas)})


def all_reduce_xla() -> None:
    import_module("torch")
    import_module("torch_xla.distributed.xla_multiprocessing").spawn(xla_replica)


if __name__ == "__main__":
    actions: "dict[str, Any]" = {
        "compute": compute,
        "all-reduce": all_reduce,
        "all-reduce-xla": all_reduce_xla,
    }
    try:
        actions[sys.argv[1]](*sys.argv[2:])
    except Exception as error:
        send(error=f"{type(error).__name__}: {error}")
        raise
