import subprocess
import sys

IN_A_THREAD = """
import ctypes, threading
from spacebox.server.startup import configure_process
from spacebox.config.settings import Settings
{first}
thread = threading.Thread(target=bytearray, args=[100_000])
thread.start()
thread.join()
ctypes.CDLL(None).malloc_stats()
"""


def heaps(first):
    program = [sys.executable, "-c", IN_A_THREAD.format(first=first)]
    return subprocess.run(program, capture_output=True, check=True, env={}).stderr.count(b"Arena")


def test_a_servers_threads_share_one_heap():
    assert heaps("") == 2
    assert heaps("configure_process(Settings())") == 1
