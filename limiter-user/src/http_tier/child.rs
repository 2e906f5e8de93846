//! The HTTP process: it serves, and follows the commands that arrive on its standard input.

use std::num::NonZeroUsize;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use limiter_http::internal::{Overrides, Sample};
use limiter_http::{Clock, Limiter, Rule};
use limiter_policy::{Lists, Mode, Policy};
use limiter_proxy::Server;
use rustix::net::Shutdown;
use tokio::signal::unix::{SignalKind, signal};

use super::callers::{Inspector, mode};
use super::customers::Customers;
use super::handover;
use super::message::{Answer, Command, Counters, Live, Query, RuleCounters};
use super::usage::UsageSaver;
use crate::observations::arrivals::Arrivals;
use crate::process::{Channel, drop_privileges, runtime, start_logging, stop_signal};

/// A customer's name is cut to this many characters in a sample.
const MAX_SAMPLED_NAME: usize = 200;

pub fn run() -> Result<()> {
    let threads = std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN);
    drop_privileges()?;
    start_logging();
    runtime()?.block_on(async {
        let mut channel = Channel::to_parent()?;
        // A terminal and systemd signal both processes. A hangup is the daemon's to act on.
        let _hangup = signal(SignalKind::hangup())?;
        let stop = stop_signal()?;
        let limiter = Limiter::new(&Policy::default(), &Lists::default(), Clock::system())?;
        let arrivals = Arc::<Arrivals>::default();
        limiter.observe(arrivals.clone());
        let mut tier = Tier {
            arrivals,
            customers: Customers::default(),
            held: Vec::new(),
            usage_files: None,
            usage_saver: None,
            server: Server::start(limiter.clone(), threads)?,
            limiter,
        };
        let outcome = tokio::select! {
            outcome = tier.serve(&mut channel) => outcome,
            () = stop => Ok(()),
        };
        let hand_over = async {
            if let Some(saver) = tier.usage_saver {
                saver.finish().await;
            }
            // If the daemon is staying, this has it start a successor at once.
            let _ = rustix::net::shutdown(&channel.0, Shutdown::Both);
            handover::offer(tier.held).await;
        };
        tokio::join!(tier.server.drain(), hand_over);
        outcome
    })
}

struct Tier {
    limiter: Limiter,
    arrivals: Arc<Arrivals>,
    server: Server,
    customers: Customers,
    /// For the next daemon.
    held: Vec<OwnedFd>,
    /// Until the first policy is loaded.
    usage_files: Option<[OwnedFd; 2]>,
    usage_saver: Option<UsageSaver>,
}

impl Tier {
    async fn serve(&mut self, channel: &mut Channel) -> Result<()> {
        while let Some((command, sockets)) = channel.receive(u32::MAX).await? {
            let answer = self.execute(command, sockets).await;
            let answer = answer.unwrap_or_else(|error| Answer::Failed(format!("{error:#}")));
            channel.send(&answer, &[]).await?;
        }
        Ok(())
    }

    async fn execute(&mut self, command: Command, sockets: Vec<OwnedFd>) -> Result<Answer> {
        Ok(match command {
            Command::Load {
                policy,
                lists,
                live,
                rooms,
            } => {
                let policy = Policy::parse(&policy, Path::new("the policy"))?;
                let lists = Lists::from_bytes(&lists)?;
                self.limiter.reload(&policy, &lists)?;
                let customers = Customers::new(&self.limiter.engine(), &lists);
                customers.warn_of_renames(&self.customers);
                self.customers = customers;
                if let Err(error) = self.limiter.restore_rooms(&rooms) {
                    tracing::error!("the rooms start empty, since {error}");
                }
                if let Some(files) = self.usage_files.take() {
                    self.usage_saver = Some(UsageSaver::start(&self.limiter, files)?);
                }
                self.set_live(live);
                self.server.serve(&policy, &lists, sockets)?;
                Answer::Done
            }
            Command::HoldSockets => {
                self.held = sockets;
                Answer::Done
            }
            Command::KeepUsage => {
                self.usage_files = sockets.try_into().ok();
                Answer::Done
            }
            Command::SetLive(live) => {
                self.set_live(live);
                Answer::Done
            }
            Command::Ask(Query::Arrivals) => Answer::Arrivals(self.arrivals.take()),
            Command::Ask(Query::Counters) => Answer::Counters(self.counters().await),
            Command::Ask(Query::Samples) => Answer::Samples(self.samples()),
            Command::Ask(Query::Offences) => Answer::Offences(self.limiter.take_offences()),
            Command::Ask(Query::Explain(address)) => {
                Answer::Explanation(self.callers().explain_address(address).await)
            }
            Command::Ask(Query::ExplainNamed(caller)) => {
                Answer::Caller(self.callers().explain(&caller).await?)
            }
            Command::Ask(Query::Reset { caller, rule }) => {
                Answer::Caller(self.callers().reset(&caller, rule.as_deref()).await?)
            }
            Command::Ask(Query::Usage { rule, after }) => {
                Answer::Usage(self.callers().usage(rule.as_deref(), &after).await?)
            }
            Command::Room(name, command) => {
                Answer::Room(self.limiter.control_room(&name, command).await?)
            }
            Command::SaveRooms => Answer::SavedRooms(self.limiter.save_rooms()),
        })
    }

    fn set_live(&self, live: Live) {
        self.limiter.set_overrides(Overrides {
            allow: live.allow,
            deny: live.deny,
            bans: live.bans.into_iter().collect(),
            mode: live.observe.then_some(Mode::Observe),
        });
    }

    async fn counters(&self) -> Counters {
        let (engine, now) = (self.limiter.engine(), self.limiter.clock().now());
        let of = |rule: &Rule| RuleCounters {
            name: rule.spec().name.clone(),
            mode: mode(&engine, rule),
            counts: rule.counts(),
            callers: rule.spec().room_for_callers(),
            table: rule.counters().pressure(now),
        };
        Counters {
            rules: engine.rules().iter().map(of).collect(),
            listed: engine.listed(),
            server: self.server.counts(),
            faults: self.server.faults(),
            gates: self.limiter.admission_report().await,
        }
    }

    fn samples(&self) -> Vec<(Sample, Option<String>)> {
        let named = |sample: Sample| {
            let name = sample.customer.and_then(|it| self.customers.name(it));
            (
                sample,
                name.map(|it| it.chars().take(MAX_SAMPLED_NAME).collect()),
            )
        };
        self.limiter.take_samples().into_iter().map(named).collect()
    }

    fn callers(&self) -> Inspector<'_> {
        Inspector {
            pipeline: self.limiter.owned_pipeline(),
            customers: &self.customers,
            now: self.limiter.clock().now(),
        }
    }
}
