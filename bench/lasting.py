"""How suspends and forks grow with a guest's memory."""

from contextlib import closing
from functools import partial

from bench.commands import in_turns
from bench.report import at_most, compare, pss_mib
from spacebox.cli.bench.measurements import milliseconds
from tests.support.home import Home


def size_of_the_guest(home):
    def round_trip(box):
        return milliseconds(lambda: (box.suspend(), box.wake()))

    with home.create(memory_mib=4096) as large, home.create(memory_mib=512) as small:
        big, little = in_turns(7, partial(round_trip, large), partial(round_trip, small))
    compare("Suspend and wake, idle 4 GiB", big, "512 MiB", little, at_most(2))


def forks(home):
    def mib(box):
        return pss_mib(home.jail(box.id).program.pid)

    with home.create() as parent:
        parent.run("head -c 200M /dev/urandom > /dev/shm/held").check()
        alone, children = mib(parent), parent.fork(10)
        for child in children:
            child.run("cat /dev/shm/held > /dev/null").check()
        each = list(map(mib, children))
    work = "Memory (PSS) of a fork that reads 200 MiB of its parent"
    compare(work, each, "Its parent", [alone], at_most(1), "MiB")


def run(scratch, quick):
    with closing(Home(scratch / "home").start()) as home:
        size_of_the_guest(home)
        forks(home)
        home.delete_all_and_check()
