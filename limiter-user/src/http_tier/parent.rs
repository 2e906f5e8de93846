//! Starts the HTTP process, and keeps it in step with what is in force.

use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use limiter_http::internal::{RoomCommand, RoomReport};
use limiter_policy::text::quoted;
use rustix::net::{Shutdown, shutdown};
use tokio::task::JoinSet;
use tokio::time::error::Elapsed;
use tokio::time::timeout;

use super::message::{Answer, Command, Live, Query};
use super::sockets::{Bound, Sockets};
use super::usage;
use crate::process::Process;
use crate::state::{Applied, Ban, Entry, LiveAddresses, PolicyId, Setting, StateFile};

/// Long enough to load the largest lists on a busy machine.
const TIMEOUT: Duration = Duration::from_secs(60);
const MAX_ANSWER_BYTES: u32 = 16 << 20;

/// There is a process only while the policy has `[proxy]` or `[decide]`.
#[derive(Default)]
pub struct HttpTier {
    pub sockets: Sockets,
    process: Option<Process>,
    /// Waits for earlier processes, which may still be finishing their requests.
    draining: JoinSet<()>,
    /// What the process was last given.
    holds: Option<(PolicyId, Live)>,
    /// The waiting rooms as they were a second ago at most, for the next process.
    rooms: StateFile,
    state_dir: PathBuf,
}

impl HttpTier {
    pub fn new(rooms: StateFile, state_dir: &Path) -> Self {
        Self {
            rooms,
            state_dir: state_dir.to_owned(),
            ..Self::default()
        }
    }

    /// Makes the tier match `setting`, whose policy `load` reads if the tier does not hold it yet.
    /// After a failure the tier goes on as it was.
    pub async fn follow(
        &mut self,
        setting: &Setting,
        addresses: &LiveAddresses,
        observes_anyway: bool,
        load: impl FnOnce(PolicyId) -> Result<Applied>,
    ) -> Result<()> {
        let mut live = Live::of(setting, addresses);
        live.observe |= observes_anyway;
        let Some(id) = setting.policy else {
            self.close().await;
            return Ok(());
        };
        match &self.holds {
            Some((held, last)) if *held == id => {
                if *last != live && self.process.is_some() {
                    self.command(&Command::SetLive(live.clone()), &[]).await?;
                }
            }
            _ => self.load(load(id)?, live.clone()).await?,
        }
        self.holds = Some((id, live));
        // A new room's secret is saved before anything rests on it.
        self.save_rooms().await;
        Ok(())
    }

    async fn load(&mut self, applied: Applied, live: Live) -> Result<()> {
        let sockets = self.sockets.bind(&applied.policy)?;
        if sockets.is_empty() {
            self.close().await;
        } else {
            let mut rooms = Vec::new();
            if self.process.is_none() || self.holds.is_none() {
                rooms = self.rooms.content().to_vec();
            }
            if self.process.is_none() {
                self.process =
                    Some(Process::start("serve-http").context("cannot start the HTTP process")?);
                match usage::open(&self.state_dir) {
                    Ok([a, b]) => {
                        _ = self
                            .command(&Command::KeepUsage, &[a.as_fd(), b.as_fd()])
                            .await?
                    }
                    Err(error) => {
                        tracing::error!("HTTP usage will not outlast a restart: {error:#}")
                    }
                }
            }
            let command = Command::Load {
                lists: applied.lists.to_bytes(),
                policy: applied.text,
                live,
                rooms,
            };
            let fds: Vec<_> = sockets.iter().map(AsFd::as_fd).collect();
            self.command(&command, &fds).await?;
            self.hold(&sockets).await?;
        }
        (self.sockets.bound, self.sockets.inherited) = (sockets, Vec::new());
        Ok(())
    }

    /// Has the process, if there is one, hold `sockets` for the next daemon.
    async fn hold(&mut self, sockets: &[Bound]) -> Result<()> {
        if self.process.is_some() {
            let held = self.sockets.to_hold(sockets)?;
            let fds = Vec::from_iter(held.iter().map(AsFd::as_fd));
            self.command(&Command::HoldSockets, &fds).await?;
        }
        Ok(())
    }

    /// Closes the sockets and the process's channel, so that it drains and ends.
    async fn close(&mut self) {
        // If it does not answer, it is killed.
        let _ = self.hold(&[]).await;
        self.release();
        (self.sockets.bound, self.sockets.inherited) = Default::default();
    }

    /// `None` if there is no HTTP process.
    pub async fn ask(&mut self, query: Query) -> Result<Option<Answer>> {
        match self.process {
            Some(_) => self.command(&Command::Ask(query), &[]).await.map(Some),
            None => Ok(None),
        }
    }

    pub async fn control_room(&mut self, name: &str, command: RoomCommand) -> Result<RoomReport> {
        let answer = self
            .command(&Command::Room(name.to_owned(), command), &[])
            .await;
        let Answer::Room(room) =
            answer.with_context(|| format!("cannot control the room {}", quoted(name)))?
        else {
            bail!("the HTTP process gave an unexpected answer");
        };
        self.save_rooms().await;
        Ok(room)
    }

    /// A process that does not answer is reported as lost.
    pub async fn save_rooms(&mut self) {
        if self.holds.is_some()
            && let Ok(Answer::SavedRooms(rooms)) = self.command(&Command::SaveRooms, &[]).await
            && let Err(error) = self.rooms.save(rooms)
        {
            tracing::error!("{error:#}");
        }
    }

    /// Must be awaited to its end, or answers fall out of step with commands.
    async fn command(&mut self, command: &Command, fds: &[BorrowedFd<'_>]) -> Result<Answer> {
        let process = self
            .process
            .as_mut()
            .context("the HTTP process is not running")?;
        let exchange = async {
            process.channel.send(command, fds).await?;
            process
                .channel
                .receive(MAX_ANSWER_BYTES)
                .await?
                .context("it has ended")
        };
        match timeout(TIMEOUT, exchange)
            .await
            .unwrap_or_else(|late| Err(late.into()))
        {
            Ok((Answer::Failed(cause), _)) => bail!("{cause}"),
            Ok((answer, _)) => Ok(answer),
            Err(error) => {
                // `lost` then reports it. It may have ended already. One that has closed its
                // channel had a signal of its own, and is draining.
                let _ = shutdown(&process.channel.0, Shutdown::Both);
                if error.is::<Elapsed>() {
                    let _ = process.child.start_kill();
                }
                Err(error.context("the HTTP process did not answer"))
            }
        }
    }

    /// Waits until the process has gone, after which [`HttpTier::follow`] starts another. It is
    /// safe to cancel.
    pub async fn lost(&mut self) {
        let Some(process) = &self.process else {
            return std::future::pending().await;
        };
        // It only ever speaks when it is asked, so anything to read means the end.
        let socket = &process.channel.0;
        while socket.readable().await.is_ok()
            && socket
                .try_read(&mut [0])
                .is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock)
        {}
        self.release();
    }

    /// Closes the process's channel, so that it drains and ends.
    fn release(&mut self) {
        self.holds = None;
        while self.draining.try_join_next().is_some() {}
        if let Some(Process { mut child, .. }) = self.process.take() {
            self.draining.spawn(async move { drop(child.wait().await) });
        }
    }

    /// Stops accepting, and waits for the requests in flight.
    pub async fn drain(mut self) {
        self.release();
        drop(self.sockets);
        self.draining.join_all().await;
    }
}

impl Live {
    fn of(setting: &Setting, addresses: &LiveAddresses) -> Self {
        let [allow, deny] = addresses.allowed_and_denied();
        let ban = |(entry, ban): (&Entry, &Ban)| {
            Some(limiter_http::internal::Ban {
                prefix: entry.prefix,
                rule: ban.rule.clone(),
                until_utc_nanos: entry.expires?.as_nanosecond().try_into().ok()?,
            })
        };
        Self {
            allow,
            deny,
            bans: setting.bans().filter_map(ban).collect(),
            observe: setting.observe,
        }
    }
}
