#!/bin/sh
# Usage, in a mount namespace of its own: private_root.sh SCRATCH SETFACL FOLDER...
# Holds a throwaway overlay of this machine, made up as a strict Ubuntu, until its input ends.
set -eu
scratch=$1 setfacl=$2 root=$1/root
shift 2
mount -t tmpfs scratch "$scratch"
mkdir "$scratch/upper" "$scratch/work" "$root"
mount -t overlay -o "lowerdir=/,upperdir=$scratch/upper,workdir=$scratch/work" root "$root"
for folder; do
    mkdir -p "$root$folder"
    above=$root$folder
    while above=${above%/*} && [ "$above" != "$root" ]; do chmod o+x "$above"; done
    mount --bind -o ro "$folder" "$root$folder"
done
cd "$root"
mount -t proc proc proc
for folder in dev run sys proc/sys/kernel; do mount -t tmpfs -o mode=755 empty $folder; done
mkdir -p dev/net run/systemd/system run/udev sys/fs/cgroup sys/kernel/security/apparmor
# Each is /dev/null, under another name.
mknod -m 666 dev/null c 1 3
mknod -m 600 dev/kvm c 1 3
mknod -m 600 dev/net/tun c 1 3
touch sys/fs/cgroup/cgroup.controllers
echo 1 > proc/sys/kernel/apparmor_restrict_unprivileged_userns
# Missing here, whether or not this machine has them.
rm -f usr/bin/newuidmap usr/bin/ip usr/sbin/ip
install "$setfacl" usr/bin/setfacl

# What would reach a kernel, a manager or a mirror only notes its call, and leaves the usual trace.
stand_in() {
    mkdir -p stand-ins
    printf '#!/bin/sh\necho "%s $*" >> /calls\n%s\n' "$1" "$2" > "stand-ins/$1"
    chmod 755 stand-ins "stand-ins/$1"
}
stand_in apt-get 'for each in newuidmap ip; do install /bin/true /usr/bin/$each; done'
stand_in systemctl '! test -e /systemctl-fails'
stand_in loginctl 'install -D /dev/null /var/lib/systemd/linger/$2'
stand_in apparmor_parser 'echo "spacebox (unconfined)" > /sys/kernel/security/apparmor/profiles'
exec chroot . sh -ec '
    useradd alice
    useradd bob
    echo other:100000:70000 | tee /etc/subuid > /etc/subgid
    echo ready
    exec cat'
