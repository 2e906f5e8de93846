//! One address floods, beside a polite one.

use std::collections::HashMap;
use std::net::{IpAddr, UdpSocket};
use std::time::Duration;

use anyhow::{Result, ensure};
use limiter_tests::address::Family::V4;
use limiter_tests::{Flood, Lab, Packet};

use crate::show;

const PORT: u16 = 5000;

pub fn run(lab: &Lab) -> Result<()> {
    const POLITE_PACKETS: u64 = 30;
    let (flooder, polite) = (V4.caller(66), V4.caller(7));
    let server = lab.host.udp(V4.host_port(PORT));
    show(lab, "attach eth0 --rate 100/s --burst 20");

    println!("\nFor three seconds, {flooder} floods and {polite} sends ten packets a second.");
    let frame = Packet::udp(flooder, PORT).frame();
    let flood = Flood::start(&lab.client, move || frame.clone());
    let client = lab.client.udp((polite, 0));
    for _ in 0..POLITE_PACKETS {
        client.send_to(b"hello", V4.host_port(PORT))?;
        std::thread::sleep(Duration::from_millis(100));
    }
    let flooded = flood.stop().frames;

    let received = count_by_sender(&server)?;
    println!(
        "\n  {:<24}{:>10}{:>22}",
        "caller", "sent", "reached the server"
    );
    for (role, address, sent) in [
        ("flood", flooder, flooded),
        ("polite", polite, POLITE_PACKETS),
    ] {
        let got = received.get(&address).unwrap_or(&0);
        println!("  {role:<8}{address:<16}{sent:>10}{got:>22}");
    }
    ensure!(
        received.contains_key(&polite),
        "the polite client got nothing through"
    );
    show(lab, "status");
    Ok(())
}

fn count_by_sender(server: &UdpSocket) -> Result<HashMap<IpAddr, u64>> {
    server.set_read_timeout(Some(Duration::from_millis(200)))?;
    let mut received = HashMap::new();
    while let Ok((_, sender)) = server.recv_from(&mut [0; 16]) {
        *received.entry(sender.ip()).or_default() += 1;
    }
    Ok(received)
}
