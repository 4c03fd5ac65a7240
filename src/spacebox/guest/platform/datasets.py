"""Mounts the read-only drives that hold a sandbox's datasets."""

from ..linux import MS_NODEV, MS_NOSUID, MS_RDONLY, mount
from ..requests import Request
from . import microvm


def mount_one(request: Request) -> None:
    device = microvm.setting(request.args["drive"])
    mount(device, request.args["path"], "squashfs", MS_RDONLY | MS_NOSUID | MS_NODEV)
    request.reply()
