//! The socket in the state folder, through which commands ask the daemon: one line of JSON each way.

use std::io::ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, NotFound, WouldBlock};
use std::io::{BufRead, BufReader, Write};
use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use jiff::Timestamp;
use limiter_analysis::detect::Attack;
use limiter_http::internal::RoomCommand;
use limiter_policy::Mode;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::hint::Hint;
use crate::http_tier::message::{Counters, TypedCaller};
use crate::paths::Paths;
use crate::state::StateDir;

/// The serialized names are fixed: during an upgrade a new command talks to an old daemon.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Request {
    /// Replies `null` if the daemon could serve the policy with this text.
    #[serde(rename = "rehearse")]
    DryRun { policy: String },
    /// The state folder has changed. Replies `null` once the daemon matches it.
    Follow,
    /// The panic switch, until the next `Follow`, whatever the state folder says. Replies `null`.
    Observe,
    /// Replies with a [`Report`].
    Report,
    /// Replies with a `SampledEvent` for each request that was sampled lately.
    Requests { after: Timestamp },
    /// Replies with where the address stands under each HTTP rule, or `null` if no HTTP is served.
    Explain(IpAddr),
    /// Replies with the `CallerState` of a customer's name or a key. Like the next two, it replies
    /// `null` if no HTTP is served.
    ExplainNamed(TypedCaller),
    /// Replies with the `CallerState` from before.
    Reset {
        caller: TypedCaller,
        rule: Option<String>,
    },
    /// Replies with a page of `CustomerUsage`, for the customers whose names sort `after` this.
    Usage { rule: Option<String>, after: String },
    /// Replies with the address's `History`.
    History(IpAddr),
    /// Replies `null` once all that has been observed is in the state folder.
    SaveObservations,
    /// Replies with a `RoomReport`.
    Room { name: String, command: RoomCommand },
}

impl Request {
    fn timeout(&self) -> Duration {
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
    pub auto: Option<AutoReport>,
}

/// What `[auto]` is doing.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AutoReport {
    pub mode: Mode,
    /// `None` until normal traffic has been seen.
    pub normal_packets_per_second: Option<u64>,
    /// How many there have been, which is also the ID of the latest.
    pub attacks: u64,
    /// The one under way, without its timeline.
    pub attack: Option<Attack>,
}

pub(crate) const SOCKET: &str = "control.sock";

pub(crate) fn version_mismatch() -> Hint {
    hint!("`limiter run` is a different version", "restart it")
}

/// Asks the daemon that runs on this state folder. `None` if none does.
pub fn ask<T: DeserializeOwned>(state_dir: &Path, request: &Request) -> Result<Option<T>> {
    let mut line = serde_json::to_string(request)? + "\n";
    let mut exchange = || {
        let mut socket = StateDir::new(state_dir).connect(SOCKET)?;
        socket.set_read_timeout(Some(request.timeout()))?;
        socket.write_all(line.as_bytes())?;
        line.clear();
        BufReader::new(socket).read_line(&mut line)
    };
    match exchange().map_err(|error| (error.kind(), error)) {
        // It is not running, or has exited meanwhile.
        Ok(0) | Err((NotFound | ConnectionRefused | ConnectionReset | BrokenPipe, _)) => {
            return Ok(None);
        }
        Err((WouldBlock, _)) => bail!(hint!("`limiter run` does not answer", "restart it")),
        Err((_, error)) => return Err(error).context("cannot reach `limiter run`"),
        Ok(_) => {}
    }
    let reply: Result<T, String> = serde_json::from_str(&line).map_err(|_| version_mismatch())?;
    reply.map(Some).map_err(|cause| anyhow!(cause))
}

/// Asks for something that only a running HTTP tier knows.
pub fn ask_http<T: DeserializeOwned>(paths: &Paths, request: &Request) -> Result<T> {
    match ask(&paths.state_dir, request)? {
        Some(Some(reply)) => Ok(reply),
        Some(None) => bail!(hint!(
            "this is for HTTP rules, and the policy in force has no [proxy] or [decide]",
            "a host that serves HTTP"
        )),
        None => bail!(hint!(
            "`limiter run` is not running, and it keeps the HTTP rules' counters",
            "start it"
        )),
    }
}
