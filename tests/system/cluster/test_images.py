"""Images, Dockerfiles and commits, with the pulls and the builds on a remote node."""

import socket
from contextlib import ExitStack, closing

import pytest

from spacebox import Template
from tests.support import oci, pulls
from tests.support.cluster.remote import RemoteHome, Services

pytestmark = pytest.mark.cluster


def test_a_node_pulls_builds_commits_and_gives_up_a_pull(tmp_path):
    with ExitStack() as stack:
        registry = stack.enter_context(oci.Registry(tmp_path / "registry"))
        silent = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        home = RemoteHome(
            stack.enter_context(closing(Services(tmp_path / "services"))),
            tmp_path / "home",
            private_registries=[registry.address, pulls.address_of(silent)],
            insecure_registries=[registry.address],
        )
        stack.enter_context(closing(home)).start()
        where, lines = {"url": home.url, "token": home.token}, []
        reference = registry.push("app", oci.Image([oci.busybox_layer()], {"Env": ["WORD=base"]}))

        box = home.create(image=reference, on_progress=lines.append)
        assert (box.run("echo $WORD | tee /made").stdout, bool(lines)) == ("base\n", True)
        Template.commit("committed", box.id, **where)
        box.suspend()
        box.wake()
        assert box.files.read_text("/made") == "base\n"

        (context := tmp_path / "context").mkdir()
        dockerfile = f"FROM committed AS old\nFROM {reference}\nCOPY --from=old /made /$WORD"
        (context / "Dockerfile").write_text(dockerfile)
        Template.build("built", context, **where)
        assert home.create(template="built").files.read_text("/base") == "base\n"

        assert "deleted during its pull" in pulls.delete_during_a_pull(home, silent).text
        home.delete_all_and_check()
