"""Secrets and control characters stay out of what is shown, and files keep their modes."""

import json
import os
import stat

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent_torch.cli.main import main
from agent_torch.model.credentials import has_secrets, hide_credentials, safe_output, without_secrets
from agent_torch.model.files import write_atomically

WHEEL = "torch-2.4.0-cp38-cp38-linux_x86_64.whl"
HIDDEN = {
    "https://bob:SECRET@host/x": "https://****@host/x",
    "https://SECRET@host": "https://****@host",
    "http://bob:ab/SECRET@host/x": "http://****@host/x",
    "http://bob:123/SECRET@host/x": "http://****@host/x",
    "http://bob:123/SECRET@127.0.0.1:80/x": "http://****@127.0.0.1:80/x",
    "http://ab/SECRET@mirror.example/x": "http://****@mirror.example/x",
    "http://bob:a@b/SECRET@mirror.example/x": "http://****@mirror.example/x",
    "http://bob:a/b@SECRET@host/x": "http://****@host/x",
    "http://bob:a#b?SECRET@host/x": "http://****@host/x",
    "git+https://bob:ab/SECRET@host/repo.git@main": "git+https://****@host/repo.git@main",
    "git+ssh://git:SECRET@host/repo.git": "git+ssh://****@host/repo.git",
    "https://host/a.whl?jwt=SECRET&b=SECRET#sha256=00": "https://host/a.whl?jwt=****&b=****#sha256=00",
    "(https://host/a.whl?SECRET==): 403": "(https://host/a.whl?****): 403",
    "'https://host/a?x=1'&sig=SECRET'": "'https://host/a?x=****&sig=****'",
    "https://bob:12/SECRET@mirror.example": "https://****@mirror.example",
    "with url: /a.whl?hmac=SECRET (Caused": "with url: /a.whl?hmac=**** (Caused",
    "cannot read https:/bob:SECRET@host/x": "cannot read https:/****@host/x",
    "https://a.example,https://SECRET@b.example": "https://a.example,https://****@b.example",
}
PLAIN = [
    "git+ssh://git@host/repo.git@v1.0",
    "git+ssh://git@gitlab/team/repo.git@release/1.x",
    "git+https://host.example/repo.git@feature.x/y#egg=a&subdirectory=b",
    "git+https://host.example:8443/repo.git@v1.2",
    "git+https://gitlab:8443/repo.git@main",
    "https://cdn.example/pkg@1.0/a.whl",
    "http://[::1]:8080/a",
    "file:///home/bob@example.com/a.whl",
    "is it in /tmp? Try again",
    "return a?b=1:c;",
]


@pytest.mark.parametrize("text", HIDDEN)
def test_a_secret_is_known_by_its_place(text):
    assert hide_credentials(text) == hide_credentials(HIDDEN[text]) == HIDDEN[text]


@pytest.mark.parametrize("text", PLAIN)
def test_what_is_no_secret_stays(text):
    assert hide_credentials(text) == text
    assert not has_secrets(text)


@given(st.text("ab1/+=", max_size=12), st.sampled_from(["mirror.example", "mirror", "10.0.0.1:8080"]))
def test_no_part_of_a_base64_password_is_shown(start, server):
    url = f"https://bob:{start}SECRET@{server}/whl/"
    # `bob://` reads as the start of another URL.
    assert hide_credentials(url) in (f"https://****@{server}/whl/", f"https://bob://****@{server}/whl/")


@pytest.mark.parametrize(
    "url",
    [
        "http://devpi:3141/alice@corp.example/dev/a.whl",
        "https://ci:8443/build@tmp/a.whl",
        "ssh://gitolite@host/a.git",
    ],
)
def test_a_sound_address_is_stored_as_it_is(url):
    assert without_secrets(url) == url


def test_variables_and_switches_may_be_stored():
    url = "https://bob:${TOKEN}@host/a.whl?raw=true&t=${T}"
    assert without_secrets(f"{url}&code=SECRET#sha256=00") == f"{url}#sha256=00"


@pytest.mark.parametrize("login", ["bob:ab/SECRET@", "bob:123/SECRET@"])
def test_no_output_of_resolve_or_status_has_a_secret(tmp_path, capsys, login):
    (tmp_path / "in.txt").write_text(
        f"--extra-index-url http://{login}host/simple\n-f http://host/page?code=SECRET\ntorch @ http://{login}host/x/{WHEEL}\n"
    )
    (tmp_path / "conf").write_text(f'agent.package_manager.extra_index_url: ["http://{login}host/simple"]')
    resolve = ["resolve", str(tmp_path / "in.txt"), "--worker", "cpu", "--offline", "--json"]
    assert main(resolve) == 0
    (tmp_path / "in.txt").write_text("torch==2.4.0\n")
    assert main([*resolve, "--index-url", f"http://{login}host/whl"]) == (0 if "123" in login else 2)
    main(["status", "--json", "--config", str(tmp_path / "conf")])
    assert "SECRET" not in "".join(capsys.readouterr())


def test_a_query_reaches_no_cache_file(index, tmp_path, monkeypatch, capsys):
    index.add("/links/torch-2.4.0+cpu-py3-none-any.whl")
    page = b'<a href="/links/torch-2.4.0%2Bcpu-py3-none-any.whl?hmac=SECRET">torch</a>'
    index.intercept = lambda handler: handler.path.startswith("/links/?") and handler.reply(200, page)
    monkeypatch.setenv("AGENT_TORCH_FIND_LINKS", f"{index.origin}/links/?jwt=SECRET")
    monkeypatch.setenv("AGENT_TORCH_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "in.txt").write_text("torch==2.4.0\n")
    assert (
        main(["resolve", str(tmp_path / "in.txt"), "--worker", "cpu", "--index-url", index.url, "--json"])
        == 0
    )
    output, log = capsys.readouterr()
    assert "/links/torch-2.4.0" in json.loads(output)["packages"][0]["url"]
    stored = [f"{path} {path.read_text()}" for path in (tmp_path / "cache").rglob("*") if path.is_file()]
    assert "SECRET" not in "".join([output, log, *stored])


@pytest.fixture
def umask():
    old = os.umask(0o022)
    yield os.umask
    os.umask(old)


@pytest.mark.parametrize(("mode", "mask"), [(0o600, 0o022), (0o644, 0o077), (0o664, 0o022)])
def test_a_replaced_file_keeps_its_mode(tmp_path, umask, mode, mask):
    (tmp_path / "file").touch()
    (tmp_path / "file").chmod(mode)
    umask(mask)
    write_atomically(tmp_path / "file", b"new")
    assert stat.S_IMODE((tmp_path / "file").stat().st_mode) == mode


@pytest.mark.parametrize(("login", "mode"), [("", 0o644), ("bob:SECRET@", 0o600)])
def test_a_new_output_file_with_credentials_is_private(tmp_path, umask, login, mode):
    (tmp_path / "in.txt").write_text("torch==2.4.0\n")
    options = ["--worker", "cpu", "--offline", "--index-url", f"https://{login}mirror.example/whl"]
    assert main(["resolve", str(tmp_path / "in.txt"), *options, "-o", str(tmp_path / "out.txt")]) == 0
    assert stat.S_IMODE((tmp_path / "out.txt").stat().st_mode) == mode


MIRROR = ["--worker", "cpu", "--offline", "--index-url", "https://bob:SECRET@mirror.example/whl"]


def test_an_existing_output_file_becomes_private(tmp_path):
    (tmp_path / "in.txt").write_text("torch==2.4.0\n")
    output = tmp_path / "out.txt"
    output.touch()
    output.chmod(0o644)
    assert main(["resolve", str(tmp_path / "in.txt"), *MIRROR, "-o", str(output)]) == 0
    assert "bob:SECRET@" in output.read_text()
    assert stat.S_IMODE(output.stat().st_mode) == 0o600


@pytest.mark.parametrize("output", [[], ["-o", "-"]])
def test_standard_output_has_the_records_secrets_and_none_of_the_settings(tmp_path, capsys, output):
    own = "acme @ https://me:mine@team.example/acme-1.0-py3-none-any.whl?sig=1234\n"
    (tmp_path / "in.txt").write_text(f"torch==2.4.0\n{own}")
    assert main(["resolve", str(tmp_path / "in.txt"), *MIRROR, *output]) == 0
    text, log = capsys.readouterr()
    assert text.startswith("torch @ https://mirror.example/whl/cpu/") and text.endswith(own)
    assert "SECRET" not in text + log and "-o FILE" in log


@pytest.mark.parametrize(
    "arguments",
    [
        "resolve in.txt --indexurl http://me:SECRET@host/whl",
        "resolve --indexurl=me:SECRET@host/whl in.txt",
        "resolve in.txt --token SECRET",
        "resolve in.txt http://me:SECRET@host/whl",
        "resolve in.txt --offline=http://me:SECRET@host/whl",
        "--index-url http://me:SECRET@host/whl resolve",
    ],
)
def test_a_mistaken_command_line_is_not_echoed_with_its_secret(capsys, arguments):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    log = capsys.readouterr().err
    assert "error: " in log and "SECRET" not in log


def test_control_characters_are_spelled_out_in_messages_and_kept_in_the_result(tmp_path, capsys):
    (tmp_path / "in.txt").write_text("torch==2.4\x1b]0;x\x07\n")
    assert main(["resolve", str(tmp_path / "in.txt"), "--worker", "cpu", "--offline"]) == 2
    assert r"torch==2.4\x1b]0;x\x07" in capsys.readouterr().err
    (tmp_path / "in.txt").write_text("six  # \x1b[1m\n")
    assert main(["resolve", str(tmp_path / "in.txt"), "--worker", "cpu", "--offline"]) == 0
    assert capsys.readouterr().out == "six  # \x1b[1m\n"


def test_an_installers_output_loses_its_colours_and_other_controls():
    assert safe_output("\x1b[31mred\x1b[0m 1%\r2%\r\n\x1b]0;title\x07") == "red 1%\n2%\n\\x1b]0;title\\x07"
