//! The daemon's own changes: the policy at start and on SIGHUP, interfaces that come back,
//! lists that change, and bans. They wait for the state's lock, so they have a thread to themselves.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use jiff::Timestamp;
use limiter_common::rules::Maps;
use limiter_http::internal::{MAX_OFFENCES, Offence};
use limiter_policy::XdpMode;
use tokio::sync::{oneshot, watch};

use super::bans::Bans;
use super::lists::ListWatch;
use super::settling::Settling;
use crate::change::{Change, Options, Outcome};
use crate::kernel::{Flows, Kernel, Links, Pins};
use crate::messages;
use crate::net::{Device, devices, watch_devices};
use crate::paths::Paths;
use crate::state::{Applied, DamagedState, StateDir, StateFile, StateWatch};

const TICK: Duration = Duration::from_secs(1);
/// A failed attach may bounce the link, so it is not repeated sooner unless the device changes.
const RETRY_AFTER: Duration = Duration::from_secs(30);

enum Event {
    Reload,
    DevicesChanged,
    Offences(Vec<Offence>),
    Stop,
}

/// Dropping it ends the thread.
pub struct Controller {
    events: Sender<Event>,
    faults: watch::Receiver<Vec<String>>,
}

impl Controller {
    /// The receiver hears when a policy is in force, or why none can be.
    pub fn start(paths: &Paths, offenders: StateFile) -> (Self, oneshot::Receiver<Result<()>>) {
        let (events, inbox) = mpsc::channel();
        let (started, outcome) = oneshot::channel();
        let (report_faults, faults) = watch::channel(Vec::new());
        let (paths, device_events) = (paths.clone(), events.clone());
        thread::spawn(move || {
            if let Err(error) = watch_devices(|| device_events.send(Event::DevicesChanged).is_ok())
            {
                tracing::warn!("interfaces are looked at only once a second: {error}");
            }
        });
        thread::spawn(move || {
            let folder = StateDir::new(&paths.state_dir);
            let mut worker = Worker {
                state: StateWatch::new(&folder),
                folder,
                paths,
                options: Options::default(),
                failed: None,
                settling: Settling::default(),
                lists: ListWatch::default(),
                bans: Bans::new(offenders),
            };
            let outcome = worker.begin();
            if outcome.is_ok() & started.send(outcome).is_ok() {
                worker.run(&inbox, &report_faults);
            }
        });
        (Self { events, faults }, outcome)
    }

    /// Has the policy file applied.
    pub fn reload(&self) {
        let _ = self.events.send(Event::Reload);
    }

    /// Has those of the offenders banned whom the policy would ban.
    pub fn ban(&self, mut offences: Vec<Offence>) {
        offences.truncate(MAX_OFFENCES);
        if !offences.is_empty() {
            let _ = self.events.send(Event::Offences(offences));
        }
    }

    pub fn faults(&self) -> Vec<String> {
        self.faults.borrow().clone()
    }
}

impl Drop for Controller {
    fn drop(&mut self) {
        let _ = self.events.send(Event::Stop);
    }
}

struct Worker {
    paths: Paths,
    options: Options,
    folder: StateDir,
    state: StateWatch,
    /// The devices that were still unprotected after the last repair.
    failed: Option<(Instant, Vec<Device>)>,
    settling: Settling,
    lists: ListWatch,
    bans: Bans,
}

impl Worker {
    fn change(&self) -> Result<Change<'_>> {
        Change::begin(&self.paths, &self.options)
    }

    fn apply_file(&self, change: Change<'_>) -> Result<Outcome> {
        change.apply_unattended(&Applied::from_file(&self.paths.config)?)
    }

    /// Starts from the first of these that applies: the file, the state, a stored policy.
    fn begin(&self) -> Result<()> {
        let change = || Change::begin_or_reset(&self.paths, &self.options);
        let state = self.folder.read().or_else(|error| {
            let damage = error.downcast::<DamagedState>()?;
            tracing::error!("starting without its live entries, since {damage}");
            self.folder.read_or_reset()
        })?;
        let outcome = if let Some(seconds) = state.undone_in_seconds() {
            tracing::info!("{}", messages::on_trial(seconds));
            change()?.repair()
        } else {
            self.apply_file(change()?).or_else(|error| {
                if state.confirmed.policy.is_some() {
                    tracing::error!("starting from the last confirmed policy, since {error:#}");
                    return change()?.resume();
                }
                let Some(stored) = self.folder.oldest_policy().filter(|_| state.serial == 0) else {
                    return Err(error);
                };
                tracing::error!("starting from a stored policy, since {error:#}");
                change()?.apply_unattended(&stored)
            })
        };
        match outcome {
            Ok(outcome) => self.log_outcome(&outcome),
            // Interfaces may be yet to come, and an address to listen on with them.
            Err(error) if state.has_interfaces() => tracing::error!("{error:#}"),
            Err(error) => return Err(error),
        }
        Ok(())
    }

    fn log_outcome(&self, outcome: &Outcome) {
        if outcome.observes {
            tracing::warn!("{}", messages::PANIC_SWITCH);
        }
        let (Ok(state), Ok(devices)) = (self.folder.read_recent(), devices()) else {
            return;
        };
        if state.has_interfaces() {
            tracing::info!("{}", messages::attached(&outcome.interfaces));
        }
        for absent in state
            .interfaces()
            .filter(|it| Device::named(&it.name, &devices).is_err())
        {
            tracing::warn!("waiting for an interface named {}", absent.name);
        }
    }

    fn run(&mut self, inbox: &Receiver<Event>, faults: &watch::Sender<Vec<String>>) {
        let (mut tick_at, mut last_error) = (Instant::now(), None);
        loop {
            let first = match inbox.recv_timeout(tick_at.saturating_duration_since(Instant::now()))
            {
                Err(RecvTimeoutError::Disconnected) => return,
                event => event.ok(),
            };
            let (mut reload, mut offences) = (false, Vec::new());
            for event in first.into_iter().chain(inbox.try_iter()) {
                match event {
                    Event::Stop => return,
                    Event::Reload => reload = true,
                    Event::DevicesChanged => {}
                    Event::Offences(more) => offences.extend(more),
                }
            }
            if reload {
                match self.change().and_then(|it| self.apply_file(it)) {
                    Ok(outcome) => {
                        tracing::info!("applied {}", self.paths.config.display());
                        self.log_outcome(&outcome);
                    }
                    Err(error) => tracing::error!("the policy in force stays, since {error:#}"),
                }
            }

            let mut outcome = self.state.refresh().and_then(|()| {
                let live = &self.state.in_force().live;
                self.bans.offenders.follow(live, Timestamp::now());
                self.repair().and(self.promote())
            });
            outcome = outcome.and(self.bans.add(&self.paths, &offences));
            if Instant::now() >= tick_at {
                outcome = outcome.and(self.lists.poll(&self.paths, &self.state));
                outcome = outcome.and(self.bans.offenders.save());
                faults.send_replace(self.lists.faults.clone());
                tick_at = Instant::now() + TICK;
            }
            let error = outcome.err().map(|error| format!("{error:#}"));
            if let Some(new) = error.as_ref().filter(|_| error != last_error) {
                tracing::error!("{new}");
            }
            last_error = error;
        }
    }

    /// The wanted devices that exist and lack a program, or all if the kernel is behind the state.
    fn unprotected_devices(&self) -> Result<Vec<Device>> {
        let (state, pins) = (&self.state, Pins::new(&self.paths.pin_dir));
        if !state.has_interfaces() {
            return Ok(Vec::new());
        }
        let is_behind =
            Kernel::open(&pins)?.is_none_or(|it| it.shared().published.get() != state.serial);
        let (links, mut devices) = (Links(&pins), devices()?);
        let is_behind = is_behind || Flows::egress_view(&pins)? != links.egress_view(&devices)?;
        devices.retain(|device| {
            let is_attached = || {
                links.mode(device).is_some() && links.egress(device).is_ok_and(|it| it.is_first())
            };
            state.wants(device) && (is_behind || !is_attached())
        });
        Ok(devices)
    }

    /// Moves interfaces from generic to native mode once the network has finished with them.
    fn promote(&mut self) -> Result<()> {
        if !self.state.has_interfaces() {
            return Ok(());
        }
        let (pins, devices) = (Pins::new(&self.paths.pin_dir), devices()?);
        let is_waiting = |device: &&Device| {
            let wanted = self.state.interfaces().find(|it| device.is_named(&it.name));
            wanted.is_some_and(|it| it.xdp_mode != Some(XdpMode::Generic))
                && Links(&pins).is_provisional(device)
        };
        let waiting = devices.iter().filter(is_waiting);
        for index in self.settling.due(waiting, &devices) {
            self.log_outcome(&self.change()?.promote(index)?);
        }
        Ok(())
    }

    fn repair(&mut self) -> Result<()> {
        let unprotected = self.unprotected_devices()?;
        let was_tried =
            |(at, tried): &(Instant, _)| *tried == unprotected && at.elapsed() < RETRY_AFTER;
        // A command that is running looks like damage, and may be repairing it.
        if (unprotected.is_empty() && !self.state.expiry.is_dirty)
            || self.failed.as_ref().is_some_and(was_tried)
            || self.folder.is_changing()
        {
            return Ok(());
        }
        let outcome = self.change().and_then(Change::repair);
        self.state.invalidate();
        self.state.refresh()?;
        let still_unprotected = self
            .unprotected_devices()?
            .into_iter()
            .filter(|it| unprotected.contains(it));
        self.failed = Some((Instant::now(), still_unprotected.collect()));
        self.log_outcome(&outcome?);
        Ok(())
    }
}
