"""Limits that would take a real guest long to reach."""

import os
from contextlib import closing

from spacebox.control.build_runner import _Log
from spacebox.guest.watches import Tree


def test_a_watch_keeps_so_many_unread_events_and_says_that_it_lost_the_rest(tmp_path):
    (seed := tmp_path / "seed").touch()
    (watched := tmp_path / "watched").mkdir()
    with closing(Tree(str(watched), recursive=True)) as tree:
        tree.begin()
        (watched / "new").mkdir()
        for number in range(16_384):
            os.link(seed, watched / f"new/{number}")
        first = tree.take()
        assert (first["lost"], len(first["events"]) + len(tree.backlog)) == (True, 16_384)


def test_a_builds_log_ends_at_its_limit_and_says_so():
    log, limit = _Log(), 16 * 2**20
    log.add("x" * (limit - 1))
    assert len(log.take()) == limit - 1
    log.add("yz")
    log.add("more")
    assert log.take() == "y\n==> the log is full, and the rest is left out\n"
