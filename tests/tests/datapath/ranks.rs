//! Who gets through a flood at a game server, under the rules of examples/game-server.toml.

use std::time::Duration;

use limiter_tests::{Packet, Tcp};

use crate::{Host, stranger};

const GAME: u16 = 27015;
const TOTAL: f64 = 5000.0;

/// Callers that each send at random moments, and that the server answers.
struct Crowd {
    frames: Vec<[Vec<u8>; 2]>,
    /// Of them all together.
    rate: f64,
    sent: u32,
    passed: u32,
}

impl Crowd {
    fn new(first: u32, callers: u32, rate_of_each: f64) -> Self {
        let ends = |number| {
            let request = Packet::udp(stranger(number), GAME).payload(*b"move");
            [request.frame(), request.reversed().payload(*b"map").frame()]
        };
        Self {
            frames: (first..first + callers).map(ends).collect(),
            rate: rate_of_each * f64::from(callers),
            sent: 0,
            passed: 0,
        }
    }

    fn verified(host: &mut Host, first: u32, callers: u32, rate_of_each: f64) -> Self {
        for caller in (first..first + callers).map(stranger) {
            let syn_ack = Tcp {
                syn: true,
                ..Tcp::ack()
            };
            host.send(&Packet::tcp(caller, 443, syn_ack).reversed());
            assert!(host.passes(&Packet::tcp(caller, 443, Tcp::ack())));
        }
        Self::new(first, callers, rate_of_each)
    }

    #[track_caller]
    fn assert_keeps_99_percent(&self) {
        let Self { sent, passed, .. } = *self;
        println!("{passed} of {sent}");
        assert!(
            sent > 500 && passed * 100 >= sent * 99,
            "{passed} of {sent}"
        );
    }
}

fn host() -> Host {
    fastrand::seed(3);
    Host::new(include_str!("../../../examples/game-server.toml"))
}

/// Gives how many packets a second were admitted.
fn play(host: &mut Host, seconds: u32, crowds: &mut [&mut Crowd]) -> f64 {
    crowds
        .iter_mut()
        .for_each(|it| (it.sent, it.passed) = (0, 0));
    let rate: f64 = crowds.iter().map(|it| it.rate).sum();
    for _ in 0..(rate * f64::from(seconds)) as u32 {
        host.now += Duration::from_secs_f64(-(1.0 - fastrand::f64()).ln() / rate);
        let mut pick = fastrand::f64() * rate;
        let mut crowds = crowds.iter_mut();
        let crowd = crowds.find(|it| {
            pick -= it.rate;
            pick <= 0.0
        });
        let Some(crowd) = crowd else { continue };
        let [request, answer] = &crowd.frames[fastrand::usize(..crowd.frames.len())];
        crowd.sent += 1;
        if host.verdict(request).passes() {
            crowd.passed += 1;
            host.simulator.egress(answer, host.now);
        }
    }
    crowds.iter().map(|it| f64::from(it.passed)).sum::<f64>() / f64::from(seconds)
}

#[test]
fn forged_sources_that_the_server_answers_do_not_become_known() {
    let mut host = host();
    let mut players = Crowd::new(0, 20, 64.0);
    play(&mut host, 8, &mut [&mut players]);
    let mut verified = Crowd::verified(&mut host, 100, 5, 64.0);
    let mut forged = Crowd::new(1000, 1000, 25.0);
    let admitted = play(
        &mut host,
        30,
        &mut [&mut players, &mut verified, &mut forged],
    );
    players.assert_keeps_99_percent();
    verified.assert_keeps_99_percent();
    assert!(admitted < 1.07 * TOTAL, "{admitted} a second");
}

#[test]
fn forged_sources_that_crept_in_beforehand_yield_to_verified_and_to_lighter_callers() {
    for (rate_of_each, players_are_lighter) in [(20.0, false), (200.0, true)] {
        let mut host = host();
        let (mut players, mut forged) = (Crowd::new(0, 20, 30.0), Crowd::new(1000, 500, 2.0));
        play(&mut host, 12, &mut [&mut players, &mut forged]);
        let mut verified = Crowd::verified(&mut host, 100, 10, 64.0);
        forged.rate = 500.0 * rate_of_each;
        play(
            &mut host,
            6,
            &mut [&mut players, &mut verified, &mut forged],
        );
        verified.assert_keeps_99_percent();
        if players_are_lighter {
            players.assert_keeps_99_percent();
        }
    }
}

#[test]
fn a_flood_that_starts_below_the_total_yields_to_earlier_players() {
    let mut host = host();
    let mut players = Crowd::new(0, 10, 64.0);
    play(&mut host, 8, &mut [&mut players]);
    let mut forged = Crowd::new(1000, 2000, 1.5);
    play(&mut host, 30, &mut [&mut players, &mut forged]);
    forged.rate *= 3.0;
    play(&mut host, 8, &mut [&mut players, &mut forged]);
    players.assert_keeps_99_percent();
}

#[test]
fn a_crowd_of_newcomers_goes_before_strangers_and_in_the_end_before_later_crowds() {
    for (seconds, forged_callers) in [(8, 200_000), (700, 2000)] {
        let mut host = host();
        let mut players = Crowd::new(0, 800, 2.0);
        for _ in 0..seconds {
            host.now += Duration::from_secs(1);
            for [request, answer] in &players.frames {
                assert!(host.verdict(request).passes());
                host.simulator.egress(answer, host.now);
            }
        }
        let mut forged = Crowd::new(1000, forged_callers, 3000.0 / f64::from(forged_callers));
        play(&mut host, 8, &mut [&mut players, &mut forged]);
        forged.rate *= 5.0;
        play(&mut host, 3, &mut [&mut players, &mut forged]);
        players.assert_keeps_99_percent();
    }
}

#[test]
fn a_few_verified_flooders_cannot_use_up_the_overdraft() {
    // Flat out, and then just within their own limits.
    for (bots, rate_of_each) in [(5, 10_000.0), (30, 490.0)] {
        let mut host = host();
        let mut players = Crowd::new(0, 15, 64.0);
        play(&mut host, 8, &mut [&mut players]);
        let mut verified = Crowd::verified(&mut host, 100, 2, 64.0);
        let mut bots = Crowd::verified(&mut host, 200, bots, rate_of_each);
        let mut forged = Crowd::new(1000, 5000, 2.0);
        let crowds = &mut [&mut players, &mut verified, &mut bots, &mut forged];
        play(&mut host, 8, crowds);
        players.assert_keeps_99_percent();
        verified.assert_keeps_99_percent();
    }
}
