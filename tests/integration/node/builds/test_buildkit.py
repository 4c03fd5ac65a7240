"""What BuildKit added to Dockerfiles, and what a Dockerfile inherits from its base."""

import pytest

from spacebox import BuildError, Template
from tests.integration.node.builds.helpers import context
from tests.support import oci

MOUNTS = """\
FROM busybox AS main
ARG ROUND
COPY --from=tools --parents --exclude=**/*.tmp /src/./**/lib /parents/
COPY --chmod=go-r,u+X input/ /modes/
WORKDIR /work
RUN --mount=type=cache,target=/cache,uid=65534 \\
    --mount=source=input/file,target=/new/place/file \\
    --mount=from=tools,source=/src/a,target=tools,rw \\
    --mount=type=tmpfs,target=/scratch,size=1m \\
    --mount=type=secret,id=key --mount=type=secret,id=key,env=KEY --mount=type=secret,id=unset \\
    <<END
set -e
echo $ROUND >> /cache/rounds
{ cat /cache/rounds /new/place/file tools/lib/kept; stat -c '%u %a' /cache /run/secrets/*; } > seen
test "$(cat /run/secrets/key)" = "$KEY" && echo $KEY | wc -c >> seen
touch tools/discarded /scratch/discarded
if touch /new/place/file || head -c 2000000 /dev/zero > /scratch/large; then exit 1; fi
END
RUN --mount=type=secret,id=key,target=/app/key mv /app /moved
RUN --network=none ip -o link | cut -d' ' -f2 >> seen
RUN ip -o link | grep -c eth0 >> seen

FROM busybox AS tools
RUN mkdir -p /src/a/lib /src/b; echo tool > /src/a/lib/kept; touch /src/a/lib/x.tmp /src/b/other

FROM main
"""


def test_mounts_serve_their_step_and_reach_no_layer(shop, tmp_path):
    context(tmp_path, MOUNTS, {"input/file": "input\n"})
    (secret := tmp_path / "key").write_text("correct-horse")
    flags = ["--build-arg", "ROUND=one", "--secret", f"id=key,src={secret}"]
    shop.cli("template", "build", "mounts", str(tmp_path), *flags)
    shop.build("mounts", tmp_path, build_args={"ROUND": "two"}, build_secrets={"key": "abc"})

    box = shop.create(template="mounts")
    assert box.run("cat seen").stdout.splitlines() == [
        *("one", "two", "input", "tool", "65534 755", "0 400", "4", "lo:", "1")
    ]
    assert box.run("ls -d /cache /new /scratch /run /work/*").stdout == "/work/seen\n"
    assert box.run("find /parents -type f").stdout == "/parents/a/lib/kept\n"
    assert box.run("stat -c %a /modes/file").stdout == "600\n"
    for path in (*shop.paths.build_cache.glob("*/*"), *shop.database_files()):
        assert b"correct-horse" not in path.read_bytes()


def test_a_cache_is_its_organizations_and_outlasts_a_failed_step(shop, tmp_path):
    archive = oci.docker_archive(tmp_path / "base.tar", oci.Image([oci.busybox_layer()]))
    other = shop.cli("keys", "create", "--org", "cachers").stdout.decode().strip()
    shop.build("busybox", archive=archive, token=other)
    step = "RUN --mount=type=cache,id=shared,target=/c echo found: $(ls /c); touch /c/old; false"
    context(tmp_path, f"FROM busybox\n{step}")
    for token, found in (
        (shop.token, "found:\n"),
        (shop.token, "found: old\n"),
        (other, "found:\n"),
    ):
        with pytest.raises(BuildError, match="ended with code 1"):
            shop.build("cached", tmp_path, token=token)
        assert found in shop.printed


STALE_OUTPUT = """\
FROM busybox AS first
COPY source /
RUN --mount=type=cache,target=/out test /out/built -nt /source || cp /source /out/built
FROM first
RUN --mount=type=cache,target=/out cp /out/built /built
"""


def test_a_changed_source_is_newer_than_what_a_cache_mount_holds(shop, tmp_path):
    for text, no_cache in (("one", False), ("two", False), ("three", True)):
        shop.build("made", context(tmp_path, STALE_OUTPUT, {"source": text}), force=no_cache)
        assert shop.create(template="made").files.read_text("/built") == text


def test_a_child_inherits_onbuild_and_the_entrypoint(shop, registry, logged_in, tmp_path):
    config = {
        "Env": ["PATH=/bin", "NAME=greeting"],
        "Entrypoint": ["sh", "-c", 'echo "$0 $*" > /started; exec sleep 9999', "entrypoint"],
        "OnBuild": ["COPY $NAME /copied"],
    }
    parent = registry.push("parent", oci.Image([oci.busybox_layer()], config))
    dockerfile = f'FROM {parent}\nONBUILD ENV LATER=set\nCMD ["argument"]'
    release = shop.build("child", context(tmp_path, dockerfile, {"greeting": "hello\n"}))
    assert (release.start_command, release.warning) == ([*config["Entrypoint"], "argument"], None)
    box = shop.create(template="child")
    assert box.run("cat /copied /started; echo $LATER").stdout == "hello\nentrypoint argument\n\n"

    (tmp_path / "greeting").unlink()
    shop.build("grandchild", context(tmp_path, 'FROM child\nCMD ["other"]'))
    box = shop.create(template="grandchild")
    assert box.run("cat /started; echo $LATER").stdout == "entrypoint other\nset\n"


def test_a_start_command_that_fails_is_reported_and_its_image_can_be_used(shop, tmp_path):
    context(tmp_path, "FROM busybox\nENTRYPOINT sleep 2; echo usage: tool FILE; exit 2")
    release = shop.build("tool", tmp_path)
    for said in (
        release.warning,
        shop.printed,
        Template.get("tool", **shop.where).releases[0].warning,
    ):
        assert "ended with code 2" in said
        assert "usage: tool FILE" in said
    assert shop.create(template="tool").run("echo works").stdout == "works\n"
    with pytest.raises(BuildError, match="ended with code 3"):
        shop.build("tool", tmp_path, start="sleep 2; exit 3")


def test_an_organizations_own_docker_template_comes_first(shop, tmp_path):
    shop.build("docker", context(tmp_path, "FROM busybox\nENV OWN=yes"))
    shop.build("derived", context(tmp_path, "FROM docker"))
    for name in ("docker", "derived"):
        assert shop.create(template=name).run("echo $OWN").stdout == "yes\n"
    Template.delete("docker", **shop.where)
    assert "Docker engine" in Template.get("docker", **shop.where).description
