"""A sandbox's whole life, with the time that each step takes."""

import time
from contextlib import contextmanager

from spacebox import Sandbox

PROGRAM = """
import platform, time
print("    Hello from", platform.node(), "on its own Linux", platform.release(), flush=True)
for n in range(1, 4):
    time.sleep(0.3)
    print("    line", n, "of 3", flush=True)
"""


@contextmanager
def step(name):
    started = time.perf_counter()
    yield
    print(f"{name:<30}{(time.perf_counter() - started) * 1000:7.0f} ms", flush=True)


with step("find or start the server"):
    Sandbox.list()
with step("create"):
    box = Sandbox.create(ephemeral=True)
print(f"    {box.id}: {box.info.runtime} on {box.info.accelerator}, {box.info.boot_mode} boot")
with step("first command"):
    box.run(["true"]).check()
with step("stream a Python program"):
    box.run(
        ["python3", "-c", PROGRAM], on_stdout=lambda text: print(text, end="", flush=True)
    ).check()
with step("pause"):
    box.pause()
with step("wake"):
    box.wake()
with step("suspend to disk"):
    box.suspend()
with step("wake from disk"):
    box.wake()
with step("another command"):
    box.run(["true"]).check()
with step("delete"):
    box.delete()
