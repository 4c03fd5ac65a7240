"""The programs that a guest has. Each takes its process and its arguments, and returns a status.

One that has to wait raises BlockingIOError, and is called again later.
"""

import posixpath

from tests.support.in_memory.guest import syntax


def shell(process, *args):
    options = [each for each in args if each.startswith("-")]
    if any("c" in each for each in options if not each.startswith("--")):
        process.push(syntax.parse(args[len(options)]))
    elif line := process.read_line():
        process.push([*syntax.parse(line), ("run", ["sh"], [])])
    return process.status


def echo(process, *args):
    process.write(" ".join(args[1:]) if args[:1] == ("-n",) else " ".join(args) + "\n")


def printf(process, template, *args):
    process.write(template.replace("\\n", "\n") % args)


def exit_(process, code=None):
    process.steps.clear()
    return process.status if code is None else int(code)


def read(process, *args):
    line = process.read_line()
    process.variables[args[-1]] = line.strip()
    return int(not line)


def sleep(process, seconds):
    process.sleep(float(seconds))


def cat(process, *paths):
    for path in paths:
        process.write(process.guest.files.read(process.locate(path)))
    while not paths and (data := process.read()):
        process.write(data)


def seq(process, *bounds):
    first, last = (1, *map(int, bounds))[-2:]
    process.write("".join(f"{number}\n" for number in range(first, last + 1)))


def printenv(process, name):
    if name not in process.variables:
        return 1
    return echo(process, process.variables[name])


def ls(process, path="."):
    for each in process.guest.files.list(process.locate(path)):
        echo(process, posixpath.basename(each))


def on_each_path(change):
    def program(process, *args):
        for path in (each for each in args if not each.startswith("-")):
            change(process.guest.files, process.locate(path))

    return program


def test(process, option, path):
    if option != "-e":
        raise syntax.NotModelledError(f"`test {option}`")
    return int(not process.guest.files.exists(process.locate(path)))


def free(process, _in_mib):
    # A real guest's kernel and filesystem take about a tenth too.
    total = process.guest.shape["memory_mib"] * 9 // 10
    process.write(f"total used free shared buff/cache available\nMem: {total} 0 {total}\n")


def df(process, *_):
    process.write(f"1M-blocks\n{process.guest.shape['disk_mib'] * 9 // 10}\n")


PROGRAMS = {
    **dict.fromkeys(("sh", "bash"), shell),
    **dict.fromkeys((":", "true"), lambda *_: 0),
    **dict.fromkeys(("uname", "hostname"), lambda it, *_: echo(it, it.guest.hostname)),
    **{each.__name__.rstrip("_"): each for each in (echo, printf, exit_, read, sleep, cat, seq)},
    **{each.__name__: each for each in (printenv, ls, test, free, df)},
    "false": lambda *_: 1,
    "nproc": lambda it: echo(it, str(it.guest.shape["vcpu"])),
    "pwd": lambda it: echo(it, it.cwd),
    "whoami": lambda it: echo(it, it.user),
    "sync": lambda it: it.guest.sync(),
    "mkdir": on_each_path(lambda files, path: files.mkdir(path, parents=True)),
    "rm": on_each_path(lambda files, path: files.remove(path, recursive=True)),
    "touch": on_each_path(lambda files, path: files.write(path, b"", append=True)),
}
