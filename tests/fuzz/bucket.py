"""Fuzz the bucket listing's reader: ``python -m tests.fuzz.bucket -max_total_time=600``. Needs atheris."""

from tests.fuzz.pages import check_links, fuzz

LISTING_URL = "https://storage.example/pytorch-xla-releases?prefix=wheels/tpuvm/torch_xla"
LAST_PAGE = b"<ListBucketResult><IsTruncated>false</IsTruncated></ListBucketResult>"
SEEDS = (
    b"<?xml version='1.0' encoding='UTF-8'?><ListBucketResult xmlns='http://doc.s3.amazonaws.com/2006-03-01'>"
    b"<IsTruncated>true</IsTruncated><NextMarker>a+b&amp;c</NextMarker>"
    b"<Contents><Key>wheels/tpuvm/torch_xla-2.6.0+cxx11-cp310-cp310-linux_x86_64.whl</Key></Contents>"
    b"</ListBucketResult>",
    b"<ListBucketResult><IsTruncated>true</IsTruncated>"
    b"<Contents><Key>wheels/cuda/12.1/torch_xla-nightly+20230422-cp38-cp38-linux_x86_64.whl</Key></Contents>"
    b"<Contents><Key><![CDATA[wheels/cuda/12.1/t-2.9.0.dev-a-b-c.whl]]></Key></Contents></ListBucketResult>",
)


def check(data):
    from agent_torch.index.bucket import read_listing
    from agent_torch.index.listing import PageError

    def get(url):
        assert url.startswith("https://storage.example/pytorch-xla-releases?prefix=")
        return data if url == LISTING_URL else LAST_PAGE

    try:
        page = read_listing(LISTING_URL, get)
    except PageError:
        return
    check_links(page)


if __name__ == "__main__":
    fuzz(check, SEEDS)
