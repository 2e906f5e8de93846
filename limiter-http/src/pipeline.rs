//! The one path that every request takes: match, charge a backend, pass the admission stages, and
//! leave with a [`Permit`].

use std::net::IpAddr;
use std::sync::{Arc, LazyLock, OnceLock};
use std::time::Duration;

use http::StatusCode;
use limiter_policy::{Lists, Policy};

use crate::admission::{self, Admission, Stages};
use crate::backend::memory::Memory;
use crate::backend::{self, Backend, Receipt};
use crate::challenge::{self, Challenges, Secret};
use crate::escalation::PendingOffences;
use crate::leases::Leases;
use crate::room::Entry;
use crate::settlement::CostHeaders;
use crate::usage::Corrections;
use crate::{
    Claim, Clock, Cost, Decision, Engine, Format, KeyFault, Listing, LoadError, Notice, Observed,
    Observer, Permit, RequestView, Rule, Sample, Sampler, cors,
};

static STORE_UNAVAILABLE: LazyLock<Notice> = LazyLock::new(|| {
    let sentence = "This service cannot check its limits just now.";
    Notice::new(StatusCode::SERVICE_UNAVAILABLE, sentence)
});

/// How a request reaches the pipeline.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Deployment {
    /// Through the layer or the proxy, where it can be queued and shed.
    Inline,
    /// Another server holds it, and asks the decision endpoint.
    ForwardAuth,
    /// From a log.
    Replay,
}

/// One policy, ready for requests. A reload makes another, and changes nothing for those in flight.
#[derive(Clone)]
pub struct Pipeline {
    pub(crate) engine: Arc<Engine>,
    pub(crate) backend: Arc<dyn Backend>,
    /// Counts CORS preflights in place of the backend.
    preflights: Memory,
    pub(crate) admission: Arc<Admission>,
    pub(crate) challenges: Option<Arc<Challenges>>,
    pub(crate) leases: Option<Arc<Leases>>,
    pub(crate) cost_headers: Option<Arc<CostHeaders>>,
    pub(crate) shared: Arc<Shared>,
}

/// What outlasts every reload.
pub(crate) struct Shared {
    pub clock: Clock,
    pub samples: Sampler<Sample, 1024>,
    pub observer: OnceLock<Arc<dyn Observer>>,
    pub offences: PendingOffences,
    pub secret: Arc<Secret>,
    pub corrections: Corrections,
}

/// What applies to one request.
struct Matched<'p> {
    decision: Decision,
    stages: Stages<'p>,
    rules: &'p [Rule],
    backend: &'p dyn Backend,
    challenges: Option<&'p Challenges>,
}

impl Pipeline {
    /// Counts in memory, and has no admission stages.
    pub(crate) fn in_memory(engine: Engine, clock: Clock) -> Self {
        Self {
            backend: Arc::new(Memory::new(engine.rules.clone(), &clock)),
            preflights: Memory::new(Arc::default(), &clock),
            engine: Arc::new(engine),
            admission: Arc::default(),
            challenges: None,
            leases: None,
            cost_headers: None,
            shared: Arc::new(Shared {
                clock,
                samples: Sampler::default(),
                observer: OnceLock::new(),
                offences: PendingOffences::default(),
                secret: Arc::default(),
                corrections: Corrections::default(),
            }),
        }
    }

    /// The pipeline for a new policy, which takes over this one's state.
    pub(crate) fn reloaded(&self, policy: &Policy, lists: &Lists) -> Result<Self, LoadError> {
        let clock = &self.shared.clock;
        let engine = self.engine.reloaded(policy, lists, clock)?;
        let backend = backend::open(policy, lists, &engine, clock, Some(&*self.backend))?;
        let admission = Admission::new(policy, lists, clock, backend.store(), &self.admission);
        let preflight_rule = cors::preflight_rule(policy, &self.preflights.rules, clock.now())?;
        let (secret, last) = (&self.shared.secret, self.challenges.as_deref());
        let challenges = Challenges::new(&engine, lists, secret, backend.store(), last);
        Ok(Self {
            challenges: challenges.map(Arc::new),
            leases: Leases::new(policy, backend.store(), self.leases.as_deref()).map(Arc::new),
            cost_headers: CostHeaders::of(policy),
            preflights: Memory::new(preflight_rule, clock),
            engine: Arc::new(engine),
            backend,
            admission: Arc::new(admission),
            shared: self.shared.clone(),
        })
    }

    #[inline]
    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    /// Decides on a request. It waits only for a store or a queue.
    pub async fn run(&self, request: &impl RequestView, deployment: Deployment) -> Permit<'_> {
        let Matched {
            mut decision,
            mut stages,
            rules,
            backend,
            mut challenges,
        } = self.match_request(request, deployment);
        // A waiting room answers its polls before the limits see them.
        let (mut answer, mut pass, has_room) = (None, None, stages.room.is_some());
        if let Some(room) = stages.room
            && let Some(entry) = Box::pin(room.check_cookie(request, deployment)).await
        {
            stages.room = None;
            match entry {
                Entry::Admitted(extended) => pass = extended,
                Entry::Held { response, .. } => {
                    decision.claims.clear();
                    challenges = None;
                    answer = Some(response);
                }
            }
        }
        let mut challenged = challenge::Outcome::default();
        let (claims, mut in_flight) = (&mut decision.claims, None);
        let charged = match (self.leases_for(rules, claims, deployment), challenges) {
            (None, None) => backend.charge(claims).get().await,
            (None, Some(challenges)) => {
                let backend = (backend, self.shared.clock.now());
                Box::pin(challenges.charge(backend, claims, (request, deployment), &mut challenged))
                    .await
            }
            (Some(leases), _) => {
                let challenge = (challenges, &mut challenged);
                Box::pin(leases.charge(self, claims, request, challenge, &mut in_flight)).await
            }
        };
        let receipt = charged.unwrap_or_else(|_| {
            if decision.claims.iter().any(|claim| claim.enforced) {
                let wait = Some(Duration::from_secs(1));
                answer = Some(STORE_UNAVAILABLE.response(Format::of(request), wait));
            }
            decision.claims.clear();
            Receipt::local(rules, self.shared.clock.now())
        });
        let mut permit = Permit::new(self, rules, request, decision, receipt);
        (permit.pass, permit.challenge_pass) = (pass, challenged.pass);
        (permit.challenges, permit.in_flight) = (challenges, in_flight);
        let delay = admission::queue(&mut permit, deployment);
        self.record(request, &permit);
        if let Some(all) = &self.challenges
            && answer.is_none()
            && challenged.answer.is_none()
            && !permit.decision.listing.is_final()
            && !permit.decision.is_refused()
        {
            if challenges.is_none() {
                permit.challenge_pass = all.pass_for_other_page(&self.engine, request, permit.at());
            }
            if let Some(mark) = all.mark_of_page(request)
                && let Some(page) = Box::pin(all.answer_mark(mark, &mut permit, request)).await
            {
                permit.refund();
                challenged.answer = Some(page.into());
            }
        }
        let is_challenge_answer = challenged.answer.is_some();
        if let Some(answer) = answer.or(challenged.answer.map(|it| *it)) {
            permit.answer_with(answer);
        } else if (!delay.is_zero() || stages.room.is_some() || stages.shedder.is_some())
            && !permit.decision.is_refused()
        {
            Box::pin(stages.admit(&mut permit, request, delay, deployment)).await;
        }
        // nginx relays only one cookie, and a room's matters more than a free pass.
        if has_room
            && deployment == Deployment::ForwardAuth
            && !is_challenge_answer
            && (permit.pass.is_some() || permit.answer.is_some())
        {
            permit.challenge_pass = None;
        }
        permit
    }

    /// Whether any rule has a `cost_header`.
    #[inline]
    pub fn settles_costs(&self) -> bool {
        self.cost_headers.is_some()
    }

    /// The first steps of [`Pipeline::run`], for a request that is certain to be refused. For any
    /// other it changes nothing and gives `None`. Rules that wait for a body have no say.
    pub fn refuse_early(&self, request: &impl RequestView) -> Option<Permit<'_>> {
        let Matched {
            mut decision,
            stages,
            rules,
            backend,
            challenges,
        } = self.match_request(request, Deployment::Inline);
        (decision.claims).retain(|claim| claim.fault != Some(KeyFault::Unread));
        // It may be a waiting room's poll, which no limit refuses.
        if stages.room.is_some() {
            return None;
        }
        let may_have_pass =
            |it: &Challenges| !it.is_anonymous(request, &decision.claims, &self.shared.clock);
        if challenges.is_some_and(may_have_pass) {
            return None;
        }
        let receipt = backend.peek(&mut decision.claims);
        if !decision.is_refused() {
            let leases = self.leases_for(rules, &decision.claims, Deployment::Inline)?;
            leases.peek(&mut decision.claims).then_some(())?;
        }
        let mut permit = Permit::new(self, rules, request, decision, receipt);
        permit.challenges = challenges;
        self.record(request, &permit);
        Some(permit)
    }

    /// Only the layer and the proxy see a request end.
    #[inline]
    fn leases_for(&self, rules: &[Rule], claims: &[Claim], by: Deployment) -> Option<&Leases> {
        let is_limited = |claim: &Claim| rules[claim.rule].spec().concurrent.is_some();
        (self.leases.as_deref())
            .filter(|_| by == Deployment::Inline && claims.iter().any(is_limited))
    }

    #[inline]
    fn match_request(&self, request: &impl RequestView, deployment: Deployment) -> Matched<'_> {
        let (subject, mut decision) = (self.engine.subject(request), Decision::default());
        self.engine.claim(&subject, &mut decision);
        let stages = match decision.listing.is_final() {
            true => Stages::default(),
            false => self.admission.stages(&self.engine, &subject, deployment),
        };
        let mut matched = Matched {
            challenges: (self.challenges.as_deref()).filter(|it| it.covers(&decision.claims)),
            decision,
            stages,
            rules: &self.engine.rules,
            backend: &*self.backend,
        };
        if request.is_preflight() {
            self.match_preflight(&mut matched, request.client());
        }
        matched
    }

    /// A preflight carries no key and no cookie, so it is no use to a rule or a room. Only a rule
    /// that names `OPTIONS`, or blocks whatever the key, applies. Otherwise it has its own allowance.
    #[cold]
    fn match_preflight<'p>(&'p self, matched: &mut Matched<'p>, client: IpAddr) {
        let (claims, rules) = (&mut matched.decision.claims, matched.rules);
        matched.challenges = None;
        let has_room = matched.stages.room.take().is_some();
        let is_limited = has_room || claims.iter().any(|claim| claim.enforced);
        claims.retain(|claim| {
            let rule = rules[claim.rule].spec();
            (rule.blocks && !rule.matching.depends_on_credentials())
                || rule
                    .matching
                    .methods
                    .iter()
                    .any(|method| method == "OPTIONS")
        });
        if let (true, [], [rule]) = (is_limited, &claims[..], &*self.preflights.rules) {
            claims.push(Claim::new(0, rule.caller_at(client), Cost::ONE, true));
            (matched.rules, matched.backend) = (&self.preflights.rules, &self.preflights);
        }
    }

    #[inline]
    fn record(&self, request: &impl RequestView, permit: &Permit) {
        let (engine, shared) = (&*self.engine, &*self.shared);
        let (rules, decision, at) = (permit.rules, &permit.decision, permit.at());
        engine.count(rules, decision);
        (shared.samples).offer(|| Sample::new(engine, rules, request, decision, at));
        if let Some(observer) = shared.observer.get()
            && decision.listing == Listing::Unlisted
        {
            observer.observe(&|| Observed::new(request, at));
        }
        shared
            .offences
            .record(engine.trust(), rules, request, decision, at);
    }
}
