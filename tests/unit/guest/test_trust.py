"""The guest's trust store and /etc/hosts after a crash, which keeps any part of each write."""

import hashlib
import itertools
import os
import ssl
import struct
from pathlib import Path

import certifi
import pytest
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from spacebox.gateway.transport import certificates
from spacebox.guest.net import hostname, trust

pytestmark = pytest.mark.filterwarnings("ignore:Parsed a serial number")

SALT = "changeit".encode("utf-16-be") + b"Mighty Aphrodite"
TEARS = (
    lambda old, new: old,
    lambda old, new: new,
    lambda old, new: old.ljust(len(new), b"\0"),
    lambda old, new: new[: len(old)],
    lambda old, new: new[: len(old) - 300] + old[-300:].ljust(len(new) - len(old) + 300, b"\0"),
    lambda old, new: old[:-300] + new[len(old) - 300 :],
    lambda old, new: old + bytes(200) + new[len(old) + 200 :],
)


def authority():
    return certificates.certificate_of(certificates.new_authority())


def parsed(text):
    return set(x509.load_pem_x509_certificates(text.encode()))


def boot(ours):
    trust.TrustInstaller().install(ours, certificates.LINK_NAME)
    trust.repair(ours)


@pytest.fixture(scope="module")
def roots():
    found = x509.load_pem_x509_certificates(Path(certifi.where()).read_bytes())
    return [each.public_bytes(Encoding.PEM).decode() for each in found[:5]]


@pytest.fixture
def files(tmp_path, monkeypatch):
    paths = {name: tmp_path / name for name in ("ANCHOR", "BUNDLE", "JAVA_TRUSTSTORE")}
    for name, path in paths.items():
        monkeypatch.setattr(trust, name, str(path))
    monkeypatch.setattr(trust, "_OTHER_BUNDLES", ())
    monkeypatch.setattr(trust, "_FILES", tuple(map(str, paths.values())))
    return list(paths.values())


@pytest.mark.parametrize("from_a_base", [True, False])
def test_a_boot_repairs_every_mix_of_torn_files(files, roots, from_a_base):
    anchor, bundle, truststore = files
    public, ours = "".join(roots[:3]), authority() + "".join(roots[3:])
    bundle.write_text(public)
    if from_a_base:
        boot(authority())
    before = [path.read_bytes() if path.exists() else b"" for path in files]
    boot(ours)
    after = [path.read_bytes() for path in files]

    for tears in itertools.product(TEARS, repeat=len(files)):
        for path, tear, old, new in zip(files, tears, before, after, strict=True):
            path.write_bytes(tear(old, new))
        boot(ours)
        assert anchor.read_text() == ours
        assert "\0" not in bundle.read_text()
        assert parsed(bundle.read_text()) == parsed(public + ours)
        store = truststore.read_bytes()
        assert hashlib.sha1(SALT + store[:-20]).digest() == store[-20:]
        assert struct.unpack_from(">III", store)[2] == store.count(b"\0\5X.509")
        assert all(each.public_bytes(Encoding.DER) in store for each in parsed(public + ours))


def test_a_repair_keeps_what_the_user_added(files, roots):
    _, bundle, _ = files
    bundle.write_text(roots[0])
    boot(ours := authority())
    bundle.write_text(f"{bundle.read_text()}\0\0\0{roots[1]}")
    boot(ours)
    assert "\0" not in bundle.read_text()
    assert parsed(bundle.read_text()) == parsed(roots[0] + roots[1] + ours)


def test_a_boot_leaves_whole_files_as_the_user_edited_them(files, roots):
    _, bundle, _ = files
    bundle.write_text(roots[0])
    boot(ours := authority())
    bundle.write_text(f"{bundle.read_text()}# Ours\n{roots[1]}")
    before = [path.read_bytes() for path in files]
    boot(ours)
    assert [path.read_bytes() for path in files] == before


def test_openssl_loads_the_bundle_when_two_tails_are_spliced_near_a_marker(files, roots):
    anchor, bundle, _ = files
    old, new = authority(), authority()
    while len(old) == len(new):
        new = authority()
    old, new = old + roots[1], new + roots[1]
    offsets = [at for at in range(len(old)) if "-" in old[at : at + 12]]
    for at, in_anchor in zip(offsets, itertools.cycle([old, new])):
        for first, second in ((old, new), (new, old)):
            anchor.write_text(in_anchor)
            bundle.write_text(roots[0] + first[:at] + second[at:])
            boot(new)
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.load_verify_locations(bundle)
            assert context.cert_store_stats()["x509"] == 3
            assert new in bundle.read_text()


def test_a_whole_truststore_is_kept_when_a_bundle_is_repaired(files, roots):
    _, bundle, truststore = files
    bundle.write_text(roots[0] + roots[1])
    boot(ours := authority())
    before = truststore.read_bytes()
    bundle.write_text(roots[0])
    boot(ours)
    assert bundle.read_text() == roots[0] + ours
    assert truststore.read_bytes() == before


def test_other_kinds_of_block_stay_in_the_bundle_and_out_of_the_truststore(files, roots):
    _, bundle, truststore = files
    bundle.write_text(image := roots[0] + roots[1].replace("CERTIFICATE", "X509 CRL"))
    boot(ours := authority())
    assert bundle.read_text() == image + ours
    assert struct.unpack_from(">III", truststore.read_bytes())[2] == 2


def test_the_operator_s_roots_can_be_withdrawn_after_a_repair(files, roots):
    _, bundle, _ = files
    bundle.write_text(image := f"# It starts at -----BEGIN CERTIFICATE-----\n{roots[0]}{roots[1]}")
    boot(ours := authority() + roots[1] + roots[2])
    boot("")
    assert bundle.read_text() == image
    boot(ours)
    bundle.write_text(f"{bundle.read_text()}\0")
    boot(ours)
    boot("")
    assert bundle.read_text() == roots[0] + roots[1]


@pytest.mark.parametrize("replace", [os.mkdir, os.mkfifo])
def test_a_truststore_that_can_t_be_written_harms_nothing_else(files, roots, replace):
    anchor, bundle, truststore = files
    bundle.write_text(roots[0])
    boot(ours := authority())
    truststore.unlink()
    replace(truststore)
    boot(ours)
    assert (anchor.read_text(), bundle.read_text()) == (ours, roots[0] + ours)


LOOPBACK = "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n"
OWN = "127.0.0.1\tsbx-1\n"


@pytest.mark.parametrize(
    ("found", "repaired"),
    [
        ("", LOOPBACK + OWN),
        ("\0" * 90, LOOPBACK + OWN),
        (f"{LOOPBACK}\0\0\0", LOOPBACK + OWN),
        (f"{LOOPBACK}{OWN}\n# Å\0\x00192.0.2.1 db\n", f"{LOOPBACK}{OWN}\n# Å\n192.0.2.1 db\n"),
        ("192.0.2.1 db\n", "192.0.2.1 db\n"),
    ],
)
def test_only_a_torn_hosts_file_is_repaired(tmp_path, monkeypatch, found, repaired):
    (hosts := tmp_path / "hosts").write_text(found)
    monkeypatch.setattr(hostname, "_HOSTS", str(hosts))
    hostname.repair_hosts("sbx-1")
    assert hosts.read_text() == repaired
