"""A strict stand-in for Firecracker 1.15's API socket, so that CI always covers the driver.

It refuses what the real one refuses, including a path that is not in the jail. `test_api.py` keeps
it honest: wherever the real one can run, the same tests run against that too.
"""

import asyncio
import json
import os
import re
import socketserver
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from pathlib import Path

from spacebox.host import sockets
from spacebox.host.isolation import netns_helper
from spacebox.host.processes import ProcessId

# For each route: its required fields, and its optional ones.
FIELDS = {
    "PUT /machine-config": ("vcpu_count mem_size_mib", "smt track_dirty_pages huge_pages"),
    "PUT /cpu-config": ("", "cpuid_modifiers msr_modifiers kvm_capabilities"),
    "PUT /boot-source": ("kernel_image_path", "initrd_path boot_args"),
    "PUT /drives": (
        "drive_id is_root_device path_on_host",
        "is_read_only partuuid cache_type io_engine rate_limiter",
    ),
    "PUT /network-interfaces": (
        "iface_id host_dev_name",
        "guest_mac rx_rate_limiter tx_rate_limiter",
    ),
    "PUT /vsock": ("guest_cid uds_path", ""),
    "PUT /entropy": ("", "rate_limiter"),
    "PUT /actions": ("action_type", ""),
    "PATCH /vm": ("state", ""),
    "PUT /snapshot/create": ("snapshot_path mem_file_path", "snapshot_type"),
    "PUT /snapshot/load": ("snapshot_path mem_backend", "resume_vm track_dirty_pages"),
}


class FaultError(Exception):
    pass


def require(condition, message):
    if not condition:
        raise FaultError(message)


class StandInJailer:
    def __init__(self):
        self.jails = []
        self.raw_reply = None  # Sent in place of every answer, if set.

    def start(self, spec):
        assert "--no-seccomp" not in spec.argv
        self.jails.append(StandIn(spec, self))
        return self.jails[-1]

    def find(self, directory):
        return next((jail for jail in self.jails if jail.directory == directory), None)


class StandIn:
    """Both the jail and the Firecracker in it."""

    def __init__(self, spec, jailer):
        self.directory, self._spec, self.jailer = spec.directory, spec, jailer
        self.state, self.config = "Not started", {"drives": []}
        self._servers, self._ended = [], threading.Event()
        self.program = ProcessId.of(os.getpid())
        (self.directory / "jail.json").touch()
        self._serve(spec.argv[spec.argv.index("--api-sock") + 1], ApiHandler)

    def reach(self, path):
        assert path.startswith(f"{self._spec.scratch}/"), "nowhere else can it make a socket"
        return self.directory / path.rpartition("/")[2]

    async def wait(self):
        while not self._ended.is_set():
            await asyncio.sleep(0.01)

    async def destroy(self):
        self.end()
        (self.directory / "jail.json").unlink(missing_ok=True)

    def console_tail(self):
        return ""

    def end(self):
        self._ended.set()
        while self._servers:
            server = self._servers.pop()
            server.shutdown()
            server.server_close()

    def _serve(self, path, handler):
        server = socketserver.ThreadingUnixStreamServer("", handler, bind_and_activate=False)
        server.socket.close()
        server.socket, server.vmm = sockets.listen(self.reach(path)), self
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        self._servers.append(server)

    def _file(self, path, *, writing=False):
        visible = dict(self._spec.writable) | ({} if writing else dict(self._spec.read_only))
        require(path in visible and visible[path].exists(), f"can't open {path}")
        return visible[path]

    def handle(self, method, path, body):
        if method == "GET":
            require(path in ("/", "/vm/config"), "Invalid request method and/or path")
            return {"state": self.state} if path == "/" else self.config
        route = f"{method} " + re.sub(r"^(/drives|/network-interfaces)/\w+$", r"\1", path)
        require(route in FIELDS, "Invalid request method and/or path")
        required, optional = (set(names.split()) for names in FIELDS[route])
        require(not required - set(body), f"missing field {required - set(body)}")
        require(set(body) <= required | optional, "unknown field")
        for bucket in (b for k, v in body.items() if k.endswith("limiter") for b in v.values()):
            require({"size", "refill_time"} <= set(bucket), "missing field in a token bucket")
        if route in ("PATCH /vm", "PUT /snapshot/create"):
            require(self.state != "Not started", "not supported before starting the microVM")
        else:
            require(self.state == "Not started", "not supported after starting the microVM")
        return getattr(self, "_" + re.sub(r"\W", "_", route.split(" /")[1]))(body, path)

    def _machine_config(self, body, _):
        require(1 <= body["vcpu_count"] <= 32, "The number of vCPUs must be less than 32")
        self.config["machine-config"] = body

    def _cpu_config(self, body, _):
        for leaf in body["cpuid_modifiers"]:
            require(set(leaf) == {"leaf", "subleaf", "flags", "modifiers"}, "missing field")
            for modifier in leaf["modifiers"]:
                require(re.fullmatch("0b[01x]{32}", modifier["bitmap"]), "Failed to parse string")

    def _boot_source(self, body, _):
        self._file(body["kernel_image_path"])
        self._file(body["initrd_path"])
        require(len(body["boot_args"]) < 2048, "the kernel command line is too long")
        self.config["boot-source"] = body

    def _drives(self, body, path):
        require(path == f"/drives/{body['drive_id']}", "The id from the path does not match")
        require(body.get("cache_type", "Unsafe") in ("Unsafe", "Writeback"), "unknown variant")
        self._file(body["path_on_host"], writing=not body.get("is_read_only"))
        self.config["drives"].append(body)

    def _network_interfaces(self, body, path):
        require(path.endswith(f"/{body['iface_id']}"), "The id from the path does not match")
        reachable = self._spec.network == "tap" and Path("/dev/net/tun") in self._spec.devices
        require(reachable and body["host_dev_name"] == netns_helper.TAP, "Open tap device failed")
        self.config["network-interfaces"] = [body]

    def _vsock(self, body, _):
        self.config["vsock"] = body
        self._serve(body["uds_path"], VsockHandler)

    def _entropy(self, body, _):
        self.config["entropy"] = body

    def _actions(self, body, _):
        require(body["action_type"] == "InstanceStart", "unknown variant")
        require("boot-source" in self.config, "Cannot start microvm without kernel configuration")
        self.state = "Running"

    def _vm(self, body, _):
        require(body["state"] in ("Paused", "Resumed"), "unknown variant")
        self.state = "Paused" if body["state"] == "Paused" else "Running"

    def _snapshot_create(self, body, _):
        require(self.state == "Paused", "the VM must be paused")
        self._file(body["snapshot_path"], writing=True).write_text(json.dumps(self.config))
        with self._file(body["mem_file_path"], writing=True).open("r+b") as memory:
            size = self.config["machine-config"]["mem_size_mib"] * 2**20
            memory.truncate(size)
            memory.write(bytes(size) if body.get("snapshot_type") != "Diff" else b"touched")

    def _snapshot_load(self, body, _):
        require(self.config == {"drives": []}, "not allowed after configuring boot resources")
        try:
            self._file(body["mem_backend"]["backend_path"])
            config = json.loads(self._file(body["snapshot_path"]).read_text())
            for drive in config["drives"]:
                self._file(drive["path_on_host"], writing=not drive["is_read_only"])
        except (FaultError, ValueError) as error:
            self.end()
            raise FaultError(f"Load snapshot error: {error}") from error
        self.config = config
        config["machine-config"]["track_dirty_pages"] = body.get("track_dirty_pages", False)
        self._serve(config["vsock"]["uds_path"], VsockHandler)
        self.state = "Running" if body.get("resume_vm") else "Paused"


class ApiHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def _answer(self):
        content = self.rfile.read(int(self.headers.get("content-length", 0)))
        if (raw := self.server.vmm.jailer.raw_reply) is not None:
            self.close_connection = True
            with suppress(OSError):
                self.wfile.write(raw)
            return
        try:
            reply = self.server.vmm.handle(self.command, self.path, json.loads(content or "{}"))
            status = 204 if reply is None else 200
        except FaultError as fault:
            status, reply = 400, {"fault_message": str(fault)}
        body = b"" if reply is None else json.dumps(reply).encode()
        length = f"Content-Length: {len(body)}\r\n" if body else ""
        self.wfile.write(f"HTTP/1.1 {status} \r\n{length}\r\n".encode() + body)

    do_GET = do_PUT = do_PATCH = _answer  # noqa: N815


class VsockHandler(socketserver.StreamRequestHandler):
    def handle(self):
        line = self.rfile.readline().decode()
        port = re.search(r"spacebox_link=vsock:(\d+)", str(self.server.vmm.config))[1]
        if line == f"CONNECT {port}\n":  # Otherwise it closes without a word.
            self.wfile.write(b"OK 1073741824\n")
