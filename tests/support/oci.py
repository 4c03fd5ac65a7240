"""Container images made in Python, and a real registry on loopback to push them to."""

import functools
import gzip
import hashlib
import io
import json
import os
import platform
import re
import ssl
import subprocess
import tarfile
from dataclasses import dataclass, field
from pathlib import Path

import httpx

from spacebox.host import programs
from spacebox.host.arch import ARCHES
from tests.support.home import eventually, installed

ARCHITECTURE = ARCHES[platform.machine()].debian
FOREIGN = "arm64" if ARCHITECTURE == "amd64" else "amd64"
# The registry takes bcrypt alone, which Python can't make, so there is one fixed login.
LOGIN = ("builder", "correct-horse")
_HTPASSWD = "builder:$2y$04$abcdefghijklmnopqrstuuPoaPXzWjiVz4HaNq2LJXksWbO79E.S6\n"
_OCI = "application/vnd.oci.image"


def entry(name, kind, data=b"", *, xattrs=None, **fields):
    """`fields` are those of a TarInfo, such as mode, uid, gid and mtime."""
    info = tarfile.TarInfo(name)
    info.type, info.size = kind, len(data)
    for key, value in (xattrs or {}).items():
        info.pax_headers[f"SCHILY.xattr.{key}"] = value.decode(errors="surrogateescape")
    for key, value in fields.items():
        setattr(info, key, value)
    return info, data


def file(name, data=b"", **fields):
    return entry(name, tarfile.REGTYPE, data.encode() if isinstance(data, str) else data, **fields)


def directory(name, mode=0o755, **fields):
    return entry(name, tarfile.DIRTYPE, mode=mode, **fields)


def symlink(name, target, **fields):
    return entry(name, tarfile.SYMTYPE, linkname=target, **fields)


def hard_link(name, target):
    return entry(name, tarfile.LNKTYPE, linkname=target)


def device(name, major, minor, kind=tarfile.CHRTYPE):
    return entry(name, kind, devmajor=major, devminor=minor)


def whiteout(path):
    parent, name = os.path.split(path)
    return file(os.path.join(parent, f".wh.{name}"))


def opaque(path):
    return file(f"{path}/.wh..wh..opq")


def layer(*entries, format=tarfile.PAX_FORMAT):
    """An uncompressed tar."""
    output = io.BytesIO()
    with tarfile.open(fileobj=output, mode="w", format=format) as tar:
        for info, data in entries:
            tar.addfile(info, io.BytesIO(data))
    return output.getvalue()


@functools.cache
def busybox_layer():
    """A root with a shell and the usual commands, and the users root and nobody."""
    busybox = Path(installed("busybox", "busybox-static"))
    assert subprocess.run(["ldd", busybox], capture_output=True).returncode, (
        "install busybox-static"
    )
    applets = set(programs.run("busybox", "--list").decode().split()) - {"busybox"}
    return layer(
        *map(directory, ("bin", "etc", "usr", "usr/bin")),
        directory("root", 0o700),
        directory("tmp", 0o1777),
        file("bin/busybox", busybox.read_bytes(), mode=0o755),
        *(symlink(f"bin/{applet}", "busybox") for applet in sorted(applets)),
        symlink("usr/bin/env", "/bin/busybox"),
        file("etc/passwd", "root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n"),
        file("etc/group", "root:x:0:\nnogroup:x:65534:\n"),
    )


def digest_of(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def compress(data, compression):
    if compression == "zstd":
        return programs.run("zstd", "-c", stdin=data)
    return gzip.compress(data, 1, mtime=0) if compression else data


def _descriptor(media_type, data):
    return {"mediaType": media_type, "digest": digest_of(data), "size": len(data)}


class _Described:
    @property
    def digest(self):
        return digest_of(self.manifest)

    @property
    def descriptor(self):
        return _descriptor(self.media_type, self.manifest)


@dataclass
class Image(_Described):
    """`config` is as an image spells it: User, Env, WorkingDir, Shell."""

    layers: list
    config: dict = field(default_factory=dict)
    compression: str | None = "gzip"
    architecture: str = ARCHITECTURE
    os: str = "linux"
    media_type = f"{_OCI}.manifest.v1+json"

    @property
    def platform(self):
        return {"os": self.os, "architecture": self.architecture}

    @property
    def configuration(self):
        rootfs = {"type": "layers", "diff_ids": list(map(digest_of, self.layers))}
        return json.dumps(self.platform | {"config": self.config, "rootfs": rootfs}).encode()

    @functools.cached_property
    def stored_layers(self):
        return [compress(each, self.compression) for each in self.layers]

    @functools.cached_property
    def manifest(self):
        kind = f"{_OCI}.layer.v1.tar" + (f"+{self.compression}" if self.compression else "")
        parts = {
            "config": _descriptor(f"{_OCI}.config.v1+json", self.configuration),
            "layers": [_descriptor(kind, each) for each in self.stored_layers],
        }
        return json.dumps({"schemaVersion": 2, "mediaType": self.media_type} | parts).encode()

    @property
    def blobs(self):
        return [*self.stored_layers, self.configuration, self.manifest]


@dataclass
class Index(_Described):
    """One image for each of several platforms."""

    images: list
    media_type = f"{_OCI}.index.v1+json"

    @property
    def manifest(self):
        listed = [image.descriptor | {"platform": image.platform} for image in self.images]
        index = {"schemaVersion": 2, "mediaType": self.media_type, "manifests": listed}
        return json.dumps(index).encode()

    @property
    def blobs(self):
        return [*(blob for image in self.images for blob in image.blobs), self.manifest]


def blob_name(data):
    return f"blobs/{digest_of(data).replace(':', '/')}"


def layout_files(*images):
    index = {"schemaVersion": 2, "manifests": [image.descriptor for image in images]}
    return {
        "oci-layout": b'{"imageLayoutVersion": "1.0.0"}',
        "index.json": json.dumps(index).encode(),
        **{blob_name(blob): blob for image in images for blob in image.blobs},
    }


def oci_layout(path, *images):
    for name, data in layout_files(*images).items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(data)
    return path


def archive(path, files, *more, compression=None):
    tar = layer(*(file(name, data) for name, data in files.items()), *more)
    path.write_bytes(compress(tar, compression))
    return path


def oci_archive(path, *images, compression=None):
    return archive(path, layout_files(*images), compression=compression)


def docker_archive(path, *images, modern=False, compression=None):
    """As `docker save` writes it. From Docker 25 on, that is also an OCI layout."""
    files, links, listed, first_names = layout_files(*images) if modern else {}, [], [], {}
    for image in images:
        if modern:
            config, names = blob_name(image.configuration), [*map(blob_name, image.stored_layers)]
        else:
            config = f"{digest_of(image.configuration)[7:]}.json"
            files[config] = image.configuration
            names = [f"{config[:56]}{n:08}/layer.tar" for n in range(len(image.layers))]
            for name, data in zip(names, image.layers, strict=True):
                if first_names.setdefault(data, name) == name:
                    files[name] = data
                else:
                    links.append(symlink(name, f"../{first_names[data]}"))
        listed.append({"Config": config, "RepoTags": ["example.com/app:1"], "Layers": names})
    files["manifest.json"] = json.dumps(listed).encode()
    return archive(path, files, *links, compression=compression)


class Registry:
    """Debian's docker-registry, keeping its files in `directory`.

    With `login` it wants LOGIN. `certificate` is a PEM file with a key, and makes it speak TLS.
    """

    def __init__(self, directory, *, login=False, certificate=None, listen="127.0.0.1:0"):
        self._directory, self._certificate, self._listen = directory, certificate, listen
        self.login = LOGIN if login else None

    def __enter__(self):
        self._directory.mkdir(parents=True, exist_ok=True)
        settings = {
            "version": "0.1",
            "storage": {"filesystem": {"rootdirectory": str(self._directory / "data")}},
            "http": {"addr": self._listen, "secret": "for tests"},
            "validation": {"disabled": True},
        }
        if self._certificate:
            settings["http"]["tls"] = dict.fromkeys(("certificate", "key"), str(self._certificate))
        if self.login:
            (users := self._directory / "htpasswd").write_text(_HTPASSWD)
            settings["auth"] = {"htpasswd": {"realm": "tests", "path": str(users)}}
        (config := self._directory / "config.yml").write_text(json.dumps(settings))
        argv = [installed("docker-registry", "docker-registry"), "serve", config]
        with (self._directory / "log").open("wb") as log:
            self._process = subprocess.Popen(argv, stdout=log, stderr=log, env={})

        def listening():
            assert self._process.poll() is None, self.log
            return re.search(r'listening on ([\d.]+:\d+)[",]', self.log)

        try:
            self.address = eventually(listening)[1]
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()

    @property
    def settings(self):
        """What a server needs to pull from it."""
        return {"private_registries": [self.address], "insecure_registries": [self.address]}

    @property
    def log(self):
        """It has a line for each request."""
        return (self._directory / "log").read_text()

    def push(self, name, image):
        """`name` is REPOSITORY[:TAG], and `image` may be an Index. Returns the whole reference."""
        repository, _, tag = name.partition(":")
        url = f"http{'s' * bool(self._certificate)}://{self.address}/v2/{repository}"
        unverified = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        unverified.check_hostname, unverified.verify_mode = False, ssl.CERT_NONE
        with httpx.Client(auth=self.login, verify=unverified, trust_env=False) as client:

            def put(described, label):
                kind = {"content-type": described.media_type}
                where = f"{url}/manifests/{label}"
                client.put(where, content=described.manifest, headers=kind).raise_for_status()

            for each in getattr(image, "images", [image]):
                for blob in (*each.stored_layers, each.configuration):
                    upload = client.post(f"{url}/blobs/uploads/").raise_for_status()
                    where = f"{upload.headers['location']}&digest={digest_of(blob)}"
                    client.put(where, content=blob).raise_for_status()
                put(each, each.digest)
            put(image, tag or "latest")
        return f"{self.address}/{name}"
