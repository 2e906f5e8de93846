//! Carries out `[auto]`: feeds the kernel's samples to the detector, and acts on what it finds.
//!
//! It has a thread to itself and takes no lock on the state, so no change delays a rule.

mod files;
mod overlay;
mod ports;
pub mod webhook;

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use files::Files;
use jiff::Timestamp;
use limiter_analysis::attacks::{self, Capture};
use limiter_analysis::detect::{Attack, Detector, Event, NoRule, STEP};
use limiter_policy::{Auto, Mode};
use overlay::Overlay;
use ports::OpenPorts;
use tokio::sync::watch;
use webhook::Webhook;

use crate::clock;
use crate::control::AutoReport;
use crate::kernel::{Pins, Samples};
use crate::paths::Paths;
use crate::state::{PolicyId, StateDir, StateWatch};

/// How often to look for `[auto]` while there is none.
const IDLE_STEP: Duration = Duration::from_millis(500);
const SAVE_ATTACK_EVERY: Duration = Duration::from_secs(2);
/// The baseline is saved whenever its age has doubled, within these bounds in seconds.
const SAVE_BASELINE_AFTER: [f64; 2] = [2.0, 600.0];
/// A disk that hangs does not keep the daemon from stopping.
const STOP_WITHIN: Duration = Duration::from_secs(10);

#[derive(Default)]
struct Published {
    report: Option<AutoReport>,
    fault: Option<String>,
}

pub struct Mitigator {
    /// Dropping it ends the thread.
    running: Sender<()>,
    published: watch::Receiver<Published>,
}

impl Mitigator {
    pub fn start(paths: &Paths) -> Self {
        let (running, stopped) = mpsc::channel();
        let (publish, published) = watch::channel(Published::default());
        let paths = paths.clone();
        thread::spawn(move || Worker::new(&paths).run(&stopped, &publish));
        Self { running, published }
    }

    /// `None` while the policy has no `[auto]`, or nothing is attached.
    pub fn report(&self) -> Option<AutoReport> {
        self.published.borrow().report.clone()
    }

    pub fn fault(&self) -> Option<String> {
        match self.published.has_changed() {
            Ok(_) => self.published.borrow().fault.clone(),
            Err(_) => Some("[auto] has failed: restart `limiter run`".to_owned()),
        }
    }

    /// Whether there is an attack, other than a crowd of real clients.
    pub fn is_flooded(&self) -> bool {
        let published = self.published.borrow();
        let attack = published.report.as_ref().and_then(|it| it.attack.as_ref());
        attack.is_some_and(|it| it.no_rule != Some(NoRule::RealClients))
    }

    /// Saves what it holds. The rules are left to expire, so that a restart opens no gap.
    pub async fn stop(mut self) {
        drop(self.running);
        let ended = async { while self.published.changed().await.is_ok() {} };
        let _ = tokio::time::timeout(STOP_WITHIN, ended).await;
    }
}

struct Worker {
    folder: StateDir,
    state: StateWatch,
    pins: Pins,
    /// The policy that was last read, and its `[auto]`.
    policy: Option<(PolicyId, Option<Auto>)>,
    detection: Option<Detection>,
    last_id: u64,
    overlay: Overlay,
    files: Files,
    webhook: Webhook,
}

/// What exists only while `[auto]` is in force.
struct Detection {
    detector: Detector,
    samples: Samples,
    capture: Capture,
    attack_saved: Instant,
    /// Only while the detector needs them.
    open_ports: Option<OpenPorts>,
    /// The baseline's age when it was last saved.
    baseline_saved: f64,
    /// What the log last said of the response to the attack.
    logged: Vec<String>,
}

impl Worker {
    fn new(paths: &Paths) -> Self {
        let (folder, pins) = (StateDir::new(&paths.state_dir), Pins::new(&paths.pin_dir));
        let files = Files::start(&paths.state_dir);
        let ids = files.log.ids().unwrap_or_default();
        Self {
            state: StateWatch::new(&folder),
            policy: None,
            detection: None,
            last_id: ids.last().copied().unwrap_or(0),
            overlay: Overlay::new(pins.clone()),
            files,
            webhook: Webhook::start(folder.clone()),
            folder,
            pins,
        }
    }

    fn run(mut self, stopped: &Receiver<()>, publish: &watch::Sender<Published>) {
        loop {
            let began = Instant::now();
            // A state that cannot be read leaves the last settings in force.
            let outcome = self.follow_policy().and(self.step());
            let fault = outcome.err().map(|error| format!("{error:#}"));
            if let Some(new) = fault.as_ref().filter(|_| fault != publish.borrow().fault) {
                tracing::error!("[auto]: {new}");
            }
            let report = self.report();
            let step = report.as_ref().map_or(IDLE_STEP, |_| STEP);
            publish.send_replace(Published { report, fault });
            // A step that took long is followed by a pause, which bounds the share of a core.
            let pause = step.saturating_sub(began.elapsed()).max(STEP / 2);
            if stopped.recv_timeout(pause) != Err(RecvTimeoutError::Timeout) {
                break;
            }
        }
        if let Err(error) = self.end_detection() {
            tracing::error!("[auto]: {error:#}");
        }
        self.files.finish();
    }

    fn follow_policy(&mut self) -> Result<()> {
        // The rest of the daemon reports a state that cannot be read.
        let _ = self.state.refresh();
        let known = self.policy.as_ref().map(|(id, _)| *id);
        match self.state.in_force().policy {
            Some(id) if Some(id) != known => {
                self.policy = Some((id, self.folder.policy(id)?.1.auto.clone()));
            }
            Some(_) => {}
            None => self.policy = None,
        }
        Ok(())
    }

    fn auto(&self) -> Option<&Auto> {
        let auto = self.policy.as_ref()?.1.as_ref();
        auto.filter(|_| self.state.has_interfaces())
    }

    /// `[auto]`'s own mode, unless the panic switch is on, which the kernel applies by itself.
    fn mode(&self) -> Mode {
        match self.auto() {
            Some(auto) if !self.state.in_force().observe => auto.mode,
            _ => Mode::Observe,
        }
    }

    fn report(&self) -> Option<AutoReport> {
        let detector = &self.detection.as_ref()?.detector;
        let baseline = detector.baseline();
        Some(AutoReport {
            mode: self.mode(),
            normal_packets_per_second: baseline.is_ready().then(|| baseline.rate().round() as u64),
            attacks: self.last_id,
            attack: detector.attack().map(without_timeline),
        })
    }

    fn step(&mut self) -> Result<()> {
        let Some(&Auto { mode, floor, .. }) = self.auto() else {
            return self
                .overlay
                .keep("", Mode::Observe)
                .and(self.end_detection());
        };
        let detection = self.detection.get_or_insert_with(|| {
            let baseline = self.files.read_baseline();
            Detection {
                baseline_saved: baseline.seconds(),
                detector: Detector::new(floor as f64, baseline, self.last_id + 1),
                samples: Samples::since(&self.pins, Timestamp::now()),
                capture: Capture::default(),
                attack_saved: Instant::now(),
                open_ports: None,
                logged: Vec::new(),
            }
        });
        detection.detector.set_floor(floor as f64);
        let event = detection.advance(&self.pins);
        // The rules come first, and a failure to install them hides no attack.
        let installed = self.overlay.keep(&detection.detector.rules(), mode);
        let saved = detection.save(&self.files, event.as_ref());
        if let Some(event) = event {
            self.announce(&event);
        }
        installed.and(saved)
    }

    fn announce(&mut self, event: &Event) {
        let (Event::Started(attack) | Event::Changed(attack) | Event::Ended(attack)) = event;
        self.last_id = attack.id;
        let (headline, response) = (attacks::headline(attack), attacks::response(attack));
        let mode = self.mode();
        let Some(Detection { logged, .. }) = &mut self.detection else {
            return;
        };
        let mut lines = Vec::new();
        if !matches!(event, Event::Changed(_)) {
            logged.clear();
            lines.push(headline.clone());
        }
        let had_rule = logged.iter().any(|it| it.starts_with(Auto::RULE_PREFIX));
        let has_rule = attack.signatures.iter().any(|it| it.end.is_none());
        lines.extend(response.iter().filter(|it| !logged.contains(it)).cloned());
        if !response.is_empty() {
            *logged = response.clone();
        }
        lines.iter().for_each(|line| tracing::warn!("{line}"));

        let name = match event {
            Event::Started(_) => "attack-started",
            // The first alert said that nothing could be done.
            Event::Changed(_) if has_rule && !had_rule => "attack-mitigated",
            Event::Changed(_) => return,
            Event::Ended(_) => "attack-ended",
        };
        let mut text = [vec![headline], response].concat();
        if mode == Mode::Observe {
            text.push("The mode is observe, so no automatic rule refuses anything.".to_owned());
        }
        text.push(format!("Report: limiter attacks {}", attack.id));
        self.webhook
            .post(name, &text.join("\n"), &without_timeline(attack));
    }

    fn end_detection(&mut self) -> Result<()> {
        let Some(mut detection) = self.detection.take() else {
            return Ok(());
        };
        if let Some(attack) = detection.detector.finish() {
            tracing::warn!("attack {} is no longer followed, and may go on", attack.id);
            self.files.save_attack(&attack, &mut detection.capture)?;
        }
        match detection.detector.baseline() {
            baseline if baseline.is_ready() => self.files.save_baseline(baseline),
            _ => Ok(()),
        }
    }
}

impl Detection {
    fn advance(&mut self, pins: &Pins) -> Option<Event> {
        // Without the kernel's maps nothing is known, which must not be learned as silence.
        let samples = self.samples.take_raw()?;
        let utc = Timestamp::now();
        let signatures = self
            .detector
            .attack()
            .into_iter()
            .flat_map(|it| &it.signatures);
        let had_rules = signatures.into_iter().any(|it| it.end.is_none());
        samples.iter().for_each(|it| self.detector.observe(it));
        if self.detector.needs_open_ports() {
            let ports = self.open_ports.get_or_insert_with(|| OpenPorts::read(pins));
            ports.refresh(pins, had_rules);
            self.detector.set_open_ports(ports.all());
        } else {
            self.open_ports = None;
        }
        let event = self.detector.advance(clock::monotonic(), utc);
        if let Some(Event::Started(_)) = event {
            self.capture = Capture::default();
        }
        if let (Some(_), Some(last)) = (self.detector.attack(), samples.last()) {
            for sample in &samples {
                let at = utc.checked_sub(last.at.after(sample.at).to_duration());
                self.capture.offer(at.unwrap_or(utc), sample, had_rules);
            }
        }
        event
    }

    fn save(&mut self, files: &Files, event: Option<&Event>) -> Result<()> {
        let attack = match event {
            Some(Event::Started(it) | Event::Changed(it) | Event::Ended(it)) => Some(it),
            None => (self.detector.attack())
                .filter(|_| self.attack_saved.elapsed() >= SAVE_ATTACK_EVERY),
        };
        if let Some(attack) = attack {
            self.attack_saved = Instant::now();
            files.save_attack(attack, &mut self.capture)?;
        }
        let (baseline, [least, most]) = (self.detector.baseline(), SAVE_BASELINE_AFTER);
        // One that has started again is younger than the saved one.
        let unsaved = (baseline.seconds() - self.baseline_saved).abs();
        if unsaved
            >= self
                .baseline_saved
                .min(baseline.seconds())
                .clamp(least, most)
        {
            self.baseline_saved = baseline.seconds();
            files.save_baseline(baseline)?;
        }
        Ok(())
    }
}

fn without_timeline(attack: &Attack) -> Attack {
    Attack {
        timeline: Vec::new(),
        ..attack.clone()
    }
}
