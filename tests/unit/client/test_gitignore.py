import io
import subprocess
import tarfile

import pytest

from spacebox import FailedPreconditionError
from spacebox.client.files.transfer import archive

RULES = {
    ".gitignore": "*.log\n!keep.log\n/top\nbuild/\n!build/back\n",
    "src/.gitignore": "!src.log\nlocal*\n",
}
KEPT = {*RULES, "keep.log", "src/src.log", "src/top", "local", "src/build", "sp ace\n文"}
IGNORED = {"a.log", "top", "build/back", "src/deep/b.log", "src/deep/local.txt"}


def git(directory, *args):
    command = ["git", "-c", "user.name=t", "-c", "user.email=t@example.com", *args]
    return subprocess.check_output(command, cwd=directory, text=True, stderr=subprocess.PIPE)


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def tar_of(directory, **options):
    archive.pack(directory, packed := io.BytesIO(), **options)
    packed.seek(0)
    return packed


def sent(directory):
    with tarfile.open(fileobj=tar_of(directory, gitignore=True)) as tar:
        return {m.name for m in tar if not m.isdir() and ".git" not in m.name.split("/")}


@pytest.fixture
def tree(tmp_path):
    write(tmp_path / "tree", dict.fromkeys(KEPT | IGNORED, "") | RULES)
    return tmp_path / "tree"


def test_the_rules_hold_with_no_repository(tree):
    assert sent(tree) == KEPT
    assert not (tree / ".git").exists()


def test_a_repository_sends_what_git_would_commit_and_arrives_clean(tree, tmp_path):
    git(tree, "init")
    write(tree, {".git/info/exclude": "private\n", "private": "", "forced.log": ""})
    (tree / "link").symlink_to("build")
    git(tree, "add", "-f", "forced.log")
    before = sent(tree)
    git(tree, "add", "-A")
    git(tree, "commit", "-m", "all")
    committed = set(git(tree, "ls-tree", "-rz", "--name-only", "HEAD").split("\0")[:-1])
    assert before == committed == KEPT | {"forced.log", "link"}
    archive.unpack(tar_of(tree, gitignore=True), tmp_path / "copy")
    assert git(tmp_path / "copy", "status", "--porcelain", "--ignored") == ""


def test_a_subdirectory_obeys_the_rules_above_it_unless_they_ignore_it_whole(tree):
    git(tree, "init")
    assert sent(tree / "src") == {".gitignore", "src.log", "top", "build"}
    assert sent(tree / "build") == {"back"}


@pytest.mark.parametrize("submodule", [False, True])
def test_an_inner_repository_has_rules_of_its_own(tree, submodule):
    write(tree / "inner", {".gitignore": "*.o\n", "a.o": "", "a.log": ""})
    git(tree, "init")
    git(tree / "inner", "init")
    if submodule:
        git(tree / "inner", "commit", "--allow-empty", "-m", "first")
        git(tree, "add", "inner")
    assert sent(tree) == KEPT | {"inner/.gitignore", "inner/a.log"}


def test_a_download_obeys_the_rules_in_it_and_never_reads_its_settings(tree, tmp_path):
    git(tree, "init")
    write(tree, {".git/info/exclude": "private\n", "private": "", ".git/config": "[broken"})
    archive.unpack(tar_of(tree), out := tmp_path / "out", gitignore=True)
    names = {str(path.relative_to(out)) for path in out.rglob("*") if path.is_file()}
    assert {name for name in names if not name.startswith(".git/")} == KEPT
    with pytest.raises(FailedPreconditionError, match="bad config"):
        sent(tree)


def test_without_git_nothing_is_sent_unfiltered(tree, monkeypatch):
    monkeypatch.setenv("PATH", str(tree))
    with pytest.raises(FailedPreconditionError, match="git is not installed"):
        sent(tree)
