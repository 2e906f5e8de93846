//! Floods that `[auto]` must find: they start, change their signature and end, all through the run.

use std::fs;
use std::time::{Duration, Instant};

use limiter_tests::address::Family;
use limiter_tests::{Flood, Lab, Packet, Tcp, eventually};

use super::Sum;

/// No other traffic goes to these ports.
const PORTS: std::ops::RangeInclusive<u16> = 6000..=6999;
/// 50,000 packets a second, of which the other floods together are under a quarter.
const GAP: Duration = Duration::from_micros(20);
const SIGNATURE_LASTS: Duration = Duration::from_secs(4);
/// The rounds between attacks outlast the rules of the last one.
const ROUNDS_AN_ATTACK: u32 = 4;
const KEPT_REPORTS: u64 = 100;

/// Its rule refuses nothing, and counts what the automatic rules let in.
pub fn policy() -> String {
    let (first, last) = PORTS.into_inner();
    format!(
        "[auto]\n[[packet]]\nname = 'attacked'\nports = ['{first}-{last}']\nper = 'total'
        rate = '1000000/s'\nburst = 1000000\n"
    )
}

/// Makes frames from spoofed sources, with a signature that no earlier flood is likely to have had.
fn signature() -> impl Fn() -> Vec<u8> {
    let family = Family::BOTH[fastrand::usize(..2)];
    let (kind, port) = (fastrand::u8(..3), fastrand::u16(PORTS));
    let (ttl, mark) = (fastrand::u8(30..250), fastrand::u16(1024..));
    let length = fastrand::usize(200..1200);
    move || {
        let (source, any_port) = (family.spoofed(), fastrand::u16(1024..));
        let packet = match kind {
            0 => Packet::tcp(source, port, Tcp::syn())
                .source_port(any_port)
                .window(mark),
            1 => Packet::udp(source, fastrand::u16(PORTS))
                .source_port(123)
                .payload(vec![0; length]),
            _ => Packet::udp(source, port)
                .source_port(any_port)
                .payload(mark.to_be_bytes()),
        };
        packet.ttl(ttl).frame()
    }
}

pub struct Attacks<'a> {
    lab: &'a Lab,
    started: u32,
    sent: u64,
}

impl<'a> Attacks<'a> {
    /// Fills the folder of reports, so that each new one must remove an old one.
    pub fn new(lab: &'a Lab) -> Self {
        fs::create_dir_all(lab.path("state/attacks")).expect("the folder of reports");
        (1..=KEPT_REPORTS).for_each(|id| lab.write(&format!("state/attacks/{id}.json"), ""));
        Self {
            lab,
            started: 0,
            sent: 0,
        }
    }

    /// Round 0 is calm, for the baseline.
    pub fn during(&mut self, round: u32, work: impl FnOnce()) {
        if round % ROUNDS_AN_ATTACK != 1 {
            return work();
        }
        let (mut frame, mut since) = (signature(), Instant::now());
        let flood = Flood::paced(&self.lab.client, GAP, move || {
            if since.elapsed() > SIGNATURE_LASTS {
                (frame, since) = (signature(), Instant::now());
            }
            frame()
        });
        work();
        self.started += 1;
        self.sent += flood.stop().frames;
    }

    /// Waits for the last to end. Also gives how many were mitigated.
    pub fn finish(self) -> ([Sum; 3], usize) {
        let lab = self.lab;
        let reports = || match lab.json("attacks")["attacks"].take() {
            serde_json::Value::Array(reports) => reports,
            other => panic!("not a list of attacks: {other}"),
        };
        eventually("every attack has ended, and left no rule", || {
            let is_automatic = |name: &str| name.starts_with("auto-");
            !lab.status().rules.iter().any(|it| is_automatic(&it.name))
                && reports().iter().all(|it| it["end"].is_string())
        });
        let (status, reports) = (lab.status(), reports());
        let packet_rules = status.rules.iter().filter(|it| it.tier == "packet");
        let by_policy: u64 = packet_rules.map(|it| it.counts.refused).sum();
        let refused = status.packets.refused - by_policy;
        let signatures = reports.iter().flat_map(|it| it["signatures"].as_array());
        let signatures = Vec::from_iter(signatures.map(Vec::len).filter(|&count| count > 0));
        println!(
            "  {} attacks, {} reports kept, {} with rules: {} rules refused {refused} of {} packets",
            self.started,
            reports.len(),
            signatures.len(),
            signatures.iter().sum::<usize>(),
            self.sent
        );
        let files = |ending: &str| {
            let files = fs::read_dir(lab.path("state/attacks")).expect("the folder of reports");
            let names = files.flatten().map(|it| it.file_name());
            names
                .filter(|it| it.to_string_lossy().ends_with(ending))
                .count() as u64
        };
        let sums = [
            Sum::new(
                "packets of attacks",
                self.sent,
                refused + status.rule("attacked").admitted,
            ),
            Sum::new("files of reports", KEPT_REPORTS, files(".json")),
            Sum::new(
                "captures, and any other files beside the reports",
                reports.len() as u64,
                files("") - files(".json"),
            ),
        ];
        (sums, if refused > 0 { signatures.len() } else { 0 })
    }
}
