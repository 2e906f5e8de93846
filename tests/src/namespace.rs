//! A machine of one's own: a network namespace with its own `/sys`, `/run` and BPF file system.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;
use std::{io, panic, thread};

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, CpuSet, sched_getaffinity, sched_setaffinity, setns, unshare};
use nix::sys::socket::{setsockopt, sockopt};
use nix::unistd::Pid;
use socket2::{Domain, Socket, Type};

use crate::wire::SEND_BUFFER;
use crate::{Outcome, PATIENCE};

/// It has no name, only descriptors, so even a killed test leaves nothing behind.
#[derive(Clone)]
pub struct Namespace(Arc<Handles>);

struct Handles {
    network: File,
    mounts: File,
}

impl Handles {
    fn enter(&self) -> nix::Result<()> {
        // A thread that shares its root folder with others may not change its mounts.
        unshare(CloneFlags::CLONE_FS)?;
        setns(&self.mounts, CloneFlags::CLONE_NEWNS)?;
        setns(&self.network, CloneFlags::CLONE_NEWNET)
    }
}

impl Namespace {
    /// A namespace with nothing in it but loopback. It needs root.
    pub fn create() -> Self {
        let handles = on_own_thread(|| -> io::Result<_> {
            const NONE: Option<&str> = None;
            unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS)?;
            mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_PRIVATE, NONE)?;
            for (kind, place) in [("sysfs", "/sys"), ("bpf", "/sys/fs/bpf"), ("tmpfs", "/run")] {
                mount(Some(kind), place, Some(kind), MsFlags::empty(), NONE)?;
            }
            Ok(Handles {
                network: File::open("/proc/thread-self/ns/net")?,
                mounts: File::open("/proc/thread-self/ns/mnt")?,
            })
        });
        let namespace = Self(Arc::new(handles.expect("making a namespace")));
        // No interface speaks unless a test tells it to.
        namespace.sysctl("net.ipv6.conf.default.addr_gen_mode", "1");
        namespace.sysctl("net.ipv6.conf.default.accept_dad", "0");
        namespace.sysctl("net.ipv6.conf.default.accept_ra", "0");
        namespace.sh("ip link set lo up");
        namespace
    }

    /// Moves the calling thread inside, for good.
    pub fn enter(&self) {
        self.0.enter().expect("entering a namespace");
    }

    /// Runs `work` inside. Sockets that it opens stay inside, wherever they are used later.
    pub fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        on_own_thread(|| {
            self.enter();
            work()
        })
    }

    /// A command that will run inside, starting in `/`.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let handles = Arc::clone(&self.0);
        let mut command = Command::new(program);
        // SAFETY: between fork and exec this makes three system calls and allocates nothing.
        unsafe { command.pre_exec(move || Ok(handles.enter()?)) };
        command
    }

    /// Runs a shell script inside, requires that each line succeeds, and returns its output.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.command("/bin/sh").args(["-ec", script]).succeeds()
    }

    pub fn sysctl(&self, name: &str, value: &str) {
        let path = format!("/proc/sys/{}", name.replace('.', "/"));
        self.run(|| fs::write(&path, value)).expect(name);
    }

    /// One of the kernel's network counters, named as by `nstat`: `TcpActiveOpens`.
    pub fn counter(&self, name: &str) -> u64 {
        let read = |file| fs::read_to_string(format!("/proc/thread-self/net/{file}")).unwrap();
        let text = self.run(|| read("snmp") + &read("netstat"));
        let lines: Vec<_> = text.lines().filter_map(|it| it.split_once(": ")).collect();
        // A line of names is followed by a line of values.
        let value = lines.chunks(2).find_map(|pair| {
            let name = name.strip_prefix(pair[0].0)?;
            let column = pair[0].1.split(' ').position(|it| it == name)?;
            pair[1].1.split(' ').nth(column)?.parse().ok()
        });
        value.expect(name)
    }

    /// What follows `netns` in an `ip link` command.
    pub fn path(&self) -> String {
        let descriptor = self.0.network.as_raw_fd();
        format!("/proc/{}/fd/{descriptor}", std::process::id())
    }

    /// Joins two namespaces with a veth pair, and leaves both ends down.
    pub fn veth(&self, name: &str, other: &Self, other_name: &str) {
        let other = other.path();
        self.sh(&format!(
            "ip link add {name} type veth peer name {other_name} netns {other}"
        ));
    }

    /// A UDP socket whose buffer outlasts a stalled reader. Port 0 takes any.
    pub fn udp(&self, address: impl Into<SocketAddr>) -> UdpSocket {
        let address = address.into();
        let socket = self.run(|| UdpSocket::bind(address)).expect("binding");
        setsockopt(&socket, sockopt::RcvBufForce, &(64 << 20)).unwrap();
        setsockopt(&socket, sockopt::SndBuf, &SEND_BUFFER).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket
    }

    pub fn listen(&self, address: impl Into<SocketAddr>) -> TcpListener {
        let address = address.into();
        self.run(|| TcpListener::bind(address)).expect("listening")
    }

    pub fn connect(&self, from: IpAddr, to: SocketAddr) -> io::Result<TcpStream> {
        let socket = self.run(|| Socket::new(Domain::for_address(to), Type::STREAM, None))?;
        socket.bind(&SocketAddr::new(from, 0).into())?;
        socket.connect_timeout(&to.into(), PATIENCE)?;
        socket.set_read_timeout(Some(PATIENCE))?;
        socket.set_write_timeout(Some(PATIENCE))?;
        socket.set_tcp_nodelay(true)?;
        Ok(socket.into())
    }
}

fn on_own_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join()).unwrap_or_else(|it| panic::resume_unwind(it))
}

/// The CPUs that the calling thread may use.
pub fn cpus() -> Vec<usize> {
    let allowed = sched_getaffinity(Pid::from_raw(0)).unwrap();
    let is_allowed = |cpu: &usize| allowed.is_set(*cpu) == Ok(true);
    (0..CpuSet::count()).filter(is_allowed).collect()
}

/// Keeps a thread on one CPU. Thread 0 is the calling one.
pub fn pin_to_cpu(thread: i32, cpu: usize) {
    let mut set = CpuSet::new();
    set.set(cpu).unwrap();
    sched_setaffinity(Pid::from_raw(thread), &set).expect("pinning a thread");
}
