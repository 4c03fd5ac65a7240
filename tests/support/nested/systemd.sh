#!/bin/bash
# Runs as root at each of the two boots of tests/support/nested/systemd.py.
set -euo pipefail
trap 'echo "failed at line $LINENO"; journalctl --no-pager --lines 40' ERR
user=$1
[[ $user = root ]] && manager=--system || manager=--user

step() { echo "[$SECONDS s] $*"; }
# As from a login or a CI's runner: outside the cgroups that the user may write.
as() { setpriv --reuid "$user" --regid "$user" --init-groups --reset-env env --chdir / "$@"; }
unit() { as XDG_RUNTIME_DIR="/run/user/$(id -u "$user")" systemctl "$manager" "$@"; }
vmm() { grep -l '^qemu' /proc/[0-9]*/comm | cut -d / -f 3; }

first_boot() {
    [[ $user = root ]] || useradd --create-home "$user"
    home=$(getent passwd "$user" | cut -d : -f 6)
    mkdir -p "$home"/{.cache,.local/state/spacebox,.config/systemd/user}
    mv /cache "$home/.cache/spacebox"
    printf '%s\n' 'accelerator = "kvm"' 'warm_pool_size = 0' 'default_memory_mib = "256M"' \
        {trial_boot,boot,agent}'_timeout_seconds = "5m"' > "$home/.local/state/spacebox/spacebox.toml"
    [[ $user = root ]] && units=/etc/systemd/system || units=$home/.config/systemd/user
    cp /spacebox/deploy/systemd/* "$units"
    chown -R "$user:" "$home"

    step "setup --user, on a host that keeps both devices to root"
    echo 'KERNEL=="kvm|tun", GROUP="root", MODE="0600"' > /etc/udev/rules.d/60-strict.rules
    chown root: /dev/kvm && chmod 600 /dev/kvm /dev/net/tun
    spacebox setup --user "$user" --yes
    spacebox setup --user "$user" 2>&1 | grep "nothing to change"
    [[ $user = root ]] || systemctl start "user@$(id -u "$user")"
    as spacebox doctor | tee /tmp/doctor
    grep -q '^ok *cgroups' /tmp/doctor
    grep -q '^ok *network' /tmp/doctor

    step "start"
    unit daemon-reload
    unit enable --now spacebox
    as spacebox create > /root/box
    as spacebox exec "$(< /root/box)" sh -c 'echo in memory > /dev/shm/mark'
    before=$(vmm)
    group=/sys/fs/cgroup$(cut -d : -f 3 "/proc/$before/cgroup")
    grep -v '^max' "$group"/{cpu,memory,pids}.max

    step "restart"
    systemctl daemon-reload
    unit daemon-reload
    unit restart spacebox
    [[ $(vmm) = "$before" ]]
    as spacebox exec "$(< /root/box)" grep memory /dev/shm/mark

    step "a crash"
    unit kill --kill-whom main --signal KILL spacebox
    until [[ $(unit show --value -p NRestarts spacebox) = 1 ]]; do sleep 1; done
    unit start spacebox
    [[ $(vmm) = "$before" ]]
    grep -v '^max' "$group"/{cpu,memory,pids}.max
    step "power off, with the sandbox running"
}

second_boot() {
    step "after a reboot"
    [[ $user = root ]] || systemctl start "user@$(id -u "$user")"
    unit is-enabled spacebox
    unit start spacebox
    as test -w /dev/kvm -a -w /dev/net/tun
    as spacebox ls | grep suspended
    as spacebox wake "$(< /root/box)"
    as spacebox exec "$(< /root/box)" grep memory /dev/shm/mark
    step "stop both units"
    unit stop spacebox-sandboxes
    [[ -z $(vmm || true) ]]
    step "the AppArmor profile"
    unshare --mount bash "$0" "$user" profile
}

# This kernel has AppArmor, but not Ubuntu's restriction. So only its switch is made up.
profile() {
    mount -t tmpfs switches /proc/sys/kernel
    echo 1 > /proc/sys/kernel/apparmor_restrict_unprivileged_userns
    libraries=/apparmor/usr/lib/x86_64-linux-gnu
    install /dev/stdin /usr/local/sbin/apparmor_parser <<< "#!/bin/sh
        exec $libraries/ld-linux-x86-64.so.2 --library-path $libraries \\
            /apparmor/sbin/apparmor_parser --base /apparmor/etc/apparmor.d \"\$@\""
    spacebox setup --user "$user" --yes
    spacebox setup --user "$user" 2>&1 | grep "nothing to change"
    umount /proc/sys/kernel
    label=(bwrap --unshare-all --ro-bind / / --proc /proc cat /proc/self/attr/current)
    as "${label[@]}" | grep -x unconfined
    as /usr/local/libexec/spacebox-userns "${label[@]}" | grep '^spacebox '
}

set -E
if [[ ${2-} ]]; then "$2"; elif [[ -e /root/box ]]; then second_boot; else first_boot; fi
