//! Waiting rooms: who goes in, and what the rest are told.

mod outcome;
mod page;
mod request;
mod state;
mod store;
mod sync;
mod token;

use std::collections::BTreeMap;

use bytes::Bytes;
use http::header::{LOCATION, SET_COOKIE};
use http::{HeaderValue, Response, StatusCode};
use limiter_policy::http as spec;
use outcome::{Outcome, Visitor};
pub use outcome::{Phase, RoomCommand, RoomReport};
use page::RoomPage;
pub(crate) use request::{is_navigation, may_queue};
use store::RoomStore;
use sync::Replica;
use token::Signed;

use crate::challenge::Key;
use crate::cookie::Cookie;
use crate::engine::keys::KeyLocation;
use crate::engine::patterns::Patterns;
use crate::engine::subject::{PathFilter, Subject};
use crate::store::{Store, Unavailable};
use crate::{Clock, Deployment, Format, Limiter, RequestView};

/// A ticket outlasts a browser's restart, and any queue.
const TICKET_MS: u64 = 30 * 86_400_000;

/// Why a waiting room could not be controlled or restored.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum RoomError {
    #[error("the policy in force has no such room\n  try: limiter status, which lists them")]
    Unknown,
    #[error("the room is kept in the store, which is unavailable")]
    Store(#[from] Unavailable),
    #[error("the saved rooms are damaged")]
    Damaged(#[from] postcard::Error),
}

pub(crate) struct Room {
    hosts: Patterns,
    paths: PathFilter,
    cookie: KeyLocation,
    /// The content of its `page`.
    template: Option<String>,
    store: RoomStore,
}

/// A room's decision on a request.
pub(crate) enum Entry {
    /// With a `Set-Cookie` if the pass is new or extended.
    Admitted(Option<HeaderValue>),
    Held {
        response: Response<Bytes>,
        /// The person was told to ask again and took no new place, so the limits refund them.
        is_poll: bool,
    },
}

fn cookie_name(room: &spec::Room) -> String {
    format!("limiter-room-{}", room.name)
}

impl Room {
    pub fn new(
        spec: &spec::Room,
        template: Option<&str>,
        clock: &Clock,
        store: Option<&Store>,
        earlier: Option<&Self>,
    ) -> Self {
        Self {
            hosts: Patterns::of_texts(&spec.hosts),
            paths: PathFilter::new(&spec.paths, &spec.except_paths),
            cookie: KeyLocation::Cookie(cookie_name(spec).into_bytes().into()),
            template: template.map(str::to_owned),
            store: RoomStore::new(spec, clock, store, earlier.map(|room| &room.store)),
        }
    }

    pub fn spec(&self) -> &spec::Room {
        self.store.room()
    }

    pub fn covers(&self, subject: &Subject<impl RequestView>) -> bool {
        self.paths.matches(subject) && (self.hosts.is_empty() || self.hosts.matches(subject.host()))
    }

    fn cookie_of(&self, request: &impl RequestView) -> Option<Signed> {
        Signed::parse(&self.cookie.find(request)?)
    }

    /// Answers those who hold a pass, or a place that has not been called. It changes nothing.
    pub async fn check_cookie(
        &self,
        request: &impl RequestView,
        deployment: Deployment,
    ) -> Option<Entry> {
        let outcome = self.store.check(&self.cookie_of(request)?).await?;
        Some(self.decide(outcome, request, deployment))
    }

    /// Admits the person, or gives them a place.
    pub async fn enter(&self, request: &impl RequestView, deployment: Deployment) -> Entry {
        let visitor = Visitor {
            cookie: self.cookie_of(request),
            may_queue: may_queue(request),
        };
        self.decide(self.store.visit(visitor).await, request, deployment)
    }

    fn decide(
        &self,
        outcome: Outcome,
        request: &impl RequestView,
        deployment: Deployment,
    ) -> Entry {
        let cookie = |token, lifetime_ms| self.set_cookie(token, lifetime_ms, request);
        let hold = |page: RoomPage, cookie: Option<HeaderValue>, is_poll| {
            let (template, format) = (self.template.as_deref(), Format::of(request));
            let mut response = page.response(self.spec(), template, format, !request.is_safe());
            response
                .headers_mut()
                .extend(cookie.map(|line| (SET_COOKIE, line)));
            (response, is_poll)
        };
        // A gateway may drop the cookie from a response that admits, but never from a refusal.
        let is_forwarded = deployment == Deployment::ForwardAuth;
        let (response, is_poll) = match outcome {
            Outcome::Enter => return Entry::Admitted(None),
            Outcome::Admit(pass, lifetime) => {
                // A form is not held back for the sake of a cookie: its ticket stays valid.
                let has_ticket = || self.cookie_of(request).is_some();
                if !is_forwarded || (!request.is_safe() && has_ticket()) {
                    return Entry::Admitted(Some(cookie(pass, lifetime)));
                }
                hold(RoomPage::admitted(), Some(cookie(pass, lifetime)), true)
            }
            Outcome::Extend(pass, left) => {
                let whole = self.spec().pass.as_millis() as u64;
                if !(is_forwarded && left < whole / 2 && is_navigation(request)) {
                    return Entry::Admitted(Some(cookie(pass, whole)));
                }
                hold(RoomPage::admitted(), Some(cookie(pass, whole)), true)
            }
            Outcome::Confirm(ticket) => {
                let (mut response, _) =
                    hold(RoomPage::admitted(), Some(cookie(ticket, TICKET_MS)), false);
                // A browser follows this at once, with its form. nginx's auth_request cannot relay it.
                if !is_forwarded
                    && Format::of(request) == Format::Page
                    && let Some(location) = request::same_location(request)
                {
                    *response.status_mut() = StatusCode::TEMPORARY_REDIRECT;
                    response.headers_mut().insert(LOCATION, location);
                }
                (response, false)
            }
            Outcome::Wait(position, ticket) => {
                let page = RoomPage::of(self.spec(), &position, self.store.now());
                let is_poll = page.poll.is_some() && ticket.is_none();
                hold(page, ticket.map(|it| cookie(it, TICKET_MS)), is_poll)
            }
        };
        Entry::Held { response, is_poll }
    }

    fn set_cookie(
        &self,
        token: Signed,
        lifetime_ms: u64,
        request: &impl RequestView,
    ) -> HeaderValue {
        let cookie = Cookie {
            name: &cookie_name(self.spec()),
            lifetime_ms,
            http_only: true,
        };
        token.set_cookie(cookie, request)
    }

    pub async fn report(&self) -> RoomReport {
        self.store.report().await
    }
}

impl Limiter {
    /// Opens, closes or resets a room, on every instance that shares the store.
    #[doc(hidden)]
    pub async fn control_room(
        &self,
        name: &str,
        command: RoomCommand,
    ) -> Result<RoomReport, RoomError> {
        let admission = self.pipeline().admission.clone();
        let room = admission.rooms.iter().find(|room| room.spec().name == name);
        let room = room.ok_or(RoomError::Unknown)?;
        room.store.control(command).await?;
        Ok(room.report().await)
    }

    /// Every room's queue, seats and secret, then any challenge's key. Whoever reads this can make passes.
    pub fn save_rooms(&self) -> Vec<u8> {
        let admission = self.pipeline().admission.clone();
        let saved = |room: &Room| (room.spec().name.clone(), room.store.saved());
        let rooms: BTreeMap<_, _> = admission.rooms.iter().map(saved).collect();
        let pipeline = self.pipeline();
        let key = (pipeline.challenges.as_ref()).map(|_| pipeline.shared.secret.key());
        if rooms.is_empty() && key.is_none() {
            return Vec::new();
        }
        let mut saved = postcard::to_allocvec(&rooms).expect("a vector can grow");
        saved.extend(key.iter().flatten());
        saved
    }

    /// Restores what [`Limiter::save_rooms`] gave, so that a restart loses no place or pass.
    pub fn restore_rooms(&self, saved: &[u8]) -> Result<(), RoomError> {
        if saved.is_empty() {
            return Ok(());
        }
        let (mut saved, key): (BTreeMap<String, Replica>, _) = postcard::take_from_bytes(saved)?;
        if let Ok(key) = Key::try_from(key) {
            self.pipeline().shared.secret.restore(key);
        }
        for room in &self.pipeline().admission.rooms {
            if let Some(replica) = saved.remove(&room.spec().name) {
                room.store.restore(replica);
            }
        }
        Ok(())
    }
}
