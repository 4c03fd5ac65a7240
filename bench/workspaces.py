"""Rebuilding a template, and creating from a large one."""

import subprocess
from functools import partial

from bench.commands import first_command, in_turns
from bench.report import at_most, compare
from spacebox import Template
from spacebox.cli.bench.measurements import milliseconds
from tests.support.home import Home

DOCKERFILE = """FROM seed
WORKDIR /app
COPY --chown=user app.py .
RUN python3 -m compileall -q . && git init -q .
"""


def rebuild(where, context):
    (context / "app.py").write_text("print('hello')\n")
    (context / "Dockerfile").write_text(DOCKERFILE)
    build = partial(Template.build, "app", context, **where)
    first, *again = (milliseconds(build) for _ in range(8))
    compare("An unchanged rebuild", again, "The first build", [first], at_most(0.05))


def large_template(home, where, context):
    with (context / "ballast").open("wb") as file:  # Random, so that the image is as large.
        subprocess.run(["head", "-c", "2G", "/dev/urandom"], stdout=file, check=True)
    (context / "Dockerfile").write_text("FROM seed\nCOPY ballast /\n")
    assert Template.build("large", context, **where).artifact_size_bytes > 2**31
    large, seed = in_turns(
        15, *(partial(first_command, home, template=t) for t in ("large", "seed"))
    )
    compare("Create and a first command, 2 GiB template", large, "`seed`", seed, at_most(1.2))


def run(scratch, quick):
    home = Home(scratch / "workspaces").start()
    where = {"url": home.url, "token": home.token}
    (context := scratch / "context").mkdir()
    try:
        rebuild(where, context)
        if not quick:
            large_template(home, where, context)
    finally:
        home.close()
