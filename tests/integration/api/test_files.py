import io
import os
import tarfile

import pytest

from tests.support.home import b64, detail, eventually


@pytest.fixture
def here(box):
    return box.run("mktemp -d").stdout.strip()


@pytest.fixture
def verb(api, box):
    def call(name, key=None, **body):
        headers = {"idempotency-key": key} if key else {}
        return api.post(f"/v1/sandboxes/{box.id}/files:{name}", json=body, headers=headers)

    return call


@pytest.fixture
def url(box):
    return f"/v1/sandboxes/{box.id}/files"


def test_the_verbs_together(verb, here):
    assert verb("mkdir", path=f"{here}/a/b").json() == {"ok": True}
    written = verb("write", path=f"{here}/a/f", data_base64=b64(b"0123456789"))
    assert written.json() == {"bytes_written": 10}
    entries = [{"path": f"{here}/{name}", "data_base64": b64(b"x")} for name in ("one", "n/two")]
    assert verb("write_batch", entries=entries, parents=True).json() == {"files_written": 2}
    assert verb("rename", old_path=f"{here}/a/f", new_path=f"{here}/a/g").status_code == 200
    assert verb("read", path=f"{here}/a/g", offset=2, length=3).content == b"234"
    assert verb("read", path=f"{here}/a/g", offset=8, length=99).content == b"89"

    entry = verb("stat", path=f"{here}/a/g").json()["entry"]
    wanted = {"name": "g", "file_type": "file", "size_bytes": 10, "mode": 0o644, "owner_uid": 1000}
    assert entry.items() >= wanted.items()

    def listed(depth):
        found = verb("list", path=here, depth=depth).json()["entries"]
        return [each["path"].removeprefix(f"{here}/") for each in found]

    assert listed(1) == ["a", "n", "one"]
    assert listed(2) == ["a", "a/b", "a/g", "n", "n/two", "one"]
    assert verb("remove", path=f"{here}/a").status_code == 409
    for _ in range(2):
        assert verb("remove", path=f"{here}/a", recursive=True).status_code == 200
    assert listed(1) == ["n", "one"]


@pytest.mark.parametrize(
    ("name", "body", "status"),
    [
        ("stat", {"path": "/missing"}, 404),
        ("write", {"path": "/tmp/missing/f", "data_base64": ""}, 404),
        ("read", {"path": "/etc/shadow", "length": 1}, 403),
        ("write", {"path": "/etc/passwd", "data_base64": ""}, 403),
        ("list", {"path": "/root"}, 403),
        ("list", {"path": "/", "depth": 99, "user": "root"}, 400),
        ("list", {"path": "/etc/passwd"}, 400),
        ("read", {"path": "/etc", "length": 1}, 400),
        ("read", {"path": "/dev/zero", "length": 1}, 400),
        ("read", {"path": "/etc/passwd", "length": 2**24 + 1}, 400),
        ("read", {"path": "/etc/passwd"}, 422),
        ("write", {"path": "/tmp", "data_base64": ""}, 400),
        ("write", {"path": "/tmp/f", "data_base64": "not base64"}, 400),
        ("mkdir", {"path": "/etc/passwd", "user": "root"}, 409),
    ],
)
def test_refusals(verb, name, body, status):
    response = verb(name, **body)
    assert response.status_code == status
    assert status != 404 or detail(response, "resource") == "path"


def test_root_may_do_what_the_user_may_not(verb):
    assert verb("read", path="/etc/shadow", length=4, user="root").content == b"root"


def test_a_replayed_append_or_rename_happens_once(verb, box, here):
    for _ in range(2):
        assert verb("write", "w", path=f"{here}/f", data_base64=b64(b"x"), append=True).is_success
    for _ in range(2):
        assert verb("rename", "r", old_path=f"{here}/f", new_path=f"{here}/g").is_success
    assert box.files.read_bytes(f"{here}/g") == b"x"
    other = verb("write", "w", path=f"{here}/f", data_base64=b64(b"y"), append=True)
    assert other.json()["code"] == "idempotency_conflict"


def test_the_largest_inline_write(verb, here):
    data = os.urandom(2**24)
    assert verb("write", path=f"{here}/f", data_base64=b64(data)).is_success
    assert verb("read", path=f"{here}/f", length=2**24).content == data
    assert verb("write", path=f"{here}/f", data_base64=b64(data + b"x")).status_code == 400


def test_an_overwrite_keeps_the_mode_and_follows_links(box, here):
    box.run("echo old > f; chmod 750 f; ln -s f link; mkfifo pipe", cwd=here).check()
    box.files.write(f"{here}/link", "new", user="root")
    assert (
        box.run("cat f; stat -c ' %a %U' f; readlink link", cwd=here).stdout == "new 750 user\nf\n"
    )


def test_an_upload_that_breaks_off_changes_nothing(api, box, url, here):
    box.files.write(f"{here}/f", "old")

    def broken():
        yield bytes(3 * 2**20)
        eventually(lambda: len(box.files.list(here)) == 2)
        raise RuntimeError

    with pytest.raises(RuntimeError):
        api.put(url, params={"path": f"{here}/f"}, content=broken())
    eventually(lambda: len(box.files.list(here)) == 1)
    assert box.files.read_text(f"{here}/f") == "old"


def test_a_download_can_never_run_as_a_page(api, box, url, here):
    box.files.write(f"{here}/x.html", "<script>alert(1)</script>")
    headers = api.get(url, params={"path": f"{here}/x.html"}).headers
    assert headers["content-type"] == "application/octet-stream"
    assert headers["content-disposition"] == "attachment"
    assert headers["content-security-policy"] == "sandbox"
    assert headers["x-content-type-options"] == "nosniff"


def test_a_directory_comes_out_as_tar_and_goes_back_in(api, box, url, here):
    box.run("mkdir -p a/d; echo hi > a/d/f; ln -s d/f a/link; chmod 700 a/d/f", cwd=here).check()
    response = api.get(url, params={"path": f"{here}/a"})
    assert response.headers["content-type"] == "application/x-tar"
    with tarfile.open(fileobj=io.BytesIO(response.content)) as tar:
        assert tar.getnames() == ["d", "d/f", "link"]
    into = {"path": f"{here}/b", "format": "tar"}
    for _ in range(2):
        assert api.put(url, params=into, content=response.content).is_success
    assert box.run("cat b/link; stat -c '%a %U' b/d/f", cwd=here).stdout == "hi\n700 user\n"
    assert api.put(url, params=into, content=b"not a tar" * 100).status_code == 400
    for damaged in (response.content[:700], response.content[:512] + b"x" * 2048):
        assert api.put(url, params=into, content=damaged).status_code == 400


def test_a_directory_with_an_unreadable_file_is_refused_by_its_name(api, box, url, here):
    box.files.write(f"{here}/deep/secret", "", mode=0o600, user="root")
    response = api.get(url, params={"path": here})
    assert response.status_code == 403
    assert "deep/secret" in response.json()["message"]


def test_a_key_reused_for_other_content_is_a_conflict(api, url, here):
    options = {"params": {"path": f"{here}/f"}, "headers": {"idempotency-key": "put"}}
    statuses = [api.put(url, content=data, **options).status_code for data in (b"a", b"a", b"b")]
    assert statuses == [200, 200, 409]
