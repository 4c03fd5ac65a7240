import os
import re
from threading import Thread

import pytest

from spacebox import HostError
from spacebox.config.loader import read_settings
from spacebox.config.settings import Settings
from tests.support.home import REPOSITORY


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
def test_any_common_encoding_and_line_ending_loads(file, encoding, newline):
    file.write_bytes(f'Max-Vcpu = 2{newline}accelerator = " TCG"{newline}'.encode(encoding))
    assert read_settings(file, {}, {}) == Settings(max_vcpu=2, accelerator="tcg")


@pytest.mark.parametrize(
    ("line", "clean"),
    [
        ('max_memory_mib = "2GiB"', 2048),
        ('max_memory_mib = " 1.5 gb"', 1536),
        ('default_memory_mib = "512M"', 512),
        ('capacity_memory_mib = "1T"', 2**20),
        ('log_file_mib = "512k"', 0.5),
        ('lease_seconds = "2m"', 120),
        ('debian_suite = "Stable"', "stable"),
        ('listen = " HTTP://LocalHost:80/"', "localhost:80"),
        ('preview_domain = "https://Example.COM./"', "example.com"),
        ('egress_mirrors = ["https://Example.com.:8443/ "]', ["example.com:8443"]),
        ('private_registries = "example.com, http://example.org"', ["example.com", "example.org"]),
        ('egress_allow_ranges = [" 192.0.2.0/24 "]', ["192.0.2.0/24"]),
        ('egress_hosts = {"http://Example.com." = "192.0.2.1 "}', {"example.com": ["192.0.2.1"]}),
        (
            'egress_profiles = {a = [{Domain = "Example.com. "}]}',
            {"a": [{"domain": "example.com"}]},
        ),
    ],
)
def test_values_are_normalized(file, line, clean):
    file.write_text(line)
    settings = read_settings(file, {}, {}).model_dump(mode="json", exclude_none=True)
    assert settings[line.split()[0]] == clean


def test_variables_are_normalized_and_unrelated_ones_are_ignored(file):
    environ = {
        "SPACEBOX_MAX_MEMORY_MIB": "4G\r",
        "SPACEBOX_EGRESS_MIRRORS": "example.com, example.org",
        "SPACEBOX_CLUSTER_PORT": "tcp://192.0.2.1:7070",
        "SPACEBOX_VERSION": "1",
    }
    clean = Settings(max_memory_mib=4096, egress_mirrors=["example.com", "example.org"])
    assert read_settings(file, environ, {}) == clean


@pytest.mark.parametrize("name", ["secret_key_file", "cluster_key_file"])
def test_a_relative_key_starts_at_the_home(file, name, monkeypatch):
    file.write_text(f'{name} = "key"')
    (ours := file.with_name("key")).touch()
    (elsewhere := file.with_name("elsewhere")).mkdir()
    for directory in (file.parent, elsewhere):
        monkeypatch.chdir(directory)
        assert getattr(read_settings(file, {}, {}), name) == str(ours)


@pytest.mark.parametrize("name", ["secret_key_file", "cluster_key_file"])
@pytest.mark.parametrize("home_has_one", [False, True])
def test_a_key_in_the_working_directory_is_refused(file, name, home_has_one, monkeypatch):
    file.write_text(f'{name} = "key"')
    if home_has_one:
        file.with_name("key").touch()
    (elsewhere := file.with_name("elsewhere")).mkdir()
    (key := elsewhere / "key").touch()
    monkeypatch.chdir(elsewhere)
    with pytest.raises(HostError, match=f"toml: {name}: .* set it to {re.escape(str(key))}$"):
        read_settings(file, {}, {})
    assert file.with_name("key").exists() is home_has_one
    settings = read_settings(file, {f"SPACEBOX_{name.upper()}": str(key)}, {})
    assert getattr(settings, name) == str(key)


def test_a_variable_replaces_a_whole_table_and_a_blank_one_is_unset(file, monkeypatch):
    monkeypatch.setenv("SPACEBOX_MAX_BUILDS", "9")
    file.write_text('max_vcpu = 2\n[egress_hosts]\n"a.test" = "192.0.2.1"')
    environ = {"SPACEBOX_EGRESS_HOSTS": '{"b.test": "192.0.2.2"}', "SPACEBOX_MAX_VCPU": " "}
    settings = read_settings(file, environ, {})
    assert (list(settings.egress_hosts), settings.max_vcpu) == (["b.test"], 2)
    assert settings.model_fields_set == {"egress_hosts", "max_vcpu"}


def test_a_named_pipe_is_read_like_a_file(file):
    os.mkfifo(file)
    Thread(target=file.write_text, args=["max_vcpu = 2"], daemon=True).start()
    assert read_settings(file, {}, {}).max_vcpu == 2


def test_a_directory_in_place_of_the_file_is_refused(file):
    file.mkdir()
    with pytest.raises(HostError, match="not a regular file"):
        read_settings(file, {}, {})


@pytest.mark.parametrize(
    ("text", "variable", "where"),
    [
        ('[egress_hosts]\n"A.test." = "192.0.2.1"\n"a.test" = "192.0.2.2"', "", ": egress_hosts"),
        ("", '{"a.test": "192.0.2.1", "a.test": "192.0.2.2"}', "SPACEBOX_EGRESS_HOSTS"),
        ("", '{"a.test": "192.0.2.2", "b.test": "192.0.2.1"}', None),
    ],
)
def test_a_host_that_is_pinned_twice_is_warned_of(file, capsys, text, variable, where):
    file.write_text(text)
    settings = read_settings(file, {"SPACEBOX_EGRESS_HOSTS": variable}, {})
    assert list(map(str, settings.egress_hosts["a.test"])) == ["192.0.2.2"]
    said = capsys.readouterr().err
    assert f"{where}: a.test is given twice" in said if where else not said


def test_a_profile_that_json_repeats_is_warned_of(file, capsys):
    profiles = '{"a": [], "a": [{"domain": "a.test", "domain": "b.test"}]}'
    read_settings(file, {"SPACEBOX_EGRESS_PROFILES": profiles}, {})
    assert re.findall(r"(\w+) is given twice", capsys.readouterr().err) == ["a", "domain"]


def test_a_byte_that_is_not_utf_8_has_its_line_named(file):
    file.write_bytes("max_vcpu = 2\r\n# Café\r\n".encode("cp1252"))
    with pytest.raises(HostError, match="line 2 is not UTF-8"):
        read_settings(file, {}, {})


@pytest.mark.parametrize(
    ("text", "environ", "message"),
    [
        (
            "\nmax_vcpus = 2",
            {},
            "toml: there is no setting 'max_vcpus'; did you mean max_vcpu",
        ),
        ("# max_vcpu = 0\r\nMax_Vcpu = 0", {}, "spacebox.toml: max_vcpu: "),
        ("max_vcpu = 2\nMAX-VCPU = 3", {}, "toml: MAX-VCPU is given twice"),
        ("max_vcpu = true", {}, "toml: max_vcpu: it is not a switch"),
        ("[server]\nmax_vcpu = 2", {}, "toml: .* in no table"),
        ('home = "/tmp"', {}, "only be set by SPACEBOX_HOME"),
        ("a = 1\nlisten = 127.0.0.1:80", {}, "line 2"),
        ("\nmax_memory_mib = 2GiB", {}, "line 2.*quotes"),
        ("\nmax_vcpu =\u00a02", {}, "line 2.*that is a no-break space"),
        ('max_memory_mib = "2,5G"', {}, "toml: max_memory_mib: '2,5G' is not a size"),
        ('max_memory_mib = "100k"', {}, "not a whole number of MiB"),
        ("\nmax_memory_mib = 256", {}, "toml: .*default_memory_mib is above max_memory_mib"),
        (
            'egress_mirrors = [\n"example.com",\n# "example.com/a",\n"example.com/a"]',
            {},
            r"toml: egress_mirrors\[1\]: ",
        ),
        (
            '[registry_mirrors]\na.test = ["example.com"]',
            {},
            r"\[a\]: .* dots needs quotes",
        ),
        ('[egress_hosts]\na = "192.0.2.1"\nb = "nowhere"', {}, r"toml: egress_hosts\[b\]"),
        ('listen = "https://localhost:1"', {}, "toml: listen: https needs tls_cert_file"),
        ('listen = "::1"', {}, "toml: listen: .*in brackets"),
        ('cluster_join = ["2001:db8::7"]', {}, "toml: cluster_join.*in brackets"),
        ("jail_uid_base = 65535", {}, "toml: jail_uid_base: .* 65536"),
        ("jail_uid_base = 4290772991", {}, "toml: jail_uid_base: .* 4290772990"),
        ('debian_suite = "noble"', {}, "toml: debian_suite: must be a release of Debian"),
        ('tls_key_file = "key"', {}, "toml: .*needs tls_cert_file"),
        ("", {"SPACEBOX_LISTEN": "8080"}, "SPACEBOX_LISTEN: must be HOST:PORT"),
        ("", {"SPACEBOX_ALLOW_EMULATON": "1"}, "did you mean SPACEBOX_ALLOW_EMULATION"),
        ("", {"SPACEBOX_TLS_CERT": "a"}, "did you mean SPACEBOX_TLS_CERT_FILE"),
        ("", {"SPACEBOX_HOEM": "a"}, "did you mean SPACEBOX_HOME"),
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


@pytest.mark.parametrize(
    ("listen", "address"),
    [
        ("[::1]:0", ("::1", 0)),
        ("::1:8080", ("::1", 8080)),
        (":::8080", ("::", 8080)),
        ("0:8080", ("0", 8080)),
    ],
)
def test_whatever_a_socket_takes_may_be_listened_on(listen, address):
    assert Settings(listen=listen).address == address


def test_every_setting_is_documented():
    text = "".join(
        (REPOSITORY / f"docs/{page}.md").read_text() for page in ("configuration", "cluster")
    )
    assert set(Settings.model_fields) <= set(re.findall(r"`(\w+)`", text))
