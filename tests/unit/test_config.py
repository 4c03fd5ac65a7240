import re

import pytest

from spacebox import HostError
from spacebox.cli.config import read_settings
from spacebox.model.settings import Settings
from tests.support import REPOSITORY


@pytest.fixture
def file(tmp_path):
    return tmp_path / "spacebox.toml"


def test_flags_beat_variables_beat_the_file(file):
    file.write_text('listen = "127.0.0.1:1"\nmax_vcpu = 2\nmax_sandboxes = 3\n')
    environ = {"SPACEBOX_LISTEN": "127.0.0.1:2", "SPACEBOX_MAX_VCPU": " 4 "}
    settings = read_settings(file, environ, {"listen": "127.0.0.1:3"})
    assert (settings.listen, settings.max_vcpu, settings.max_sandboxes) == ("127.0.0.1:3", 4, 3)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_as_people_save_it(file, encoding, newline):
    file.write_bytes(f'Max-Vcpu = 2{newline}accelerator = " TCG"{newline}'.encode(encoding))
    assert read_settings(file, {}, {}) == Settings(max_vcpu=2, accelerator="tcg")


@pytest.mark.parametrize(
    ("text", "environ", "message"),
    [
        ("max_vcpus = 2", {}, "no setting 'max_vcpus'; did you mean max_vcpu"),
        ("max_vcpu = 0", {}, "spacebox.toml: max_vcpu: "),
        ("a = 1\nlisten = 127.0.0.1:80", {}, "line 2"),
        ("max_memory_mib = 256", {}, "default_memory_mib is above max_memory_mib"),
        ("", {"SPACEBOX_LISTEN": "8080"}, "SPACEBOX_LISTEN: must be HOST:PORT"),
        ("", {"SPACEBOX_ALLOW_EMULATON": "1"}, "did you mean allow_emulation"),
    ],
)
def test_a_mistake_is_named(file, text, environ, message):
    file.write_text(text)
    with pytest.raises(HostError, match=message):
        read_settings(file, environ, {})


@pytest.mark.parametrize(
    ("listen", "loopback"),
    [("[::1]:1", True), ("localhost:1", True), ("0.0.0.0:1", False), ("example.com:1", False)],
)
def test_loopback(listen, loopback):
    assert Settings(listen=listen).listens_on_loopback is loopback


def test_every_setting_is_documented():
    text = "".join(
        (REPOSITORY / f"docs/{page}.md").read_text() for page in ("configuration", "cluster")
    )
    assert set(Settings.model_fields) <= set(re.findall(r"`(\w+)`", text))
