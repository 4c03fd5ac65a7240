"""`run_code`, on the default template."""

import base64

import pytest

from tests.integration.mcp.helpers import onward, over_stdio
from tests.support.home import eventually

_FIRST_BUILD_SECONDS = 3600


@pytest.mark.timeout(_FIRST_BUILD_SECONDS + 300)
@pytest.mark.slow
def test_code_keeps_its_state_and_gives_results_plots_and_errors(server):
    with over_stdio(server) as model:

        def prepared():
            return "still being prepared" not in model.call("list_files").content[0].text

        eventually(prepared, _FIRST_BUILD_SECONDS)
        assert model.ok("run_code", code="x = 6") == "It ran, with no output."
        assert model.ok("run_code", code="print('hi'); x * 7") == "[stdout]\nhi\n[result]\n42"

        assert model.ok("run_code", code="await 42", language="javascript") == "[result]\n42"

        model.ok("run_code", code="open('made.txt', 'w').write('a')")
        assert "sudo chown" in model.error("edit_file", path="made.txt", old="a", new="b")
        model.sh("sudo chown $USER made.txt")
        model.ok("edit_file", path="made.txt", old="a", new="b")

        text = model.error("run_code", code="x / 0")
        assert "ZeroDivisionError: division by zero" in text
        assert "\x1b" not in text

        plot = "import matplotlib.pyplot as plt; plt.plot([1, x]); plt.show()"
        _, image = model.call("run_code", code=plot, timeout=200).content
        assert image.mime_type == "image/png"
        assert base64.b64decode(image.data).startswith(b"\x89PNG")

        text = model.ok("run_code", code="print('a' * 6000 + 'b' * 9000)")
        assert model.ok("read_file", **onward(text)) == f"     1\t{'b' * 9000}\n"

        model.error("run_code", code="while True: pass", timeout=1)
        flood = "while True: print('y' * 500_000, flush=True)"
        assert "Write to a file instead" in model.error("run_code", code=flood)
        assert model.ok("run_code", code="x") == "[result]\n6"
