//! The socket in the state folder, through which commands ask the daemon: one line of JSON each way.

use std::fs::{self, File, Permissions, TryLockError};
use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use jiff::Timestamp;
use limiter_http::Steer;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt};
use tokio::net::UnixListener;
use tokio::sync::{mpsc, oneshot};

use super::RESTART_AFTER;
use crate::http_tier::message::Counters;
use crate::state::{Folder, PRIVATE};

const SOCKET: &str = "control.sock";
const LOCK: &str = "daemon.lock";

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Request {
    /// Replies `null` if the daemon could serve the policy with this text.
    Rehearse { policy: String },
    /// The state folder has changed. Replies `null` once the daemon matches it.
    Follow,
    /// The panic switch, until the next `Follow`, whatever the state folder says. Replies `null`.
    Observe,
    /// Replies with a [`Report`].
    Report,
    /// Replies with a `Sighting` for each request that was sampled lately.
    Requests { after: Timestamp },
    /// Replies with where the address stands under each HTTP rule, or `null` if no HTTP is served.
    Explain(IpAddr),
    /// Replies `null` once all that has been observed is in the state folder.
    SaveObservations,
    /// Replies with a `RoomReport`.
    Steer { name: String, steer: Steer },
}

impl Request {
    fn patience(&self) -> Duration {
        match self {
            // The largest lists, on a busy machine.
            Self::Follow => Duration::from_secs(90),
            _ => Duration::from_secs(20),
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Report {
    pub http: Option<Counters>,
    /// A sentence for each thing that the daemon should be doing and cannot.
    pub faults: Vec<String>,
}

/// A request, and where its reply goes.
pub struct Call {
    pub request: Request,
    reply: oneshot::Sender<Result<Value, String>>,
}

impl Call {
    pub fn reply(self, reply: Result<Value>) {
        // The command may have been interrupted.
        let _ = self.reply.send(reply.map_err(|error| format!("{error:#}")));
    }
}

/// A socket's path holds only 107 bytes, so it is named through its open folder.
fn socket_in(folder: &File) -> PathBuf {
    format!("/proc/self/fd/{}/{SOCKET}", folder.as_raw_fd()).into()
}

/// Asks the daemon that runs on this state folder. `None` if none does.
pub fn ask<T: DeserializeOwned>(state_dir: &Path, request: &Request) -> Result<Option<T>> {
    let connected =
        File::open(state_dir).and_then(|folder| UnixStream::connect(socket_in(&folder)));
    let mut socket = match connected {
        Err(error)
            if matches!(
                error.kind(),
                ErrorKind::NotFound | ErrorKind::ConnectionRefused
            ) =>
        {
            return Ok(None);
        }
        connected => connected.context("cannot reach `limiter run`")?,
    };
    socket.set_read_timeout(Some(request.patience()))?;
    let mut line = serde_json::to_string(request)? + "\n";
    let exchanged = socket.write_all(line.as_bytes()).and_then(|()| {
        line.clear();
        BufReader::new(socket).read_line(&mut line)
    });
    match exchanged {
        // It ended meanwhile.
        Ok(0) => return Ok(None),
        Err(error)
            if matches!(
                error.kind(),
                ErrorKind::ConnectionReset | ErrorKind::BrokenPipe
            ) =>
        {
            return Ok(None);
        }
        exchanged => exchanged.context("`limiter run` does not answer, and may need a restart")?,
    };
    let reply: Result<T, String> = serde_json::from_str(&line)
        .context("`limiter run` is of another version\n  try: restart it")?;
    reply.map(Some).map_err(|cause| anyhow!(cause))
}

/// The right to be this state folder's daemon.
pub struct Seat {
    folder: File,
    _lock: File,
}

impl Seat {
    pub fn take(state_dir: &Path) -> Result<Self> {
        let mut options = File::options();
        let lock = options
            .append(true)
            .create(true)
            .mode(PRIVATE)
            .open(state_dir.join(LOCK))
            .map_err(|error| Folder::new(state_dir).unusable(error))?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => bail!(
                "`limiter run` is running already on {}\n  try: limiter apply, which it follows",
                state_dir.display()
            ),
            locked => locked?,
        }
        Ok(Self {
            folder: File::open(state_dir)?,
            _lock: lock,
        })
    }

    /// Takes calls until the receiver is dropped.
    pub fn listen(&self) -> Result<mpsc::Receiver<Call>> {
        let path = socket_in(&self.folder);
        // The last daemon's, if there was one.
        let _ = fs::remove_file(&path);
        let listener = UnixListener::bind(&path).context("cannot make the control socket")?;
        fs::set_permissions(&path, Permissions::from_mode(PRIVATE))?;
        let (calls, receiver) = mpsc::channel(16);
        tokio::spawn(async move {
            loop {
                tokio::select! {
                    () = calls.closed() => break,
                    accepted = listener.accept() => match accepted {
                        Ok((socket, _)) => drop(tokio::spawn(converse(socket, calls.clone()))),
                        // A shortage of descriptors or memory passes.
                        Err(_) => tokio::time::sleep(RESTART_AFTER).await,
                    },
                }
            }
        });
        Ok(receiver)
    }
}

async fn converse(mut socket: tokio::net::UnixStream, calls: mpsc::Sender<Call>) -> Result<()> {
    let caller = socket.peer_cred()?.uid();
    ensure!(caller == 0 || caller == rustix::process::geteuid().as_raw());
    let mut line = String::new();
    tokio::io::BufReader::new(&mut socket)
        .read_line(&mut line)
        .await?;
    let reply = match serde_json::from_str(&line) {
        Ok(request) => {
            let (reply, replied) = oneshot::channel();
            calls.send(Call { request, reply }).await?;
            replied.await?
        }
        Err(_) => Err("`limiter run` is of another version\n  try: restart it".to_owned()),
    };
    Ok(socket
        .write_all((serde_json::to_string(&reply)? + "\n").as_bytes())
        .await?)
}
