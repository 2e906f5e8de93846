//! The pipeline of a policy that has more than limits in memory: a store, queues, rooms or a
//! shedder. The order is limits, room, shedding. Other policies never come here.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use bytes::Bytes;
use http::header::{ACCEPT, CACHE_CONTROL, RETRY_AFTER, SET_COOKIE};
use http::{HeaderValue, Response, StatusCode};
use limiter_common::bucket::Ticks;
use limiter_policy::http::OnFailure;
use limiter_policy::{Lists, Policy};
use serde::{Deserialize, Serialize};

use crate::engine::rule::Subject;
use crate::pipeline::Ruling;
use crate::room::Room;
use crate::shed::{Shedder, Slot};
use crate::store::SharedCounters;
use crate::{
    Claim, Clock, Decision, Engine, Format, Limiter, Listing, LoadError, Moment, Notice,
    RequestView, ResponseBody, RoomReport, ShedReport, Store, StoreReport, StoreSettings, Verdict,
};

const COME_BACK_IN: Option<Duration> = Some(Duration::from_secs(1));
static BUSY: LazyLock<Notice> = LazyLock::new(|| {
    let sentence = "This service is too busy just now.";
    Notice::new(StatusCode::SERVICE_UNAVAILABLE, sentence)
});
static UNCOUNTED: LazyLock<Notice> = LazyLock::new(|| {
    let sentence = "This service cannot check its limits just now.";
    Notice::new(StatusCode::SERVICE_UNAVAILABLE, sentence)
});

pub(crate) struct Gates {
    counters: Option<SharedCounters>,
    /// This box's share of each rule, under `on_failure = "divide"`.
    divided: Option<Engine>,
    pub rooms: Vec<Room>,
    shedder: Option<Shedder>,
}

/// How the shedder, the rooms and the store stand.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct GatesReport {
    pub shed: Option<ShedReport>,
    pub rooms: Vec<RoomReport>,
    pub store: Option<StoreReport>,
}

/// Whether the request itself passes through the limiter, and so can wait and be shed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Custody {
    Held,
    Described,
}

/// What the gates add to a [`Ruling`].
#[derive(Default)]
pub(crate) struct Passage {
    counted: Counted,
    /// Given in the application's place.
    pub answer: Option<Response<Bytes>>,
    /// The `Set-Cookie` of a new pass.
    pass: Option<HeaderValue>,
    slot: Option<Slot>,
}

/// Where a request's claims were charged.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Counted {
    #[default]
    InMemory,
    InShare,
    InStore {
        at: u64,
    },
    Nowhere,
}

impl Gates {
    /// Keeps the connection, the queues and the requests in flight of the `last` policy.
    pub fn of(
        policy: &Policy,
        lists: &Lists,
        clock: &Clock,
        last: Option<&Self>,
    ) -> Result<Option<Arc<Self>>, LoadError> {
        let queues = policy.http.iter().any(|rule| rule.queue.is_some());
        if !queues && policy.store.is_none() && policy.rooms.is_empty() && policy.shed.is_none() {
            return Ok(None);
        }
        let earlier = last.and_then(|last| last.counters.as_ref());
        let connect = |spec| {
            let settings = StoreSettings::new(spec, lists);
            let store = match earlier.filter(|it| *it.store.settings() == settings) {
                Some(earlier) => earlier.store.clone(),
                None => Arc::new(Store::open(settings).map_err(LoadError::Store)?),
            };
            Ok::<_, LoadError>(SharedCounters::new(store, &policy.http, clock, earlier))
        };
        let counters = policy.store.as_ref().map(connect).transpose()?;
        let mut divided = None;
        if let Some(OnFailure::Divide { boxes }) = policy.store.as_ref().map(|it| it.on_failure) {
            let share = Policy {
                http: policy.http.iter().map(|rule| rule.divided(boxes)).collect(),
                ..Policy::default()
            };
            let earlier = last.and_then(|last| last.divided.as_ref());
            divided = Some(Engine::following(earlier, &share, lists)?);
        }
        let room = |spec: &limiter_policy::http::Room| {
            let mut rooms = last.iter().flat_map(|last| &last.rooms);
            let earlier = rooms.find(|room| room.spec().name == spec.name);
            Room::new(spec, clock, counters.as_ref().map(|it| &*it.store), earlier)
        };
        let shedder = |spec| Shedder::new(spec, clock, last.and_then(|it| it.shedder.as_ref()));
        Ok(Some(Arc::new(Self {
            rooms: policy.rooms.iter().map(room).collect(),
            shedder: policy.shed.as_ref().map(shedder),
            counters,
            divided,
        })))
    }

    fn room_for(&self, engine: &Engine, subject: &Subject<impl RequestView>) -> Option<&Room> {
        let applies = |room: &&Room| engine.is_enforced(room.spec().mode) && room.covers(subject);
        self.rooms.iter().find(applies)
    }

    /// Marks the claims that are sure to be refused. `false` leaves that to the counters in memory.
    #[cfg(feature = "server")]
    pub fn foresee(
        &self,
        engine: &Engine,
        request: &impl RequestView,
        decision: &mut Decision,
        at: Moment,
    ) -> bool {
        let may_be_poll = self.room_for(engine, &Subject::new(request)).is_some();
        if let Some(counters) = self.counters.as_ref().filter(|_| !may_be_poll) {
            counters.recall(&mut decision.claims, at.ticks);
        }
        may_be_poll || self.counters.is_some()
    }
}

impl Limiter {
    pub(crate) async fn rule_at_gates(
        &self,
        engine: Arc<Engine>,
        gates: &Gates,
        request: &impl RequestView,
        custody: Custody,
    ) -> Ruling {
        let (mut decision, mut passage) = (Decision::default(), Passage::default());
        let format = || Format::among(request.header(&ACCEPT));
        engine.claim(request, &mut decision);
        let is_subject = decision.listing != Listing::Allowed && !decision.is_refused();
        let (mut room, shedder) = {
            let subject = Subject::new(request);
            let sheds = |it: &&Shedder| {
                custody == Custody::Held && !it.except_paths.matches(subject.path())
            };
            (
                gates.room_for(&engine, &subject).filter(|_| is_subject),
                gates.shedder.as_ref().filter(|_| is_subject).filter(sheds),
            )
        };
        // A poll is answered before the limits see it.
        if let Some(known) = room
            && let Some(admission) = known.recognise(request).await
        {
            (room, passage.answer) = (None, admission.err());
        }
        if passage.answer.is_some() {
            decision.claims.clear();
        }
        let at;
        (at, passage.counted) = self.charge_at_gates(&engine, gates, &mut decision).await;
        let mut ruling = self.record(engine, request, decision, at);
        if passage.counted == Counted::Nowhere {
            let is_limited = ruling.decision.claims.iter().any(|claim| claim.enforced);
            passage.answer = is_limited.then(|| UNCOUNTED.response(format(), COME_BACK_IN));
            ruling.decision.claims.clear();
        }
        let goes_on = passage.answer.is_none() && !ruling.decision.is_refused();
        ruling.passage = Some(Box::new(passage));
        if !goes_on {
            return ruling;
        }

        let delay = ruling.delay();
        if custody == Custody::Held && !delay.is_zero() {
            let waited = self.clock().now().ticks.after(at.ticks).to_duration();
            tokio::time::sleep(delay.saturating_sub(waited)).await;
        }
        if let Some(room) = room {
            match room.receive(request).await {
                Ok(Some(pass)) if custody == Custody::Described => {
                    return self.turn_away(ruling, room.hand_over(pass, request), true);
                }
                Ok(pass) => ruling.passage().pass = pass,
                Err(answer) => {
                    let headers = answer.headers();
                    let is_poll =
                        headers.contains_key(RETRY_AFTER) && !headers.contains_key(SET_COOKIE);
                    return self.turn_away(ruling, answer, is_poll);
                }
            }
        }
        if let Some(shedder) = shedder {
            let enforced = ruling.engine.is_enforced(shedder.spec.mode);
            match shedder.enter(enforced) {
                None if enforced => {
                    return self.turn_away(ruling, BUSY.response(format(), COME_BACK_IN), true);
                }
                slot => ruling.passage().slot = slot,
            }
        }
        ruling
    }

    fn turn_away(&self, mut ruling: Ruling, mut answer: Response<Bytes>, refunds: bool) -> Ruling {
        self.refund_where(&mut ruling, |_| refunds);
        ruling.write_quota(answer.headers_mut());
        let passage = ruling.passage();
        passage.give_pass(&mut answer);
        passage.answer = Some(answer);
        ruling
    }

    async fn charge_at_gates(
        &self,
        engine: &Engine,
        gates: &Gates,
        decision: &mut Decision,
    ) -> (Moment, Counted) {
        let (mut counting, mut counted) = (engine, Counted::InMemory);
        if let Some(counters) = gates
            .counters
            .as_ref()
            .filter(|_| !decision.claims.is_empty())
        {
            let (now, claims) = (self.clock().now(), &mut decision.claims);
            if counters.recall(claims, now.ticks) {
                return (now, counted);
            }
            if let Ok(at) = counters.charge(engine, claims, now.ticks).await {
                return (now, Counted::InStore { at });
            }
            if counters.store.settings().spec.on_failure == OnFailure::Refuse {
                return (now, Counted::Nowhere);
            }
            if let Some(divided) = &gates.divided {
                (counting, counted) = (divided, Counted::InShare);
            }
        }
        (self.charge(counting, decision), counted)
    }

    /// Gives the claims their readings from wherever the counters are, and charges none.
    pub async fn read(&self, engine: &Engine, claims: &mut Vec<Claim>) {
        let gates = engine.gates.as_deref();
        if let Some(counters) = gates.and_then(|gates| gates.counters.as_ref())
            && let Some(read) = counters.read(claims.clone()).await
        {
            *claims = read;
        } else {
            engine.read(claims, self.clock().now());
        }
    }

    pub async fn gates_report(&self) -> GatesReport {
        let Some(gates) = self.engine().gates.clone() else {
            return GatesReport::default();
        };
        let mut rooms = Vec::new();
        for room in &gates.rooms {
            rooms.push(room.report().await);
        }
        GatesReport {
            shed: gates.shedder.as_ref().map(Shedder::report),
            store: gates.counters.as_ref().map(SharedCounters::report),
            rooms,
        }
    }
}

impl Ruling {
    fn passage(&mut self) -> &mut Passage {
        self.passage.get_or_insert_default()
    }

    /// How long the request waits for the tokens that it has booked.
    fn delay(&self) -> Duration {
        let rules = Passage::counting(self.passage.as_deref(), &self.engine).rules();
        let delay = |it: &Claim| rules[it.rule].spec().delay(Ticks(it.reading.used), it.cost);
        let booked = |it: &&Claim| it.enforced && it.verdict == Verdict::Admitted;
        let claims = self.decision.claims.iter();
        claims.filter(booked).map(delay).max().unwrap_or_default()
    }
}

impl Passage {
    /// The engine whose limits the request was held to.
    #[inline]
    pub fn counting<'e>(passage: Option<&Self>, engine: &'e Engine) -> &'e Engine {
        let share = passage.filter(|it| it.counted == Counted::InShare);
        share
            .and_then(|_| engine.gates.as_ref()?.divided.as_ref())
            .unwrap_or(engine)
    }

    pub fn refund(
        passage: Option<&Self>,
        engine: &Engine,
        claim: &mut Claim,
        at: Moment,
        now: Moment,
    ) {
        let counters = engine
            .gates
            .as_ref()
            .and_then(|gates| gates.counters.as_ref());
        match (passage.map(|it| it.counted), counters) {
            (Some(Counted::InStore { at }), Some(counters)) => counters.refund(claim, at),
            _ => Self::counting(passage, engine).refund(claim, at, now),
        }
    }

    /// No cache may hand one person's pass to others.
    fn give_pass<B>(&mut self, response: &mut Response<B>) {
        if let Some(pass) = self.pass.take() {
            let headers = response.headers_mut();
            headers.append(SET_COOKIE, pass);
            headers.insert(
                CACHE_CONTROL,
                const { HeaderValue::from_static("no-store") },
            );
        }
    }

    /// Gives the application's response the pass, and its body the slot.
    pub fn finish<B>(mut self, response: &mut Response<ResponseBody<B>>) {
        self.give_pass(response);
        if let Some(slot) = self.slot {
            // A quick failure says nothing of how long real work takes.
            if !response.status().is_server_error() {
                slot.answered();
            }
            response.body_mut().hold(slot);
        }
    }
}
