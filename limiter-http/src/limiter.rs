//! A live limiter: a pipeline that can be replaced while it runs.

use std::fmt;
use std::ops::Deref;
use std::path::Path;
use std::sync::{Arc, Mutex};

use arc_swap::ArcSwap;
use bytes::Bytes;
use http::header::CONNECTION;
use http::request::Parts;
use http::{HeaderValue, Request, Response};
use limiter_policy::{ListError, Lists, Policy, PolicyError};

use crate::body::wants_head_only;
use crate::shed::Shedder;
use crate::{
    AdmissionReport, Clock, Deployment, Engine, LiveRequest, Observer, Offence, Origin, Overrides,
    Permit, Pipeline, ResponseBody, Sample, TableError, locked,
};

/// Why a policy could not be put in force.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LoadError {
    /// The policy is invalid.
    #[error(transparent)]
    Policy(#[from] PolicyError),
    /// A file that it names is missing or invalid.
    #[error(transparent)]
    List(#[from] ListError),
    /// There is not enough memory for a rule.
    #[error(transparent)]
    Table(#[from] TableError),
    /// The client for `[store]` could not start. An unreachable server is not an error.
    #[error("cannot start the client for [store]")]
    Store(#[source] std::io::Error),
    /// The policy has `[store]`, and the crate was built without its `redis` feature.
    #[error("[store] needs the `redis` feature of limiter-http\n  try: enable it in Cargo.toml")]
    NoRedis,
}

/// A policy in force. Clones share their counters, and follow each other's reloads.
#[derive(Clone)]
pub struct Limiter(Arc<Inner>);

struct Inner {
    pipeline: ArcSwap<Pipeline>,
    clock: Clock,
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

    /// Takes a policy that has been read, and a clock, which a test may move by hand.
    pub fn new(policy: &Policy, lists: &Lists, clock: Clock) -> Result<Self, LoadError> {
        let empty = Pipeline::in_memory(Engine::default(), clock.clone());
        Ok(Self(Arc::new(Inner {
            pipeline: ArcSwap::from_pointee(empty.reloaded(policy, lists)?),
            clock,
            changing: Mutex::new(()),
        })))
    }

    /// Puts a new policy in force, whole or not at all. Callers keep what they have used of
    /// each rule that keeps its name and `per`.
    pub fn reload(&self, policy: &Policy, lists: &Lists) -> Result<(), LoadError> {
        let _changing = locked(&self.0.changing);
        let next = self.pipeline().reloaded(policy, lists)?;
        self.0.pipeline.store(Arc::new(next));
        Ok(())
    }

    /// The rules in force now, with their counts.
    pub fn engine(&self) -> Arc<Engine> {
        self.pipeline().engine.clone()
    }

    /// Waits until the store has the costs and the ends of the responses so far, which otherwise
    /// reach it in the background. Call it before the application exits.
    pub async fn flush(&self) {
        let pipeline = self.owned_pipeline();
        pipeline.backend.flush().get().await;
        if let Some(leases) = &pipeline.leases {
            leases.flush().await;
        }
    }

    /// Answers a request in the application's place, or passes it to `next` and adds the quota
    /// headers to its response. [`Limiter::layer`] does this for a tower service.
    pub async fn handle<B, R, E, F>(
        &self,
        request: Request<B>,
        origin: Origin,
        next: impl FnOnce(Request<B>) -> F,
    ) -> Result<Response<ResponseBody<R>>, E>
    where
        F: Future<Output = Result<Response<R>, E>>,
    {
        let pipeline = self.owned_pipeline();
        let (mut head, body) = request.into_parts();
        let permit = match self.admit(&pipeline, &mut head, &origin).await {
            Ok(permit) => permit,
            Err(refusal) => return Ok(refusal),
        };
        Ok(permit.settle(next(Request::from_parts(head, body)).await?))
    }

    /// The first half of that, for the proxy: a permit to settle, or the answer.
    #[doc(hidden)]
    pub async fn admit<'p, R>(
        &self,
        pipeline: &'p Pipeline,
        head: &mut Parts,
        origin: &Origin,
    ) -> Result<Permit<'p>, Response<ResponseBody<R>>> {
        let request = LiveRequest {
            head,
            origin,
            client: pipeline.engine.trust().client(origin.peer, &head.headers),
        };
        let mut permit = pipeline.run(&request, Deployment::Inline).await;
        let Some(refusal) = permit.refusal(&request) else {
            permit.extend(head, self);
            return Ok(permit);
        };
        Err(finish_refusal(refusal, &permit, &request))
    }

    /// The answer, if other rules refuse a request whose body is needed and not read yet.
    #[doc(hidden)]
    pub fn refuse_unread<R>(
        &self,
        head: &Parts,
        origin: &Origin,
    ) -> Option<Response<ResponseBody<R>>> {
        let pipeline = self.pipeline();
        let request = LiveRequest {
            head,
            origin,
            client: pipeline.engine.trust().client(origin.peer, &head.headers),
        };
        let mut permit = pipeline.refuse_early(&request)?;
        let refusal = permit.refusal(&request)?;
        Some(finish_refusal(refusal, &permit, &request))
    }
}

fn finish_refusal<R>(
    refusal: Response<Bytes>,
    permit: &Permit,
    request: &LiveRequest,
) -> Response<ResponseBody<R>> {
    let mut refusal = refusal.map(ResponseBody::whole);
    if permit.closes_connection_of(request.origin.peer) {
        let close = HeaderValue::from_static("close");
        refusal.headers_mut().insert(CONNECTION, close);
    }
    if wants_head_only(request.head) {
        ResponseBody::withhold_own(&mut refusal);
    }
    refusal
}

/// These belong to [`internal`](crate::internal).
#[doc(hidden)]
impl Limiter {
    /// For a moment's use. It touches no reference count.
    #[inline]
    pub fn pipeline(&self) -> impl Deref<Target = Arc<Pipeline>> + use<> {
        self.0.pipeline.load()
    }

    /// For use across an `await`.
    #[inline]
    pub fn owned_pipeline(&self) -> Arc<Pipeline> {
        self.0.pipeline.load_full()
    }

    pub fn clock(&self) -> &Clock {
        &self.0.clock
    }

    /// Replaces the last overrides. They outlast reloads, and touch no bucket.
    pub fn set_overrides(&self, overrides: Overrides) {
        let _changing = locked(&self.0.changing);
        let mut next = Pipeline::clone(&self.pipeline());
        (next.shared.offences).settle(next.engine.bans(), &next.engine);
        next.engine = Arc::new(Engine::clone(&next.engine).with_overrides(overrides));
        self.0.pipeline.store(Arc::new(next));
    }

    /// Shows `observer` the requests of callers outside `allow` and `deny`. A limiter keeps its
    /// first observer.
    pub fn observe(&self, observer: Arc<dyn Observer>) {
        self.pipeline().shared.observer.get_or_init(|| observer);
    }

    /// A uniform sample, of about a thousand at most, of the decisions since the last call.
    pub fn take_samples(&self) -> Vec<Sample> {
        let (samples, weight) = self.pipeline().shared.samples.take();
        Vec::from_iter(samples.into_iter().map(|it| Sample { weight, ..it }))
    }

    /// Who has earned a ban since the last call. To ban them, see [`Overrides`].
    pub fn take_offences(&self) -> Vec<Offence> {
        self.pipeline().shared.offences.take()
    }

    pub async fn admission_report(&self) -> AdmissionReport {
        let (pipeline, mut rooms) = (self.owned_pipeline(), Vec::new());
        for room in &pipeline.admission.rooms {
            rooms.push(room.report().await);
        }
        AdmissionReport {
            shed: pipeline.admission.shedder.as_ref().map(Shedder::report),
            store: pipeline.backend.store_report(),
            rooms,
        }
    }
}

impl fmt::Debug for Limiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Limiter").field(&self.engine()).finish()
    }
}
