"""What programs expect of Linux, and of a Docker container, holds in a sandbox."""

import pytest

from spacebox import InvalidRequestError

KIB = 1024
OPEN_FUSE_AND_TUN = """
import fcntl, os, struct
os.close(os.open("/dev/fuse", os.O_RDWR))
fcntl.ioctl(open("/dev/net/tun", "r+b", 0), 0x400454CA, struct.pack("16sH22x", b"tun9", 0x1001))
"""


def as_root(box, script):
    return box.run(["sh", "-ec", script], user="root").check().stdout


def test_modules_load_when_they_are_first_needed(fresh):
    def loaded():
        return set(as_root(fresh, "cut -d' ' -f1 /proc/modules").split())

    wanted = {"tun", "loop", "bridge", "veth", "nf_tables"}  # Some kernels have FUSE built in.
    assert fresh.info.kernel == fresh.run("uname -r").stdout.strip()
    assert not loaded() & wanted
    assert fresh.run("command -v modprobe").exit_code != 0
    fresh.run(["python3", "-c", OPEN_FUSE_AND_TUN], user="root").check()
    as_root(fresh, "ip link add br0 type bridge; ip link add type veth; nft add table filter")
    script = """
        truncate -s 8M image; mkfs.ext4 -q image; mkdir mounted; mount -o loop image mounted
        ls mounted /lib/modules/$(uname -r)/modules.dep.bin
        ln -s /usr/src/headers /lib/modules/$(uname -r)/build
    """
    assert "lost+found" in as_root(fresh, script)
    assert wanted <= loaded()
    fresh.run(": < /dev/fuse < /dev/net/tun", user="runner").check()


def test_the_plain_directory_holds_an_overlay_and_swap_and_keeps_its_files(fresh):
    script = """
        cd /mnt/disk; mkdir upper work merged
        mount -t overlay overlay -o lowerdir=/etc,upperdir=upper,workdir=work merged
        echo changed > merged/passwd
        fallocate -l 8M swap; chmod 600 swap; mkswap -q swap; swapon swap
        grep -c file /proc/swaps; stat -f -c %T /var/lib/docker
    """
    assert as_root(fresh, script).split() == ["1", "ext2/ext3"]
    fresh.stop()
    fresh.boot()
    assert (
        fresh.run("touch /mnt/disk/own; cat /mnt/disk/upper/passwd").check().stdout == "changed\n"
    )


def test_dockers_defaults_hold(box):
    program = """if True:
        import os, socket
        socket.create_server(("", 80)).close()
        socket.socket(type=socket.SOCK_DGRAM, proto=socket.IPPROTO_ICMP).close()
        assert os.environ["HOSTNAME"] == socket.gethostname()
        server = socket.create_server((os.environ["HOSTNAME"], 0))
        socket.create_connection(("localhost", server.getsockname()[1])).close()
        assert socket.getaddrinfo("ip6-localhost", 0)
        assert " /dev/mqueue mqueue " in open("/etc/mtab").read()
        assert int(open("/sys/fs/cgroup/memory.max").read()) > 2**28
        assert "cpuset" in open("/sys/fs/cgroup/cgroup.controllers").read()
        assert int(open("/proc/sys/fs/inotify/max_user_watches").read()) > 500_000
    """
    box.run(["python3", "-c", program], user="runner").check()


def test_a_login_shell_keeps_the_path_that_it_was_given(box):
    path = "/opt/tool/bin:/usr/bin:/bin"
    assert box.run(["bash", "-lc", "echo $PATH"], env={"PATH": path}).stdout == f"{path}\n"
    extended = "PATH=/venv:$PATH; . /etc/profile.d/00-spacebox-path.sh; echo $PATH"
    assert box.run(extended, env={"PATH": path}).stdout == f"/venv:{path}\n"


def test_seed_has_the_small_tools(box):
    box.run("which patch rg unzip xz wget jq file ssh").check()


def test_a_command_may_be_as_large_as_linux_allows(box):
    # Each of these characters takes six bytes in JSON.
    argument, value = "\x01" * (128 * KIB - 1), "v" * (128 * KIB - 3)
    count = ["sh", "-c", 'printf %s "$@" "$V" | wc -c', "sh"]
    result = box.run([*count, *[argument] * 14], env={"V": value})
    assert int(result.check().stdout) == 14 * len(argument) + len(value)
    assert box.run(["sh", "-c", "echo $#", "sh", *["file"] * 40_000]).stdout == "40000\n"
    with pytest.raises(InvalidRequestError, match="Linux allows a command 2 MiB"):
        box.run([*count, *[argument] * 15], env={"V": value})
