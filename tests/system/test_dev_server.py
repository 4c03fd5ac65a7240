"""A real Vite project, from its Dockerfile to hot reload in a browser."""

import json
import subprocess
from urllib.parse import urlsplit

import pytest

from spacebox.images.debian import Debian, default_suite
from spacebox.node.host_assets import host_arch
from tests.integration.api.sessions.helpers import Screen, browser
from tests.integration.node.builds.helpers import context
from tests.support.home import installed

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2400)]

DOCKERFILE = """\
FROM seed
USER root
RUN apt-get -q update && apt-get -qy install --no-install-recommends nodejs
USER user
WORKDIR /app
COPY --chown=user . .
HEALTHCHECK CMD curl -fs localhost:5173/main.js
CMD ["node", "node_modules/vite/bin/vite.js"]
"""
FILES = {
    "package.json": json.dumps({"type": "module", "dependencies": {"vite": "5"}}),
    "index.html": '<h1></h1><script type="module" src="/main.js"></script>',
    "main.js": 'document.querySelector("h1").textContent = "one";\nimport.meta.hot.accept();\n',
}


def test_vite_replaces_a_module_that_is_edited_in_the_shell(make_home, tmp_path):
    archives = [line.split()[1] for line in Debian(default_suite(), host_arch()).sources()]
    if not archives:
        pytest.skip("this host has no Debian archive configured")
    mirrors = sorted({urlsplit(each).netloc.rpartition("@")[2] for each in archives})
    project = context(tmp_path / "project", DOCKERFILE, FILES)
    subprocess.run(
        [installed("npm", "npm"), "install", "--silent", "--no-audit"], cwd=project, check=True
    )

    home = make_home(egress_mirrors=mirrors).start()
    flags = [f"--allow={each}" for each in mirrors]
    home.cli("template", "build", "web", "-f", "Dockerfile", ".", *flags, cwd=project)
    sandbox = home.cli("create", "--template", "web").stdout.decode().strip()
    with browser() as chromium, Screen(home, "shell", sandbox) as screen:
        page = chromium.new_page()
        page.set_default_timeout(180_000)
        with page.expect_console_message(lambda message: "connected" in message.text):
            page.goto(home.cli("preview", sandbox, "5173").stdout.decode().strip())
        page.wait_for_selector("h1:text('one')")
        page.evaluate("window.same = true")
        screen.expect("$ ")
        screen.type("sed -i s/one/two/ main.js\r")
        page.wait_for_selector("h1:text('two')")
        assert page.evaluate("window.same")
