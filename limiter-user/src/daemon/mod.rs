//! `limiter run`. Commands change the state folder and the kernel; the daemon follows the folder.
//!
//! What the daemon changes itself, its [`controller`] changes as a command would, on another thread.

pub mod auto;
mod bans;
mod controller;
mod lists;
pub mod metrics;
mod offenders;
mod refusals;
mod settling;
mod sharing;
mod socket;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use auto::Mitigator;
use controller::Controller;
use jiff::Timestamp;
use limiter_policy::Policy;
use metrics::Exporter;
use refusals::RefusalLog;
use sd_notify::NotifyState;
use serde_json::{Value, json};
use socket::DaemonLock;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::time::{Instant, MissedTickBehavior, interval, sleep, sleep_until};

use crate::control::{Report, Request};
use crate::http_tier::message::{Answer, Query};
use crate::http_tier::{HttpTier, Sockets};
use crate::kernel::{Pins, Samples};
use crate::observations::{Keep, Recorder};
use crate::paths::Paths;
use crate::process::{RESTART_AFTER, runtime, start_logging, stop_signal};
use crate::recent::Recent;
use crate::sampled_event::SampledEvent;
use crate::state::{LiveAddresses, State, StateDir, StateFile, StateWatch};

/// The state is read at least this often, in case a command died before it could call.
const POLL_EVERY: Duration = Duration::from_secs(5);
/// Entries that end in quick succession leave the HTTP tier together, since it is given them all.
const EXPIRE_EVERY: Duration = Duration::from_millis(250);
/// Time enough for the child processes to close their listening sockets.
const CLOSE_WITHIN: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
pub struct Options {
    /// Append the JSON log of refusals to this file; /dev/null turns it off [default: standard output]
    #[arg(long, value_name = "FILE", env = "LIMITER_REFUSAL_LOG")]
    refusal_log: Option<PathBuf>,
    /// How long to keep what `limiter advise` needs to know of callers; `off` records nothing
    #[arg(
        long,
        value_name = "DURATION",
        env = "LIMITER_KEEP_OBSERVATIONS",
        default_value = "7d"
    )]
    keep_observations: Keep,
    /// On SIGTERM, end at once and leave requests in flight to the HTTP process. It holds the
    /// ports for 5 seconds for the next `limiter run`, so that a restart refuses no connection
    #[arg(long)]
    drain_apart: bool,
}

/// glibc raises its threshold for mapping a block each time that it frees a mapped one. The tables of
/// later reloads and attacks would then fragment the heap. Setting the threshold keeps it fixed.
fn keep_mapping_large_blocks() {
    // SAFETY: it takes only numbers, and no other thread has been started.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 128 * 1024);
    }
}

pub fn run(paths: &Paths, options: Options) -> Result<()> {
    keep_mapping_large_blocks();
    start_logging();
    let folder = StateDir::new(&paths.state_dir);
    let lock = DaemonLock::acquire(&folder)?;
    let (pins, now) = (Pins::new(&paths.pin_dir), Timestamp::now());
    let daemon = Daemon {
        state: StateWatch::new(&folder),
        addresses: LiveAddresses::default(),
        folder,
        panic_switch: false,
        http: HttpTier::new(
            StateFile::open(&paths.state_dir, "rooms")?,
            &paths.state_dir,
        ),
        sharing: sharing::start(paths)?,
        exporter: Exporter::new(paths),
        mitigator: Mitigator::start(paths),
        samples: Samples::since(&pins, now),
        recent: Recent::from_ring(&pins, now),
        requests: Vec::new(),
        refusals: RefusalLog::open(options.refusal_log)?,
        recorder: Recorder::start(&paths.state_dir, options.keep_observations),
        fault: None,
        poll_at: Instant::now(),
    };
    let runtime = runtime()?;
    let outcome = runtime.block_on(daemon.serve(paths, lock, options.drain_apart));
    // A scrape that is being rendered would wait for this thread's answer.
    runtime.shutdown_background();
    outcome
}

struct Daemon {
    folder: StateDir,
    state: StateWatch,
    addresses: LiveAddresses,
    /// The panic switch, turned on by a command that may be unable to save it.
    panic_switch: bool,
    http: HttpTier,
    /// Why live entries are not being shared through the store.
    sharing: watch::Receiver<Option<String>>,
    exporter: Exporter,
    mitigator: Mitigator,
    samples: Samples,
    /// The HTTP tier's recent samples, for `top`.
    requests: Vec<SampledEvent>,
    recent: Recent,
    refusals: RefusalLog,
    recorder: Recorder,
    /// Why the state could not be followed.
    fault: Option<String>,
    /// When to read the state again.
    poll_at: Instant,
}

impl Daemon {
    async fn serve(mut self, paths: &Paths, lock: DaemonLock, drain_apart: bool) -> Result<()> {
        let mut stop = std::pin::pin!(stop_signal()?);
        let mut hangup = signal(SignalKind::hangup())?;
        self.http.sockets = Sockets::inherit(&paths.state_dir, drain_apart).await?;
        let mut calls = lock.listen()?;
        let (controller, mut started) =
            Controller::start(paths, StateFile::open(&paths.state_dir, "offenders.json")?);
        let mut is_ready = false;
        let [mut sampling, mut second] = [Samples::INTERVAL, Duration::from_secs(1)].map(interval);
        sampling.set_missed_tick_behavior(MissedTickBehavior::Delay);
        second.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                biased;
                () = &mut stop => break,
                outcome = &mut started, if !is_ready => {
                    outcome??;
                    is_ready = true;
                    notify(NotifyState::Ready);
                    tracing::info!("running");
                }
                _ = hangup.recv() => controller.reload(),
                () = self.http.lost() => {
                    tracing::error!("the HTTP process has ended; starting another, with fresh buckets");
                    self.poll_at = Instant::now() + RESTART_AFTER;
                }
                () = sleep_until(self.poll_at), if is_ready => drop(self.follow().await),
                Some(call) = calls.recv() => {
                    let reply = self.answer(&call.request, &controller).await;
                    match call.request {
                        Request::SaveObservations => self.recorder.save(|| call.reply(reply)),
                        _ => call.reply(reply),
                    }
                }
                _ = sampling.tick(), if self.state.has_interfaces() => {
                    self.sample_packets();
                    // On a starved CPU the next would be due already, and nothing else would run.
                    sampling.reset();
                }
                _ = second.tick() => {
                    self.sample_requests().await;
                    self.refusals.flush();
                    if let Ok(Some(Answer::Offences(offences))) = self.http.ask(Query::Offences).await {
                        controller.ban(offences);
                    }
                    self.http.save_rooms().await;
                }
            }
        }
        tracing::info!("stopping; the packet tier stays attached");
        notify(NotifyState::Stopping);
        self.save_observations().await;
        self.http.save_rooms().await;
        self.mitigator.stop().await;
        // A successor may start while this one drains.
        drop((controller, self.sharing, calls, lock));
        self.exporter.stop().await;
        if !drain_apart {
            self.http.drain().await;
            return Ok(());
        }
        drop(self.http);
        sleep(CLOSE_WITHIN).await;
        Ok(())
    }

    async fn answer(&mut self, request: &Request, controller: &Controller) -> Result<Value> {
        Ok(match request {
            Request::DryRun { policy } => {
                let policy = Policy::parse(policy, Path::new("the policy"))?;
                let _held = self.http.sockets.bind(&policy)?;
                self.exporter.bind(&policy)?;
                Value::Null
            }
            Request::Follow => {
                self.panic_switch = false;
                self.state.invalidate();
                json!(self.follow().await?)
            }
            Request::Observe => {
                self.panic_switch = true;
                json!(self.match_state().await?)
            }
            Request::Report => json!(Report {
                http: match self.http.ask(Query::Counters).await? {
                    Some(Answer::Counters(counters)) => Some(counters),
                    _ => None,
                },
                faults: self
                    .fault
                    .iter()
                    .cloned()
                    .chain(controller.faults())
                    .chain(self.sharing.borrow().clone())
                    .chain(self.mitigator.fault())
                    .collect(),
                auto: self.mitigator.report(),
            }),
            Request::Requests { after } => {
                self.sample_requests().await;
                json!(Vec::from_iter(
                    self.requests.iter().filter(|it| it.time > *after)
                ))
            }
            Request::History(address) => {
                self.sample_packets();
                self.sample_requests().await;
                json!(self.recent.history(*address, Timestamp::now()))
            }
            Request::SaveObservations => {
                self.sample_packets();
                self.sample_requests().await;
                Value::Null
            }
            Request::Room { name, command } => json!(self.http.control_room(name, *command).await?),
            Request::Explain(address) => self.ask_of_callers(Query::Explain(*address)).await?,
            Request::ExplainNamed(caller) => {
                self.ask_of_callers(Query::ExplainNamed(caller.clone()))
                    .await?
            }
            Request::Reset { caller, rule } => {
                let (caller, rule) = (caller.clone(), rule.clone());
                self.ask_of_callers(Query::Reset { caller, rule }).await?
            }
            Request::Usage { rule, after } => {
                let (rule, after) = (rule.clone(), after.clone());
                self.ask_of_callers(Query::Usage { rule, after }).await?
            }
        })
    }

    async fn ask_of_callers(&mut self, query: Query) -> Result<Value> {
        Ok(match self.http.ask(query).await? {
            Some(Answer::Explanation(rules)) => json!(rules),
            Some(Answer::Caller(state)) => json!(state),
            Some(Answer::Usage(rows)) => json!(rows),
            _ => Value::Null,
        })
    }

    async fn follow(&mut self) -> Result<()> {
        let read = self.state.refresh();
        let read = read.and(self.addresses.refresh(&self.folder, self.state.in_force()));
        self.poll_at = Instant::now() + lasts_for(&self.state, &self.addresses);
        let outcome = read.and(self.match_state().await);
        let fault = outcome.as_ref().err().map(|error| format!("{error:#}"));
        if let Some(new) = fault.as_ref().filter(|_| fault != self.fault) {
            tracing::error!("{new}");
        }
        self.fault = fault;
        outcome
    }

    async fn match_state(&mut self) -> Result<()> {
        let setting = self.state.in_force();
        // The metrics are to tell of a failure of the HTTP tier, so neither waits for the other.
        let exported = self.exporter.follow(setting.policy, &self.folder).await;
        let before = self.http.sockets.listening();
        self.http
            .follow(setting, &self.addresses, self.panic_switch, |id| {
                self.folder.applied(id)
            })
            .await?;
        for (section, address) in self.http.sockets.listening() {
            if !before.contains(&(section, address.clone())) {
                tracing::info!("[{section}] listens on {address}");
            }
        }
        exported
    }

    fn sample_packets(&mut self) {
        let samples = self.samples.take();
        for sample in &samples {
            let event = sample.clone().into();
            self.refusals.note(&event);
            self.recent.note(&event);
        }
        self.recorder.packets(samples, self.mitigator.is_flooded());
    }

    /// A failure here ends the process, which is reported as that.
    async fn sample_requests(&mut self) {
        let now = Timestamp::now();
        self.requests.retain(|it| it.is_recent(now));
        if let Ok(Some(Answer::Samples(samples))) = self.http.ask(Query::Samples).await {
            for event in samples.into_iter().map(SampledEvent::from) {
                self.refusals.note(&event);
                self.recent.note(&event);
                self.requests.push(event);
            }
        }
        if let Ok(Some(Answer::Arrivals(arrivals))) = self.http.ask(Query::Arrivals).await {
            self.recorder.requests(arrivals);
        }
    }

    /// A disk that hangs does not keep the daemon from stopping.
    async fn save_observations(&mut self) {
        self.sample_packets();
        self.sample_requests().await;
        let (waiting, saved) = tokio::sync::oneshot::channel::<()>();
        self.recorder.save(|| drop(waiting));
        let _ = tokio::time::timeout(Duration::from_secs(20), saved).await;
    }
}

fn notify(state: NotifyState<'_>) {
    if let Err(error) = sd_notify::notify(&[state]).context("cannot notify systemd") {
        tracing::warn!("{error:#}");
    }
}

/// How long until a trial ends, or an entry that the HTTP tier holds.
fn lasts_for(state: &State, addresses: &LiveAddresses) -> Duration {
    let setting = state.in_force();
    let entries = setting.live.iter().filter(|_| setting.serves_http);
    let entry = entries
        .filter_map(|it| it.expires)
        .chain(addresses.until)
        .min()
        .map(|end| {
            let left = end.duration_since(Timestamp::now()).try_into();
            EXPIRE_EVERY.max(left.unwrap_or_default())
        });
    let trial = state.trial.iter().map(|trial| trial.time_left());
    trial.chain(entry).fold(POLL_EVERY, Duration::min)
}
