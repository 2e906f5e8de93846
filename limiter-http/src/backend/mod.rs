//! Where the rules' counters are kept: in memory, or in Redis.

pub(crate) mod memory;
#[cfg(feature = "redis")]
mod redis;

use std::pin::Pin;
use std::sync::Arc;

use limiter_policy::{Lists, Policy};
use serde::{Deserialize, Serialize};

use crate::store::Store;
use crate::{Claim, Clock, Engine, LoadError, Moment, Rule};

pub(crate) trait Backend: Send + Sync {
    /// Gives each claim its reading and verdict. The enforced claims are all charged, or none is.
    /// The observed ones are charged only if every claim fits, so that they count what they would
    /// if they were enforced.
    fn charge<'b: 'c, 'c>(
        &'b self,
        claims: &'c mut Vec<Claim>,
    ) -> Reply<'c, Result<Receipt<'b>, Unavailable>>;

    /// Marks the claims that are certain to be refused. It charges nothing and never waits.
    fn peek(&self, claims: &mut Vec<Claim>) -> Receipt<'_>;

    /// Gives each claim its reading and verdict, and charges none. After a failure, they are those of
    /// this host's own counters.
    fn read<'c>(&'c self, claims: &'c mut Vec<Claim>) -> Reply<'c, Result<(), Unavailable>>;

    /// Gives back what the claim was charged, if anything.
    fn refund(&self, claim: &mut Claim, receipt: &Receipt);

    /// Corrects what the claim was charged, by an amount that may put its caller in debt. It never
    /// waits.
    fn adjust(&self, claim: &Claim, by: i64, charged: ChargeTime);

    /// Forgets what each claim's caller has used of its rule.
    fn reset<'c>(&'c self, claims: &'c [Claim]) -> Reply<'c, Result<(), Unavailable>>;

    fn store(&self) -> Option<&Store> {
        None
    }

    /// Waits for the adjustments so far.
    fn flush(&self) -> Reply<'_, ()> {
        Reply::Ready(())
    }

    fn store_report(&self) -> Option<StoreReport> {
        None
    }

    #[cfg(feature = "redis")]
    fn redis(&self) -> Option<&redis::Redis> {
        None
    }
}

/// The store did not answer in time, or failed.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("see `limiter status` for the cause")]
pub struct Unavailable;

/// A backend's result. One that is ready at once needs no allocation.
pub(crate) enum Reply<'a, T> {
    Ready(T),
    Pending(Pin<Box<dyn Future<Output = T> + Send + 'a>>),
}

impl<T> Reply<'_, T> {
    #[inline]
    pub async fn get(self) -> T {
        match self {
            Self::Ready(value) => value,
            Self::Pending(future) => future.await,
        }
    }
}

/// When and where a request's claims were charged.
#[derive(Clone, Copy)]
pub(crate) struct Receipt<'b> {
    pub at: Moment,
    /// The limits that applied: the policy's, or this host's share of them.
    pub rules: &'b [Rule],
    place: Place,
}

/// Who has counted a charge.
#[derive(Clone, Copy)]
enum Place {
    /// This host, which has no store or found it unavailable.
    Local,
    /// The store, at this time of its own, in microseconds.
    Store(u64),
}

/// What an adjustment needs of a [`Receipt`], which it may outlive.
#[derive(Clone, Copy)]
pub(crate) struct ChargeTime {
    at: Moment,
    place: Place,
}

impl<'b> Receipt<'b> {
    pub fn time(&self) -> ChargeTime {
        ChargeTime {
            at: self.at,
            place: self.place,
        }
    }

    #[inline]
    pub fn local(rules: &'b [Rule], at: Moment) -> Self {
        Self {
            at,
            rules,
            place: Place::Local,
        }
    }
}

/// The store's health, as this host sees it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoreReport {
    /// Why it is unavailable, if it is.
    pub fault: Option<String>,
    /// Decisions that the store made.
    pub decided: u64,
    /// Refusals that were cached, and needed no call.
    pub remembered: u64,
    /// Decisions that were left to `on_failure`.
    pub failed: u64,
}

/// The backend that `policy` asks for. It takes over the connection of the `last` one if it can.
pub(crate) fn open(
    policy: &Policy,
    lists: &Lists,
    engine: &Engine,
    clock: &Clock,
    last: Option<&dyn Backend>,
) -> Result<Arc<dyn Backend>, LoadError> {
    let memory = memory::Memory::new(engine.rules.clone(), clock);
    Ok(match &policy.store {
        None => Arc::new(memory),
        #[cfg(not(feature = "redis"))]
        Some(_) => return Err(LoadError::NoRedis),
        #[cfg(feature = "redis")]
        Some(spec) => {
            let last = last.and_then(Backend::redis);
            Arc::new(redis::Redis::new(spec, lists, memory, last)?)
        }
    })
}
