import hashlib
import io
import os
import subprocess
import tarfile
import tracemalloc
from pathlib import Path

import pytest

from spacebox.client.builds.dockerfile import image_archive, limits, translate
from spacebox.model.errors import BuildError, InvalidRequestError
from spacebox.model.templates import recipe
from spacebox.model.templates.builds import BaseConfig
from spacebox.util.shell_words import expand

BASES = {
    "configured": BaseConfig("", {"HOME": "/home/app", "V": "3"}, shell=["bash", "-c"]),
    "triggering": BaseConfig("", onbuild=["COPY file /app/", "RUN <<A\nmake\nA"]),
}


def inspect(reference):
    if reference == "absent":
        raise BuildError("there is no image absent")
    return BASES.get(reference, BaseConfig("linux/amd64"))


class Project:
    def __init__(self, directory):
        self.root, self.scratch = directory / "context", directory / "scratch"
        self.dockerfile = directory / "Dockerfile"
        self.root.mkdir()

    def write(self, *names, content=None):
        for name in names:
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_bytes(name.encode() if content is None else content)

    def translate(self, text, **options):
        self.dockerfile.write_bytes(text.encode() if isinstance(text, str) else text)
        self.last = translate(self.dockerfile, self.root, self.scratch, inspect, **options)
        assert recipe.Recipe.model_validate(self.last.recipe).blobs == set(self.last.blobs)
        for digest, path in self.last.blobs.items():
            assert hashlib.sha256(path.read_bytes()).hexdigest() == digest
        return unlabelled(self.last.recipe)

    def steps(self, body, **options):
        return self.translate(f"FROM base\n{body}\n", **options)["steps"]

    def members(self, step):
        with tarfile.open(self.last.blobs[step["copy"]["archive_sha256"]], "r:") as tar:
            return {
                each.name: (each, tar.extractfile(each).read() if each.isreg() else None)
                for each in tar
            }

    def copied(self, body, **options):
        return list(self.members(self.steps(body, **options)[-1]))


def unlabelled(value):
    if isinstance(value, dict):
        return {key: unlabelled(each) for key, each in value.items() if key != "label"}
    return [unlabelled(each) for each in value] if isinstance(value, list) else value


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


PLAIN = """\
# syntax=docker/dockerfile:1
ARG TAG=1
FROM example.com/base:$TAG AS build
ENV A=1 B="two words"
RUN make && make install
RUN <<END
# kept

echo \\
END
FROM build
COPY --from=build --chown=app /out /in
CMD ["serve"]
"""


@pytest.mark.parametrize(
    "saved",
    [
        PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("\n", "\r"),
        PLAIN.encode("utf-8-sig"),
        PLAIN.replace("\n", "\r\n").encode("utf-16"),
        PLAIN.rstrip(),
        PLAIN.rstrip() + " \\\n",
        PLAIN.replace("FROM", "from").replace(" AS build", " as Build").replace("RUN", "  Run\t"),
        PLAIN.replace("&& ", "&& \\ \t\n  # why \\\n\n").replace("A=1 ", "A=1 \\\n    "),
        PLAIN.replace("# syntax=docker/dockerfile:1", "#escape = `").replace("&& ", "&& `\n"),
        PLAIN.replace("RUN ", "RUN\\\n  ").replace("ENV", "\\\nEN\\\nV"),
    ],
    ids=range(10),
)
def test_however_it_was_saved_the_recipe_is_the_same(project, saved):
    assert project.translate(saved) == project.translate(PLAIN)


def test_labels_name_the_first_line(project):
    project.steps("run <<A\nx\nA\n\nrun  a \\\n   b\nRUN " + "x" * 300)
    labels = [step["label"] for step in project.last.recipe["steps"]]
    assert project.last.recipe["label"] == "line 1: FROM base"
    assert labels == ["line 2: RUN <<A", "line 6: RUN a b", "line 8: RUN " + "x" * 188]


@pytest.mark.parametrize(
    ("text", "command"),
    [
        ('["a", "b c"]', ["a", "b c"]),
        ("[ -f x ] # why", "[ -f x ] # why"),
        ("echo 'a\fb\u2028c\x85d\re'", "echo 'a\fb\u2028c\x85d\re'"),
        ("echo a\\\\", "echo a\\\\"),
        ('echo "a <<B" $((1<<2)) <<<c', 'echo "a <<B" $((1<<2)) <<<c'),
        ("<<A\nFROM x\f\n\n# $y \\\n A\nA", "FROM x\f\n\n# $y \\\n A\n"),
        ("<<-'A'\n\t\tx\n\tA", "x\n"),
        ("cat << A >f\nx\nA", "cat << A >f\nx\nA"),
        ('a <<A && b 3<<-"B"\n1\nA\n\t2\n\tB', 'a <<A && b 3<<-"B"\n1\nA\n\t2\nB'),
    ],
)
def test_run(project, text, command):
    assert project.steps(f"RUN {text}\nUSER u") == [{"run": {"command": command}}, {"user": "u"}]


def test_a_script_runs_by_its_own_interpreter_and_leaves_nothing(project):
    (step,) = project.steps('RUN <<A\n#!/usr/bin/awk -f\nBEGIN { print "%s$1\'"; exit 3 }\nA')
    environment = os.environ | {"TMPDIR": str(project.root)}
    ran = subprocess.run(step["run"]["command"], capture_output=True, env=environment)
    assert (ran.stdout, ran.returncode, os.listdir(project.root)) == (b"%s$1'\n", 3, [])


def test_words_are_left_for_the_server(project):
    body = (
        'ENV P=$PATH:/x "Q"="a b" E=\nENV OLD a  "b"\nWORKDIR $HOME/a b\nUSER ${U:-u}\nARG A=$P B'
    )
    assert project.steps(body) == [
        {"env": {"vars": {"P": "$PATH:/x", "Q": '"a b"', "E": ""}}},
        {"env": {"vars": {"OLD": 'a  "b"'}}},
        {"workdir": "$HOME/a b"},
        {"user": "${U:-u}"},
        {"arg": {"name": "A", "value": "$P"}},
    ]


def test_arguments_come_from_the_caller_then_the_default_then_before_from(project):
    text = "ARG A=1\nARG B=$A' $' C=c\nFROM x:$A\nARG A=own B C=own TARGETARCH TARGETOS NONE"
    translated = project.translate(text, build_args={"A": "2", "SPARE": "x"})
    args = {each["arg"]["name"]: expand(each["arg"]["value"], {}) for each in translated["steps"]}
    assert translated["origin"] == {"from_any": {"reference": "x:2"}}
    assert args == {"A": "2", "B": "2 $", "C": "own"}
    assert ["SPARE" in note for note in project.last.notes] == [True]


@pytest.mark.parametrize("platform", ["$BUILDPLATFORM", "linux/amd64", "x86_64", "Linux/amd64/v1"])
def test_the_servers_platform_is_known_everywhere(project, platform):
    project.write("linux/amd64")
    text = f"FROM --platform={platform} x:$TARGETARCH$TARGETVARIANT\nCOPY $TARGETPLATFORM /"
    translated = project.translate(text)
    assert translated["origin"] == {"from_any": {"reference": "x:amd64"}}
    assert list(project.members(translated["steps"][-1])) == ["amd64"]


def test_a_bases_variables_and_shell_are_known(project):
    project.write("v3")
    *_, files, runtime = project.translate("FROM configured\nCOPY v$V <<A /\n$HOME\nA\nCMD a")[
        "steps"
    ]
    assert {name: data for name, (_, data) in project.members(files).items()} == {
        "v3": b"v3",
        "A": b"/home/app\n",
    }
    assert runtime["set_runtime"]["command"] == ["bash", "-c", "a"]


def test_a_backtick_escapes_and_a_backslash_is_ordinary(project):
    text = '# escape=`\nFROM x\nENV A=a\\b` c `\n B="\\`"`$" C=\'`\\\'\nRUN a `b` \\'
    env, run = project.translate(text)["steps"]
    values = {name: expand(word, {}) for name, word in env["env"]["vars"].items()}
    assert (values, run["run"]["command"]) == ({"A": "a\\b c", "B": '\\"$', "C": "`\\"}, "a `b` \\")


def test_onbuild_runs_in_the_child_alone(project):
    project.write("file")
    copy, run, own = project.translate("FROM triggering\nUSER u")["steps"]
    assert (list(project.members(copy)), run["run"]["command"]) == (["file"], "make\n")
    assert project.last.recipe["steps"][0]["label"] == "line 1: ONBUILD COPY file /app/"
    translated = project.translate("FROM x AS a\nONBUILD USER u\nFROM a AS b\nFROM b")
    assert [stage["steps"] for stage in (*translated["stages"], translated)] == [
        *([{"onbuild": "USER u"}], [own], [])
    ]


def test_mounts(project):
    project.write("a/b")
    flags = [
        "type=cache,target=$D,sharing=locked,uid=7,mode=0700",
        'source=a/b,dst="/with space",rw',
        "from=tools,src=/out",
        "type=tmpfs,target=/t,size=1.5k",
        "type=secret,id=npm,required",
        "type=secret,id=token,env=TOKEN",
        "type=ssh",
    ]
    mounts = " ".join(f"--mount={each}" for each in flags)
    run = project.steps(f"ARG D=/c\nRUN {mounts} --network=none x")[-1]["run"]
    (digest,) = project.last.blobs
    assert run["network"] == "none"
    assert run["mounts"] == [
        {"type": "cache", "target": "/c", "read_only": False, "uid": 7, "mode": 0o700},
        {"type": "bind", "target": "/with space", "read_only": False}
        | {"archive_sha256": digest, "single_file": True},
        {"type": "bind", "target": ".", "read_only": True, "from_stage": 0, "source": "/out"},
        {"type": "tmpfs", "target": "/t", "read_only": False, "size_bytes": 1536},
        {"type": "secret", "id": "npm", "required": True, "read_only": True}
        | {"target": "/run/secrets/npm"},
        {"type": "secret", "id": "token", "required": False, "read_only": True, "env": "TOKEN"},
    ]
    assert "no ssh agent" in project.last.notes[0]


def test_every_refusal_is_reported_at_once(project):
    text = "FROM absent AS a\nCOPPY a b\nRUN --mont=x <<A\nno\nA\nCOPY missing /\nFROM a\nENV A"
    with pytest.raises(InvalidRequestError) as raised:
        project.translate(text)
    first, second, third, *rest = raised.value.message.splitlines()
    assert first == "Dockerfile line 1: there is no image absent"
    assert (second[-18:], third[-21:]) == ("did you mean COPY?", "did you mean --mount?")
    assert [each.split(":")[0] for each in rest] == ["Dockerfile line 6", "Dockerfile line 8"]
    with pytest.raises(BuildError):
        project.translate("FROM absent")


STAGES = """\
FROM x:$TARGETARCH AS spare
COPY missing /
FROM scratch AS one
FROM one AS two
COPY --from=example.com/tool:1 /a $B /c/
COPY --from=example.com/tool:1 /d /e
FROM base
COPY --link --from=2 --chmod=$M /c /c
"""


def test_only_the_stages_that_are_needed_are_emitted(project):
    translated = project.translate(STAGES)
    assert [stage["origin"] for stage in translated["stages"]] == [
        {"from_scratch": {}},
        {"from_any": {"reference": "example.com/tool:1"}},
        {"from_stage": {"index": 0}},
    ]
    first = translated["stages"][2]["steps"][0]
    assert first == {"copy": {"dest": "/c/", "from_stage": 1, "sources": ["/a", "$B"]}}
    assert translated["steps"] == [
        {"copy": {"dest": "/c", "mode": "$M", "from_stage": 2, "sources": ["/c"]}}
    ]
    assert [note[:7] for note in project.last.notes] == ["line 1:"]


def test_a_target_is_the_recipe_itself(project):
    translated = project.translate(STAGES, target="ONE")
    assert (translated["origin"], translated["stages"]) == ({"from_scratch": {}}, [])
    with pytest.raises(InvalidRequestError, match=r"no stage three.*spare, one, two"):
        project.translate(STAGES, target="three")


@pytest.mark.parametrize(
    ("body", "runtime"),
    [
        ('CMD ["a"]\nENTRYPOINT ["e"]', {"command": ["e", "a"]}),
        ('ENTRYPOINT ["e"]\nCMD a b', {"command": ["e", "/bin/sh", "-c", "a b"]}),
        ('ENTRYPOINT e\nCMD ["a"]', {"command": ["/bin/sh", "-c", "e"]}),
        ('SHELL ["bash", "-c"]\nCMD a\nSHELL ["zsh"]', {"command": ["bash", "-c", "a"]}),
        ('CMD ["a"]\nFROM first\nENTRYPOINT ["e"]', {"command": ["e"]}),
        ('ENTRYPOINT ["e"]\nFROM first\nCMD ["a"]', {"command": ["e", "a"]}),
        ("HEALTHCHECK --retries=3 cmd up || exit 1", {"ready_command": "up || exit 1"}),
        (
            'CMD ["a"]\nHEALTHCHECK CMD ["up"]\nFROM first\nHEALTHCHECK none',
            {"command": ["a"], "no_ready_check": True},
        ),
    ],
)
def test_the_runtime_is_one_last_step(project, body, runtime):
    *others, last = project.translate(f"FROM x AS first\n{body}\nUSER u")["steps"]
    flags = {"optional": True, "after_entrypoint": "ENTRYPOINT" not in body}
    assert last == {"set_runtime": runtime | (flags if "command" in runtime else {})}
    assert not any("set_runtime" in step for step in others)


def test_an_empty_command_clears_that_of_the_base(project):
    assert project.steps("CMD []") == [{"clear_runtime": {}}]
    *_, cleared, check = project.steps("ENTRYPOINT []\nHEALTHCHECK CMD true")
    assert (cleared, check) == ({"clear_runtime": {}}, {"set_runtime": {"ready_command": "true"}})


def test_what_has_no_effect_is_noted(project):
    body = "EXPOSE 80\nLABEL a=b\nMAINTAINER m\nVOLUME /v\nSTOPSIGNAL 9\nCMD a\nCMD b\nCOPY no* /"
    project.steps(f"{body}\nHEALTHCHECK --interval=1s CMD x\nENTRYPOINT e")
    assert project.last.notes[0] == "line 2: EXPOSE has no effect here"
    assert [note.split(":")[0] for note in project.last.notes] == [
        f"line {number}" for number in range(2, 11)
    ]


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("ONBUILD FROM x", "can't follow ONBUILD"),
        ("ONBUILD RNU x", "did you mean RUN"),
        ("frobnicate", "FROBNICATE is no instruction"),
        ("RUN", "needs an argument"),
        ("RUN []", "needs a command"),
        ('RUN ["a", 1]', "only strings"),
        ('RUN ["\\u0000"]', "NUL"),
        ('RUN ["\\ud800"]', "Unicode"),
        ("RUN a\0", "NUL"),
        ("RUN " + "é" * 70000, "at most 131071 bytes"),
        ("RUN --mount=type=cash x", "did you mean cache"),
        ("RUN --mount=type=bind,uid=1 x", "no option uid"),
        ("RUN --mount=type=cache,mode=9 x", "base 8"),
        ("RUN --mount=type=ssh,required x", "no ssh agent"),
        ("RUN --mount=source=missing x", "not in the context"),
        ("RUN --network=bridge x", "--network"),
        ("RUN --device=gpu x", "--device"),
        ("RUN <<A\nx\nA ", "has no end"),
        ("SHELL bash -c", "JSON form"),
        ("ENV A", "no value"),
        ("ENV A=1 B", "no value"),
        ("ENV =1", "empty"),
        ("ENV A='x", "closing '"),
        ("WORKDIR ${A", "must have a name"),
        ("HEALTHCHECK CMD", "needs a command"),
        ("HEALTHCHECK NONE x", "only NONE"),
        ("FROM a b", "AS NAME"),
        ("FROM a AS 1st", "can't name"),
        ("FROM a AS First", "already"),
        ("FROM $UNSET", "empty"),
        ("FROM --platform=linux/arm64 a", "not the server's, which is linux/amd64"),
        ("COPY file", "a source and a destination"),
        ("COPY --parents missing /", "not in the context"),
        ("COPY --chown app file /", "needs a value"),
        ("COPY --chown=a --chown=b file /", "twice"),
        ("COPY --chmod=u+q file /", "not a mode"),
        ("COPY --from=first a /", "needs this one"),
        ("COPY --from=7 a /", "no stage 7"),
        ("COPY --from=$A a /", "no variables"),
        ("COPY --from=a <<A /\nA", "heredoc"),
        ("COPY file <<A\nA", "destination"),
        ("COPY <<A /x\n${\nA", '<<"A"'),
        ("ENV A=${B:?}", "must have a value"),
        ("COPY missing /", "missing is not in the context"),
        ("COPY [a /", "not finished"),
        ("COPY secret /", "excluded by .dockerignore"),
        ("COPY to-secret /", "excluded by .dockerignore"),
        ("COPY ../Dockerfile /", "not in the context"),
        ("COPY up/Dockerfile /", "outside the context"),
        ("COPY u*/Docker* /", "outside the context"),
        ("COPY https://example.com/a /", "use ADD"),
        ("ADD --checksum=md5:0 https://example.com/a /", "sha256"),
        ("ADD --checksum=0 file /", "which is a URL"),
        ("ADD git@example.com:a/b.git /", "use the https"),
        ("ADD --from=a file /", "ADD --from"),
        ("ADD packed /", "zstd"),
    ],
    ids=lambda text: ascii(text[:24]),
)
def test_a_refusal_names_its_line(project, line, reason):
    project.write("file", "secret")
    project.write(".dockerignore", content=b"secret")
    project.write("packed", content=b"\x28\xb5\x2f\xfd")
    (project.root / "up").symlink_to("..")
    (project.root / "to-secret").symlink_to("secret")
    with pytest.raises(InvalidRequestError, match=f"^Dockerfile line 6: .*{reason}") as raised:
        project.translate(f"FROM base AS first\nRUN <<X \\\n  cat\n\nX\n{line}\n")
    assert raised.value.details == {"line": "6"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# only a comment", "Other has no FROM"),
        ("ENV A=1\nFROM x", "Other line 1: only ARG"),
        ("# check=skip=all\n# escape=^\nFROM x", "Other line 2: the escape character"),
        (b"\xef\xbb\xbfFROM x\n#\xe9", "Other line 2: save the file as UTF-8"),
        ("FROM x\n" + "USER u\n" * 1001, "Other line 1002: .* 1000 steps"),
        ("FROM x\n" + "".join(f"COPY --from=i{n} a b\n" for n in range(100)), "100 stages"),
        ("#" * (limits.MAX_FILE_BYTES + 1), "Other is larger"),
    ],
    ids=range(7),
)
def test_refusals_of_a_whole_file_use_its_name(project, text, message):
    project.dockerfile = project.dockerfile.with_name("Other")
    with pytest.raises(InvalidRequestError, match=message):
        project.translate(text)


def test_the_limits_are_those_of_the_server():
    assert (limits.MAX_STEPS, limits.MAX_STAGES) == (recipe.MAX_STEPS, recipe.MAX_STAGES)
    assert limits.MAX_MOUNTS == recipe.MAX_MOUNTS


@pytest.mark.parametrize(
    ("arguments", "names", "single_file"),
    [
        ("a.txt /x", ["a.txt"], True),
        ("/d/../d/e/f /x", ["f"], True),
        ("link /x", ["link"], True),
        ("a.* none* /x", ["a.txt"], True),
        ('["b c.txt", "/x"]', ["b c.txt"], True),
        ("*.txt /x/", [".h.txt", "a.txt", "b c.txt"], False),
        ("[^.b]*.tx? d/*/f /x/", ["a.txt", "f"], False),
        ("d/e /x", ["f"], False),
        ("d a.txt /x/", ["a.txt", "e", "e/f"], False),
        ("../../a.txt /x", ["a.txt"], True),
        ("--parents d/e/f a.txt /x", ["a.txt", "d", "d/e", "d/e/f"], False),
        ("--parents d/./e /x", ["e", "e/f"], False),
        ("--parents **/f /x", ["d", "d/e", "d/e/f"], False),
        ("--exclude=*.txt --exclude=!a.* --exclude=d/e . /x", ["a.txt", "d", "link"], False),
        ("--exclude=e/f d /x", ["e"], False),
    ],
)
def test_members_are_laid_out_as_in_docker(project, arguments, names, single_file):
    project.write("a.txt", "b c.txt", ".h.txt", "d/e/f")
    (project.root / "link").symlink_to("d/e/f")
    (step,) = project.steps(f"COPY {arguments}")
    assert (list(project.members(step)), step["copy"]["single_file"]) == (names, single_file)


def test_a_tar_keeps_modes_and_links_but_not_times_or_owners(project):
    project.write("run")
    (project.root / "run").chmod(0o750)
    (project.root / "link").symlink_to("/elsewhere")
    os.mkfifo(project.root / "pipe")
    project.scratch = project.root / "scratch"
    before = project.steps("COPY . /x")
    os.utime(project.root / "run", (1, 1))
    assert project.steps("COPY . /x") == before
    (link, _), (run, content) = project.members(before[0]).values()
    assert (link.linkname, run.mode, run.uid, run.gid) == ("/elsewhere", 0o750, 0, 0)
    assert (content, run.mtime) == (b"run", 946684800)
    assert "pipe" in project.last.notes[0]
    project.write("run", content=b"new")
    assert project.steps("COPY . /x") != before


def test_a_large_file_is_streamed(project):
    project.write("big", content=bytes(32 << 20))
    project.dockerfile.write_text("FROM x\nADD big /")
    tracemalloc.start()
    translate(project.dockerfile, project.root, project.scratch, inspect)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 << 20


def test_sources_use_the_variables_that_are_known(project):
    project.write("env-arg-d")
    body = "ARG A=arg NONE\nENV A=env\nENV A=new B=$A C=\nARG C=arg\nCOPY $B-${C}-${NONE:-d} /"
    assert project.copied(body) == ["env-arg-d"]


def test_heredocs_become_files(project):
    *_, step = project.steps("ARG V=1\nCOPY <<-a <<'b' /x/\n\t'$V' \\$V\n\ta\n$HOME \\n\nb")
    files = {name: (header.mode, data) for name, (header, data) in project.members(step).items()}
    assert files == {"a": (0o644, b"'1' $V\n"), "b": (0o644, b"$HOME \\n\n")}


def archive(compression):
    buffer, header = io.BytesIO(), tarfile.TarInfo("inner")
    header.uid, header.mode, header.mtime, header.size = 7, 0o640, 1234, 4000
    with tarfile.open(fileobj=buffer, mode=f"w:{compression}") as tar:
        tar.addfile(header, io.BytesIO(bytes(4000)))
    return buffer.getvalue()


@pytest.mark.parametrize("compression", ["", "gz", "bz2", "xz"])
def test_add_unpacks_archives_by_their_content(project, compression):
    project.write("packed", content=archive(compression))
    project.write("fake.tar.gz")
    plain, unpacked = project.steps("ADD --chmod=700 fake.tar.gz packed /x/")
    header, _ = project.members(unpacked)["inner"]
    assert (list(project.members(plain)), plain["copy"]["mode"]) == (["fake.tar.gz"], "700")
    assert (header.uid, header.mode, header.mtime) == (7, 0o640, 1234)
    assert set(unpacked["copy"]) == {"dest", "archive_sha256"}
    assert project.copied("COPY packed /x") == ["packed"]


def test_an_archive_that_was_cut_short_is_refused(project):
    project.write("packed", content=archive("")[:2000])
    with pytest.raises(InvalidRequestError, match="line 2: packed can't be unpacked"):
        project.steps("ADD packed /")


TREE = {"a.md", "b.py", "#c", "d/a.md", "d/e/b.py"}


@pytest.mark.parametrize(
    ("rules", "ignored"),
    [
        ("*.md", {"a.md"}),
        ("**/*.md", {"a.md", "d/a.md"}),
        ("**.py", {"b.py", "d/e/b.py"}),
        ("*/*.md\n#c", {"d/a.md"}),
        (" #c", {"#c"}),
        ("\ufeff /d/ \r\n\r\n./x/../?.py\r\n", {"d/a.md", "d/e/b.py", "b.py"}),
        ("d/**\n! d/e", {"d/a.md"}),
        ("d/**/b.py", {"d/e/b.py"}),
        ("[a-b].*\n!b.py\n.", {"a.md"}),
        ("!a.md\n*.md", {"a.md"}),
        ("*\n!**/*.py", {"a.md", "#c", "d/a.md"}),
        ("*\n!d\nd/e", TREE - {"d/a.md"}),
        ("**/*.md\n!d", {"a.md", "d/a.md"}),
    ],
)
def test_dockerignore(project, rules, ignored):
    project.write(*TREE)
    project.write(".dockerignore", content=rules.encode())
    assert TREE - set(project.copied("COPY . /")) == ignored


def test_ignored_trees_are_entered_only_for_an_exception(project, monkeypatch):
    project.write("big/deep/x", "d/e/keep", "d/e/drop", "d/other/x")
    project.write(".dockerignore", content=b"!big/deep\n*\n!d/e/k*")
    entered, iterdir = set(), Path.iterdir
    monkeypatch.setattr(Path, "iterdir", lambda path: entered.add(path.name) or iterdir(path))
    assert project.copied("COPY . /") == ["d", "d/e", "d/e/keep"]
    assert project.copied("COPY * /") == project.copied("COPY d /") == ["e", "e/keep"]
    assert entered == {"context", "d", "e"}


def test_a_dockerfiles_own_ignore_file_comes_first(project):
    project.write("a", "b")
    project.write(".dockerignore", content=b"a")
    own = project.dockerfile.with_name("Dockerfile.dockerignore")
    own.write_text("b\n.*")
    assert project.copied("COPY . /") == ["a"]
    own.write_text("b\n[z-a]")
    with pytest.raises(InvalidRequestError, match=r"^Dockerfile\.dockerignore line 2"):
        project.steps("COPY . /")


def test_an_image_is_an_archive_or_a_layout(project):
    with pytest.raises(InvalidRequestError, match="no OCI layout"):
        image_archive(project.root, project.scratch)
    with pytest.raises(InvalidRequestError, match="missing"):
        image_archive(project.root / "missing", project.scratch)
    project.write("oci-layout", "index.json", "blobs/sha256/ab")
    digest, path = image_archive(project.root, project.scratch)
    with tarfile.open(path) as tar:
        assert tar.getnames() == ["blobs/sha256/ab", "index.json", "oci-layout"]
    os.utime(project.root / "index.json", (1, 1))
    assert image_archive(project.root, project.scratch) == (digest, path)
    assert image_archive(path, project.scratch) == (digest, path)
