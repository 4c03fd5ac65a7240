import subprocess
import sys

FRAMEWORKS = ("agents", "deepagents", "harbor", "inspect_ai", "pydantic_ai")


def test_the_sdk_imports_no_framework_and_no_adapter(tmp_path):
    for name in FRAMEWORKS:  # Stand-ins, so that even an optional import would show.
        (tmp_path / f"{name}.py").touch()
    code = "import sys, spacebox.integrations; from spacebox import *; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).split()
    assert "spacebox.client.sandbox.sandbox" in loaded
    assert not [name for name in loaded if name.startswith((*FRAMEWORKS, "spacebox.integrations."))]
