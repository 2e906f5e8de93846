//! The steps that answer a refused packet, and that apply a ban.
//!
//! A source that has not proved its address never gets more bytes than it sent, and a reset is
//! never answered, so two hosts cannot keep each other talking.

use core::ops::ControlFlow::{Break, Continue};

use super::{Case, Reason, Step};
use crate::bucket::{Ticks, shortfall};
use crate::machine::{Machine, SynCookie};
use crate::memory::{self, Budget, Flow, Seconds, TurnedAway};
use crate::packet::{Frame, Kind, TcpFlags};
use crate::reply::cookie::Refuser;
use crate::reply::{Action, Received, Request, Segment, TooMany};
use crate::rules::{MAX_RULES, RuleSet};
use crate::standing::{self, Live};

impl<'a, M: Machine, F: Frame + ?Sized> Case<'a, M, F> {
    #[inline(always)]
    pub(super) fn apply_ban(&mut self, rules: &RuleSet) -> Step {
        let packet = &self.notes.packet;
        let is_concealed = packet.kind == Kind::Concealed;
        let Some(live) = self.live().filter(|live| {
            is_concealed || (packet.kind == Kind::Tcp && live.bans(packet.destination_port))
        }) else {
            return Continue(());
        };
        let action = Action::from_number(live.ban_action);
        if action == Action::Http429 && !packet.tcp_flags.opens() && !is_concealed {
            return Continue(());
        }
        if self.notes.selection.observes() || rules.observes != 0 {
            self.notes.reason = Reason::WouldDeny;
            return Continue(());
        }
        (self.notes.action, self.notes.refuser) = (action, Refuser::BAN);
        self.settle(Reason::Denied)
    }

    /// Carries out `notes.action`.
    #[inline(always)]
    pub(super) fn answer(&mut self, rules: &RuleSet) -> Option<()> {
        let action = self.notes.action;
        let received = Received::read(self.frame, &self.notes.packet);
        let (packet, shared) = (&self.notes.packet, self.machine.shared());
        let segment = match action {
            Action::Challenge => self.challenge(rules, received)?,
            Action::Http429 if packet.tcp_flags.opens() => {
                let cookie =
                    shared
                        .cookies
                        .make(packet, self.notes.refuser, Seconds::at(self.notes.now));
                Segment::syn_ack(packet, &received?, cookie, u16::MAX)
            }
            Action::Reject => self.reset(&received?)?,
            Action::Http429 | Action::Drop => return None,
        };
        self.send(segment, 0);
        Some(())
    }

    /// Settles a SYN that only a challenging rule has no token for.
    #[inline(always)]
    fn challenge(&mut self, rules: &RuleSet, received: Option<Received>) -> Option<Segment> {
        let rule = &rules.rules[usize::from(self.notes.refuser.0) % MAX_RULES];
        let packet = &self.notes.packet;
        let cookie = received.map_or(SynCookie::Impossible, |it| {
            self.machine.syn_cookie(packet, it.mss)
        });
        if cookie == SynCookie::NotNeeded && self.has_budget(Budget::Syns) {
            self.counters.of(rule).admitted += 1;
            self.notes.reason = Reason::Admitted;
            return None;
        }
        self.counters.of(rule).refused += 1;
        (self.notes.reason, self.notes.table_slot) = (Reason::Refused, rule.table_slot as u8);
        match cookie {
            SynCookie::Made { cookie, mss } => Some(Segment::syn_ack(
                &self.notes.packet,
                &received?,
                cookie,
                mss,
            )),
            _ => None,
        }
    }

    /// Plays the server on a connection that was accepted only to say 429. Any other goes on.
    #[inline(always)]
    pub(super) fn turn_away(&mut self, rules: &RuleSet) -> Step {
        let (packet, shared) = (&self.notes.packet, self.machine.shared());
        let (key, now) = (
            Flow::arriving(packet).key(shared),
            Seconds::at(self.notes.now),
        );
        if packet.tcp_flags.0 & (TcpFlags::SYN | TcpFlags::ACK) != TcpFlags::ACK
            || shared.memory.tcp.is_open(key, now)
        {
            return Continue(());
        }
        // The cookie proves the first segment. What follows it is known by what it acknowledges.
        let stage = shared.memory.tcp.turned_away(key, packet.acknowledged, now);
        let refuser = match stage {
            Some(TurnedAway::Told) => None,
            _ => shared.cookies.check(packet, now),
        };
        if stage.is_none() && refuser.is_none() {
            return Continue(());
        }
        self.notes.reason = Reason::TurnedAway;
        let Some(received) = Received::read(self.frame, packet) else {
            return Break(());
        };
        let (end, mut text_bytes) = (received.end(packet), 0);
        let segment = match refuser {
            Some(refuser) => {
                shared
                    .memory
                    .tcp
                    .turn_away(key, packet.acknowledged, TurnedAway::Greeted, now);
                let request = Request::read(self.frame, packet);
                if end == packet.sequence {
                    None
                } else if request != Request::NotHttp
                    && received.data_bytes > 0
                    && let Some(too_many) = self.too_many(rules, refuser)
                {
                    text_bytes = too_many.write(&mut self.counters.reply, request);
                    let after_fin = packet.acknowledged.wrapping_add(text_bytes as u32 + 1);
                    shared
                        .memory
                        .tcp
                        .turn_away(key, after_fin, TurnedAway::Told, now);
                    Some(Segment::answering(
                        packet,
                        TcpFlags::ACK | TcpFlags::PSH | TcpFlags::FIN,
                        end,
                    ))
                } else {
                    self.reset(&received)
                }
            }
            // The rest of a request is acknowledged only once the 429 has been: until then, a
            // lost 429 must make the caller send its first segment again.
            None => (stage == Some(TurnedAway::Told) && end != packet.sequence)
                .then(|| Segment::answering(packet, TcpFlags::ACK, end)),
        };
        if let Some(segment) = segment {
            self.send(segment, text_bytes);
        }
        Break(())
    }

    #[inline(always)]
    fn too_many<'r>(&self, rules: &'r RuleSet, refuser: Refuser) -> Option<TooMany<'r>>
    where
        'a: 'r,
    {
        let (packet, now) = (&self.notes.packet, self.notes.now);
        if refuser == Refuser::BAN {
            let live = self.live().filter(|live| live.banned_until.0 != 0)?;
            let name = self
                .machine
                .node(self.notes.selection.live_slot()?, live.ban_name)?;
            let (name, wait) = (bytemuck::must_cast_ref(name), live.banned_until.after(now));
            return Some(TooMany {
                name,
                name_bytes: live.ban_name_bytes,
                wait,
            });
        }
        let rule = &rules.rules[usize::from(refuser.0) % MAX_RULES];
        let bucket = rule.bucket(self.machine, packet.family, packet.source);
        let full_at = bucket.map_or(Ticks(0), |(set, key)| set.full_at(key));
        let wait = shortfall(full_at, now, self.price(rule), rule.pace.capacity());
        Some(TooMany {
            name: &rule.label.name,
            name_bytes: rule.name_bytes,
            wait,
        })
    }

    #[inline(always)]
    fn live(&self) -> Option<&'a Live> {
        let packet = &self.notes.packet;
        standing::live(
            self.machine,
            self.notes.selection,
            packet.family,
            packet.source,
        )
    }

    #[inline(always)]
    fn reset(&self, received: &Received) -> Option<Segment> {
        self.has_budget(Budget::Resets)
            .then(|| Segment::reset(&self.notes.packet, received))
    }

    #[inline(always)]
    fn has_budget(&self, budget: Budget) -> bool {
        memory::spend(
            self.machine,
            budget,
            self.notes.packet.source,
            self.notes.now,
        )
    }

    #[inline(always)]
    fn send(&mut self, segment: Segment, text_bytes: usize) {
        self.counters.reply.segment = Segment {
            text_bytes: text_bytes as u8,
            ..segment
        };
        self.notes.is_answered = true;
    }

    #[inline(always)]
    pub(super) fn build_reply(&mut self) {
        let built = self.counters.reply.build(self.frame, &self.notes.packet);
        self.notes.is_answered = built.is_some();
    }
}
