"""What a freeze names by a path that is gone, and the torch that a list does not name."""

import hashlib

from tests.support.releases import add_torch

WHEEL = "acme-1.0-py3-none-any.whl"


def test_a_gone_wheel_is_taken_from_the_index_only_if_the_hash_is_the_same(uv_env, index):
    index.add(f"/simple/{WHEEL}")
    assert "acme" in uv_env.install(f"acme @ file:///gone/{WHEEL}#sha256={'0' * 64}\nplain\n", status=1)
    assert uv_env.versions == {}
    digest = hashlib.sha256(index.files[f"/simple/{WHEEL}"]).hexdigest()
    uv_env.install(f"acme @ file:///gone/{WHEEL}#sha256={digest}\nplain\n")
    assert uv_env.versions == {"acme": "1.0", "plain": "1.0"}


def test_an_images_torch_is_judged_although_the_list_does_not_name_it(uv_env, index):
    uv_env.inherit(add_torch(index, "/image", "2.4.0+cu121"))
    assert "torch 2.4.0+cu121 does not fit this worker" in uv_env.install("plain\n", worker="old-gpu")
    assert "does not fit" not in uv_env.install("plain\n", worker="gpu")
