import base64
import json
import traceback

import pytest

from spacebox.client.builds.logins import logins_for
from spacebox.model.errors import InvalidRequestError

DOCKER = ".docker/config.json"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    for name in ("REGISTRY_AUTH_FILE", "XDG_CONFIG_HOME", "DOCKER_CONFIG"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path / "run"))
    monkeypatch.setenv("PATH", str(tmp_path))
    return tmp_path


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


def entry(user):
    return {"auth": base64.b64encode(f"{user}:pass:word".encode()).decode()}


def users(*references):
    return {registry: login["username"] for registry, login in logins_for(references).items()}


def test_no_login_is_no_error(home):
    assert logins_for(["debian"]) == {}
    save(home / DOCKER, {"auths": {"docker.io": {}}, "credsStore": "absent"})
    assert logins_for(["debian"]) == {}


def test_only_the_registries_that_are_named_are_given(home):
    keys = ("https://index.docker.io/v1/", "example.com", "https://example.com:5000/v2/")
    save(home / DOCKER, {"auths": dict(zip(keys, map(entry, "abc"), strict=True))})
    assert logins_for(["debian:13"]) == {"docker.io": {"username": "a", "password": "pass:word"}}
    pinned = f"example.com:5000/x:1@sha256:{64 * '0'}"
    assert users(pinned, "localhost/x") == {"example.com:5000": "c"}
    assert users("example.com:1") == users("index.docker.io/me/x") == {"docker.io": "a"}


def test_a_reference_is_read_as_the_server_reads_it(home):
    keys = ("Example.com", "example.org.", "docker.io", "team")
    save(home / DOCKER, {"auths": dict(zip(keys, map(entry, "abcd"), strict=True))})
    assert users("example.com./x", "example.org/x") == {"example.com": "a", "example.org": "b"}
    assert users("Team/x", "My_Template", "app@blake3:0123456789ab") == {}


def test_files_are_tried_in_order(home, monkeypatch):
    save(home / ".dockercfg", {"example.com": entry("legacy")})
    assert users("example.com/x") == {"example.com": "legacy"}
    for name, variable, value in [
        (DOCKER, None, None),
        ("docker/config.json", "DOCKER_CONFIG", "docker"),
        (".config/containers/auth.json", None, None),
        ("run/containers/auth.json", None, None),
        ("chosen.json", "REGISTRY_AUTH_FILE", "chosen.json"),
    ]:
        save(home / name, {"auths": {"example.com": entry(name)}})
        if variable:
            monkeypatch.setenv(variable, str(home / value))
        assert users("example.com/x") == {"example.com": name}


def test_the_nearest_namespace_wins(home):
    save(home / DOCKER, {"auths": {"example.com": entry("all"), "example.com/a": entry("team")}})
    assert users("example.com/a/x:1") == {"example.com": "team"}
    assert users("example.com/ab/x") == {"example.com": "all"}
    with pytest.raises(InvalidRequestError, match="different logins"):
        users("example.com/a/x", "example.com/b")


def test_credential_programs_are_asked(home):
    script = """#!/bin/sh
read -r server
[ "$server" = none.example.com ] && echo credentials not found in native keychain && exit 1
echo "{\\"Username\\": \\"$server\\", \\"Secret\\": \\"s\\"}"
"""
    save(home / "docker-credential-mock", script).chmod(0o755)
    programs = {"example.com": "mock", "none.example.com": "mock", "bad.example.com": "absent"}
    auths = {"example.com": entry("stale")}
    save(home / DOCKER, {"auths": auths, "credHelpers": programs, "credsStore": "mock"})
    assert users("example.com/x", "none.example.com/x", "debian") == {
        "example.com": "example.com",
        "docker.io": "https://index.docker.io/v1/",
    }
    with pytest.raises(InvalidRequestError, match="docker-credential-absent"):
        users("bad.example.com/x")


@pytest.mark.parametrize(
    "content",
    [
        '{"auths": hunter2',
        ["hunter2"],
        {"auths": {"example.com": "hunter2"}},
        {"auths": {"example.com": {"auth": "hunter2"}}},
        {"auths": {"example.com": {"auth": base64.b64encode(b"hunter2").decode()}}},
        {"auths": {"example.com": {"username": "u", "password": ["hunter2"]}}},
        {"credsStore": "../hunter2"},
    ],
)
def test_a_malformed_file_is_named_and_not_shown(home, content):
    path = save(home / DOCKER, content)
    with pytest.raises(InvalidRequestError) as raised:
        logins_for(["example.com/x"])
    assert str(path) in raised.value.message
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))
