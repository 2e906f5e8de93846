//! `examples/game-server.toml`

use std::net::{IpAddr, UdpSocket};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use limiter_tests::address::Family::V4;
use limiter_tests::{Flood, Lab, Packet, eventually};

use crate::install;

const GAME: u16 = 27015;
const LOBBY: u16 = 443;
const TICK: Duration = Duration::from_micros(1_000_000 / 64);

/// Answers everyone until it is told to quit, and gives the source of each datagram.
fn game(socket: &UdpSocket) -> Vec<IpAddr> {
    let (mut sources, mut message) = (Vec::new(), [0; 4]);
    while &message != b"quit" {
        let (_, sender) = socket.recv_from(&mut message).unwrap();
        socket.send_to(b"seen", sender).unwrap();
        sources.push(sender.ip());
    }
    sources
}

/// One move, which must be answered.
fn play(player: &UdpSocket, message: &[u8]) {
    player.send_to(message, V4.host_port(GAME)).unwrap();
    player.recv(&mut [0]).expect("the game's answer");
    sleep(TICK);
}

#[test]
fn players_lose_nothing_while_floods_are_held_to_their_rates() {
    let Some(lab) = Lab::over_veth() else { return };
    install(&lab, "game-server.toml");
    lab.limiter("apply");
    let socket = lab.host.udp(V4.host_port(GAME));
    let server = thread::spawn(move || game(&socket));
    let [regular, newcomer, abuser] = [1, 2, 66].map(|n| V4.caller(n));
    let players = [regular, newcomer].map(|address| lab.client.udp((address, 0)));
    let is_known = |address| lab.json(&format!("explain {address}"))["known"] == true;
    eventually("playing has made the regular known", || {
        (0..32).for_each(|_| play(&players[0], b"move"));
        is_known(regular)
    });

    let start = Instant::now();
    let one_source = Flood::start(&lab.client, move || Packet::udp(abuser, GAME).frame());
    eventually("the abuser is refused", || {
        lab.status().rule("players").refused > 1000
    });
    one_source.stop();
    let spoofed = Flood::start(&lab.client, || Packet::udp(V4.spoofed(), GAME).frame());
    eventually("the spoofed flood is refused", || {
        lab.status().rule("server").refused > 1000
    });
    let _lobby = lab.host.listen(V4.host_port(LOBBY));
    let _visit = lab.client.connect(newcomer, V4.host_port(LOBBY)).unwrap();
    eventually("the lobby has made the newcomer known", || {
        is_known(newcomer)
    });
    for player in players.iter().cycle().take(128) {
        play(player, b"move");
    }
    spoofed.stop();
    play(&players[0], b"quit");

    let mut sources = server.join().unwrap();
    // Each rule's burst is a second of its rate.
    let seconds = 1.0 + start.elapsed().as_secs_f64();
    sources.retain(|source| ![regular, newcomer].contains(source));
    let abuse = sources.iter().filter(|source| **source == abuser).count();
    assert!(abuse as f64 <= 500.0 * seconds, "{abuse} in {seconds} s");
    let all = sources.len();
    assert!(all as f64 <= 5000.0 * seconds, "{all} in {seconds} s");
}
