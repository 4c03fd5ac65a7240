"""Mounts the read-only drives that hold a sandbox's datasets."""

from . import boot
from .linux import MS_NODEV, MS_NOSUID, MS_RDONLY, mount
from .requests import Request


def mount_one(request: Request) -> None:
    device = boot.setting(request.args["drive"])
    mount(device, request.args["path"], "squashfs", MS_RDONLY | MS_NOSUID | MS_NODEV)
    request.reply()
