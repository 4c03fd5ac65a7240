"""The built-in template `docker`, in the lab. Its tests share one sandbox, and run in order."""

import io
import json
import zipfile

import pytest

from spacebox import Template
from spacebox.guest.net import trust_paths
from tests.support import oci
from tests.support.home import eventually
from tests.support.lab.servers import answering
from tests.support.lab.world import ALLOWED, FORBIDDEN

pytestmark = [pytest.mark.docker, pytest.mark.timeout(3600)]

# An image with Python, apt and curl, made of the sandbox's own files. It trusts one public root.
IMPORT_PYTHON = r"""
programs="/bin/sh /bin/sleep /usr/bin/python3 /bin/curl"
programs="$programs /usr/lib/apt/apt-helper /usr/lib/apt/methods/https"
libraries=$(ldd $programs /usr/lib/python3*/lib-dynload/* | grep -o '/lib[^ :]* ' | sort -u)
mkdir /tmp/root; cd /tmp/root; mkdir -p etc/ssl/certs etc/apt var/lib/dpkg; mkdir -m 1777 tmp
touch var/lib/dpkg/status
cp /usr/share/ca-certificates/mozilla/ISRG_Root_X1.crt etc/ssl/certs/ca-certificates.crt
tar -ch $programs $libraries /usr/lib/python3* /usr/share/dpkg . | docker import - python
"""
COMPOSE = """
services:
  web:
    image: busybox
    command: sh -c 'mkdir /www; echo hello > /www/index.html; exec httpd -f -h /www'
    ports: ["8000:80"]
  client:
    image: busybox
    command: sh -c 'while :; do wget -qO- http://web >> /tmp/replies; sleep 1; done'
"""
URL = f"https://{ALLOWED}"
WHEEL = "greeting-1.0-py3-none-any.whl"


def wheel():
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("greeting.py", "print('hello')")
        for name, text in {
            "METADATA": "Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "RECORD": "",
        }.items():
            archive.writestr(f"greeting-1.0.dist-info/{name}", text)
    return content.getvalue()


@pytest.fixture(scope="module")
def shared_box(shared_lab, shared_lab_server):
    with shared_lab.host.entered():
        box = shared_lab_server.create(template="docker", allow=[ALLOWED])
        yield box
        shared_lab_server.delete_all_and_check(but=[shared_lab_server.guest.box.id])


@pytest.fixture
def box(lab, shared_box):
    return shared_box


def sh(box, script):
    return box.run(["sh", "-ec", script]).check().stdout


def test_the_daemon_is_up_on_overlay2_and_pulls_through_the_gateway(box, lab):
    assert sh(box, "docker info --format '{{.Driver}}'") == "overlay2\n"
    image = oci.Image([oci.busybox_layer()])
    for label in ("latest", image.digest):
        route = answering(image.manifest, content_type=image.media_type)
        lab.a.routes[f"/v2/busybox/manifests/{label}"] = route
    for blob in image.blobs:
        lab.a.routes[f"/v2/busybox/blobs/{oci.digest_of(blob)}"] = answering(blob)
    sh(box, f"docker pull {ALLOWED}/busybox; docker tag {ALLOWED}/busybox busybox")
    assert box.run(f"docker pull {FORBIDDEN}/busybox").exit_code != 0
    assert lab.f.connections == []


def test_a_build_installs_a_package_over_https_and_keeps_no_certificate(box, lab):
    sh(box, IMPORT_PYTHON)
    for site in (lab.a, lab.f):
        site.routes[f"/{WHEEL}"] = answering(wheel())
    install = "RUN python3 -m pip install --target /opt --retries 0 --no-index --no-cache-dir"
    download = f"RUN /usr/lib/apt/apt-helper download-file https://{ALLOWED}/ /tmp/from-apt"
    dockerfile = f"FROM python\n{install} https://{ALLOWED}/{WHEEL}\n{download}"
    box.files.write("allowed/Dockerfile", dockerfile)
    box.files.write("denied/Dockerfile", f"FROM python\nRUN curl -fsS https://{FORBIDDEN}/{WHEEL}")
    sh(box, "docker build --tag built allowed")
    denied = box.run("docker build denied")
    assert (denied.exit_code, "403" in denied.stderr, lab.f.connections) == (1, True, [])

    script = f"""
        docker run --detach --name built --workdir /opt built sleep 1000
        docker exec built sh -c 'curl -fsS https://{ALLOWED}; python3 -m greeting'
    """
    assert sh(box, script).endswith("okhello\n")
    inspected = json.loads(sh(box, "docker rm --force built > /dev/null; docker inspect built"))[0]
    assert "spacebox" not in json.dumps(inspected["Config"])
    folders = inspected["GraphDriver"]["Data"]
    layers = [folders["UpperDir"], folders["LowerDir"].split(":")[0]]
    added = box.run(["find", *layers, "-printf", "%P\n"], user="root").check().stdout
    assert {"opt/greeting.py", "tmp/from-apt"} <= set(added.split())
    assert "spacebox" not in added
    assert "ssl/" not in added


def test_an_images_own_authority_is_trusted_beside_the_sandboxs(box, lab):
    pem, folder = lab.authority.file.read_text(), "/usr/local/share/ca-certificates"
    box.files.write("own/own.crt", pem)
    box.files.write("own/Dockerfile", f"FROM python\nCOPY own.crt {folder}/\nRUN curl -f {URL}")
    sh(box, "docker build --tag own own")
    program = "import os; print(open(os.environ['SSL_CERT_FILE']).read())"
    bundle = box.run(["docker", "run", "--rm", "own", "python3", "-c", program]).check().stdout
    assert bundle == f"{box.files.read_text(trust_paths.BUNDLE)}{pem}\n"


def test_compose_services_carry_on_through_a_suspend_and_in_a_fork(box, lab):
    def replies(box):
        return int(sh(box, "docker exec app-client-1 sh -c 'grep hello /tmp/replies | wc -l'"))

    def carries_on(box):
        before = replies(box)
        eventually(lambda: replies(box) > before, 600)
        assert sh(box, "curl -fsS localhost:8000") == "hello\n"
        assert sh(box, started) == started_at

    box.files.write("app/compose.yaml", COMPOSE)
    sh(box, "cd app; docker compose up --detach")
    started = "docker inspect --format '{{.State.StartedAt}}' app-web-1 app-client-1"
    started_at = sh(box, started)
    carries_on(box)

    box.network.set(allow=[ALLOWED, f"tcp://{ALLOWED}:22"])
    reader = box.start(f"docker exec app-client-1 nc {ALLOWED} 22 -e sh -c 'cat > /tmp/banner'")
    eventually(lambda: lab.a.open, 600)
    box.suspend()
    box.wake()
    assert reader.wait().exit_code == 1, "a container's dead connection is reset"
    carries_on(box)

    (child,) = box.fork()
    with child:
        carries_on(child)
    carries_on(box)


def test_after_a_cold_boot_the_daemon_has_its_images(box):
    box.stop()
    box.boot()
    assert sh(box, "docker run --rm --cpuset-cpus 0 --memory 64m busybox echo again") == "again\n"
    assert int(sh(box, "cat /sys/fs/cgroup/docker/pids.max")) > 4096


def test_a_committed_template_has_the_daemon_and_its_images_for_its_start_command(box, lab_server):
    where = {"url": lab_server.url, "token": lab_server.token}
    sh(box, "cd app; docker compose kill; docker compose down; docker rmi --force built own python")
    start = "docker run --rm busybox echo started > /tmp/log"
    Template.commit("with-images", box.id, start=start, ready="grep started /tmp/log", **where)
    with lab_server.create(template="with-images") as copy:
        assert sh(copy, "cat /tmp/log; docker run --rm busybox echo again") == "started\nagain\n"
    Template.delete("with-images", **where)
