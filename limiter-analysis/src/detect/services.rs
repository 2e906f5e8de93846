//! The UDP ports that the host serves, whether or not the baseline has seen their customers.
//!
//! A standby has had no customers yet, and a VPN's are nearly all in sessions.

use std::collections::{BTreeSet, VecDeque};

use limiter_common::packet::UDP;
use limiter_common::traffic::Traffic;
use limiter_common::verdict::samples::Sample;

use super::matcher::Matcher;
use super::record::{Field, Observed, Record, distinct};

const MAX_SESSION_RECORDS: usize = 1024;
/// So that one busy second does not push the others out.
const SESSION_RECORDS_A_STEP: usize = 4;

#[derive(Default)]
pub struct Services {
    pub open_ports: BTreeSet<u16>,
    /// Packets of sessions, as they would look from a new address. The newest are last.
    sessions: VecDeque<Record>,
    taken_in_step: usize,
}

impl Services {
    pub fn observe(&mut self, sample: &Sample) {
        let is_session = (sample.traffic, sample.protocol) == (Traffic::Session as u8, UDP);
        if !is_session || self.taken_in_step == SESSION_RECORDS_A_STEP {
            return;
        }
        self.taken_in_step += 1;
        if self.sessions.len() == MAX_SESSION_RECORDS {
            self.sessions.pop_front();
        }
        let roamed = Sample {
            traffic: Traffic::Udp as u8,
            ..*sample
        };
        self.sessions.push_back(Observed::from(&roamed).record);
    }

    pub fn end_step(&mut self) {
        self.taken_in_step = 0;
    }

    pub fn sessions(&self) -> impl Iterator<Item = &Record> {
        self.sessions.iter()
    }

    /// Whether it covers a served port, and could describe customers there.
    pub fn are_exposed_to(&self, matcher: &Matcher) -> bool {
        !matcher.is_specific() && (self.ports().iter()).any(|it| matcher.admits(Field::Port, *it))
    }

    /// In order.
    pub fn ports(&self) -> Vec<u16> {
        let of_sessions = self.sessions().map(|it| it.get(Field::Port));
        distinct(of_sessions.chain(self.open_ports.iter().copied()))
    }
}
