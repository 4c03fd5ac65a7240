"""A command in a guest: the steps that it has left, its input and its output.

Nothing is executed. The steps are interpreted, so a command can touch only the model.
"""

import posixpath
import re
import signal
import time

from tests.support.in_memory.guest import filesystem, syntax
from tests.support.in_memory.guest.programs import PROGRAMS

_STEPS_PER_TURN = 200
_CHUNK_BYTES = 64 * 1024
_PIECE = re.compile(rf"""'[^']*'|"[^"]*"|{syntax.SUBSTITUTION}|.""", re.DOTALL)
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)


class Process:
    def __init__(self, guest, args, pid):
        self.guest = guest
        self.id, self.pid, self.user = args["process"], pid, args["user"]
        self.is_service = args.get("service", False)
        self.has_terminal = bool(args.get("pty"))
        home = filesystem.home_of(self.user)
        self.cwd = filesystem.resolve(args["cwd"] or "~", home, self.user)
        self.variables = {"HOME": home, "USER": self.user} | args["env"]
        self.steps = [("call", args["argv"], [])]
        self.status = 0
        self.exit = None
        # Pairs of a descriptor and its bytes.
        self.chunks = []
        self.input, self.input_bytes = b"", 0
        self.input_open = args["stdin"] or self.has_terminal
        self._deadline = guest.clock + args["timeout"] if args["timeout"] else None
        self._wakes_at = None
        self._targets = {}

    def run(self):
        """Take a turn. Returns the guest's time of the next, or None if only a request can help."""
        if self._deadline is not None and self.guest.clock >= self._deadline:
            self.end(signal.SIGKILL, "timed_out")
        try:
            for _ in range(_STEPS_PER_TURN):
                if not self.steps:
                    self.end()
                    return None
                self._step()
        except BlockingIOError:
            return min(filter(None, (self._wakes_at, self._deadline)), default=None)
        return self.guest.clock

    def end(self, number=None, how="signaled"):
        self.steps.clear()
        self.input_open = False
        self.exit = self.exit or {
            "code": 128 + number if number else self.status % 256,
            "status": how if number else "exited",
            "signal": number and int(number),
            "out_of_memory": False,
            "ended_at": time.time(),
        }

    def push(self, steps):
        self.steps[:0] = steps

    def locate(self, path):
        return filesystem.resolve(path, self.cwd, self.user)

    def sleep(self, seconds):
        if self._wakes_at is None:
            self._wakes_at = self.guest.clock + seconds
        if self.guest.clock < self._wakes_at:
            raise BlockingIOError
        self._wakes_at = None

    def read(self):
        if not self.input and self.input_open:
            raise BlockingIOError
        data, self.input = self.input, b""
        return data

    def read_line(self):
        if b"\n" not in self.input and self.input_open:
            raise BlockingIOError
        line, end, self.input = self.input.partition(b"\n")
        return (line + end).decode()

    def write(self, data, fd=1):
        data, target = data.encode() if isinstance(data, str) else data, self._targets.get(fd, fd)
        if isinstance(target, str):
            self.guest.files.write(target, data, append=True)
            return
        for start in range(0, len(data), _CHUNK_BYTES):
            self.chunks.append((1 if self.has_terminal else target, data[start:][:_CHUNK_BYTES]))

    def _step(self):
        step = self.steps.pop(0)
        try:
            self._take(step)
        except BlockingIOError:
            self.push([step])
            raise
        except OSError as error:
            self._fail(1, f"{error.filename}: {error.strerror}")
        except (syntax.NotModelledError, TypeError, ValueError) as error:
            self.steps.clear()
            self._fail(127, f"the in-memory guest does not model this: {error}")

    def _take(self, step):
        self._targets = {}
        match step:
            case "if", succeeded, body:
                self.push(body if (self.status == 0) == succeeded else [])
            case "while", condition, body:
                self.push([*condition, ("repeat", [*body, step])])
            case "repeat", body:
                self.push([] if self.status else body)
                self.status = 0
            case "for", name, words, body:
                values = self._expand(words)
                self.push([each for value in values for each in (("set", name, value), *body)])
            case "set", name, value:
                self.variables[name] = value
            case "run", [word], [] if assignment := _ASSIGNMENT.fullmatch(word):
                self.variables[assignment[1]] = self._substitute(assignment[2])
            case "run", words, redirects:
                targets = [self._redirect(*each) for each in redirects]
                self.push([("call", self._expand(words) or [":"], targets)])
            case "call", [name, *args], targets:
                if (program := PROGRAMS.get(posixpath.basename(name))) is None:
                    raise syntax.NotModelledError(f"`{name}`")
                self._targets = dict(targets)
                self.status = program(self, *args) or 0

    def _fail(self, status, message):
        self.write(f"{message}\n", 2)
        self.status = status

    def _redirect(self, operator, word):
        if operator == ">&2":
            return 1, 2
        path = self.locate(self._substitute(word))
        self.guest.files.write(path, b"", append=operator.endswith(">>"))
        return 2 if operator.startswith("2") else 1, path

    def _expand(self, words):
        expanded = []
        for word in words:
            text = self._substitute(word)
            expanded += [text] if {"'", '"'} & set(word) else text.split()
        return expanded

    def _substitute(self, word):
        return _PIECE.sub(lambda piece: self._value(piece[0]), word)

    def _value(self, piece):
        if piece.startswith('"'):
            return re.sub(syntax.SUBSTITUTION, lambda each: self._value(each[0]), piece[1:-1])
        if piece.startswith("'"):
            return piece[1:-1]
        if piece.startswith("$("):
            return self._output_of(piece[2:-1])
        if piece == "$?":
            return str(self.status)
        if piece.startswith("$") and len(piece) > 1:
            return self.variables.get(piece.strip("${}"), "")
        return piece

    def _output_of(self, script):
        args = {"process": "", "user": self.user, "cwd": self.cwd, "env": self.variables}
        args |= {"argv": ["sh", "-c", script], "stdin": False, "timeout": None}
        child = Process(self.guest, args, self.pid)
        child.run()
        if child.exit is None or child.status == 127:
            raise syntax.NotModelledError(f"`$({script})`")
        return b"".join(data for fd, data in child.chunks if fd == 1).decode().rstrip("\n")
