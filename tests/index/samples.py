import datetime
from urllib.parse import unquote

from agent_torch.model.versions import backend_named

TAGS = "cp311-cp311-linux_x86_64.whl"
CPU = f"cpu/torch-2.4.0+cpu-{TAGS}"
CUDA = f"cu121/torch-2.4.0+cu121-{TAGS}"
VISION = f"cu121/torchvision-0.19.0+cu121-{TAGS}"
BACKENDS = [backend_named(name) for name in ("cu124", "cu121", "cpu")]
DIGEST = "ab" * 32

TABLE_CPU = f"cpu/torch-2.3.0+cpu-{TAGS}"
TABLE_CUDA = f"cu121/torch-2.3.0+cu121-{TAGS}"
TABLE_VISION = f"cu121/torchvision-0.18.0+cu121-{TAGS}"
TABLE_XLA = f"pytorch-xla-releases/wheels/cuda/12.1/torch_xla-2.3.0-{TAGS}"
TODAY = datetime.date.today()
TABLE = f"""format = 1
date = {TODAY}

[torch]
{TABLE_CPU} {DIGEST}
{TABLE_CUDA}

[torchvision]
{TABLE_VISION} {DIGEST}

[torch-xla]
{TABLE_XLA}
""".replace("+", "%2B")


def wheels_of(listing):
    return [wheel for version in listing.versions for wheel in listing.wheels(version)]


def paths(listing, base):
    """The listing's files below ``base``, in order. One that lies elsewhere shows as its whole URL."""
    return [unquote(wheel.url.replace(f"{base}/", "", 1)) for wheel in wheels_of(listing)]


def flat(*hrefs):
    return "".join(f'<a href="{href}">link</a><br>\n' for href in hrefs).encode()


def whole(*hrefs):
    return b"<!DOCTYPE html>\n<html><body>\n" + flat(*hrefs) + b"</body></html>\n"


def always(status, body=b"", headers=None):
    return lambda handler: handler.reply(status, body, headers)


def pages(served, status=None):
    """An intercept that serves these paths, and answers all others with ``status`` if one is given."""

    def intercept(handler):
        if handler.path in served:
            return handler.reply(200, served[handler.path], {"Cache-Control": "max-age=600"})
        return status and handler.reply(status)

    return intercept
