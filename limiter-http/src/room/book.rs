//! Where a room's ledger is kept: in memory, or in the store with a copy in memory.
//!
//! The store knows none of a room's rules. A box applies all of its waiting errands to its copy, and
//! swaps that in if no other box has written meanwhile; otherwise it starts again from theirs.

use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use limiter_policy::http::{OnFailure, Room};
use redis::Script;
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;

use super::ledger::{Ledger, Outcome, RoomReport, Steer};
use super::token::Signed;
use crate::store::{Link, Store, Unavailable};
use crate::{Clock, locked};

static SWAP: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("swap.lua")));
/// Polls and passes are judged by a copy that is at most this old.
const FRESH_FOR: Duration = Duration::from_millis(250);
const MOST_ERRANDS: usize = 4096;

/// A ledger as one box has it.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Replica {
    /// How many times it has been written to a store. A store with fewer has lost its data.
    writes: u64,
    ledger: Ledger,
    /// Tells apart the writes of different boxes; zero for none.
    #[serde(skip)]
    stamp: u64,
    /// How far the store's clock is ahead of this box's, in milliseconds.
    #[serde(skip)]
    skew: i64,
    #[serde(skip)]
    read_at: Option<Instant>,
}

impl Replica {
    pub fn new(room: &Room) -> Self {
        Self {
            writes: 0,
            ledger: Ledger::new(room),
            stamp: 0,
            skew: 0,
            read_at: None,
        }
    }
}

#[derive(Clone, Copy)]
enum Errand {
    Read,
    Visit(Option<Signed>),
    Steer(Steer),
}

type Reply = Result<Option<Outcome>, Unavailable>;
type Queued = (Errand, Instant, oneshot::Sender<Reply>);

#[derive(Clone)]
struct Desk {
    room: Room,
    clock: Clock,
    copy: Arc<Mutex<Replica>>,
}

pub(super) struct Book {
    desk: Desk,
    shared: Option<Shared>,
}

struct Shared {
    errands: mpsc::UnboundedSender<Queued>,
    /// The room that this box runs by itself without the store, if any.
    alone: Option<Room>,
}

impl Book {
    pub fn new(room: &Room, clock: &Clock, store: Option<&Store>, earlier: Option<&Self>) -> Self {
        let fresh = || Arc::new(Mutex::new(Replica::new(room)));
        let desk = Desk {
            room: room.clone(),
            clock: clock.clone(),
            copy: earlier.map_or_else(fresh, |earlier| earlier.desk.copy.clone()),
        };
        let shared = store.map(|store| {
            let (errands, inbox) = mpsc::unbounded_channel();
            store.spawn(desk.clone().serve(store.link.clone(), inbox));
            let alone = alone(room, store.link.settings.spec.on_failure);
            Shared { errands, alone }
        });
        Self { desk, shared }
    }

    pub fn room(&self) -> &Room {
        &self.desk.room
    }

    pub fn saved(&self) -> Replica {
        locked(&self.desk.copy).clone()
    }

    pub fn restore(&self, mut saved: Replica) {
        let now = self.desk.now(&saved);
        saved.ledger.stand_still(self.room(), now);
        *locked(&self.desk.copy) = saved;
    }

    pub fn now(&self) -> u64 {
        self.desk.now(&locked(&self.desk.copy))
    }

    /// The room whose rate moves this box's copy on; `None` while nobody can be let in.
    fn pace(&self, copy: &Replica) -> Option<&Room> {
        match &self.shared {
            Some(shared) if copy.read_at.is_none() => shared.alone.as_ref(),
            _ => Some(self.room()),
        }
    }

    fn with_ledger<T>(&self, work: impl FnOnce(&mut Ledger, &Room) -> T) -> T {
        let mut copy = locked(&self.desk.copy);
        let (now, pace) = (self.desk.now(&copy), self.pace(&copy));
        match pace {
            Some(room) => copy.ledger.advance(room, now),
            None => copy.ledger.stand_still(self.room(), now),
        }
        work(&mut copy.ledger, pace.unwrap_or(self.room()))
    }

    async fn run(&self, errand: Errand) -> Reply {
        let Some(shared) = &self.shared else {
            return Ok(self.with_ledger(|ledger, room| errand.apply(ledger, room)));
        };
        let (reply, replied) = oneshot::channel();
        // If the store's thread has gone, the reply goes with it.
        let _ = shared.errands.send((errand, Instant::now(), reply));
        replied.await.unwrap_or(Err(Unavailable))
    }

    /// Without the store, the copy has to do.
    async fn refresh(&self) {
        let is_stale = |_: &Shared| {
            let read_at = locked(&self.desk.copy).read_at;
            read_at.is_none_or(|at| at.elapsed() > FRESH_FOR)
        };
        if self.shared.as_ref().is_some_and(is_stale) {
            let _ = self.run(Errand::Read).await;
        }
    }

    pub async fn look(&self, cookie: &Signed) -> Option<Outcome> {
        self.refresh().await;
        self.with_ledger(|ledger, room| ledger.look(room, cookie))
    }

    pub async fn visit(&self, cookie: Option<Signed>) -> Outcome {
        if let Ok(Some(outcome)) = self.run(Errand::Visit(cookie)).await {
            return outcome;
        }
        let goes_on = self.shared.as_ref().is_some_and(|it| it.alone.is_some());
        self.with_ledger(|ledger, room| match goes_on {
            true => ledger.visit(room, cookie.as_ref()),
            false => ledger.stalled(room),
        })
    }

    pub async fn steer(&self, steer: Steer) -> Result<(), Unavailable> {
        self.run(Errand::Steer(steer)).await.map(drop)
    }

    pub async fn report(&self) -> RoomReport {
        self.refresh().await;
        self.with_ledger(|ledger, room| ledger.report(room))
    }
}

/// Seats cannot be given out by boxes that do not hear of each other.
fn alone(room: &Room, on_failure: OnFailure) -> Option<Room> {
    let boxes = match on_failure {
        OnFailure::Local => 1,
        OnFailure::Divide { boxes } => boxes,
        OnFailure::Refuse => return None,
    };
    room.seats.is_none().then(|| room.divided(boxes))
}

impl Errand {
    fn apply(self, ledger: &mut Ledger, room: &Room) -> Option<Outcome> {
        match self {
            Self::Read => {}
            Self::Visit(cookie) => return Some(ledger.visit(room, cookie.as_ref())),
            Self::Steer(steer) => ledger.steer(room, steer),
        }
        None
    }
}

impl Desk {
    fn now(&self, copy: &Replica) -> u64 {
        (self.clock.now().utc_nanos / 1_000_000).saturating_add_signed(copy.skew)
    }

    async fn serve(self, link: Arc<Link>, mut inbox: mpsc::UnboundedReceiver<Queued>) {
        let key = link.key(&format!("room:{}", self.room.name));
        let mut batch = Vec::new();
        while inbox.recv_many(&mut batch, MOST_ERRANDS).await > 0 {
            let errands: Vec<Errand> = batch.iter().map(|queued| queued.0).collect();
            let deadline = batch[0].1 + link.settings.spec.deadline;
            let outcomes = self.transact(&link, &key, &errands, deadline).await;
            if outcomes.is_err() {
                locked(&self.copy).read_at = None;
            }
            let mut outcomes = outcomes.into_iter().flatten();
            for (_, _, reply) in batch.drain(..) {
                // The person may have left.
                let _ = reply.send(outcomes.next().ok_or(Unavailable));
            }
        }
    }

    async fn transact(
        &self,
        link: &Link,
        key: &str,
        errands: &[Errand],
        deadline: Instant,
    ) -> Result<Vec<Option<Outcome>>, Unavailable> {
        let only_reads = errands.iter().all(|it| matches!(it, Errand::Read));
        let mut copy = locked(&self.copy).clone();
        // Until the store has told the time, this box's clock must not get into the ledger.
        let mut writes = !only_reads && copy.read_at.is_some();
        loop {
            let mut call = SWAP.key(key);
            call.arg(copy.stamp);
            let mut written = None;
            if writes {
                let mut next = copy.clone();
                next.ledger.advance(&self.room, self.now(&copy));
                let apply = |errand: &Errand| errand.apply(&mut next.ledger, &self.room);
                let outcomes: Vec<_> = errands.iter().map(apply).collect();
                (next.writes, next.stamp) = (copy.writes + 1, fastrand::u64(1..));
                let bytes = postcard::to_allocvec(&next).expect("a vector has room");
                call.arg(next.stamp).arg(bytes);
                written = Some((next, outcomes));
            }
            let (now, stamp, theirs): (i64, u64, Vec<u8>) = link.call(&call, deadline).await?;
            let was_away = copy.read_at.is_none();
            let mut outcomes = only_reads.then(|| errands.iter().map(|_| None).collect());
            match (written, postcard::from_bytes::<Replica>(&theirs)) {
                (Some((next, told)), _) if next.stamp == stamp => {
                    (copy, outcomes) = (next, Some(told))
                }
                (_, Ok(theirs)) if theirs.writes >= copy.writes => copy = theirs,
                _ => {}
            }
            (copy.stamp, copy.read_at) = (stamp, Some(Instant::now()));
            if !self.clock.is_manual() {
                copy.skew = now - (self.clock.now().utc_nanos / 1_000_000) as i64;
            }
            // The store's ledger may date from before an outage, in which it called nobody.
            if was_away {
                let now = self.now(&copy);
                copy.ledger.stand_still(&self.room, now);
            }
            if let Some(outcomes) = outcomes {
                *locked(&self.copy) = copy;
                return Ok(outcomes);
            }
            writes = true;
        }
    }
}
