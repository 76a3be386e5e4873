"""A program written against 1.0's reference and settings pages. It passes on 1.0, and is never adapted.

It uses the standard library, the public names and the command. Run it in an empty folder; it serves its own
index and ClearML API on loopback.
"""

import hashlib
import io
import json
import os
import runpy
import sys
import threading
import venv
import zipfile
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest.mock import patch

import agent_torch

PLAN = "worker backend xla_device packages changes rejected warnings notes requirements"
CAUSES = (
    "accelerator platform python glibc macos driver kernels unknown companion xla setting missing preference"
)
GPU = {
    "os": "linux",
    "arch": "x86_64",
    "glibc": "2.35",
    "python": "3.11",
    "accelerator": "cuda",
    "driver": "550.90.07",
    "devices": ["8.0", "8.0"],
}
FLEET = """
format: 1
workers {
  build: cpu
  train: "gpu.json"
  "held.example" { like: train, python: "3.12", backend: cpu, xla: off, xla_device: auto }
}
queues { gpu: [train, "held.example"], new: rtx5090 }
"""


class Server(SimpleHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        task = {"id": "abc123", "script": {"requirements": {"pip": "torch==2.5.1\n"}}}
        body = json.dumps({"data": {"token": "token", "task": task, "tasks": [task]}}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def write_wheel(path, files):
    name, version = path.name.split("-")[:2]
    info = f"{name}-{version}.dist-info"
    files = {
        **files,
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as wheel:
        for name, text in files.items():
            wheel.writestr(name, text)
        wheel.writestr(f"{info}/RECORD", "".join(f"{name},,\n" for name in [*files, f"{info}/RECORD"]))


def publish(*versions):
    """Tiny builds of torch, in the layout of PyTorch's index, and timm on the package index."""
    write_wheel(Path("simple/timm/timm-1.0-py3-none-any.whl"), {})
    links = []
    for version in versions:
        path = Path("whl", version.partition("+")[2], f"torch-{version}-py3-none-any.whl")
        write_wheel(path, {"torch/__init__.py": "raise ImportError('no real torch')\n"})
        digest = hashlib.sha256(path.read_bytes()).hexdigest()
        links.append(f'<a href="/{path.as_posix().replace("+", "%2B")}#sha256={digest}">{path.name}</a><br/>')
    Path("whl/torch").mkdir()
    Path("whl/torch/index.html").write_text("\n".join(links))


def command(line, status=0, given="", **variables):
    """Run ``python -m agent_torch`` in this process, which saves thirty start-ups, and return its stdout."""
    stdin, stdout = io.TextIOWrapper(io.BytesIO(given.encode())), io.TextIOWrapper(io.BytesIO())
    with patch.dict(os.environ, variables), patch.multiple(
        sys, argv=["", *line.split()], stdin=stdin, stdout=stdout
    ):
        try:
            runpy.run_module("agent_torch", run_name="__main__")
        except SystemExit as end:
            assert end.code == status, f"{line}: status {end.code}"
    stdout.flush()
    return stdout.buffer.getvalue().decode()


def printed(line, keys, status=0, **options):
    answer = json.loads(command(f"{line} --json", status, **options))
    assert answer["format"] == 1
    return having(answer, keys)


def having(mapping, keys):
    assert set(keys.split()) <= set(mapping), set(keys.split()) - set(mapping)
    return mapping


def raised(error, requirements, **keywords):
    try:
        agent_torch.resolve(requirements, offline=True, **keywords)
    except agent_torch.AgentTorchError as found:
        assert isinstance(found, error) and found.message, found
        return found
    raise AssertionError(f"{requirements} has raised nothing")


def use_python():
    plan = agent_torch.resolve("torch==2.5.1\ntorchvision\n", worker="a100", offline=True)
    assert isinstance(plan, agent_torch.Plan) and "torchvision-0.20.1%2Bcu124" in plan.text
    assert having(plan.to_json(), PLAN)["backend"] == "cu124"
    assert (list(plan.warnings), list(plan.notes)) == (plan.to_json()["warnings"], plan.to_json()["notes"])

    worker = agent_torch.Worker(
        **{**GPU, "devices": ("sm_80", "8.0")}, free_threaded=False, driver_cuda="12.4"
    )
    for each in (worker, "gpu.json", Path("gpu.json")):
        planned = agent_torch.resolve(requirements=Path("in.txt"), worker=each, offline=True)
        assert "torch-2.5.1%2Bcu124-cp311" in planned.text
        assert GPU.items() <= planned.worker.to_json().items() and planned.worker.driver == GPU["driver"]
    assert agent_torch.detect() == agent_torch.detect(python=sys.executable)
    assert isinstance(agent_torch.resolve("six").worker, agent_torch.Worker)

    refusal = raised(agent_torch.NoBuildError, "torch==2.5.1", worker="rtx5090")
    assert refusal.exit_status == 1 and "torch==2.7.0" in refusal.hints[0]
    moved = raised(agent_torch.CheckError, "torch==2.5.1", worker="rtx5090", nearest=True, strict=True)
    assert moved.exit_status == 1
    assert raised(agent_torch.InputError, "torch", worker="cpu", ofline=True).exit_status == 2
    assert issubclass(agent_torch.InstallError, agent_torch.AgentTorchError)
    assert agent_torch.InstallError.exit_status == 3
    assert Path(agent_torch.__file__).with_name("py.typed").exists()


def use_resolve(index):
    options = f"--worker gpu.json --index-url {index} --config clearml.conf --strict --explain"
    plan = printed(f"resolve in.txt --output out.txt {options}", PLAN)
    assert Path("out.txt").read_text() == plan["requirements"] and plan["xla_device"] is None
    torch = having(plan["packages"][0], "name version source url sha256 added")
    assert (torch["name"], torch["version"], torch["source"]) == ("torch", "2.5.1+cu124", "wheel")
    assert having(plan["changes"][0], "action name location before after reason")["action"] == "replaced"
    assert having(plan["rejected"][0], "build cause reason")["cause"] in CAUSES.split()

    assert command("resolve in.txt -o out.txt --worker rtx5090 --offline", 1) == ""
    assert command("resolve - -o out.txt --worker cpu --offline", 2, given="torch=2") == ""
    assert Path("out.txt").read_text() == plan["requirements"]
    assert "torch-2.7.0" in command("resolve - --worker rtx5090 --offline --nearest", given="torch==2.5.1")
    assert "2.5.1%2Bcpu" in command(
        "resolve --task abc123 --config clearml.conf --worker t4 --backend cpu --offline"
    )
    assert "timm" in command(f"resolve - --steer --worker gpu.json --index-url {index}", given="timm")


def use_an_environment(index):
    venv.create("env", symlinks=True)
    python = "--python env/bin/python"
    options = f"{python} --worker gpu.json --backend cpu --index-url {index} --config clearml.conf"
    assert command(f"install - {options}", 1, given="torch==2.5.1\nabsent") == ""
    plan = printed(f"install in.txt {options} --nearest --strict --explain", f"{PLAN} variables")
    assert plan["packages"][0]["version"] == "2.5.1+cpu"
    assert list(Path("env").glob("lib/*/site-packages/torch-2.5.1+cpu.dist-info"))
    command(f"xla install {options} --offline --strict --json", 1, AGENT_TORCH_XLA_DEVICE="cuda")

    report = printed(
        f"doctor {python} --config clearml.conf", "ok worker findings", 1, AGENT_TORCH_WORKER="cpu"
    )
    statuses = {
        having(each, "check status message fix")["check"]: each["status"] for each in report["findings"]
    }
    assert (report["ok"], statuses["torch"], statuses["compute"]) == (False, "ok", "failed")
    Path("here.json").write_text(
        json.dumps(printed(f"detect {python}", "os arch python accelerator sources"))
    )
    assert agent_torch.resolve("six", worker="here.json").worker == agent_torch.detect()


def use_a_fleet(index):
    options = f"--fleet fleet.conf --index-url {index} --config clearml.conf"
    matrix = printed(f"matrix in.txt {options}", "runs workers queues newest", 1)
    for row in matrix["workers"].values():
        having(row, "runs worker backend xla_device packages warnings notes error")
    assert [row["backend"] for row in matrix["workers"].values()] == ["cpu", "cu124", "cpu", None]
    assert "kernels" in having(matrix["workers"]["new"]["error"], "message hints causes")["causes"]
    assert [name for name, queue in matrix["queues"].items() if queue["runs"]] == ["gpu"]
    assert matrix["queues"]["gpu"]["workers"] == ["train", "held.example"]
    assert having(matrix["newest"], "torch pins warnings")["pins"] == ["torch==2.7.0"]
    assert printed(f"matrix --task abc123 {options} --offline --nearest --strict", "runs", 1)["runs"] is False

    command(f"mirror in.txt - {options} --dest mirror --dry-run --offline --strict", 1, given="torch")
    assert not Path("mirror").exists()
    command(f"mirror in.txt {options} --dest mirror --nearest")
    manifest = json.loads(Path("mirror/mirror.json").read_text())
    assert manifest["format"] == 1
    for wheel in manifest["wheels"]:
        assert Path(
            "mirror", having(wheel, "path sha256 size metadata_sha256 requires_python source")["path"]
        ).exists()
    assert "%2Bcu124" in agent_torch.resolve("torch==2.5.1", worker="gpu.json", index_url="mirror/whl").text


def use_a_table(index):
    command(f"table build --output table.txt --index-url {index} --config clearml.conf")
    table = printed("table show table.txt --config clearml.conf", "path date projects")
    assert having(table["projects"]["torch"], "wheels hashed oldest newest backends")["newest"] == "2.7.0"


def use_the_settings(index):
    here = os.getcwd()
    values = {
        "enabled": False,
        "worker": "t4",
        "backend": "cu126",
        "index_url": [index, f"{index}2"],
        "storage_url": f"{index}/storage",
        "find_links": [here],
        "table": f"{here}/table.txt",
        "cache_dir": f"{here}/other",
        "timeout": 7,
        "wheel_cache_gb": 3,
        "offline": True,
        "nearest": True,
        "strict": True,
        "xla": "on",
        "xla_device": "cpu",
        "verify": True,
    }

    def shown(config, **variables):
        Path("own.conf").write_text(f"agent.package_manager: {json.dumps(config)}")
        variables = {
            "CLEARML_CONFIG_FILE": "own.conf",
            "AGENT_TORCH_CACHE_DIR": "",
            "AGENT_TORCH_STORAGE_URL": "",
            **variables,
        }
        keys = "active reason hint version agent python config settings"
        return {
            key: each["value"] for key, each in printed("status", keys, 1, **variables)["settings"].items()
        }

    as_text = {key: " ".join(each) if isinstance(each, list) else str(each) for key, each in values.items()}
    variables = {f"AGENT_TORCH_{key.upper()}": text for key, text in as_text.items()}
    for found in (shown({"agent_torch": values}), shown({"agent_torch": {"backend": "cpu"}}, **variables)):
        assert {key: found[key] for key in values} == values, found
    assert agent_torch.resolve("six", **values).text.strip() == "six"

    agents = {
        "pytorch_resolve": "none",
        "torch_nightly": True,
        "torch_page": f"{index}/cu{{}}/torch_stable.html",
    }
    nested = {"CLEARML_AGENT__AGENT__PACKAGE_MANAGER__AGENT_TORCH__XLA": "off"}
    found = shown(agents, CLEARML_CUDA_VERSION="121", **nested)
    expected = {"enabled": False, "nightly": True, "index_url": [index], "cuda_ceiling": "12.1", "xla": "off"}
    assert {key: found[key] for key in expected} == expected
    assert command("status --config clearml.conf", 2, AGENT_TORCH_TIMEOUT="never") == ""


def main():
    publish("2.5.1+cpu", "2.5.1+cu124", "2.7.0+cpu", "2.7.0+cu126", "2.7.0+cu128")
    with ThreadingHTTPServer(("127.0.0.1", 0), Server) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        origin = f"http://127.0.0.1:{server.server_port}"
        os.environ.update(
            HOME=os.getcwd(),
            AGENT_TORCH_CACHE_DIR="cache",
            AGENT_TORCH_STORAGE_URL=f"{origin}/storage",
            UV_DEFAULT_INDEX=f"{origin}/simple",
            UV_NO_CONFIG="1",
            UV_NO_CACHE="1",
            TPU_SKIP_MDS_QUERY="1",
        )
        api = {"api_server": origin, "credentials": {"access_key": "a", "secret_key": "b"}}
        files = {
            "in.txt": "torch==2.5.1\n",
            "gpu.json": json.dumps(GPU),
            "fleet.conf": FLEET,
            "clearml.conf": f"api: {json.dumps(api)}",
        }
        for name, text in files.items():
            Path(name).write_text(text)

        use_python()
        for use in (use_resolve, use_an_environment, use_a_fleet, use_a_table, use_the_settings):
            use(f"{origin}/whl")
    print(f"{agent_torch.__version__} keeps the promises of 1.0")


if __name__ == "__main__":
    main()
