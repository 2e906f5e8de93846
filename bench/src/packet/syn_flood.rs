//! A spoofed SYN flood: who still connects, and what the flood costs the receiver.

use std::net::{SocketAddr, TcpListener};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use limiter_tests::address::Family::V4;
use limiter_tests::{Flood, Lab, Packet, Tcp, cpus, napi};
use socket2::{Domain, Socket, Type};

use super::wire::Receiver;
use super::{lab, protected};
use crate::report::{self, Target};

const PORT: u16 = 80;
const RATE: u32 = 1000;
const CLIENTS: u8 = 250;
const NAMES: [&str; 3] = ["challenge", "drop", "kernel SYN cookies alone"];

fn syn() -> Vec<u8> {
    Packet::tcp(V4.spoofed(), PORT, Tcp::syn()).frame()
}

fn contenders() -> Result<[(Lab, TcpListener); 3]> {
    let policy = |action| {
        format!(
            "packet = [{{ name = 'flood', traffic = 'tcp-syn', per = 'total', rate = '{RATE}/s', burst = {RATE}, action = '{action}' }}]"
        )
    };
    let labs = [
        protected(&policy("challenge"))?,
        protected(&policy("drop"))?,
        lab()?,
    ];
    Ok(labs.map(|lab| {
        lab.client.sh("ethtool -K eth0 gro on");
        let listener = lab.host.listen(V4.host_port(PORT));
        listener.set_nonblocking(true).expect("a listener");
        (lab, listener)
    }))
}

pub fn run() -> Result<()> {
    report::heading(&format!(
        "Under a spoofed SYN flood, new clients that connect on their first SYN (cap: {RATE}/s)"
    ));
    for (name, (lab, listener)) in NAMES.iter().zip(contenders()?) {
        let flood = Flood::paced(&lab.client, Duration::from_secs(1) / (50 * RATE), syn);
        thread::sleep(Duration::from_secs(1));
        let (mut clients, mut accepted) = (Vec::new(), 0);
        // All this ends within the second that a client waits before its next SYN.
        for number in 1..=CLIENTS {
            let client = lab
                .client
                .run(|| Socket::new(Domain::IPV4, Type::STREAM.nonblocking(), None))?;
            client.bind(&SocketAddr::new(V4.caller(number), 0).into())?;
            // It is "in progress"; the listener tells how it ends.
            let _ = client.connect(&V4.host_port(PORT).into());
            clients.push(client);
            thread::sleep(Duration::from_millis(1));
            accepted += listener.incoming().map_while(Result::ok).count();
        }
        thread::sleep(Duration::from_millis(50));
        accepted += listener.incoming().map_while(Result::ok).count();
        let sent = flood.stop();
        let strength = sent.frames as f64 / (sent.end - sent.start).as_secs_f64() / f64::from(RATE);
        let share = 100.0 * accepted as f64 / f64::from(CLIENTS);
        report::figure(
            &format!("{name}, at {strength:.0} times the cap"),
            share,
            "%",
        );
    }

    report::heading("Over veth, a spoofed SYN flood: the receiver's CPU time a SYN");
    let [challenge, drop, kernel] = contenders()?.map(|(lab, listener)| -> Result<_> {
        // Receiving the SYN-ACKs is not the host's work.
        napi::thread(&lab.client, cpus()[0])?;
        Ok((Receiver::new(lab)?, listener))
    });
    let costs = report::medians(7, [challenge?, drop?, kernel?], |(it, _)| it.cost(syn));
    NAMES
        .iter()
        .zip(costs)
        .for_each(|(name, cost)| report::figure(name, cost, "ns"));
    report::ratio(
        "kernel SYN cookies ÷ challenge",
        costs[2] / costs[0],
        Target::AtLeast(3.0),
    );
    Ok(())
}
