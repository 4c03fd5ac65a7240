"""Runs a command beside a private git server on loopback, with GIT_URL and GIT_TOKEN set.

    python examples/with_private_git.py COMMAND...

A spacebox server refuses loopback and unknown certificates unless its operator says otherwise. So
the command also gets a throwaway spacebox home that allows this one server; yours is not touched.
It needs git and openssl.
"""

import base64
import json
import os
import secrets
import ssl
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

HOST = "git.example.com"
PROJECT = {
    "stats.py": "def mean(values):\n    return sum(values) // len(values)\n",
    "test_stats.py": """import unittest

from stats import mean


class Mean(unittest.TestCase):
    def test_a_fraction(self):
        self.assertEqual(mean([1, 2]), 1.5)
""",
}
# Without the settings of whoever runs this, which may sign commits or run hooks.
GIT_ENV = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}


class Git(BaseHTTPRequestHandler):
    """`git http-backend`, for those who have the token."""

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        login = base64.b64encode(f"x-access-token:{self.server.token}".encode())
        if not secrets.compare_digest(
            self.headers.get("authorization", "").encode(), b"Basic " + login
        ):
            self.reply(401, {"WWW-Authenticate": 'Basic realm="git"'}, b"")
            return
        path, _, query = self.path.partition("?")
        env = GIT_ENV | {
            "GIT_PROJECT_ROOT": str(self.server.root),
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": self.headers.get("git-protocol", ""),
            "REQUEST_METHOD": self.command,
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "CONTENT_TYPE": self.headers.get("content-type", ""),
            "HTTP_CONTENT_ENCODING": self.headers.get("content-encoding", ""),
        }
        backend = subprocess.run(["git", "http-backend"], input=body, env=env, capture_output=True)
        head, _, content = backend.stdout.partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().splitlines())
        self.reply(int(headers.pop("Status", "200")[:3]), headers, content)

    def do_POST(self):
        self.do_GET()

    def reply(self, status, headers, content):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


def make_repository(path):
    path.mkdir(parents=True)
    for name, text in PROJECT.items():
        (path / name).write_text(text)
    git = ["git", "-c", "user.name=Example", "-c", "user.email=git@example.com"]
    for step in ("init -q -b main", "add --all", "commit -q -m Start"):
        subprocess.run([*git, *step.split()], cwd=path, env=GIT_ENV, check=True)


def make_certificate(directory):
    request = "openssl req -x509 -newkey rsa:2048 -nodes -days 2 -keyout key.pem -out cert.pem"
    names = ["-subj", f"/CN={HOST}", "-addext", f"subjectAltName=DNS:{HOST}"]
    subprocess.run([*request.split(), *names], cwd=directory, check=True, capture_output=True)
    return directory / "cert.pem", directory / "key.pem"


@contextmanager
def private_git(directory):
    """Yields the variables that a client and a spacebox server need to reach it."""
    make_repository(directory / "repositories/stats")
    certificate, key = make_certificate(directory)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with ThreadingHTTPServer(("127.0.0.1", 0), Git) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.root, server.token = directory / "repositories", secrets.token_hex(20)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield {
                "GIT_URL": f"https://{HOST}:{server.server_port}/stats",
                "GIT_TOKEN": server.token,
                "SSL_CERT_FILE": str(certificate),
                "NO_PROXY": f"{HOST},127.0.0.1",
                "SPACEBOX_EGRESS_HOSTS": json.dumps({HOST: "127.0.0.1"}),
                "SPACEBOX_EGRESS_ALLOW_RANGES": json.dumps(["127.0.0.1/32"]),
            }
        finally:
            server.shutdown()


def main(command):
    with tempfile.TemporaryDirectory() as directory, private_git(Path(directory)) as variables:
        env = {name: value for name, value in os.environ.items() if not name.startswith("SPACE_")}
        env |= variables | {"SPACEBOX_HOME": f"{directory}/home"}
        try:
            return subprocess.call(command, env=env)
        finally:
            down = [sys.executable, "-m", "spacebox", "down", "--force"]
            subprocess.run(down, env=env, check=True, stdout=subprocess.DEVNULL)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]) if sys.argv[1:] else __doc__)
