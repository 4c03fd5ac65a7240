"""Finding and downloading the binary. The downloads come from a local server."""

import hashlib
import io
import os
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from spacebox import HostError
from spacebox.config.settings import Settings
from spacebox.host.arch import ARCHES
from spacebox.host.artifact_cache import ArtifactCache
from spacebox.host.setup import hardening
from spacebox.runtime.microvm import firecracker_binary
from spacebox.runtime.microvm.firecracker_binary import download, find

ARCH = ARCHES["aarch64"]
NAME = "firecracker-v1.15.1-aarch64"


def script(version):
    return f"#!/bin/sh\necho 'Firecracker v{version}'\n".encode()


def program(path, version):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(script(version))
    path.chmod(0o755)
    return path


@pytest.fixture
def artifacts(tmp_path):
    return ArtifactCache(tmp_path / "artifacts")


@pytest.fixture
def releases(monkeypatch):
    """Serves an archive laid out as the official one, behind a redirect, and pins its sum."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
        member = tarfile.TarInfo(f"release-v1.15.1-aarch64/{NAME}")
        member.size = len(script("1.15.1"))
        tar.addfile(member, io.BytesIO(script("1.15.1")))
    archive = buffer.getvalue()
    digest = hashlib.sha256(archive).hexdigest()
    monkeypatch.setitem(firecracker_binary.ARCHIVE_SHA256, "aarch64", digest)
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status = {f"/v1.15.1/{NAME}.tgz": 302, "/asset": 200}.get(self.path, 404)
            self.send_response(status)
            self.send_header("location", "/asset")
            self.send_header("content-length", str(len(archive) * (status == 200)))
            self.end_headers()
            self.wfile.write(server.spoil(archive) * (status == 200))

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.spoil = lambda data: data
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_download_is_checked_unpacked_and_found_afterwards(
    releases, artifacts, monkeypatch, tmp_path
):
    monkeypatch.setenv("PATH", str(program(tmp_path / "bin/firecracker", "1.16.1").parent))
    assert find(ARCH, Settings(), artifacts, passed_over := []) is None
    assert "v1.16.1 hangs vsock" in passed_over[0]
    path = download(ARCH, Settings(firecracker_releases=releases.url), artifacts)
    notes, offline = [], Settings(firecracker_releases="http://127.0.0.1:1")
    assert find(ARCH, offline, artifacts, notes).path == path
    assert notes == []


@pytest.mark.parametrize(
    ("spoil", "url", "message"),
    [
        (lambda data: data[::-1], "{}", "not the official one: its SHA-256"),
        (lambda data: data[:50], "{}", "failed: .*complete"),
        (None, "{}/elsewhere", "HTTP 404"),
        (None, "http://127.0.0.1:1", "failed: .*refused"),
    ],
    ids=["wrong sum", "cut transfer", "not there", "no network"],
)
def test_a_failed_download_says_why_and_keeps_nothing(releases, artifacts, spoil, url, message):
    releases.spoil = spoil or releases.spoil
    with pytest.raises(HostError, match=message):
        download(ARCH, Settings(firecracker_releases=url.format(releases.url)), artifacts)
    assert not list(artifacts.directory.iterdir())


def test_the_setting_comes_before_the_path(tmp_path, artifacts, monkeypatch):
    on_path = program(tmp_path / "bin/firecracker", "1.15.1")
    chosen = program(tmp_path / "mine", "1.17.0")
    monkeypatch.setenv("PATH", f"{on_path.parent}:{os.environ['PATH']}")
    assert find(ARCH, Settings(), artifacts, []).path == on_path
    assert (
        find(ARCH, Settings(firecracker=str(chosen)), artifacts, []).version
        == "Firecracker v1.17.0"
    )


@pytest.mark.parametrize(
    ("version", "message"),
    [("1.16.0", "v1.16.0 hangs vsock"), ("1.9.0", "v1.9.0 is older"), ("", "is not Firecracker")],
)
def test_an_unsound_one_is_refused_by_name(tmp_path, artifacts, version, message):
    with pytest.raises(HostError, match=message):
        find(ARCH, Settings(firecracker=str(program(tmp_path / "mine", version))), artifacts, [])


def test_the_host_is_checked_against_the_production_guide(tmp_path):
    assert not [finding for finding in hardening.inspect(tmp_path) if finding.fix]
    for path, text in {
        "sys/devices/system/cpu/smt/active": "1\n",
        "sys/kernel/mm/ksm/run": "1\n",
        "proc/swaps": "Filename Type Size Used Priority\n/swapfile file 1024 0 -2\n",
    }.items():
        (tmp_path / path).parent.mkdir(parents=True)
        (tmp_path / path).write_text(text)
    assert [f.name for f in hardening.inspect(tmp_path) if f.fix] == ["smt", "ksm", "swap"]


def test_without_it_setup_carries_on_with_qemu_on_kvm(request, make_home):
    if request.config.getoption("expect_runtime") != "qemu/kvm":
        pytest.skip("needs KVM: make test-kvm")
    home = make_home(runtime="auto", firecracker="", firecracker_releases="http://127.0.0.1:1")
    if find(
        ARCHES[os.uname().machine], Settings(), ArtifactCache(home.paths.cache / "programs"), []
    ):
        pytest.skip("this host already has Firecracker")
    said = home.cli("setup").stderr.decode()
    assert "downloading Firecracker failed" in said
    assert "carrying on with qemu on KVM" in said
    assert "ready: qemu on kvm" in said
