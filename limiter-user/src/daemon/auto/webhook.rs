//! Posts alerts. Each is sent by an unprivileged process of its own, which a thread waits for.

use std::io::{self, Write};
use std::process::Stdio;
use std::sync::Arc;
use std::sync::mpsc::{self, SyncSender};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use limiter_analysis::detect::Attack;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use ureq::tls::{Certificate, RootCerts, TlsConfig};

use crate::process::{self, drop_privileges};
use crate::state::StateDir;

/// Alerts that may wait for a slow receiver.
const BACKLOG: usize = 32;
const TIMEOUT: Duration = Duration::from_secs(10);
/// A flood may fill the link, so the attempts are spread over minutes.
const RETRY_AFTER_SECONDS: [u64; 4] = [1, 5, 20, 60];
/// Discord refuses a longer message.
const MAX_CHARS: usize = 2000;

/// The child's standard input. The URL is a secret, so it is never an argument or in the log.
#[derive(Serialize, Deserialize)]
struct Post {
    url: String,
    body: Value,
}

/// The child's standard output: why the post failed, if it did.
type Outcome = Result<(), Failure>;

#[derive(Serialize, Deserialize)]
struct Failure {
    cause: String,
    is_final: bool,
}

pub struct Webhook(SyncSender<Value>);

impl Webhook {
    pub fn start(folder: StateDir) -> Self {
        let (alerts, queue) = mpsc::sync_channel(BACKLOG);
        thread::spawn(move || {
            for body in queue {
                match url_in_force(&folder) {
                    Ok(Some(url)) => deliver(&Post { url, body }),
                    Ok(None) => {}
                    Err(error) => tracing::error!("cannot look up the webhook: {error:#}"),
                }
            }
        });
        Self(alerts)
    }

    /// Returns at once. Alerts arrive in order, if the policy has a webhook.
    pub fn post(&self, event: &str, text: &str, attack: &Attack) {
        if self.0.try_send(body(event, text, attack)).is_err() {
            tracing::error!("an alert is dropped, since {BACKLOG} are waiting for the webhook");
        }
    }
}

fn url_in_force(folder: &StateDir) -> Result<Option<String>> {
    let Some(id) = folder.read_recent()?.in_force().policy else {
        return Ok(None);
    };
    let url = match &folder.policy(id)?.1.auto {
        // The file is saved with the lists, which may be large.
        Some(auto) if auto.webhook_file.is_some() => folder.applied(id)?.lists.webhook(auto),
        auto => auto.as_ref().and_then(|it| it.webhook.clone()),
    };
    Ok(url.map(Into::into))
}

/// Slack shows `text` and Discord shows `content`. Both ignore the other fields.
fn body(event: &str, text: &str, attack: &Attack) -> Value {
    let host = rustix::system::uname();
    let host = host.nodename().to_string_lossy();
    let text = format!("limiter on {host}: {text}");
    json!({
        "text": text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;"),
        "content": String::from_iter(text.chars().take(MAX_CHARS)),
        "allowed_mentions": { "parse": [] },
        "event": event,
        "host": host,
        "attack": attack,
    })
}

fn deliver(post: &Post) {
    let mut pauses = RETRY_AFTER_SECONDS.into_iter();
    loop {
        let outcome = ask_child(post).unwrap_or_else(|error| {
            Err(Failure {
                cause: format!("{error:#}"),
                is_final: false,
            })
        });
        let Err(Failure { cause, is_final }) = outcome else {
            return;
        };
        let cause = limiter_policy::text::printable(&cause);
        let Some(seconds) = pauses.next().filter(|_| !is_final) else {
            return tracing::error!("the webhook did not take an alert: {cause}");
        };
        tracing::warn!("the webhook did not take an alert: {cause}; trying again in {seconds}s");
        thread::sleep(Duration::from_secs(seconds));
    }
}

fn ask_child(post: &Post) -> Result<Outcome> {
    let mut command = process::own_command("post-webhook");
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    let input = child.stdin.take().context("the process has no input");
    let sent = input.and_then(|mut it| Ok(it.write_all(&serde_json::to_vec(post)?)?));
    let output = child.wait_with_output()?;
    ensure!(
        output.status.success(),
        "its process ended with {}",
        output.status
    );
    sent?;
    Ok(serde_json::from_slice(&output.stdout)?)
}

/// The process that makes one attempt.
pub fn run_child() -> Result<()> {
    drop_privileges()?;
    let post: Post = serde_json::from_reader(io::stdin().lock())?;
    let outcome: Outcome = send(&post).map_err(|error| Failure {
        is_final: matches!(error, ureq::Error::StatusCode(status @ ..500) if status != 408 && status != 429),
        cause: error.to_string().replace(&post.url, "its URL"),
    });
    Ok(serde_json::to_writer(io::stdout(), &outcome)?)
}

fn send(post: &Post) -> Result<(), ureq::Error> {
    let roots = rustls_native_certs::load_native_certs().certs;
    let roots = roots.iter().map(|it| Certificate::from_der(it).to_owned());
    let tls = TlsConfig::builder()
        .unversioned_rustls_crypto_provider(Arc::new(limiter_policy::crypto_provider()))
        .root_certs(RootCerts::from(roots));
    let config = ureq::Agent::config_builder()
        .tls_config(tls.build())
        .timeout_global(Some(TIMEOUT))
        .user_agent(concat!("limiter/", env!("CARGO_PKG_VERSION")))
        // Following one would turn the POST into a GET, and lose the alert.
        .max_redirects(0);
    let request = config.build().new_agent().post(&post.url);
    let request = request.content_type("application/json");
    match request.send(post.body.to_string())?.status() {
        status if status.is_success() => Ok(()),
        status => Err(ureq::Error::StatusCode(status.as_u16())),
    }
}
