"""A development server for guests: it serves a directory, and reloads pages when a file changes.

Standard library only. Usage: guest_server.py ADDRESS PORT
"""

import base64
import hashlib
import json
import socket
import struct
import sys
import time
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class Handler(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        if self.headers.get("upgrade"):
            self.websocket()
        elif self.path.startswith("/echo"):
            self.echo()
        elif self.path == "/forever":
            self.wfile.write(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n2\r\nhi\r\n")
            self.rfile.read()
        elif self.path == "/garbage":
            self.wfile.write(b"this is no HTTP\r\n\r\n")
        elif self.path.startswith("/head/"):
            head = b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\nx: ".ljust(self.size - 4, b"x")
            self.wfile.write(head + b"\r\n\r\n")
        elif self.path == "/cut":
            self.wfile.write(b"HTTP/1.1 200 OK\r\ncontent-length: 100\r\n\r\nhalf")
        else:
            super().do_GET()

    @property
    def size(self):
        return int(self.path.rpartition("/")[2])

    def echo(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        while self.headers.get("transfer-encoding") and (size := int(self.rfile.readline(), 16)):
            body += self.rfile.read(size + 2)[:-2]
        seen = {"method": self.command, "path": self.path, "headers": self.seen_headers()}
        reply = json.dumps(seen | {"sha256": hashlib.sha256(body).hexdigest()}).encode()
        self.send_response(200)
        self.send_header("content-length", len(reply))
        self.send_header("set-cookie", "theirs=1; Domain=localhost; Path=/")
        self.send_header("set-cookie", "spacebox_preview=forged")
        self.send_header("clear-site-data", '"*"')
        self.end_headers()
        self.wfile.write(reply)

    do_POST = do_PROPFIND = echo  # noqa: N815

    def seen_headers(self):
        return {name.lower(): value for name, value in self.headers.items()}

    def websocket(self):
        key = self.headers["sec-websocket-key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        self.send_response(101)
        self.send_header("upgrade", "websocket")
        self.send_header("connection", "upgrade")
        accept = base64.b64encode(hashlib.sha1(key.encode()).digest()).decode()
        self.send_header("sec-websocket-accept", accept)
        if offered := self.headers.get("sec-websocket-protocol"):
            self.send_header("sec-websocket-protocol", offered.split(",")[0])
        self.end_headers()
        self.close_connection = True
        if self.path.startswith("/announce/"):  # A message of that size, which never comes.
            self.wfile.write(struct.pack(">BBQ", 130, 127, self.size))
            self.rfile.read()
            return
        if self.path == "/reload":
            before = Path("index.html").read_bytes()
            self.send_frame(1, b"watching")
            while Path("index.html").read_bytes() == before:
                time.sleep(0.1)
            self.send_frame(1, b"reload")
            return
        self.send_frame(1, json.dumps(self.seen_headers()).encode())
        while head := self.rfile.read(2):
            size = head[1] & 127
            size = int.from_bytes(self.rfile.read(2 if size == 126 else 8)) if size > 125 else size
            mask = (self.rfile.read(4) * (size // 4 + 1))[:size]
            data = (int.from_bytes(self.rfile.read(size)) ^ int.from_bytes(mask)).to_bytes(size)
            if data == b"bye":
                self.send_frame(8, struct.pack(">H", 4000) + b"done")
            else:
                self.send_frame(head[0] & 15, data)

    def send_frame(self, opcode, data):
        size = bytes([len(data)]) if len(data) < 126 else struct.pack(">BQ", 127, len(data))
        self.wfile.write(bytes([128 | opcode]) + size + data)

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    ThreadingHTTPServer.address_family = socket.AF_INET6 if ":" in sys.argv[1] else socket.AF_INET
    server = ThreadingHTTPServer((sys.argv[1], int(sys.argv[2])), Handler)
    print("listening", flush=True)
    server.serve_forever()
