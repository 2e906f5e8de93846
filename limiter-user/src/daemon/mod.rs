//! `limiter run`. Commands change the state folder and the kernel; the daemon follows the folder.

pub mod control;

use std::io::{self, IsTerminal};
use std::time::Duration;

use anyhow::Result;
use control::{Request, Seat};
use jiff::Timestamp;
use serde_json::Value;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep_until};

use crate::change::{Change, Options};
use crate::http_tier::HttpTier;
use crate::paths::Paths;
use crate::state::{Applied, Folder, State};

/// The state is read at least this often, in case a command died before it could call.
const LOOK_EVERY: Duration = Duration::from_secs(5);
/// Keeps an HTTP process that fails at once from being restarted in a tight loop.
const RESTART_AFTER: Duration = Duration::from_millis(200);

pub fn run(paths: &Paths) -> Result<()> {
    start_logging();
    let options = Options::default();
    let change = Change::begin(paths, &options)?;
    let seat = Seat::take(&paths.state_dir)?;
    change.apply(&Applied::from_file(&paths.config)?)?;
    let daemon = Daemon {
        folder: Folder::new(&paths.state_dir),
        http: HttpTier::default(),
        look_at: Instant::now(),
    };
    runtime()?.block_on(daemon.serve(seat))
}

struct Daemon {
    folder: Folder,
    http: HttpTier,
    /// When to read the state again.
    look_at: Instant,
}

impl Daemon {
    async fn serve(mut self, seat: Seat) -> Result<()> {
        let mut stop = std::pin::pin!(stop_signal()?);
        let mut calls = seat.listen()?;
        self.follow().await?;
        tracing::info!("running");
        loop {
            tokio::select! {
                biased;
                () = &mut stop => break,
                () = self.http.lost() => {
                    tracing::error!("the HTTP process has ended; starting another, with fresh buckets");
                    self.look_at = Instant::now() + RESTART_AFTER;
                }
                () = sleep_until(self.look_at) => if let Err(error) = self.follow().await {
                    tracing::error!("{error:#}");
                },
                Some(call) = calls.recv() => {
                    let reply = self.answer(&call.request).await;
                    call.reply(reply);
                }
            }
        }
        tracing::info!("stopping; the packet tier stays attached");
        // A successor may start while this one drains.
        drop((calls, seat));
        self.http.drain().await
    }

    async fn answer(&mut self, request: &Request) -> Result<Value> {
        Ok(match *request {
            Request::Follow => self.follow().await.map(|()| Value::Null)?,
            Request::Http(question) => serde_json::to_value(self.http.ask(question).await?)?,
        })
    }

    async fn follow(&mut self) -> Result<()> {
        self.look_at = Instant::now() + LOOK_EVERY;
        let state = self.folder.read()?;
        self.look_at = Instant::now() + lasts_for(&state);
        let before = self.http.listening();
        self.http
            .follow(state.in_force(), |id| self.folder.applied(id))
            .await?;
        for (section, address) in self.http.listening() {
            if !before.contains(&(section, address)) {
                tracing::info!("[{section}] listens on {address}");
            }
        }
        Ok(())
    }
}

/// How long until a trial ends or an entry expires.
fn lasts_for(state: &State) -> Duration {
    let entries = state
        .in_force()
        .live
        .iter()
        .filter_map(|entry| entry.expires);
    let entries = entries.map(|at| {
        at.duration_since(Timestamp::now())
            .try_into()
            .unwrap_or_default()
    });
    let trial = state.trial.iter().map(|trial| trial.time_left());
    entries.chain(trial).fold(LOOK_EVERY, Duration::min)
}

pub fn start_logging() {
    let logs = tracing_subscriber::fmt()
        .with_writer(io::stderr)
        .with_target(false);
    // The journal stamps each line itself.
    match io::stderr().is_terminal() {
        true => logs.init(),
        false => logs.without_time().init(),
    }
}

pub fn runtime() -> io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
}

/// Listens for SIGTERM and SIGINT from now on.
pub fn stop_signal() -> io::Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) = (
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
    );
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}
