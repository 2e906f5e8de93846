//! The pipeline, run on logged requests at their recorded times.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::SystemTime;

use ipnet::IpNet;
use jiff::Timestamp;
use limiter_policy::{AddressSet, Lists, Policy};

use crate::{
    Ban, BanRules, Clock, Decision, Deployment, Engine, LastBan, MAX_BANS, Moment, Pipeline,
    RequestView, TableError,
};

/// Enforces every rule, even one that only observes, and bans at once whom the daemon would ban.
/// It uses no store, waiting room or shedder.
pub struct Replayer {
    pipeline: Pipeline,
    ban_rules: BanRules,
    last_bans: HashMap<IpNet, LastBan>,
    /// When each ban in force ends, in nanoseconds since 1970.
    ends: BinaryHeap<Reverse<(u64, IpNet)>>,
}

impl Replayer {
    pub fn new(policy: &Policy, lists: &Lists) -> Result<Self, TableError> {
        let policy = &policy.enforced();
        let (clock, _) = Clock::manual(SystemTime::UNIX_EPOCH);
        let engine = Engine::default().reloaded(policy, lists, &clock)?;
        Ok(Self {
            pipeline: Pipeline::in_memory(engine, clock),
            ban_rules: BanRules::new(policy, lists),
            last_bans: HashMap::new(),
            ends: BinaryHeap::new(),
        })
    }

    pub fn engine(&self) -> &Engine {
        self.pipeline.engine()
    }

    /// Decides on a request, shows the decision to `look`, and settles with the response's
    /// `status`. Also gives the ban that the request earned, if any.
    #[inline]
    pub fn decide<T>(
        &mut self,
        request: &impl RequestView,
        status: u16,
        now: Moment,
        look: impl FnOnce(&Decision) -> T,
    ) -> (T, Option<Ban>) {
        while let Some(&Reverse((end, prefix))) = self.ends.peek()
            && end <= now.utc_nanos
        {
            self.ends.pop();
            Arc::make_mut(&mut self.pipeline.engine).edit_bans(|bans| bans.remove(prefix));
        }
        self.pipeline.shared.clock.set(now);
        let (seen, is_refused) = {
            let run = pin!(self.pipeline.run(request, Deployment::Replay));
            let Poll::Ready(mut permit) = run.poll(&mut Context::from_waker(Waker::noop())) else {
                unreachable!("a replay has no store to wait for, and does not queue")
            };
            let seen = look(&permit.decision);
            permit.settle_status(status);
            (seen, permit.decision.refusing().is_some())
        };
        (seen, is_refused.then(|| self.escalate(now)).flatten())
    }

    fn escalate(&mut self, now: Moment) -> Option<Ban> {
        let offence = self.pipeline.shared.offences.take().pop();
        let offence = offence.filter(|_| self.ends.len() < MAX_BANS)?;
        let now = Timestamp::from_nanosecond(now.utc_nanos.into()).ok()?;
        let last = |prefix| self.last_bans.get(&prefix).copied();
        let (prefix, next, _) =
            (self.ban_rules).ban(&offence, &AddressSet::default(), last, now)?;
        let ban = Ban {
            prefix,
            rule: offence.rule,
            until_utc_nanos: next.ends.as_nanosecond().try_into().ok()?,
        };
        self.last_bans.insert(prefix, next);
        self.ends.push(Reverse((ban.until_utc_nanos, prefix)));
        let engine = Arc::make_mut(&mut self.pipeline.engine);
        engine.forget_refusals(offence.address);
        engine.edit_bans(|bans| bans.insert(ban.clone()));
        Some(ban)
    }
}
