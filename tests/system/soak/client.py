"""One client. It has a sandbox and a volume of its own, and remembers what was acknowledged."""

import random
import threading
import time
from collections import Counter

from spacebox import Limits, NotFoundError, Sandbox, SpaceboxError, Volume
from tests.support.lab.world import ALLOWED

MEMORY_MIB = 256
_FILES = 6
_MOUNT = "/data"
_UNSYNCED = f"{_MOUNT}/unsynced"
_RECOVERY_SECONDS = 600
_NUMBERED = "for n in $(seq {rounds}); do seq $((n * 1000)) $((n * 1000 + 999)); sleep 0.2; done"


class LossError(AssertionError):
    """Never excused, whatever was killed."""


def require(holds, what):
    if not holds:
        raise LossError(what)


class Client:
    def __init__(self, number, seed, home, killed):
        """`killed` counts, by sandbox, the times that its VMM was killed."""
        self.done = Counter()
        self._name = f"client-{number}"
        self._random = random.Random(f"{seed}/{number}")
        self._access = {"url": home.url, "token": home.token}
        self._killed = killed
        self._recovered = Counter()
        self._volume = Volume.create(self._name, size_mib=64, **self._access)
        self._box = None
        self._children = []
        # What each file may hold: one value, or two while a write is unacknowledged.
        self._files = {}

    def work(self, stop: threading.Event):
        chores = {
            self._write: 6,
            self._append: 3,
            self._check_files: 3,
            self._stream: 5,
            self._count_once: 3,
            self._hit_a_limit: 1,
            self._be_denied: 2,
            self._be_allowed: 2,
            self._grow: 1,
            self._suspend_mid_stream: 2,
            self._fork: 1,
            self._start_afresh: 1,
        }
        self._start_afresh()
        while not stop.wait(self._random.uniform(0, 6)):
            [chore] = self._random.choices(list(chores), chores.values())
            self._attempt(chore)
        self._attempt(self._check_files)
        self._attempt(self._hear_from_the_gateway)
        self._box.delete()
        self._check_volume()
        self._volume.delete()

    def _attempt(self, chore):
        deadline = time.monotonic() + _RECOVERY_SECONDS
        while True:
            try:
                chore()
            except SpaceboxError as error:
                if error.code == "internal" or not self._was_killed():
                    raise
                require(time.monotonic() < deadline, f"{self._name} never came back: {error}")
                chore = self._recover
            else:
                self.done[chore.__name__.strip("_")] += 1
                return

    def _was_killed(self):
        """Each kill excuses the failures up to the next recovery that ends well."""
        own = [each.id for each in (self._box, *self._children)]
        return any(self._killed[each] > self._recovered[each] for each in own)

    def _recover(self):
        kills = self._killed[self._box.id]
        while self._children:
            self._children[-1].delete()
            self._children.pop()
        self._box.boot()
        self._check_files()
        self._recovered[self._box.id] = kills

    def _start_afresh(self):
        """The volume's files outlive the sandbox, and one of them is never synced."""
        if self._box:
            self._write_unsynced()
            self._box.delete()
            self._files = {n: each for n, each in self._files.items() if n.startswith(_MOUNT)}
            if self._was_killed():  # Any part of it may be lost.
                del self._files[_UNSYNCED]
            self._check_volume()
        options = {"memory_mib": MEMORY_MIB, "volumes": {_MOUNT: self._volume}, "allow": [ALLOWED]}
        self._box = Sandbox.get_or_create(self._name, **options, **self._access)

    def _write_unsynced(self):
        self._files.pop(_UNSYNCED, None)
        text = str(self._random.getrandbits(64))
        self._box.run(f"printf {text} > {_UNSYNCED}").check()
        self._files[_UNSYNCED] = [text.encode()]

    def _check_volume(self):
        """With no sandbox, and so by a read-only mount."""
        on_volume = [name for name in self._files if name.startswith(_MOUNT)]
        self._check(on_volume, lambda name: self._volume.files.read_bytes(name[len(_MOUNT) :]))
        self.done["volume checks"] += 1

    def _grow(self):
        self._volume.resize(self._volume.refresh().size_mib + 64)
        self._box.resize(disk_mib=self._box.refresh().disk_mib + 64)

    def _change(self, append):
        name = f"{self._random.choice([_MOUNT, '~'])}/file-{self._random.randrange(_FILES)}"
        data = self._random.randbytes(self._random.choice([1, 100, 5000, 300_000]))
        [before] = self._files.setdefault(name, [None])
        after = (before or b"") + data if append else data
        # A VM that dies in an append may keep a part of it, which nobody was told of.
        self._files[name] = [before, _Between(before or b"", after) if append else after]
        self._box.files.write(name, data, append=append)
        self._files[name] = [after]

    def _write(self):
        self._change(append=False)

    def _append(self):
        self._change(append=True)

    def _check_files(self, box=None):
        self._check(list(self._files), (box or self._box).files.read_bytes)

    def _check(self, names, read):
        for name in names:
            try:
                found = read(name)
            except NotFoundError as error:
                if error.details.get("resource") != "path":
                    raise
                found = None
            require(
                found in self._files[name], f"{self._name} lost an acknowledged write to {name}"
            )
            self._files[name] = [found]

    def _stream(self, meanwhile=lambda: None):
        rounds, seen = self._random.randint(1, 15), bytearray()
        expected = "".join(f"{n}\n" for n in range(1000, (rounds + 1) * 1000)).encode()
        process = self._box.start(_NUMBERED.format(rounds=rounds))
        meanwhile()
        for output in process:
            seen += output.data
            require(expected.startswith(seen), f"{self._name} got wrong or repeated output")
        require(seen == expected, f"{self._name}'s output ended early")
        require(process.wait().exit_code == 0, f"{self._name}'s command failed")

    def _count_once(self):
        name = f"/tmp/once-{self._random.getrandbits(64)}"
        said = self._box.run(f"echo x >> {name}; sleep 0.5; cat {name}").stdout
        require(said == "x\n", f"{self._name}'s command ran {said.count('x')} times")

    def _hit_a_limit(self):
        result = self._box.run(["yes"], limits=Limits(output_bytes=100_000))
        found = result.reason, len(result.stdout_bytes)
        require(found == ("output_limit", 100_000), f"{self._name} got the verdict {found}")

    def _be_denied(self):
        """A gateway that is down answers nothing, which is as closed as a refusal."""
        curl = "curl -s -m 20 -o /dev/null -w %{http_code} http://denied.example.test"
        status = self._box.run(curl.split()).stdout
        require(status in ("403", "000"), f"{self._name} was not denied, but got {status}")
        self.done["refused by the gateway"] += status == "403"
        return status

    def _be_allowed(self):
        """The host echoes the body, and adds "ok". If the gateway is killed, curl must fail."""
        text = self._random.randbytes(20_000).hex()
        fetched = self._box.run(["curl", "-sf", "-m", "60", "-d", text, f"https://{ALLOWED}/"])
        succeeded = fetched.exit_code == 0
        require(not succeeded or fetched.stdout == f"{text}ok", f"{self._name} got a bad echo")
        self.done["echoed through the gateway"] += succeeded
        return succeeded

    def _hear_from_the_gateway(self):
        require(self._be_allowed(), f"{self._name} can't reach an allowed host")
        require(self._be_denied() == "403", f"the gateway never came back for {self._name}")

    def _suspend_mid_stream(self):
        self._stream(lambda: (self._box.suspend(), self._box.wake()))

    def _fork(self):
        self._children = self._box.fork()
        self._check_files(self._children[0])
        self._children.pop().delete()


class _Between:
    """Equal to whatever starts with `least`, and is the start of `most`."""

    def __init__(self, least, most):
        self._least, self._most = least, most

    def __eq__(self, found):
        return found is not None and found.startswith(self._least) and self._most.startswith(found)

    __hash__ = None
