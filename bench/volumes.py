"""Creating with a volume, and reading and writing one."""

from functools import partial

from bench.commands import first_command, in_turns
from bench.report import at_least, at_most, compare
from spacebox.cli.bench.measurements import milliseconds
from tests.support.home import Home

_WRITE = "dd if=/dev/zero of={}/timed bs=1M count={} conv=fsync"
_READ = "dd if={}/timed of=/dev/null bs=1M count={}"
_FORGET = "sync; echo 1 > /proc/sys/vm/drop_caches"


def creates(home, gib):
    empty, full = (home.create_volume(name, 8192) for name in ("empty", "full"))
    with home.create(volumes={"/data": full}) as box:
        box.run(f"cp -r /usr/lib/python3* /data; yes | head -c {gib}G > /data/large").check()
    cases = {
        "an empty volume": (empty, "rw"),
        f"a volume that holds {gib} GiB": (full, "rw"),
        "that volume, `ro`": (full, "ro"),
        "that volume, `cow`": (full, "cow"),
    }
    runs = [partial(first_command, home, volumes={"/data": each}) for each in cases.values()]
    for run in runs:  # Each kind of drive has a base snapshot of its own.
        run()
    without, *with_one = in_turns(20, partial(first_command, home), *runs)
    for what, times in zip(cases, with_one, strict=True):
        compare(f"Create and a first command, {what}", times, "No volume", without, at_most(1.3))


def rates(home, mib):
    with home.create(volumes={"/data": home.create_volume("rates", 4096)}) as box:

        def rate(command, directory):
            box.run(_FORGET, user="root").check()
            timed = command.format(directory, mib)
            return mib / milliseconds(lambda: box.run(timed).check()) * 1000

        for verb, command in (("Write", _WRITE), ("Read", _READ)):
            volume, disk = in_turns(9, *(partial(rate, command, d) for d in ("/data", "/var/tmp")))
            compare(
                f"{verb} {mib} MiB on a volume",
                volume,
                "The root disk",
                disk,
                at_least(0.9),
                "MiB/s",
            )


def run(scratch, quick):
    home = Home(scratch / "volumes").start()
    try:
        creates(home, 1 if quick else 2)
        rates(home, 64 if quick else 256)
    finally:
        home.close()
