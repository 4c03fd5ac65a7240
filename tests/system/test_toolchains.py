"""Real toolchains trust the gateway with no flags. They come in an image for these tests alone."""

import shutil
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from spacebox.host.artifact_cache import ArtifactCache, cache_key
from spacebox.images import templates
from spacebox.images.debian import Debian, default_suite
from spacebox.images.recipes import Recipes
from spacebox.node.host_assets import host_arch
from tests.support.home import CACHE
from tests.support.lab.namespaces import A
from tests.support.lab.servers import answering
from tests.support.lab.world import ALLOWED

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

PACKAGES = ("cargo", "default-jdk-headless", "golang-go", "nodejs", "npm", "python3-grpcio")
URL = f"https://{ALLOWED}"
JAVA = f"""
class Get {{ public static void main(String[] none) throws Exception {{
    System.out.write(java.net.URI.create("{URL}").toURL().openStream().readAllBytes());
    System.out.flush();
}} }}
"""
GRPC = f"""
import grpc, queue
outbox = queue.Queue()
channel = grpc.secure_channel("{ALLOWED}:50051", grpc.ssl_channel_credentials())
replies = channel.stream_stream("/lab/Echo")(iter(outbox.get, None))
for message in (b"one", b"two" * 100000):
    outbox.put(message)
    assert next(replies) == message
outbox.put(None)
print(list(replies), dict(replies.trailing_metadata())["said"])
"""


def _build(folder):
    packages = [*templates.SEED_PACKAGES, *PACKAGES]
    Debian("trixie", host_arch()).install(
        packages, templates.SEED_SCRIPT, folder / templates.IMAGE, print
    )
    templates.describe(folder, "seed with toolchains", user="user", env={"LANG": "C.UTF-8"})


@pytest.fixture(scope="module")
def toolbox(shared_lab, tmp_path_factory):
    scratch, cache = (
        tmp_path_factory.mktemp("toolchains"),
        CACHE / cache_key("toolchains", PACKAGES),
    )
    recipes = Recipes(Debian(default_suite(), host_arch()), ArtifactCache(CACHE / "images"))
    ArtifactCache(cache / "images").get(recipes.keys["seed"], _build)
    recipes.assets(ArtifactCache(cache / "images", recipes.cache))
    pip = [
        sys.executable,
        "-m",
        "pip",
        "download",
        "-q",
        "--only-binary=:all:",
        "-d",
        scratch,
        "uv",
    ]
    subprocess.run(pip, check=True)
    home = shared_lab.home(scratch / "home", cache=cache, default_memory_mib=1536)
    with shared_lab.host.entered():
        box = home.start().create(allow=f"{ALLOWED}:443,50051")
        with zipfile.ZipFile(next(scratch.glob("uv-*.whl"))) as wheel:
            uv = wheel.read(next(name for name in wheel.namelist() if name.endswith("scripts/uv")))
        box.files.write("/usr/local/bin/uv", uv, mode=0o755, user="root")
        box.files.write("Get.java", JAVA)
    yield box
    with shared_lab.host.entered():
        home.delete_all_and_check()
        home.close()
    shutil.rmtree(scratch)


@pytest.mark.parametrize(
    ("command", "path"),
    [
        (f"python3.13 -c 'import urllib.request as r; r.urlopen(\"{URL}\")'", "/"),
        (f"python3 -m venv env && env/bin/pip index versions -i {URL} tiny", "/tiny/"),
        (f"echo tiny | uv pip compile --index-url {URL} -", "/tiny/"),
        (f"node -e 'fetch(\"{URL}\")'", "/"),
        (f"sudo npm view --no-update-notifier --registry {URL} @scope/name", "/@scope%2fname"),
        (f"GOPROXY={URL} go list -m -versions example.com/m", "/example.com/m/@v/list"),
        (f"cargo search --index sparse+{URL}/ tiny", "/config.json"),
        ("java Get.java", "/"),
        (f"git ls-remote {URL}/repo", "/repo/info/refs"),
        (
            f"sudo update-ca-certificates; /usr/lib/apt/apt-helper download-file {URL}/a.deb a",
            "/a.deb",
        ),
    ],
    ids=["python3.13", "pip", "uv", "node", "npm", "go", "cargo", "java", "git", "apt"],
)
def test_a_request_gets_through(lab, toolbox, command, path):
    """The server only gets a request from a client that has accepted the certificate."""
    lab.a.context, lab.a.routes["*"] = lab.http1_only, answering(b"{}", "404 Not Found")
    result = toolbox.run(command)
    assert path in [each.target.partition("?")[0] for each in lab.a.requests], result.stderr
    assert toolbox.network.events()[-1].protocol in ("https", "dns")


def test_real_grpc_streams_both_ways(lab, toolbox):
    def echo(messages, context):
        yield from messages
        context.set_trailing_metadata([("said", "all")])

    handler = grpc.method_handlers_generic_handler(
        "lab", {"Echo": grpc.stream_stream_rpc_method_handler(echo)}
    )
    server, both = (
        grpc.server(ThreadPoolExecutor(2), [handler]),
        lab.authority.issue(ALLOWED).read_bytes(),
    )
    with lab.internet.entered():
        server.add_secure_port(f"{A}:50051", grpc.ssl_server_credentials([(both, both)]))
    server.start()
    try:
        assert toolbox.run(["python3", "-c", GRPC]).check().stdout == "[] all\n"
    finally:
        server.stop(0)
