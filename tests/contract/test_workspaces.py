"""Terminals, ports, watches and built templates, on every runtime."""

import os

from spacebox import Template
from tests.integration.api.sessions.helpers import serve, visit
from tests.support import oci
from tests.support.home import eventually


def test_a_terminal_a_port_and_a_watch_outlast_a_suspend(server, fresh):
    terminal, data = fresh.terminal(), os.urandom(2**21)
    terminal.write("kept=$((6*7))\n")
    fresh.files.write("big", data)
    serve(fresh, 8000)
    link = fresh.ports.open(8000).preview_url.replace("/?", "/big?")
    with fresh.files.watch(".") as watch:
        fresh.suspend()
        fresh.wake()
        assert next(watch).kind == "resync"
        terminal.write("echo $kept > answer; exit\n")
        assert next(watch).path == "/home/user/answer"
    assert terminal.wait().exit_code == 0
    assert fresh.files.read_text("answer") == "42\n"
    assert visit(server, link).content == data


def test_a_built_template_is_born_with_its_service_running(server, tmp_path):
    where = {"url": server.url, "token": server.token}
    archive = oci.oci_archive(tmp_path / "image.tar", oci.Image([oci.busybox_layer()]))
    small = {"memory_mib": 192, "disk_mib": 64, **where}
    Template.build("small", archive=archive, **small)
    recipe = {
        "origin": {"from_template": {"base": "small"}},
        "build_config": {"memory_bytes": 192 * 2**20},
        "steps": [{"run": {"command": "mkdir /www; echo built > /www/index.html"}}],
    }
    ready = "wget -qO- 127.0.0.1"
    Template.build("served", recipe=recipe, start="exec httpd -f -h /www", ready=ready, **small)

    box = server.create(template="served")
    assert (box.info.boot_mode, box.info.memory_mib) == ("snapshot", 192)
    assert visit(server, box.ports.open(80).preview_url).text == "built\n"
    for name in ("small", "served"):
        Template.delete(name, **where)
    eventually(lambda: not any(server.paths.templates.glob("[!.]*")))

    # It needs its template no more, and starts its service again when it boots.
    box.stop()
    box.wake()
    assert box.run(ready).stdout == "built\n"
