import pytest

from agent_torch.index.catalog import Catalog
from agent_torch.model.settings import Settings
from agent_torch.net import lookup_client
from tests.index.samples import CPU, CUDA, TABLE, VISION
from tests.support.index import Index


@pytest.fixture(autouse=True)
def plain_network(monkeypatch, tmp_path):
    """No proxy, netrc or CA bundle of the user's, and no long pauses."""
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE", "PIP_CERT"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setattr(lookup_client, "RETRY_PAUSES", (0.001, 0.001))


@pytest.fixture
def site(index):
    for path in (CPU, CUDA, VISION):
        index.add(f"/whl/{path}")
    return index


@pytest.fixture
def other():
    with Index() as server:
        yield server


@pytest.fixture
def catalog(index, tmp_path):
    """Makes catalogs that share one cache, as a worker's tasks do."""
    table = tmp_path / "table.txt"
    table.write_text(TABLE)

    def make(*index_url, **changes):
        fields = {
            "index_url": index_url or (index.url,),
            "storage_url": index.storage_url,
            "cache_dir": str(tmp_path / "cache"),
            "table": str(table),
            "timeout": 20,
        }
        return Catalog(Settings(**{**fields, **changes}))

    return make
