"""Builds as the API has them: recipes, services, releases, and what organizations keep apart."""

import hashlib

import pytest

from spacebox import (
    BuildError,
    ConflictError,
    FailedPreconditionError,
    NotFoundError,
    Pools,
    Template,
)
from tests.integration.node.builds.helpers import recipe
from tests.support.home import EVENTS, WAIT, b64, detail, events, eventually

ADMIN = "/admin/api/v1"
FAKE_INSTALLER = b'#!/bin/sh\necho "$(id -un) ${0##*/} $*" >> /tmp/calls; chmod 666 /tmp/calls\n'


def start(api, name, steps, **body):
    api.post(f"{ADMIN}/templates", json={"name": name})
    response = api.post(f"{ADMIN}/templates/{name}/builds", json={"recipe": steps, **body})
    assert response.status_code == 202, response.text
    return f"{ADMIN}/templates/{name}/builds/{response.json()['job_id']}"


def follow_until(api, path, text):
    with api.stream("GET", f"{path}/logs", headers=EVENTS) as response:
        return next(event for event in events(response) if text in event["text"])


@pytest.mark.slow
def test_a_recipe_over_plain_http_with_the_templates_defaults(shop):
    blob = b"uploaded"
    digest = hashlib.sha256(blob).hexdigest()
    installers = [
        {
            "copy": {
                "dest": f"/bin/{name}",
                "inline_bytes_base64": b64(FAKE_INSTALLER),
                "mode": "755",
            }
        }
        for name in ("apt-get", "python3", "npm", "playwright")
    ]
    steps = recipe(
        {"env": {"vars": {"LITERAL": "$PATH"}}},
        {"copy": {"dest": "/opt/new/blob", "blob_sha256": digest}},
        {"run": {"command": "id -un > /tmp/who", "user": "nobody"}},
        *installers,
        *(
            {"package_install": {"manager": manager, "packages": ["a;b"]}}
            for manager in ("apt", "pip", "npm", "npm_global")
        ),
        {"playwright_install": {"browsers": ["chromium"]}},
    )
    policy = {"egress": {"default_action": "deny", "allow": [{"domain": "example.com"}]}}
    with shop.http() as api:
        defaults = {"network_policy": policy, "default_auto_lifecycle": {}, "description": "d"}
        assert api.post(f"{ADMIN}/templates", json={"name": "plain", **defaults}).status_code == 201
        assert api.post(f"{ADMIN}/templates", json={"name": "plain"}).status_code == 409
        early = api.post(f"{ADMIN}/templates/plain/builds", json={"recipe": steps})
        assert (early.status_code, digest in early.text) == (412, True)
        assert api.put(f"{ADMIN}/blobs/{digest}", content=b"other").status_code == 400
        assert api.put(f"{ADMIN}/blobs/{digest}", content=blob).status_code == 200
        for bad in (
            {"run": {"command": "a", "shell": "b"}},
            {"run": {"command": "a"}, "user": "b"},
        ):
            refused = api.post(f"{ADMIN}/templates/plain/builds", json={"recipe": recipe(bad)})
            assert detail(refused, "field").startswith("recipe.steps[0]")
        path = start(api, "plain", steps, resources={"memory_mib": 192})
        job = api.get(path, headers=WAIT).json()
        assert job["state"] == "succeeded", job
        assert "playwright_install" in api.get(f"{path}/logs").text
        [variant] = api.get("/v1/templates/plain").json()["variants"]
    assert (variant["reference"], variant["content_hash"]) == ("plain:latest", job["content_hash"])
    assert variant["has_base_snapshot"]

    box = shop.create(template=f"plain@{job['content_hash'][:19]}")
    assert box.run("echo $LITERAL; cat /tmp/who /opt/new/blob").stdout == "$PATH\nnobody\nuploaded"
    assert box.files.read_text("/tmp/calls").splitlines()[:6] == [
        "root apt-get update",
        "root apt-get install -y --no-install-recommends a;b",
        "root python3 -m pip install --no-cache-dir a;b",
        "root npm install a;b",
        "root npm install --global a;b",
        "root playwright install --with-deps chromium",
    ]
    assert (box.info.memory_mib, box.info.expires_at) == (192, None)
    assert box.network.policy()["egress"]["allow"] == policy["egress"]["allow"]


def test_a_service_is_started_once_and_keeps_no_sandbox_awake(shop):
    service = "echo $$ $(head -c8 /dev/urandom | xxd -p) > /tmp/born; echo serving; exec sleep 9999"
    release = shop.build("service", recipe=recipe(), start=service, ready="test -s /tmp/born")
    assert release.start_command == ["/bin/sh", "-c", service]
    one, two = shop.create(template="service"), shop.create(template="service", idle_timeout=1)
    born = one.files.read_text("/tmp/born")
    assert two.files.read_text("/tmp/born") == born
    assert one.run(f"cat /proc/{born.split()[0]}/comm").stdout == "sleep\n"
    assert next(iter(one.process(one.sessions()[-1].id))).text == "serving\n"
    eventually(lambda: two.refresh().state == "suspended")

    child = shop.build("child", recipe=recipe(base="service"), ready="true", ready_timeout=9)
    assert child.start_command == release.start_command

    pool = Pools.set(1, "service", **shop.where)
    eventually(lambda: any(p.ready_slots for p in Pools.list(**shop.where) if p.id == pool.id))
    assert shop.create(template="service").files.read_text("/tmp/born") == born
    Pools.delete(pool.id, **shop.where)
    eventually(lambda: shop.settled_pool() is not None)


def test_a_service_that_never_gets_ready_fails_the_build(shop):
    with pytest.raises(BuildError, match=r"(?s)ended with code 3.*no such port"):
        shop.build("broken", recipe=recipe(), start="echo no such port; exit 3", ready="false")
    with pytest.raises(BuildError, match=r"(?s)did not pass within 1 s.*refused"):
        shop.build("broken", recipe=recipe(), ready="echo refused; false", ready_timeout=1)
    with pytest.raises(FailedPreconditionError, match="no build of template broken has succeeded"):
        shop.create(template="broken")


def test_releases_are_tagged_deleted_and_collected(shop):
    def on_disk():
        return {path.name for path in shop.paths.templates.iterdir()}

    def tags():
        return [release.tags for release in Template.get("tagged", **shop.where).releases]

    old = shop.build("tagged", recipe=recipe({"env": {"vars": {"V": "1"}}}), tags=["v1", "latest"])
    new = shop.build("tagged", recipe=recipe({"env": {"vars": {"V": "2"}}}))
    assert tags() == [["latest"], ["v1"]]
    box = shop.create(template="tagged:v1")
    with pytest.raises(FailedPreconditionError, match="its tags are latest, v1"):
        shop.create(template="tagged:v3")
    shop.cli("template", "tag", "tagged", "v2")
    shop.cli("template", "rm", "tagged:v1")
    assert tags() == [["latest", "v2"], []]
    assert old.content_hash[:19] in shop.cli("template", "ls").stdout.decode()

    bases = len(list(shop.paths.home.glob("bases/sha256-*")))
    assert Template.prune(**shop.where) >= 1
    assert {old.content_hash, new.content_hash} & on_disk() == {new.content_hash}
    assert len(list(shop.paths.home.glob("bases/sha256-*"))) < bases
    shop.cli("template", "rm", "tagged")
    assert new.content_hash not in on_disk()
    assert box.fork()[0].run("echo $V").stdout == "1\n"
    with pytest.raises(NotFoundError, match="no template tagged"):
        shop.create(template="tagged")
    with pytest.raises(ConflictError, match="built in"):
        shop.build("seed", recipe=recipe())


def test_organizations_share_no_template_blob_or_cached_step(shop, tmp_path):
    key = shop.cli("keys", "create", "--org", "rivals").stdout.decode().strip()
    digest = hashlib.sha256(b"private").hexdigest()
    step = {"copy": {"dest": "/private", "blob_sha256": digest}}
    steps = {"origin": {"from_scratch": {}}, "steps": [step]}
    with shop.http() as ours, shop.http(key) as theirs:
        ours.put(f"{ADMIN}/blobs/{digest}", content=b"private")
        release = shop.build("private", recipe=steps)
        job = ours.get(f"{ADMIN}/templates/private/builds").json()["data"][0]["job_id"]
        listed = [each["name"] for each in theirs.get("/v1/templates").json()["data"]]
        assert listed == ["base", "code-interpreter", "docker", "seed"]
        assert theirs.get(f"{ADMIN}/blobs/{digest}").status_code == 404
        with pytest.raises(FailedPreconditionError, match="not uploaded"):
            shop.build("private", recipe=steps, token=key)
        assert theirs.get(f"{ADMIN}/templates/private/builds/{job}/logs").status_code == 404
        for base in (release.content_hash, "busybox"):
            with pytest.raises(NotFoundError):
                shop.build("private", recipe=recipe(base=base), token=key)

        theirs.put(f"{ADMIN}/blobs/{digest}", content=b"private")
        shop.build("private", recipe=steps, token=key)
        assert "(cached)" not in shop.printed


@pytest.mark.slow
def test_a_build_can_be_canceled_and_outlives_its_server(shop):
    with shop.http() as api:
        path = start(api, "slow", recipe("echo begun; sleep 9999"))
        follow_until(api, path, "begun\n")
        assert api.delete(f"{ADMIN}/templates/slow").status_code == 409
        assert api.post(f"{path}:cancel").json()["state"] == "canceled"

        path = start(api, "slow", recipe("echo 1 > /one", "echo $((6*7)); sleep 2; echo 2 > /two"))
        last = follow_until(api, path, "42\n")["_id"]
    shop.kill()
    shop.start()
    with (
        shop.http() as api,
        api.stream("GET", f"{path}/logs", headers=EVENTS | {"last-event-id": str(last)}) as got,
    ):
        *lines, end = events(got)
    assert end["build"]["state"] == "succeeded"
    assert "".join(each["text"] for each in lines).count("(cached)") == 1
    assert shop.create(template="slow").run("cat /one /two").stdout == "1\n2\n"
