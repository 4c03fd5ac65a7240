"""A Dockerfile's ADD of a URL or a repository goes through the gateway."""

import hashlib
import subprocess

import pytest

from spacebox import BuildError, Template
from tests.support import oci
from tests.support.home import b64
from tests.support.lab.servers import answering
from tests.support.lab.world import ALLOWED, FORBIDDEN

ARCHIVE = oci.compress(oci.layer(oci.file("inside", "unpacked\n")), "gzip")
SMALL = {"memory_mib": 192, "build_memory_mib": 256}


def git(directory, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    command = ["git", *identity, *arguments]
    return subprocess.run(command, cwd=directory, check=True, capture_output=True).stdout


def serve_repository(site, directory):
    """Makes a repository, serves it at /app.git, and returns its commit."""
    (directory / "docs").mkdir(parents=True)
    (directory / "docs/page").write_text("from git\n")
    for command in ("init -b main", "add .", "commit -m first"):
        git(directory, *command.split())
    upload_pack = ["git", "upload-pack", "--stateless-rpc", directory]
    references = git(directory, *upload_pack[1:], "--advertise-refs")
    site.routes["/app.git/info/refs"] = answering(
        b"001e# service=git-upload-pack\n0000" + references,
        content_type="application/x-git-upload-pack-advertisement",
    )

    def send_pack(request, connection):
        pack = subprocess.run(upload_pack, input=request.body, capture_output=True).stdout
        answering(pack)(request, connection)

    site.routes["/app.git/git-upload-pack"] = send_pack
    return git(directory, "rev-parse", "HEAD").decode().strip()


@pytest.fixture
def build(lab, lab_server, tmp_path):
    lab.a.context = lab.http1_only
    lab.a.routes["/a.tar.gz"] = answering(ARCHIVE)

    def build(*lines, **options):
        (tmp_path / "Dockerfile").write_text("\n".join(["FROM scratch", *lines]))
        where, log = {"url": lab_server.url, "token": lab_server.token}, []
        options |= SMALL | where
        Template.build("added", tmp_path, allow=[ALLOWED], on_log=log.append, **options)
        return "".join(log)

    return build


def test_a_url_and_a_repository_are_added(build, lab, lab_server, tmp_path):
    commit, checksum = (
        serve_repository(lab.a, tmp_path / "app"),
        hashlib.sha256(ARCHIVE).hexdigest(),
    )
    lines = (
        f"ADD --checksum=sha256:{checksum} https://{ALLOWED}/a.tar.gz /files/",
        f"ADD --checksum={commit[:12]} https://{ALLOWED}/app.git#main:docs /docs",
        f"ADD --unpack https://{ALLOWED}/a.tar.gz /unpacked",
    )
    build(*lines)
    files = lab_server.create(template="added").files
    assert (files.read_bytes("/files/a.tar.gz"), files.stat("/files/a.tar.gz").mode & 0o777) == (
        ARCHIVE,
        0o600,
    )
    assert (
        files.read_text("/docs/page") + files.read_text("/unpacked/inside")
        == "from git\nunpacked\n"
    )

    lab.a.requests.clear()
    assert build(*lines).count("(cached)") == 5, "all but the download that has no checksum"
    assert [each.target for each in lab.a.requests] == ["/a.tar.gz"]


def test_a_private_repository_takes_a_token_that_the_guest_never_sees(build, lab, tmp_path):
    serve_repository(lab.a, tmp_path / "app")
    listing = lab.a.routes["/app.git/info/refs"]
    refuse = answering(b"", "401 No", www_authenticate='Basic realm="git"')

    def guarded(request, connection):
        granted = request.header("authorization") == f"Basic {b64(b'x-access-token:real-token')}"
        return (listing if granted else refuse)(request, connection)

    lab.a.routes["/app.git/info/refs"] = guarded
    with pytest.raises(BuildError, match="ended with code 128"):
        build(line := f"ADD https://{ALLOWED}/app.git /app")
    build(line, secrets={f"GIT_AUTH_TOKEN@{ALLOWED}": "real-token"})


def test_a_denied_host_and_a_wrong_checksum_fail_the_build(build, lab):
    with pytest.raises(BuildError, match=f"(?s)line 2: ADD.*--allow '{FORBIDDEN}'"):
        build(f"ADD https://{FORBIDDEN}/file /")
    assert lab.f.connections == []
    with pytest.raises(BuildError, match=r"line 2: ADD --checksum.*ended with code 1"):
        build(f"ADD --checksum=sha256:{'0' * 64} https://{ALLOWED}/a.tar.gz /")
