//! Times XDP programs alone, with `BPF_PROG_TEST_RUN`, behind a driver that varies the source.

use std::sync::Barrier;
use std::thread;
use std::time::Instant;

use anyhow::{Result, ensure};
use aya::maps::ProgramArray;
use aya::programs::{ProgramFd, TestRun, TestRunOptions, Xdp};
use limiter_tests::address::Family::{self, V4, V6};
use limiter_tests::{Lab, Packet, Tcp, XDP_DROP, cpus, pin_to_cpu};

use super::{lab, protected, rule};
use crate::programs::Programs;
use crate::report::{self, Target};

/// How the contenders take turns.
#[derive(Clone, Copy)]
struct Turns {
    rounds: usize,
    packets: u32,
}

/// Each starts with what the others left in the CPU's caches, and with tokens earned meanwhile.
const SHORT: Turns = Turns {
    rounds: 15,
    packets: 100_000,
};
/// Long enough for both to wear off, as they do in a real flood.
const SUSTAINED: Turns = Turns {
    rounds: 5,
    packets: 2_000_000,
};
const PORT: u16 = 5000;
const XDP_ABORTED: u32 = 0;

pub const RANDOM: u32 = u32::MAX;

/// One thing to time.
#[derive(Clone, Copy)]
pub struct Trial<'a> {
    pub program: &'a ProgramFd,
    pub frame: &'a [u8],
    /// Sources are drawn at random from those numbered 1 to this.
    pub sources: u32,
    pub cores: usize,
}

pub struct Rig {
    pub programs: Programs,
    empty: ProgramFd,
    lab: Lab,
}

impl Rig {
    pub fn new() -> Result<Self> {
        let (mut programs, lab) = (Programs::open()?, lab()?);
        // A test run of a program that is attached nowhere first waits milliseconds to patch the
        // kernel's dispatcher, and two cores would not start together.
        programs.attach("driver", &lab.host, "eth0")?;
        let empty = programs.fd("drop_all")?;
        Ok(Self {
            programs,
            empty,
            lab,
        })
    }

    /// Nanoseconds a packet for each trial, less the driver's and an empty program's.
    pub fn compare<const N: usize>(&mut self, trials: [Trial; N]) -> Result<[f64; N]> {
        self.compare_in(SHORT, trials)
    }

    fn compare_in<const N: usize>(&mut self, turns: Turns, trials: [Trial; N]) -> Result<[f64; N]> {
        let empty = self.empty.try_clone()?;
        // Lets tables fill up, and buckets run dry.
        for trial in trials {
            self.time(trial, 1_500_000)?;
        }
        Ok(report::medians(turns.rounds, trials, |&trial| {
            let idle = Trial {
                program: &empty,
                ..trial
            };
            let [idle, busy] = [idle, trial].map(|it| self.time(it, turns.packets));
            busy.and_then(|busy| Ok(busy - idle?))
                .expect("a trial that has run before")
        }))
    }

    fn time(&mut self, trial: Trial, packets: u32) -> Result<f64> {
        self.programs.set("SOURCES", trial.sources)?;
        ProgramArray::try_from(self.programs.map("CONTENDER")?)?.set(0, trial.program, 0)?;
        let driver: &Xdp = self.programs.load("driver")?;
        let cpus = cpus();
        ensure!(
            cpus.len() >= trial.cores,
            "this needs {} cores",
            trial.cores
        );
        let ready = Barrier::new(trial.cores);
        let on_core = |cpu| -> Result<f64> {
            self.lab.host.enter();
            pin_to_cpu(0, cpu);
            ready.wait();
            // The kernel's own figure is cut to whole nanoseconds.
            let start = Instant::now();
            let result = driver.test_run(TestRunOptions {
                data_in: Some(trial.frame),
                repeat: packets,
                ..TestRunOptions::new()
            })?;
            ensure!(
                result.return_value != XDP_ABORTED,
                "the driver reached no contender"
            );
            Ok(start.elapsed().as_nanos() as f64 / f64::from(packets))
        };
        let total: Result<f64> = thread::scope(|scope| {
            let start = |&cpu| scope.spawn(move || on_core(cpu));
            let threads: Vec<_> = cpus[..trial.cores].iter().map(start).collect();
            threads
                .into_iter()
                .map(|it| it.join().expect("a timing thread"))
                .sum()
        });
        Ok(total? / trial.cores as f64)
    }

    /// Fails unless the trial's packets are refused, so that no shortcut is timed by mistake.
    pub fn ensure_refused(&mut self, trial: Trial) -> Result<()> {
        self.time(trial, SHORT.packets)?;
        let driver = self.programs.load("driver")?;
        let mut dropped = 0;
        for _ in 0..100 {
            let options = TestRunOptions {
                data_in: Some(trial.frame),
                // The verdict is the last one's. Between single packets, buckets would fill.
                repeat: 10_000,
                ..TestRunOptions::new()
            };
            dropped += usize::from(driver.test_run(options)?.return_value == XDP_DROP);
        }
        ensure!(
            dropped >= 75,
            "a contender refused only {dropped}% of its flood"
        );
        Ok(())
    }

    /// Prints what ours and the textbook limiter cost on one flood.
    pub fn against_textbook(&mut self, name: &str, ours: Trial, target: Target) -> Result<()> {
        let program = &self.programs.fd("textbook")?;
        let trials = [ours, Trial { program, ..ours }];
        if ours.sources != RANDOM {
            trials
                .into_iter()
                .try_for_each(|it| self.ensure_refused(it))?;
        }
        for (length, turns) in [("short turns", SHORT), ("sustained", SUSTAINED)] {
            let [ours, textbook] = self.compare_in(turns, trials)?;
            let name = format!("{name}, {length}: {textbook:.1} ÷ {ours:.1} ns");
            report::ratio(&name, textbook / ours, target);
        }
        Ok(())
    }
}

pub fn udp(family: Family) -> Vec<u8> {
    Packet::udp(family.caller(1), PORT).sized(64).frame()
}

pub fn floods() -> Result<()> {
    report::heading("Textbook limiter ÷ ours, a packet, less an empty program");
    let (mut rig, lab) = (Rig::new()?, protected(&rule("flood", ""))?);
    let ours = lab.ingress();
    let syn = Packet::tcp(V4.caller(1), PORT, Tcp::syn()).frame();
    let udp = udp(V4);
    let trial = |frame, sources, cores| Trial {
        program: ours.fd(),
        frame,
        sources,
        cores,
    };
    for (name, sources, target) in [
        ("one source", 1, 2.5),
        ("256 sources", 256, 2.0),
        ("4,096 sources", 4096, 2.0),
        ("random sources", RANDOM, 6.0),
    ] {
        for (how, frame, cores) in [
            ("one core", &udp, 1),
            ("two cores", &udp, 2),
            ("SYNs", &syn, 1),
        ] {
            let (name, trial) = (format!("{name}, {how}"), trial(frame, sources, cores));
            rig.against_textbook(&name, trial, Target::AtLeast(target))?;
        }
    }
    let by_default = protected(&rule("flood", "").replace("callers", "# callers"))?;
    let small = by_default.ingress();
    let small = Trial {
        program: small.fd(),
        ..trial(&udp, RANDOM, 1)
    };
    rig.against_textbook("random sources, the default room", small, Target::None)?;
    let [one, two] = rig.compare([trial(&udp, 1, 1), trial(&udp, 1, 2)])?;
    let name = format!("ours, one source, two cores ÷ one: {two:.1} ÷ {one:.1} ns");
    report::ratio(&name, two / one, Target::AtMost(1.15));
    report::figure("our memory", lab.status().memory_bytes as f64 / 1e6, "MB");
    Ok(())
}

pub fn shapes() -> Result<()> {
    report::heading("Ours ÷ ours with one rule on IPv4, a packet, less an empty program");
    // The one that matches comes last.
    let port_rule = |n: u16| rule(&format!("port-{n}"), &format!("ports = [{}]", PORT + n));
    let labs = [
        protected(&rule("flood", ""))?,
        protected(&(0..32).rev().map(port_rule).collect::<String>())?,
    ];
    let [one_rule, many_rules] = labs.each_ref().map(Lab::ingress);
    let (mut rig, v4, v6) = (Rig::new()?, udp(V4), udp(V6));
    for (flood, sources) in [("one source", 1), ("random sources", RANDOM)] {
        let plain = Trial {
            program: one_rule.fd(),
            frame: &v4,
            sources,
            cores: 1,
        };
        let trials = [
            plain,
            Trial {
                frame: &v6,
                ..plain
            },
            Trial {
                program: many_rules.fd(),
                ..plain
            },
        ];
        if sources == 1 {
            trials
                .into_iter()
                .try_for_each(|it| rig.ensure_refused(it))?;
        }
        let [plain, ipv6, many] = rig.compare(trials)?;
        for (shape, cost, bound) in [("IPv6", ipv6, 1.3), ("32 rules", many, 1.2)] {
            let name = format!("{shape}, {flood}: {cost:.1} ÷ {plain:.1} ns");
            report::ratio(&name, cost / plain, Target::AtMost(bound));
        }
    }
    Ok(())
}
