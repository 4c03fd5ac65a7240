import pytest

from spacebox import FileEvent, ForbiddenError, NotFoundError
from tests.integration.api.sessions.helpers import Conversation, session, socket_for, token_of
from tests.support.home import events


def until(watch, name):
    seen = []
    for event in watch:
        if event.path.endswith(name):
            return seen
        seen.append((event.kind, event.path))
    raise AssertionError(f"the watch ended after {seen}")


def test_a_watch_tells_of_each_kind_of_change(box):
    box.files.mkdir("/tmp/w/sub")
    with box.files.watch("/tmp/w") as watch:
        box.run("echo > a; chmod 600 a; mv a '\u96ea b'; rm ?*b -f; touch sub/deep", cwd="/tmp/w")
        box.files.write("/tmp/w/uploaded", "x")
        box.files.write("/tmp/w/end", "")
        assert [(kind, path[7:]) for kind, path in until(watch, "end")] == [
            ("created", "a"),
            ("modified", "a"),
            ("chmod", "a"),
            ("renamed", "a"),
            ("created", "\u96ea b"),
            ("removed", "\u96ea b"),
            ("created", "uploaded"),
            ("modified", "uploaded"),
        ]
        box.files.remove("/tmp/w", recursive=True)
        assert list(watch)[-1] == FileEvent("/tmp/w", "removed")


def test_a_recursive_watch_follows_directories_as_they_come_and_move(box):
    box.files.mkdir("/tmp/r")
    with box.files.watch("/tmp/r", recursive=True) as watch:
        box.run("mkdir -p a/b/c && touch a/b/c/first", cwd="/tmp/r")
        assert ("created", "/tmp/r/a/b/c") in until(watch, "first")
        box.run("mv a z; touch moved", cwd="/tmp/r")
        until(watch, "moved")
        box.run("touch z/b/c/second end", cwd="/tmp/r")
        assert ("created", "/tmp/r/z/b/c/second") in until(watch, "end")


def test_a_watched_file_may_be_replaced(box):
    box.files.write("watched", "1")
    with box.files.watch("watched") as watch:
        for text in "23":
            box.files.write("unwatched", text)
            box.files.write("watched", text)
            assert next(watch) == FileEvent("/home/user/watched", "modified")


def test_a_watch_needs_a_path_that_its_user_can_read(box):
    with pytest.raises(NotFoundError, match="/nowhere"):
        box.files.watch("/nowhere")
    with pytest.raises(ForbiddenError):
        box.files.watch("/root")
    box.files.watch("/root", user="root").close()


def test_watch_ids_count_by_one_and_nothing_is_replayed(server, api, box):
    box.files.mkdir("/tmp/ids")
    made = session(api, box, "file-watch", path="/tmp/ids")
    headers = token_of(made) | {"last-event-id": "7"}
    with (
        api.stream("GET", made["attach"]["events_url"], headers=headers) as response,
        socket_for(server, made) as socket,
    ):
        talk = Conversation(socket)
        talk.until("attached")
        box.run("mkdir /tmp/ids/a; rm -r /tmp/ids")
        seen = [(e.get("_id"), e.get("reason") or e.get("kind")) for e in events(response)]
        assert talk.until("file_event")["path"] == "/tmp/ids/a"
    assert seen == [
        (None, None),
        (8, "cursor_replay_unavailable"),
        (9, "created"),
        (10, "removed"),
        (11, "removed"),
        (12, "backend_closed"),
    ]


def test_a_watch_ends_even_if_a_process_keeps_its_directory_alive(box):
    box.files.mkdir("/tmp/held")
    sitter = box.start("sleep 100", cwd="/tmp/held")
    with box.files.watch("/tmp/held") as watch:
        box.run("rmdir /tmp/held; mkdir /tmp/held")
        assert list(watch) == [FileEvent("/tmp/held", "removed")]
    sitter.kill()
