//! A room's whole state, and its rules. It is told the time, in milliseconds since 1970.
//!
//! People hold their own numbers, so it stays small however long the queue grows. Places are called
//! in order at the room's rate, and a person enters at the first request after their call.

use std::collections::VecDeque;

use jiff::Timestamp;
use limiter_policy::http::Room;
use serde::{Deserialize, Serialize};

use super::token::{Secret, Signed, Token};

/// A called place that nobody takes within this time is given to the next in line.
const HELD_FOR: u64 = 10_000;
/// Until this long after the call its owner may still come, and goes first.
const HONOURED_FOR: u64 = 180_000;
/// Calls this close together are kept as one.
const ONE_CALL: u64 = 1000;

/// What an operator can tell a room.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Steer {
    Open,
    Close,
    Reset,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Phase {
    /// Before `opens`.
    Early,
    Open,
    /// Closed by an operator.
    Paused,
    /// After `closes`.
    Closed,
    SoldOut,
}

/// How a room stands.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RoomReport {
    pub name: String,
    pub phase: Phase,
    /// Places that have not been called, abandoned ones among them.
    pub waiting: u64,
    pub admitted: u64,
    pub seats_left: Option<u64>,
}

/// What one person is told.
pub(super) enum Outcome {
    /// They may go in; with a new pass and its lifetime, unless they hold one.
    Enter(Option<(Signed, u64)>),
    Wait(Standing, Option<Signed>),
}

pub(super) struct Standing {
    pub phase: Phase,
    /// People before this one. `None` without a place, and before the shuffle.
    pub ahead: Option<u64>,
    pub seats_left: Option<u64>,
    /// Milliseconds that spread the early arrivals' first requests after the opening.
    pub stagger: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Ledger {
    secret: Secret,
    steered: Option<(Steer, u64)>,
    /// Tickets below this are shuffled.
    early: u64,
    issued: u64,
    called: u64,
    admitted: u64,
    /// Called places whose seats are being held.
    held: u64,
    /// How many more may be called now. Latecomers take it below zero.
    credit: f64,
    at: u64,
    calls: VecDeque<Call>,
}

/// The places `first..end`, and a bit for each that has been taken.
#[derive(Clone, Serialize, Deserialize)]
struct Call {
    at: u64,
    first: u64,
    end: u64,
    taken: Vec<u8>,
    /// How many are not taken; `None` once they have been given to others.
    held: Option<u64>,
}

pub(super) fn millis(time: Timestamp) -> u64 {
    time.as_millisecond().unsigned_abs()
}

impl Ledger {
    pub fn new(room: &Room) -> Self {
        Self {
            secret: Secret::new(),
            steered: None,
            early: 0,
            issued: 0,
            called: 0,
            admitted: 0,
            held: 0,
            credit: room.burst.into(),
            at: 0,
            calls: VecDeque::new(),
        }
    }

    fn phase(&self, room: &Room) -> Phase {
        let opened = self.steered.map(|(_, at)| at);
        let is_over = |closes| self.at >= closes && opened < Some(closes);
        if room.seats.is_some_and(|seats| self.admitted >= seats) {
            Phase::SoldOut
        } else if matches!(self.steered, Some((Steer::Close, _))) {
            Phase::Paused
        } else if room.closes.map(millis).is_some_and(is_over) {
            Phase::Closed
        } else if opened.is_none() && room.opens.is_some_and(|opens| self.at < millis(opens)) {
            Phase::Early
        } else {
            Phase::Open
        }
    }

    fn seats_left(&self, room: &Room) -> Option<u64> {
        Some(room.seats?.saturating_sub(self.admitted + self.held))
    }

    /// Catches up with the time. Everything else starts from here.
    pub fn advance(&mut self, room: &Room, now: u64) {
        let opened = self.steered.map(|(_, at)| at).or(room.opens.map(millis));
        let since = self.at.max(opened.unwrap_or(0));
        let rate = room.admit.per_second() / 1000.0;
        // A long rest fills the burst and no more, unless people were waiting through it.
        self.credit += now.saturating_sub(since) as f64 * rate;
        self.at = self.at.max(now);
        let age = |call: &Call| self.at - call.at;
        let overdue = self
            .calls
            .iter_mut()
            .rev()
            .skip_while(|it| age(it) < HELD_FOR);
        let abandoned: u64 = overdue.map_while(|call| call.held.take()).sum();
        self.held -= abandoned;
        self.credit += abandoned as f64;
        while self.calls.front().is_some_and(|it| age(it) > HONOURED_FOR) {
            self.calls.pop_front();
        }
        self.call(room);
    }

    fn call(&mut self, room: &Room) {
        let seats = self.seats_left(room).unwrap_or(u64::MAX);
        // Sums of thousandths fall a hair short of the whole that they make.
        let count = ((self.credit + 1e-6) as u64)
            .min(self.issued - self.called)
            .min(seats);
        if count > 0 && self.phase(room) == Phase::Open {
            if self
                .calls
                .back()
                .is_none_or(|it| self.at - it.at >= ONE_CALL)
            {
                self.calls.push_back(Call {
                    at: self.at,
                    first: self.called,
                    end: self.called,
                    taken: Vec::new(),
                    held: Some(0),
                });
            }
            let call = self.calls.back_mut().expect("there is one by now");
            call.end += count;
            call.held = call.held.map(|held| held + count);
            call.taken
                .resize((call.end - call.first).div_ceil(8) as usize, 0);
            self.called += count;
            self.held += count;
            self.credit -= count as f64;
        }
        self.credit = self.credit.min(room.burst.into());
    }

    fn place(&self, ticket: u64) -> u64 {
        match ticket < self.early {
            true => self.secret.shuffled(ticket, self.early),
            false => ticket,
        }
    }

    fn standing(&self, room: &Room, ticket: Option<u64>) -> Standing {
        let phase = self.phase(room);
        let is_placed = |_: &u64| phase != Phase::Early;
        let place = ticket.filter(is_placed).map(|ticket| self.place(ticket));
        Standing {
            phase,
            ahead: place.map(|place| place.saturating_sub(self.called)),
            seats_left: self.seats_left(room),
            stagger: ticket.unwrap_or(0) / 5 % (HELD_FOR / 2),
        }
    }

    /// What is told to someone whom nothing can be done for just now.
    pub fn stalled(&self, room: &Room) -> Outcome {
        Outcome::Wait(self.standing(room, None), None)
    }

    /// The answer for a cookie, unless giving it would change the ledger.
    pub fn look(&self, room: &Room, cookie: &Signed) -> Option<Outcome> {
        match self.secret.verify(cookie)? {
            Token::Pass(until) => (until > self.at).then_some(Outcome::Enter(None)),
            Token::Ticket(ticket) => {
                let waits = ticket < self.issued && self.place(ticket) >= self.called;
                waits.then(|| Outcome::Wait(self.standing(room, Some(ticket)), None))
            }
        }
    }

    pub fn visit(&mut self, room: &Room, cookie: Option<&Signed>) -> Outcome {
        match cookie.and_then(|cookie| self.secret.verify(cookie)) {
            Some(Token::Pass(until)) if until > self.at => return Outcome::Enter(None),
            Some(Token::Ticket(ticket)) => {
                // A ledger that was restored may not have heard of the last few tickets.
                if ticket >= self.issued {
                    self.issue_up_to(room, ticket);
                }
                if let Some(outcome) = self.present(room, ticket) {
                    return outcome;
                }
            }
            _ => {}
        }
        if !matches!(self.phase(room), Phase::Early | Phase::Open) {
            return self.stalled(room);
        }
        let ticket = self.issued;
        self.issue_up_to(room, ticket);
        match self.present(room, ticket) {
            Some(enter @ Outcome::Enter(_)) => enter,
            _ => Outcome::Wait(
                self.standing(room, Some(ticket)),
                Some(self.secret.sign(Token::Ticket(ticket))),
            ),
        }
    }

    fn issue_up_to(&mut self, room: &Room, ticket: u64) {
        self.issued = ticket + 1;
        if self.phase(room) == Phase::Early && self.called == 0 {
            self.early = self.issued;
        }
        self.call(room);
    }

    /// `None` if the ticket is worth nothing any more.
    fn present(&mut self, room: &Room, ticket: u64) -> Option<Outcome> {
        let place = self.place(ticket);
        let wait = |ledger: &Self| Some(Outcome::Wait(ledger.standing(room, Some(ticket)), None));
        if place >= self.called {
            return wait(self);
        }
        let is_open = self.phase(room) == Phase::Open;
        let takes_latecomer =
            self.seats_left(room) != Some(0) && self.credit - 1.0 >= -f64::from(room.burst);
        let index = self.calls.partition_point(|call| call.end <= place);
        let call = self.calls.get_mut(index).filter(|it| it.first <= place)?;
        let offset = (place - call.first) as usize;
        let (byte, bit) = (&mut call.taken[offset / 8], 1 << (offset % 8));
        let mut from = self.at;
        if *byte & bit != 0 {
            // A second tab, or a response that was lost. It gains no seat and no time.
            from = call.at;
        } else {
            match &mut call.held {
                Some(held) if is_open => (*held, self.held) = (*held - 1, self.held - 1),
                None if is_open && takes_latecomer => self.credit -= 1.0,
                _ => return wait(self),
            }
            *byte |= bit;
            self.admitted += 1;
        }
        let until = from + room.pass.as_millis() as u64;
        let pass = self.secret.sign(Token::Pass(until));
        (until > self.at).then(|| Outcome::Enter(Some((pass, until - self.at))))
    }

    pub fn steer(&mut self, room: &Room, steer: Steer) {
        let now = self.at;
        if steer == Steer::Reset {
            *self = Self::new(room);
        } else {
            self.steered = Some((steer, now));
        }
        self.advance(room, now);
    }

    pub fn report(&self, room: &Room) -> RoomReport {
        RoomReport {
            name: room.name.clone(),
            phase: self.phase(room),
            waiting: self.issued - self.called,
            admitted: self.admitted,
            seats_left: room.seats.map(|seats| seats.saturating_sub(self.admitted)),
        }
    }
}
