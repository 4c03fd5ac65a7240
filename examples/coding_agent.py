"""A coding agent's day: a private repository goes in, and a diff comes out.

    python examples/with_private_git.py python examples/coding_agent.py

It clones GIT_URL with GIT_TOKEN, which never enters the sandbox, and writes fix.diff.
"""

import os
from urllib.parse import urlsplit

from spacebox import Sandbox

NAME = "coding-agent"
# Git asks this for the password. The guest's GIT_TOKEN is a placeholder, which the gateway swaps.
HELPER = '!f() { echo username=x-access-token; echo "password=$GIT_TOKEN"; }; f'
TESTS = ["python3", "-B", "-m", "unittest"]


def work(url, token):
    host = urlsplit(url).netloc
    box = Sandbox.get_or_create(NAME, "seed", allow=[host], secrets={f"GIT_TOKEN@{host}": token})
    if "repo" not in [entry.name for entry in box.files.list()]:
        box.run(["git", "clone", "--config", f"credential.helper={HELPER}", url, "repo"]).check()
    print("cloned; in the guest, GIT_TOKEN is", box.run("echo $GIT_TOKEN").stdout.strip())
    print("tests before:", box.run(TESTS, cwd="repo").stderr.splitlines()[-1])

    # Here your model would read the failure, and choose the edit.
    source = box.files.read_text("repo/stats.py")
    box.files.write("repo/stats.py", source.replace("//", "/"))
    print("tests after:", box.run(TESTS, cwd="repo").check().stderr.splitlines()[-1])

    box.suspend()


def collect(destination):
    """This could be another program, on another day: it needs only the name."""
    box = Sandbox.connect(NAME)
    print(f"found {NAME}: {box.info.state}")
    box.wake()
    # Staged first, so that new files are in the diff too.
    box.run("git add --all && git diff --cached --binary > ~/fix.diff", cwd="repo").check()
    box.files.download("fix.diff", destination)
    box.delete()
    print(f"wrote {destination}")


if __name__ == "__main__":
    if not {"GIT_URL", "GIT_TOKEN"} <= os.environ.keys():
        raise SystemExit(f"GIT_URL and GIT_TOKEN must be set.\n\n{__doc__}")
    work(os.environ["GIT_URL"], os.environ["GIT_TOKEN"])
    collect("fix.diff")
