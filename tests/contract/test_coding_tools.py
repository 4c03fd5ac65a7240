"""The shell, reading by lines, edits and searches, on every runtime."""

import pytest

from spacebox import ConflictError, ForbiddenError, InvalidRequestError, Line, Match, NotFoundError
from spacebox.client.coding import search

PROJECT = r"""
mkdir -p /tmp/project && cd /tmp/project && mkdir -p .git src/out src/deep build .github locked
printf 'build/\n*.log\n/src/out\n' > .gitignore
for f in .git/config build/a.py src/out/b.py src/c.log .github/ci.yml; do echo needle > $f; done
printf 'one\r\ntwo Needle\r\nthree needle\r\n' > src/crlf.py
printf 'needle\0binary' > src/data.bin
printf 'caf\351 needle\n' > 'src/deep/a b:1.py'
{ printf '%3000s' ''; printf 'needle%3000s\n' ''; } > src/long.js
chmod 0 locked; ln -s src link
"""


@pytest.fixture(scope="module")
def project(shared_server):
    box = shared_server.resident
    box.run(PROJECT).check()
    yield box.files
    box.files.remove("/tmp/project", recursive=True, user="root")


def test_a_shell_outlasts_a_timeout_a_suspend_and_a_fork(fresh):
    shell = fresh.shell()
    assert shell.directory() == "."
    shell.run("python3 -m venv --without-pip v && . v/bin/activate; cd /tmp; N=1").check()
    shell.run("tail -f /dev/null & server=$!").check()
    stuck = shell.run("N=lost; echo begun; while :; do :; done", timeout=3)
    assert (stuck.reason, stuck.stdout) == ("timeout", "begun\n")
    fresh.suspend()
    fresh.wake()
    (child,) = fresh.fork()
    child.shell().run("N=2; deactivate").check()

    state = "kill -0 $server && echo $PWD $N $(command -v python3)"
    assert shell.run(state).stdout == "/tmp 1 /home/user/v/bin/python3\n"
    assert child.shell().run(state).stdout == "/tmp 2 /usr/bin/python3\n"
    assert shell.directory() == "/tmp"
    assert fresh.shell("other").run("echo $N").stdout == "\n"
    assert fresh.shell(user="root").run("echo $N $USER").stdout == "root\n"
    shell.reset()
    assert shell.run("echo $PWD $N").stdout == "/home/user\n"


def test_grep_passes_over_what_is_ignored_and_its_lines_can_be_read(project):
    found = project.grep("needle", "/tmp/project")
    assert [(each.path.removeprefix("/tmp/project/"), each.line) for each in found.items] == [
        *((".github/ci.yml", 1), ("src/crlf.py", 3), ("src/deep/a b:1.py", 1), ("src/long.js", 1))
    ]
    assert found.items[-1].text == f"…{' ' * 100}needle{' ' * 394}…"
    assert (found.truncated, ["locked" in each for each in found.problems]) == (False, [True])
    path, line, text, _ = found.items[1]
    assert project.read_lines(path, line, 1).lines == [Line(line, text)] == [(3, "three needle")]


def test_grep_takes_options(project):
    file = "/tmp/project/link/crlf.py"
    assert project.grep("o needle$", file, ignore_case=True, context=1).items == [
        *(Match(file, 1, "one", True), Match(file, 2, "two Needle")),
        Match(file, 3, "three needle", True),
    ]
    found = project.grep("needle", "/tmp/project", glob="*.py", include_ignored=True, limit=2)
    assert (
        str(found) == "/tmp/project/build/a.py:1:needle\n/tmp/project/src/crlf.py:3:three needle\n"
    )
    assert found.truncated
    assert project.grep("--(", "/tmp/project/src", literal=True).items == []
    with pytest.raises(InvalidRequestError, match="unclosed group"):
        project.grep("(", "/tmp/project/src")
    with pytest.raises(InvalidRequestError, match="within one line"):
        project.grep("one\ntwo", "/tmp/project/src")
    with pytest.raises(NotFoundError, match="/missing"):
        project.grep("a", "/missing")


def test_a_glob_does_not_bring_back_what_is_ignored(project):
    assert project.glob("*.{py,log}", "/tmp/project/src").items == [
        *("/tmp/project/src/crlf.py", "/tmp/project/src/deep/a b:1.py")
    ]
    everything = project.glob("**", "/tmp/project", include_ignored=True).items
    assert ("/tmp/project/src/c.log" in everything, len(everything)) == (True, 9)


@pytest.mark.parametrize("start", [b"\xef\xbb\xbf", b"# caf\xe9\r\n"], ids=["bom", "latin-1"])
def test_an_ignore_file_saved_on_windows_is_read_as_git_reads_it(box, start):
    top = "/tmp/a [b]"
    box.files.write(f"{top}/.gitignore", start + b"build/\r\n*.log\r\n/src/out\r\n!kept.log")
    box.files.write(f"{top}/src/.gitignore", "/local\n!src.log\n")
    box.files.write(f"{top}/.git/info/exclude", "excluded\n")
    kept = ["kept.log", "local", "out", "src/build", "src/deep/local", "src/src.log"]
    ignored = ["build/a", "src/deep/build/a", "src/a.log", "src/out/a", "src/local", "src/excluded"]
    for name in kept + ignored:
        box.files.write(f"{top}/{name}", "needle")

    found = box.files.grep("needle", top)
    assert [each.path for each in found.items] == [f"{top}/{name}" for name in kept]
    assert found.problems == []
    in_src = [f"{top}/{name}" for name in kept if name.startswith("src/")]
    assert box.files.glob("[!.]*", f"{top}/src").items == in_src
    box.files.remove(top, recursive=True)


REPOSITORIES = r"""
mkdir -p /tmp/outer && cd /tmp/outer && mkdir -p repo/src/deep repo/src/locked repo/module
git init -q repo; echo 'gitdir: elsewhere' > repo/module/.git
echo '*' > .gitignore; echo excluded > repo/.git/info/exclude; echo by-rg > .rgignore
printf '\357\273\277*.log\r\n/\r\ncaf\351\r\n' > repo/.gitignore
cd repo; touch module/a.log; cd src/deep; touch a.log by-rg cafe excluded "$(printf 'caf\351')"
chmod 0 ../locked; ln -s outer/repo/src /tmp/shortcut
"""


def test_a_rewritten_ignore_file_applies_only_where_git_applies_it(box):
    box.run(REPOSITORIES).check()
    found = box.files.glob("[!.]*", "/tmp/outer/repo", timeout=None)
    assert found.items == ["/tmp/outer/repo/module/a.log", "/tmp/outer/repo/src/deep/cafe"]
    assert [each.split(":")[0] for each in found.problems] == ["./src/locked"]
    assert box.files.glob("*", "/tmp/shortcut/deep").items == ["/tmp/shortcut/deep/cafe"]
    box.run("rm -r /tmp/outer /tmp/shortcut", user="root").check()


def test_more_rules_than_ripgrep_can_compile_together_are_left_as_they_are(box):
    top = f"/tmp/{'long' * 50}"
    box.files.write(f"{top}/.gitignore", "\ufeff" + "".join(f"a{n}\n" for n in range(3000)))
    box.files.write(f"{top}/a1", "")
    found = box.files.glob("a*", top)
    assert (found.items, found.problems) == ([], [])
    box.files.remove(top, recursive=True)


def test_a_question_mark_matches_any_one_character(box):
    box.files.write("/tmp/accents/café", "")
    assert box.files.glob("caf?", "/tmp/accents").items == ["/tmp/accents/café"]
    box.files.remove("/tmp/accents", recursive=True)


def test_a_line_with_many_matches_is_sent_only_once(box, monkeypatch):
    monkeypatch.setattr(search, "_MAX_OUTPUT_BYTES", 2_000_000)
    box.run("yes e | head -c 1000000 | tr '\\n' ' ' > /tmp/min.js").check()
    found = box.files.grep("e", "/tmp/min.js")
    assert (str(found), found.truncated) == (f"/tmp/min.js:1:{'e ' * 250}…\n", False)
    box.files.remove("/tmp/min.js")


def test_a_search_that_times_out_keeps_what_it_found(box):
    # ripgrep waits for ever to read this .ignore.
    box.run("mkdir -p /tmp/slow/z; cd /tmp/slow; echo needle > a; mkfifo z/.ignore").check()
    found = box.files.grep("needle", "/tmp/slow", timeout=8)
    assert (str(found), found.truncated) == ("/tmp/slow/a:1:needle\n", True)
    box.files.remove("/tmp/slow", recursive=True)


def test_an_edit_needs_one_exact_match_and_keeps_the_mode(box):
    path = "/tmp/edited.sh"
    box.files.write(path, "a = 1\nb = 1\n", mode=0o750)
    with pytest.raises(ConflictError, match="at lines 1, 2"):
        box.files.edit(path, " = 1", " = 2")
    assert box.files.edit(path, "b = 1", "b = 'é'").line == 2
    assert box.files.edit(path, " = ", "=", replace_all=True).replacements == 2
    assert (box.files.read_text(path), box.files.stat(path).mode) == ("a=1\nb='é'\n", 0o750)
    with pytest.raises(ForbiddenError):
        box.files.edit("/etc/passwd", "root:x", "root:")
    box.files.remove(path)
