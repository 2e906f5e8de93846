//! A live limiter: an engine that can be replaced while it runs, and its clock.

use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock};

use arc_swap::ArcSwap;
use limiter_policy::{ListError, Lists, Policy, PolicyError};

use crate::escalation::Docket;
use crate::gates::Gates;
use crate::sample::Sampler;
use crate::{Clock, Engine, Observer, Overrides, Sample, TableError, locked};

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error(transparent)]
    Policy(#[from] PolicyError),
    #[error(transparent)]
    List(#[from] ListError),
    #[error(transparent)]
    Table(#[from] TableError),
    #[error("cannot start the thread for [store]")]
    Store(#[source] std::io::Error),
}

/// A policy in force. Clones share their counters, and follow each other's reloads.
#[derive(Clone)]
pub struct Limiter(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub engine: ArcSwap<Engine>,
    pub clock: Clock,
    pub sampler: Sampler,
    pub observer: OnceLock<Arc<dyn Observer>>,
    pub docket: Docket,
    /// Keeps two changes at once from losing one.
    changing: Mutex<()>,
}

impl Limiter {
    /// Reads a policy file, and the lists and pages that it names.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, LoadError> {
        Self::from_file(&Policy::load(path.as_ref())?, path.as_ref())
    }

    /// Takes a policy's text. Files that it names start at the working directory.
    pub fn from_toml(text: &str) -> Result<Self, LoadError> {
        let path = Path::new("policy");
        Self::from_file(&Policy::parse(text, path)?, path)
    }

    fn from_file(policy: &Policy, path: &Path) -> Result<Self, LoadError> {
        let lists = Lists::load(policy, limiter_policy::base_dir(path))?;
        Self::new(policy, &lists, Clock::system())
    }

    pub fn new(policy: &Policy, lists: &Lists, clock: Clock) -> Result<Self, LoadError> {
        let mut engine = Engine::new(policy, lists)?;
        engine.gates = Gates::of(policy, lists, &clock, None)?;
        Ok(Self(Arc::new(Shared {
            engine: ArcSwap::from_pointee(engine),
            clock,
            sampler: Sampler::default(),
            observer: OnceLock::new(),
            docket: Docket::default(),
            changing: Mutex::new(()),
        })))
    }

    /// Puts a new policy in force, whole or not at all. Unchanged rules keep their buckets.
    pub fn reload(&self, policy: &Policy, lists: &Lists) -> Result<(), LoadError> {
        let _changing = locked(&self.0.changing);
        let last = self.engine();
        let mut engine = last.reloaded(policy, lists)?;
        engine.gates = Gates::of(policy, lists, self.clock(), last.gates.as_deref())?;
        self.0.engine.store(Arc::new(engine));
        Ok(())
    }

    /// Replaces the last overrides. They outlast reloads, and touch no bucket.
    pub fn set_overrides(&self, overrides: Overrides) {
        let _changing = locked(&self.0.changing);
        let engine = Engine::clone(&self.engine()).with_overrides(overrides);
        self.engine().bans().settle(&engine, &self.0.docket);
        self.0.engine.store(Arc::new(engine));
    }

    /// The engine in force now, with its rules and their counts.
    pub fn engine(&self) -> Arc<Engine> {
        self.0.engine.load_full()
    }

    pub fn clock(&self) -> &Clock {
        &self.0.clock
    }

    /// Shows `observer` the requests of callers outside `allow` and `deny`. A limiter keeps its
    /// first observer.
    pub fn observe(&self, observer: Arc<dyn Observer>) {
        self.0.observer.get_or_init(|| observer);
    }

    /// An even sample, of about a thousand at most, of the decisions since the last call.
    pub fn take_samples(&self) -> Vec<Sample> {
        self.0.sampler.take()
    }
}
