"""One kernel is cloned into every sandbox, and each must make it its own."""

import pytest

from spacebox import FailedPreconditionError, Template
from spacebox.guest.net import trust_paths
from spacebox.model.network.rules import placeholder_for

PROBE = """
import numpy, os, random, ssl, tempfile
{
    "random": [random.random(), numpy.random.rand(), tempfile.mktemp(), ssl.RAND_bytes(8).hex()],
    "env": [os.getenv("WHOSE"), os.getenv("KEY")],
    "roots": open(os.environ["SSL_CERT_FILE"]).read(),
}
"""


def probe(box):
    execution = box.run_code(PROBE)
    assert execution.error is None
    return execution.results[0].json


def test_each_sandbox_and_fork_has_its_own_randomness_environment_and_authority(server):
    secrets = {"KEY@api.example.com": "a-value"}
    one = server.create(template="code-interpreter", env={"WHOSE": "one"}, secrets=secrets)
    other = server.create(template="code-interpreter-v1")
    one.run_code("inherited = 42")
    boxes = [one, other, *one.fork()]
    assert boxes[2].run_code("inherited").text == "42"

    found = [probe(box) for box in boxes]
    for draws in zip(*(each["random"] for each in found), strict=True):
        assert len(set(draws)) == 3
    held = ["one", placeholder_for("KEY")]
    assert [each["env"] for each in found] == [held, [None, None], held]
    ours, theirs, forked = (box.files.read_text(trust_paths.ANCHOR).strip() for box in boxes)
    assert [ours in found[0]["roots"], theirs in found[0]["roots"]] == [True, False]
    assert [ours in found[1]["roots"], theirs in found[1]["roots"]] == [False, True]
    assert forked in found[2]["roots"]

    other.run_code("import random; random.seed(1)")
    other.suspend()
    other.wake()
    assert other.run_code("random.random() == random.Random(1).random()").text == "True"


def test_a_template_without_an_interpreter_says_which_has_one(box):
    with pytest.raises(FailedPreconditionError, match="code-interpreter") as caught:
        box.run_code("1")
    assert caught.value.details["reason"] == "no_interpreter"


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_a_derived_template_keeps_run_code(make_home, tmp_path):
    home = make_home().start()
    (context := tmp_path / "context").mkdir()
    (context / "Dockerfile").write_text(
        "FROM code-interpreter\nENV WHOSE=template\nRUN echo 42 > /usr/local/answer\n"
    )
    Template.build("derived", context, url=home.url, token=home.token)
    box = home.create(template="derived")
    code = "import os, sys; os.environ['WHOSE'], int(open('/usr/local/answer').read())"
    assert box.run_code(code).text == "('template', 42)"
    assert box.run_code("'pandas' in sys.modules").text == "True"
