import re
import tarfile

import pytest

from tests.integration.api.sessions.helpers import GUEST_SERVER, Screen, browser
from tests.integration.node.builds.helpers import context, recipe

DOCKERFILE = """\
ARG BASE=busybox
FROM $BASE AS tools
ARG GREETING=hello
RUN mkdir -p /out/lib && echo "$GREETING" > /out/greeting && ln /out/greeting /out/lib/twin \\
    # Owners and modes come along.
    && chown 5:6 /out/greeting && chmod 4750 /out/greeting

FROM ${BASE}
RUN echo app:x:1000:1000::/home/app:/bin/sh >> /etc/passwd; sleep 1000 &
ENV PATH=/app/bin:$PATH DERIVED="${FROM_BASE}-and-more"
USER app
WORKDIR /app
COPY --chown=app src/ ./
COPY --from=tools /out/ /opt/out/
COPY --from=tools /out/greeting /opt/renamed
ADD bundle.tar.gz /opt/
COPY --chmod=755 <<'END' bin/hello
#!/bin/sh
echo "hello from $0"
END
SHELL ["/bin/ash", "-ec"]
RUN <<END
id -un > built-by
pidof sleep > leftovers || true
END
"""
FILES = {"src/main.txt": "one", "src/secret.env": "x", ".dockerignore": "**/*.env\n"}


def test_a_dockerfile_builds_and_each_step_is_cached(shop, tmp_path):
    context(tmp_path, DOCKERFILE, FILES)
    with tarfile.open(tmp_path / "bundle.tar.gz", "w:gz") as bundle:
        bundle.add(tmp_path / "src/main.txt", "bundle/inside")
    first = shop.build("whole", tmp_path, build_args={"GREETING": "hi $there"})
    assert "(cached)" not in shop.printed

    box = shop.create(template="whole")
    for command, expected in {
        "id -un; pwd; echo $DERIVED $GREETING": "app /app base-and-more",
        "hello": "hello from /app/bin/hello",
        "ls; cat built-by leftovers": "bin built-by leftovers main.txt app",
        "stat -c %U . main.txt bin/hello; cat /opt/bundle/inside": "app app root one",
        "stat -c '%u:%g %a %h' /opt/out/lib/twin /opt/renamed": "5:6 4750 2 5:6 4750 1",
        "cat /etc/hostname": f"sbx-{box.id[-12:]}",
    }.items():
        assert " ".join(box.run(command).check().stdout.split()) == expected
    assert box.files.read_text("/opt/renamed", user="root") == "hi $there\n"

    # As another editor would save it.
    saved = DOCKERFILE.replace("\n", "\r\n").replace("RUN", "run").replace("COPY", "Copy")
    (tmp_path / "Dockerfile").write_bytes(saved.encode("utf-8-sig"))
    again = shop.build("whole", tmp_path, build_args={"GREETING": "hi $there"})
    assert again.content_hash == first.content_hash
    assert shop.printed.count("(cached)") == 9

    (tmp_path / "src/main.txt").write_text("two")
    shop.build("whole", tmp_path, build_args={"GREETING": "hi $there"})
    assert shop.printed.count("(cached)") == 3
    assert shop.create(template="whole").run("cat main.txt built-by").stdout == "twoapp\n"
    assert box.run("cat main.txt").stdout == "one"


@pytest.mark.slow
def test_a_template_holds_exactly_what_its_steps_left(shop):
    make = (
        "mkdir -p /t/kept/deep /t/moved/deep /t/remade /t/to-file /t/gone; cd /t; "
        "for f in kept/a kept/b kept/deep/c moved/deep/d remade/e to-file/f gone/g to-dir; "
        "do echo $f > $f; done"
    )
    shop.build("before", recipe=recipe(make))
    describe = "cd /t; find . | sort | xargs stat -c '%N %F %a %u'; cat $(find . -type f | sort)"
    steps = [
        "cd /t; rm kept/a; chmod 600 kept/deep/c; mv moved elsewhere; rm -r gone remade; "
        "mkdir remade new new/sub; echo 1 > remade/h; echo 2 > new/sub/i; mkfifo pipe",
        "cd /t; rm -r to-file to-dir; echo 3 > to-file; mkdir to-dir; mv new newer; "
        "echo 4 >> elsewhere/deep/d; ln -s kept link; mv kept/deep deep; chown 7 kept",
        "cd /t; rm -r deep remade/h; mkdir deep; mv elsewhere moved; echo 5 > newer/sub/i",
        f"({describe}) > /expected",
    ]
    shop.build("after", recipe=recipe(*steps, base="before"))
    box = shop.create(template="after")
    assert "./moved/deep/d regular file" in (expected := box.files.read_text("/expected"))
    assert box.run(describe).stdout == expected


def test_a_step_that_fails_is_named_with_its_line_and_what_it_was_denied(shop, tmp_path):
    context(tmp_path, "FROM busybox\n\nRUN printf 'oh \\033[2Jno\\n'; wget -q http://example.com\n")
    result = shop.cli("template", "build", "failing", str(tmp_path), check=False)
    said = result.stderr.decode()
    assert result.returncode == 1
    assert "oh \\x1b[2Jno\n" in said
    assert "spacebox: line 3: RUN printf" in said
    assert "--allow 'example.com'" in said

    context(tmp_path, "FROM busybox\nRUN --device=gpu true\nENV A=${MISSING:?}\n")
    result = shop.cli("template", "build", "failing", str(tmp_path), check=False)
    assert re.search(rb"line 2: RUN --device.*\n.*line 3: MISSING", result.stderr)


PAGE = """<h1>{}</h1><script>
const socket = new WebSocket(`ws://${{location.host}}/reload`);
socket.onmessage = ({{data}}) => data == "reload" ? location.reload() : document.title = data;
</script>"""
WEB = """\
FROM seed
WORKDIR /app
COPY --chown=user . .
EXPOSE 3000
HEALTHCHECK CMD curl -fs localhost:3000
CMD ["python3", "server.py", "127.0.0.1", "3000"]
"""


@pytest.mark.slow
def test_from_a_dockerfile_to_a_page_that_reloads_when_it_is_edited_in_a_shell(shop, tmp_path):
    context(
        tmp_path, WEB, {"server.py": GUEST_SERVER.read_text(), "index.html": PAGE.format("one")}
    )
    shop.cli("template", "build", "web", "-f", "Dockerfile", ".", cwd=tmp_path)
    sandbox = shop.cli("create", "--template", "web").stdout.decode().strip()
    url = shop.cli("preview", sandbox, "3000").stdout.decode().strip()
    with browser() as chromium, Screen(shop, "shell", sandbox) as screen:
        page = chromium.new_page()
        page.goto(url)
        assert page.inner_text("h1") == "one"
        page.wait_for_function("document.title == 'watching'")
        screen.expect("$ ")
        screen.type("sed -i s/one/two/ index.html\r")
        page.wait_for_selector("h1:text('two')")
