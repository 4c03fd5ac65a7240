"""The only tests whose guests leave this machine: for the registries that pip and apt use here."""

import json
import subprocess
import sys
from urllib.parse import urlsplit

import pytest

from spacebox.images.debian import Debian, default_suite
from spacebox.node.host_assets import host_arch

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]


def pip(*arguments):
    argv = [sys.executable, "-m", "pip", *arguments]
    return subprocess.run(argv, check=True, capture_output=True, text=True).stdout


def registries_and_index():
    # pip says which index it would use, and a dry run says where that keeps its files.
    index = (
        "".join(pip("install", "--help").split())
        .partition("PackageIndex(default")[2]
        .partition(")")[0]
    )
    dry_run = ("install", "-qI", "--dry-run", "--no-deps", "--report=-", "iniconfig")
    file = json.loads(pip(*dry_run))["install"][0]["download_info"]["url"]
    archives = [line.split()[1] for line in Debian(default_suite(), host_arch()).sources()]
    if not archives:
        pytest.skip("this host has no Debian archive configured")
    urls = [urlsplit(each) for each in (index, file, *archives)]
    return sorted({url.netloc.rpartition("@")[2] for url in urls if url.hostname}), index


def test_pip_and_apt_install_with_just_the_registries_allowed(make_home):
    registries, index = registries_and_index()
    box = make_home(egress_mirrors=registries).start().create(allow=registries)
    box.run(["pip", "install", "--index-url", index, "iniconfig"]).check()
    box.run("sudo apt-get -q update && sudo apt-get -qy install hello").check()
    assert box.run("python3 -c 'import iniconfig' && hello").check().stdout == "Hello, world!\n"
    assert {each.verdict for each in box.network.summary().destinations} == {"allowed"}


def test_docker_can_be_installed_with_apt(make_home):
    registries, _ = registries_and_index()
    box = make_home(egress_mirrors=registries).start().create(allow=registries, memory_mib=1024)
    script = """
        apt-get -q update; apt-get -qy install --no-install-recommends docker.io busybox-static
        command -v docker || apt-get -qy install --no-install-recommends docker-cli
        service docker start
        until docker info > /dev/null 2>&1; do sleep 1; done
        tar -chC /bin busybox | docker import - busybox
        docker info --format '{{.Driver}}'; docker run --rm busybox /busybox echo contained
    """
    result = box.run(["sh", "-ec", script], user="root", timeout=1100).check()
    assert result.stdout.endswith("overlay2\ncontained\n")
