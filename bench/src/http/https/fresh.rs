//! Refused requests that each come on a TLS connection of their own.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use limiter_tests::address::Family::V4;
use limiter_tests::{Namespace, cpu_nanos, napi, pin_to_cpu};
use rustls::crypto::aws_lc_rs::kx_group::{SECP256R1, SECP384R1, X25519};

use super::client::{Client, Groups};
use super::compare;
use super::kept::WINDOW;
use crate::http::Load;
use crate::http::servers::{Rig, Server};
use crate::report::{self, Target};

/// Enough that the servers set the pace, and not the round trips.
const THREADS: usize = 64;
const ADDRESSES: u32 = 1000;
const FIRST_ADDRESS: Ipv4Addr = Ipv4Addr::new(100, 64, 0, 1);
const ESCALATE: &str = "{ after = 10, within = '1min', for = '10min' }";

/// Runs `work` on several threads, on the client's CPU.
fn in_parallel(rig: &Rig, side: &Namespace, work: impl Fn() + Sync) {
    side.run(|| {
        pin_to_cpu(0, rig.client_cpu);
        thread::scope(|scope| (0..THREADS).for_each(|_| drop(scope.spawn(&work))));
    });
}

pub fn refusal(ecdsa: &Rig, rsa: &Rig, load: Load) {
    let (two, none) = (Target::AtLeast(2.0), Target::None);
    // With one group, both servers do the same work. Given P-384 too, rustls asks for that.
    let (one, three): (Groups, Groups) = (&[X25519], &[X25519, SECP256R1, SECP384R1]);
    for (rig, resumes, groups, words, target) in [
        (ecdsa, false, one, "a full handshake", two),
        (ecdsa, true, one, "a resumed handshake", two),
        (rsa, false, one, "a full one with RSA-2048", none),
        (
            ecdsa,
            false,
            three,
            "a full one that offers P-384 too",
            none,
        ),
    ] {
        let servers = [rig.nginx_proxy("1r/m", ""), rig.limiter("1/min", 1)];
        let costs = report::medians(load.rounds, servers.each_ref(), |server| {
            cost(rig, server, resumes, groups)
        });
        let title = format!("Server CPU a 429 on a fresh TLS connection: {words}");
        compare(&title, costs, target);
    }
}

/// Microseconds a connection. Every thread first makes one that is not timed, for its ticket.
fn cost(rig: &Rig, server: &Server, resumes: bool, groups: Groups) -> f64 {
    let local = IpAddr::from(Ipv4Addr::LOCALHOST);
    let ask = |client: &Client| client.ask(local, (local, server.port).into());
    let clients = Vec::from_iter((0..THREADS).map(|_| Client::new(resumes, groups)));
    (rig.lab.host).run(|| {
        clients
            .iter()
            .for_each(|client| assert!(ask(client).is_some()))
    });
    let (started, refused) = (AtomicU32::new(0), AtomicU32::new(0));
    let (before, start) = (cpu_nanos(server.process.0.id()), Instant::now());
    in_parallel(rig, &rig.lab.host, || {
        let client = &clients[started.fetch_add(1, Relaxed) as usize];
        while start.elapsed() < WINDOW {
            let answer = ask(client).expect("an answer");
            assert!(answer.is_refusal && answer.is_resumed == resumes);
            refused.fetch_add(1, Relaxed);
        }
    });
    let spent = cpu_nanos(server.process.0.id()) - before;
    spent as f64 / 1000.0 / f64::from(refused.into_inner())
}

/// nginx is flooded as fast as it answers, and then limiter at that same rate. nginx's cost does
/// not change as a flood goes on, so a quarter of the time is enough for it.
pub fn flood(rig: impl Fn() -> Result<Rig>, seconds: u64) -> Result<()> {
    let (theirs, ours, length) = (rig()?, rig()?, Duration::from_secs(seconds));
    let nginx = theirs.nginx_proxy("1r/m", "");
    let nginx = Flood::send(&theirs, nginx, length / 4, Duration::ZERO)?;
    let rule = format!("{{ name = 'site', rate = '1/min', burst = 1, escalate = {ESCALATE} }}");
    let limiter = ours.limiter_on(
        "0.0.0.0",
        &format!("interfaces = ['eth0']\nhttp = [{rule}]"),
    );
    let limiter = Flood::send(&ours, limiter, length, length / 4 / nginx.attempts)?;
    compare(
        &format!("Server CPU a request in {seconds} s of an HTTPS flood from 1,000 addresses"),
        [nginx.cost, limiter.cost],
        Target::AtLeast(10.0),
    );
    for (name, flood) in [("nginx", nginx), ("limiter", limiter)] {
        let share = 100.0 * f64::from(flood.answered) / f64::from(flood.attempts);
        report::figure(&format!("sent to {name}"), flood.rate, "/s");
        report::figure("  given a handshake and an answer", share, "%");
    }
    Ok(())
}

struct Flood {
    attempts: u32,
    rate: f64,
    answered: u32,
    /// Microseconds an attempt, in the server's processes and the thread that receives its packets.
    cost: f64,
}

impl Flood {
    /// The addresses take turns, with `interval` between one attempt and the next.
    fn send(rig: &Rig, server: Server, length: Duration, interval: Duration) -> Result<Self> {
        let _upstream = rig.upstream();
        (rig.lab.client).sh("ip route add local 100.64.0.0/22 dev lo");
        napi::thread(&rig.lab.client, rig.client_cpu)?;
        let receiver = napi::thread(&rig.lab.host, rig.server_cpu)?;
        let spent = || cpu_nanos(receiver) + cpu_nanos(server.process.0.id());
        let [turns, attempts, answered] = [0; 3].map(AtomicU32::new);
        let (client, before, start) = (Client::new(false, &[X25519]), spent(), Instant::now());
        in_parallel(rig, &rig.lab.client, || {
            while let turn = turns.fetch_add(1, Relaxed)
                && start.elapsed().max(interval * turn) < length
            {
                thread::sleep((interval * turn).saturating_sub(start.elapsed()));
                let from = Ipv4Addr::from_bits(FIRST_ADDRESS.to_bits() + turn % ADDRESSES);
                let answer = client.ask(from.into(), V4.host_port(server.port));
                attempts.fetch_add(1, Relaxed);
                answered.fetch_add(answer.is_some().into(), Relaxed);
            }
        });
        let attempts = attempts.into_inner();
        Ok(Self {
            attempts,
            rate: f64::from(attempts) / length.as_secs_f64(),
            answered: answered.into_inner(),
            cost: (spent() - before) as f64 / 1000.0 / f64::from(attempts),
        })
    }
}
