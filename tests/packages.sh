#!/bin/sh
# Installs limiter in each way that users do. `cargo xtask test --only packages` runs this in the
# VM, whose /packages holds the .deb, the tarball and what `cargo install` made.
set -eu
[ -d /packages ] || { echo "this runs only in the VM" >&2; exit 1; }

step() { echo "packages: $*"; }

# Requires that so many of eight pings get through.
pings_pass() {
    answers=$(nsenter -n/run/netns/client ping -c 8 -i 0.01 -W 5 192.0.2.1 | grep -c 'bytes from' || true)
    [ "$answers" = "$1" ] || { echo "$answers pings passed, not $1"; exit 1; }
}

attaches_and_limits() {
    "$1" attach edge --rate 1/h --burst 3 >/dev/null
    pings_pass 3
}

power_cut() {
    rm -r /sys/fs/bpf/limiter
    ip link del edge
    ip netns del client
}

plug_in() {
    ip netns add client
    ip link add edge type veth peer name eth0 netns client
    ip address add 192.0.2.1/24 dev edge
    ip link set edge up
    ip -n client address add 192.0.2.2/24 dev eth0
    ip -n client link set eth0 up
}

# Starts systemd, as the first process of a container, with one of this script's stages as a unit.
boot_into() {
    printf '[Unit]\nWants=stage.service\n' >/etc/systemd/system/multi-user.target
    printf '[Unit]\n' >/etc/systemd/system/network-pre.target
    # There is no journal here, and the unit cannot always open the console.
    mkdir -p /etc/systemd/system/limiter.service.d
    printf '[Service]\nStandardOutput=append:/tmp/limiter.log\n' >/etc/systemd/system/limiter.service.d/log.conf
    cat >/etc/systemd/system/stage.service <<END
[Unit]
DefaultDependencies=no
After=network-pre.target
SuccessAction=exit-force
FailureAction=exit-force
[Service]
Environment=PATH=$PATH
ExecStart=/bin/sh -c '/bin/sh $0 $1 && touch /tmp/$1-passed'
END
    container=test unshare -pfm --mount-proc /lib/systemd/systemd --unit=multi-user.target \
        --log-target=console --log-level=warning --show-status=no --default-standard-output=tty || true
    rm "/tmp/$1-passed" || { cat /tmp/limiter.log; exit 1; }
}

install_deb() { dpkg -i /packages/limiter.deb >/dev/null; }

first_boot() {
    step "the .deb attaches and limits"
    install_deb
    attaches_and_limits limiter
    ls /usr/share/man/man1/limiter-deny-add.1.gz /usr/share/bash-completion/completions/limiter >/dev/null
    for policy in limiter api; do
        limiter check --config /usr/share/doc/limiter/examples/$policy.toml >/dev/null
    done

    step "the hardened unit serves HTTP and metrics"
    printf '[decide]\nlisten = "127.0.0.1:80"\n[metrics]\nlisten = "127.0.0.1:9429"\n' >>/etc/limiter/limiter.toml
    systemctl start limiter
    curl -fsS -H 'X-Forwarded-For: 192.0.2.2' -H 'X-Forwarded-Uri: /' http://127.0.0.1/check
    curl -fsS http://127.0.0.1:9429/metrics | grep 'limiter_interface_attached{interface="edge"} 1' >/dev/null
    systemctl reload limiter

    step "an upgrade keeps the buckets"
    install_deb
    limiter status --check >/dev/null
    pings_pass 0
}

second_boot() {
    step "the unit protects before the network is set up"
    limiter status --check >/dev/null
    pings_pass 3

    step "removing the package detaches"
    dpkg --purge limiter >/dev/null
    pings_pass 8
    [ ! -e /var/lib/limiter ]
}

everything() {
    # The image's own copy must not stand in for an installed one.
    rm /usr/bin/limiter
    mkdir -p /etc/systemd/system /var/lib/dpkg/updates /var/lib/dpkg/info /usr/local /var/log /run/netns
    touch /etc/machine-id
    # The image has these libraries, though not from packages. The .deb must ask for no newer glibc.
    for library in libc6 libgcc-s1; do
        printf 'Package: %s\nStatus: install ok installed\nVersion: 2.34\n' $library
        printf 'Architecture: all\nMaintainer: -\nDescription: -\n\n'
        touch /var/lib/dpkg/info/$library.list
    done >/var/lib/dpkg/status
    ln -s /bin/true /sbin/ldconfig
    echo 'root:x:0:0::/:/bin/sh' >/etc/passwd
    echo 'root:x:0:' >/etc/group
    ln -s /run /var/run
    mount -t tmpfs run /run
    mount -t cgroup2 cgroup /sys/fs/cgroup
    plug_in

    boot_into first_boot
    power_cut
    plug_in
    boot_into second_boot

    rm -r /etc/limiter
    step "the tarball attaches and limits"
    tar -xzf /packages/limiter.tar.gz -C /usr/local --strip-components=1
    grep -q '^ExecStart=/usr/local/bin/limiter' /usr/local/lib/systemd/system/limiter.service
    attaches_and_limits /usr/local/bin/limiter
    /usr/local/bin/limiter detach >/dev/null

    step "what cargo install made attaches and limits"
    attaches_and_limits /packages/limiter
}

"${1:-everything}"
