"""Requests that schemathesis makes up from the OpenAPI document. None may get a 500."""

import os
import subprocess
import sys

import pytest

from spacebox.verify.lab.namespaces import Namespace

# A stream has no end, and the others would take away the sandbox, or the key, that the rest need.
LEFT_OUT = (
    "^(stream|tail|hold)|^(delete|pause|suspend|stop|kill|update|fork|rollback)Sandbox(es)?$"
    "|^setSandboxTimeout$|Limits$|^revoke.*Key$"
)
# A full host's 503 and a guest's 502 are answers that the API gives on purpose.
SETTINGS = """
[parameters]
sandbox_id = "{sandbox_id}"
process_id = "{process_id}"
session_id = "{process_id}"

[checks.not_a_server_error]
expected-statuses = ["2xx", "3xx", "4xx", "502", "503"]
"""


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.skipif(os.geteuid() != 0, reason="it needs a network namespace: sudo make test-schema")
def test_every_reply_is_as_documented_and_none_is_a_500(make_home, tmp_path):
    with Namespace().entered():  # A made-up image or host must not be looked up.
        home = make_home(max_sandboxes=1, max_waiting_creates=0, max_snapshots=2).start()
        try:
            box = home.create()
            settings = SETTINGS.format(sandbox_id=box.id, process_id=box.start("echo hi").id)
            (tmp_path / "schemathesis.toml").write_text(settings)
            options = {
                "header": f"Authorization: Bearer {home.token}",
                "checks": "not_a_server_error,content_type_conformance,response_schema_conformance",
                "phases": "fuzzing",
                "max-examples": os.environ.get("EXAMPLES", 10),
                "seed": os.environ.get("SEED", 1),
                "request-timeout": 60,
                "exclude-operation-id-regex": LEFT_OUT,
            }
            program = [sys.executable, "-m", "schemathesis.cli", "run", f"{home.url}/openapi.json"]
            flags = [f"--{name}={value}" for name, value in options.items()]
            subprocess.run([*program, *flags], cwd=tmp_path, check=True)
            assert box.run("echo alive").stdout == "alive\n"
            home.delete_all_and_check()
        finally:
            home.cli("down")
            home.process.wait()
