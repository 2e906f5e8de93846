//! Finds the signatures of the traffic that no rule matches yet, and rejects the doubtful ones.

use std::collections::BTreeMap;

use limiter_common::action::Action;
use limiter_common::packet::{Fragment, PAYLOAD_BYTES};
use limiter_common::traffic::Traffic;

use super::attack::NoRule;
use super::evidence::{Anomaly, FASTEST_CLIENT, Payloads, are_conversations, are_known};
use super::induce::{
    NEARLY_ALL, grow, narrow_fields, narrow_payload, narrow_protocols, spare_ports, spare_sessions,
    targets,
};
use super::matcher::{Matcher, Test};
use super::record::{Field, Kind, Observed, Record, by_frequency, callers, distinct, packets};
use super::services::Services;

/// The share of normal traffic that one signature may match.
const MAX_NORMAL_SHARE: f64 = 0.0004;
/// Signatures for less of a surge than this describe the rarer customers in a crowd.
const MOST_OF_A_SURGE: f64 = 2.0 / 3.0;
const MIN_SAMPLES: usize = 24;
const MAX_SIGNATURES_A_GROUP: usize = 6;
/// The baseline knows a service once it has seen this many of its callers.
const FAMILIAR_CALLERS: usize = 30;
/// A UDP port with this many samples in the baseline is served, whether or not it is open here.
const SERVED_SAMPLES: usize = 100;
/// The share of a served UDP port's callers that a signature may match any packet of.
const MAX_CALLER_SHARE: f64 = 0.01;
/// Seconds for real clients to finish their handshakes, and for the host to rank UDP callers.
const HANDSHAKE_TIME: f64 = 0.15;
const RANKING_TIME: f64 = 10.0;
/// After this many signatures for one service, the flood is varying the details that they name.
const DETAILED_SIGNATURES: usize = 3;

pub struct Search<'a> {
    /// The window's samples that no rule matches, from callers that a rule could refuse.
    pub samples: &'a [&'a Observed],
    pub seconds: f64,
    /// Of all the window's traffic, and of the part that rules match.
    pub rate: f64,
    pub covered_rate: f64,
    /// The least rate of an attack.
    pub floor: f64,
    pub services: &'a Services,
    pub normal: &'a [&'a Record],
    /// `None` without a baseline.
    pub normal_rate: Option<f64>,
    /// An upper estimate of the connections a second that are opened beyond the usual.
    pub handshake_rate: f64,
    pub sees_handshakes: bool,
    pub attack_seconds: f64,
    pub in_force: &'a [&'a Matcher],
}

pub struct Found {
    pub matcher: Matcher,
    pub action: Action,
    pub rate: f64,
    pub normal_share: f64,
    /// It is safe only while none of its UDP ports is served.
    pub is_for_closed_ports: bool,
}

impl Found {
    pub fn spares_normal_traffic(&self) -> bool {
        self.normal_share <= MAX_NORMAL_SHARE
    }
}

/// Samples that are searched together.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Group {
    kind: Kind,
    is_ipv6: bool,
    anomaly: Option<Anomaly>,
    /// `None` for all the ports that get little each.
    port: Option<u16>,
}

impl Search<'_> {
    /// The heaviest first, or why the heaviest group has none.
    pub fn run(&self) -> Result<Vec<Found>, NoRule> {
        let service = |record: &Record| (record.kind, record.get(Field::Port));
        let plain = self
            .samples
            .iter()
            .filter(|it| Anomaly::of(&it.record).is_none());
        let mut busy = by_frequency(plain.map(|it| service(&it.record)));
        busy.retain(|((kind, _), count)| kind.has_ports() && count * 25 >= self.samples.len());
        let group_of = |record: &Record| {
            let anomaly = Anomaly::of(record);
            let is_busy = anomaly.is_none() && busy.iter().any(|(it, _)| *it == service(record));
            Group {
                kind: record.kind,
                is_ipv6: record.is_ipv6,
                anomaly,
                port: is_busy.then(|| record.get(Field::Port)),
            }
        };
        let mut groups = BTreeMap::<Group, (Vec<&Observed>, f64)>::new();
        for sample in self.samples {
            groups
                .entry(group_of(&sample.record))
                .or_default()
                .0
                .push(sample);
        }
        let normal_rate = self.normal_rate.unwrap_or(0.0);
        for record in self.normal {
            if let Some((_, usual)) = groups.get_mut(&group_of(record)) {
                *usual += normal_rate / self.normal.len() as f64;
            }
        }

        let (mut found, mut failure) = (Vec::new(), (0.0, NoRule::LikeCustomers));
        for (group, (samples, usual)) in groups {
            let excess = self.rate_of(&samples) - usual;
            if samples.len() < MIN_SAMPLES || excess < usual.max(self.rate / 500.0) {
                continue;
            }
            match self.in_group(group, &samples, usual) {
                Ok(signatures) => found.extend(signatures),
                Err(why) if excess > failure.0 => failure = (excess, why),
                Err(_) => {}
            }
        }
        // A crowd brings a little of everything, including what the baseline has never seen.
        let explained = self.covered_rate + found.iter().map(|it| it.rate).sum::<f64>();
        let has_cookies = found.iter().any(|it| it.action == Action::Challenge);
        if explained < (self.rate - normal_rate) / 4.0 && has_cookies {
            found.retain(|it| it.action == Action::Challenge);
        } else if explained < (self.rate - normal_rate) / 4.0 || found.is_empty() {
            return Err(failure.1);
        }
        found.sort_by(|a, b| b.rate.total_cmp(&a.rate));
        Ok(found)
    }

    fn rate_of(&self, samples: &[&Observed]) -> f64 {
        packets(samples.iter().copied()) / self.seconds
    }

    fn in_group(
        &self,
        group: Group,
        samples: &[&Observed],
        usual: f64,
    ) -> Result<Vec<Found>, NoRule> {
        let mut scope = Matcher::new(group.kind, group.is_ipv6);
        let is_syn = group.kind.traffic() == Traffic::TcpSyn;
        if let Some(test) = group.anomaly.and_then(|anomaly| anomaly.test(samples)) {
            scope.add(test);
        }
        if is_syn && group.anomaly.is_none() && self.are_handshakes_finishing() {
            return Err(NoRule::RealClients);
        }
        // A system's SYNs are the same at every port, so a new port does not set them apart.
        if let Some(port) = group.port.filter(|_| !is_syn) {
            scope.add(Test::equals(Field::Port, port));
        }
        let normal = Vec::from_iter(self.normal_in(&scope));
        self.separate(group, &scope, samples, &normal, usual)
            .or_else(|why| match why {
                _ if is_syn && self.attack_seconds < HANDSHAKE_TIME => {
                    Err(NoRule::AwaitingHandshakes)
                }
                _ if is_syn => (self.cookies(scope, samples, usual).map(|it| vec![it])).ok_or(why),
                NoRule::LikeCustomers | NoRule::NoBaseline
                    if self.has_few_senders(samples, usual) =>
                {
                    Err(NoRule::FewSenders)
                }
                _ => Err(why),
            })
    }

    fn normal_in<'m>(&'m self, matcher: &'m Matcher) -> impl Iterator<Item = Record> + 'm {
        (self.normal.iter())
            .filter(|record| record.kind == matcher.kind)
            .map(|record| record.in_family(matcher.is_ipv6))
            .filter(|record| matcher.matches_record(record))
    }

    fn share_of(&self, matches: usize) -> f64 {
        matches as f64 / self.normal.len().max(1) as f64
    }

    fn separate(
        &self,
        group: Group,
        scope: &Matcher,
        samples: &[&Observed],
        normal: &[Record],
        usual: f64,
    ) -> Result<Vec<Found>, NoRule> {
        let is_syn = group.kind.traffic() == Traffic::TcpSyn;
        let is_plain_udp = group.kind.traffic() == Traffic::Udp && group.anomaly.is_none();
        let is_familiar = callers(normal) >= FAMILIAR_CALLERS;
        if group.anomaly.is_none() && (self.normal_rate.is_none() || is_syn && !is_familiar) {
            return Err(NoRule::NoBaseline);
        }
        // Half the callers are held out, to show how a signature treats customers it never saw.
        let training = Vec::from_iter(
            normal
                .iter()
                .filter(|it| !is_familiar || it.caller & 1 == 0),
        );
        let mut fields = group.kind.fields().to_vec();
        fields.retain(|field| !is_syn || *field != Field::Port);
        if group.anomaly.is_none() && self.have_ports_of_their_own(samples) {
            fields.retain(|field| *field != Field::SourcePort);
        }
        let earlier = self.in_force.iter().filter(|it| {
            it.kind == group.kind
                && scope
                    .within
                    .iter()
                    .all(|(field, set)| it.within.get(field) == Some(set))
        });
        let (details, bytes) = match is_familiar && earlier.count() >= DETAILED_SIGNATURES {
            true => (&[Field::Port][..group.kind.has_ports().into()], 0),
            false => (group.kind.fields(), PAYLOAD_BYTES),
        };

        let (mut rest, mut found, mut why) = (samples.to_vec(), Vec::new(), NoRule::LikeCustomers);
        let excess = self.rate_of(samples) - usual;
        while found.len() < MAX_SIGNATURES_A_GROUP && self.rate_of(&rest) - usual > excess / 200.0 {
            let mut matcher = scope.clone();
            grow(&mut matcher, &rest, &training, &fields, is_familiar);
            let mut flood = Vec::from_iter(rest.iter().copied().filter(|it| matcher.matches(it)));
            if flood.len() < MIN_SAMPLES {
                break;
            }
            narrow_fields(&mut matcher, &flood, details, NEARLY_ALL);
            if group.kind.has_ports() {
                narrow_payload(&mut matcher, &flood, &training, bytes);
            }
            narrow_protocols(&mut matcher, &flood);
            matcher.to = targets(&flood);
            if is_plain_udp && let Err(cause) = self.spare_services(&mut matcher, normal) {
                why = cause;
                break;
            }
            flood.retain(|it| matcher.matches(it));
            if flood.len() < MIN_SAMPLES {
                break;
            }
            let matches = normal
                .iter()
                .filter(|it| matcher.matches_record(it))
                .count();
            let (normal_share, rate) = (self.share_of(matches), self.rate_of(&flood));
            // It must have grown far more than traffic as a whole.
            if normal_share > MAX_NORMAL_SHARE || rate / self.rate < 20.0 * normal_share {
                break;
            }
            let is_known_service = group.port.is_some() && is_familiar;
            // Customers keep joining during an attack, and earn no rank while it has rules.
            let are_bystanders = group.anomaly.is_none()
                && are_conversations(&flood, rate)
                && (excess < self.floor / 2.0 || rate < (excess / 10.0).min(self.floor / 2.0));
            if are_known(&flood)
                || are_bystanders
                || !is_known_service && self.may_be_new_service(group, &flood)
            {
                why = NoRule::RealClients;
                break;
            }
            rest.retain(|sample| !matcher.matches(sample));
            found.push(Found {
                // Clients that the baseline lacks may send any SYN that is not wrong in itself.
                action: match is_syn && group.anomaly.is_none() {
                    true => Action::Challenge,
                    false => Action::Drop,
                },
                is_for_closed_ports: is_plain_udp && !self.services.are_exposed_to(&matcher),
                matcher,
                rate,
                normal_share,
            });
        }
        match found.iter().map(|it| it.rate).sum::<f64>() >= excess * MOST_OF_A_SURGE {
            true => Ok(found),
            false => Err(why),
        }
    }

    /// Narrows a signature so that it spares the customers whom the baseline lacks, or rejects it.
    fn spare_services(&self, matcher: &mut Matcher, normal: &[Record]) -> Result<(), NoRule> {
        let ports = self.services.ports();
        let Some(named) = matcher.within.get(&Field::Port) else {
            spare_ports(matcher, &ports);
            return Ok(());
        };
        if matcher.is_specific() {
            return Ok(());
        }
        for port in named.iter().flat_map(|&(low, high)| low..=high) {
            let usual = Vec::from_iter(normal.iter().filter(|it| it.get(Field::Port) == port));
            if !ports.contains(&port) && usual.len() < SERVED_SAMPLES {
                continue;
            }
            // By caller, since a handshake is a tiny share of the packets and everyone needs it.
            if callers(usual.iter().copied().filter(|it| it.is_newcomer)) < FAMILIAR_CALLERS {
                return Err(NoRule::NoBaseline);
            }
            let matched = callers(
                usual
                    .iter()
                    .copied()
                    .filter(|it| matcher.matches_record(it)),
            );
            if matched as f64 > MAX_CALLER_SHARE * callers(usual) as f64 {
                return Err(NoRule::LikeCustomers);
            }
        }
        let sessions = |matcher: &Matcher| {
            Vec::from_iter(
                self.services
                    .sessions()
                    .filter(|it| matcher.matches_record(&it.in_family(matcher.is_ipv6))),
            )
        };
        spare_sessions(matcher, &sessions(matcher));
        match sessions(matcher).is_empty() {
            true => Ok(()),
            false => Err(NoRule::LikeCustomers),
        }
    }

    /// Whether most of the surge is from senders that each go far beyond a client's pace.
    fn has_few_senders(&self, samples: &[&Observed], usual: f64) -> bool {
        let rate = self.rate_of(samples);
        let senders = by_frequency(samples.iter().map(|it| it.source));
        let rates = (senders.iter()).map(|it| rate * it.1 as f64 / samples.len() as f64);
        rates.filter(|it| *it > FASTEST_CLIENT).sum::<f64>() >= (rate - usual) * MOST_OF_A_SURGE
    }

    /// Whether these are clients who each chose a source port. A list of those describes no flood.
    fn have_ports_of_their_own(&self, samples: &[&Observed]) -> bool {
        let flows = distinct(samples.iter().map(|it| it.record.flow()));
        let ports = distinct(samples.iter().map(|it| it.record.get(Field::SourcePort)));
        2 * flows.len() <= samples.len()
            && 2 * ports.len() > flows.len()
            && are_conversations(samples, self.rate_of(samples))
    }

    /// A new service is as unlike the baseline as a flood is, so its traffic must speak for it.
    fn may_be_new_service(&self, group: Group, samples: &[&Observed]) -> bool {
        let converses = || are_conversations(samples, self.rate_of(samples));
        match (group.kind.traffic(), group.anomaly) {
            (Traffic::Udp, None) => match Payloads::of(samples) {
                Payloads::Junk | Payloads::Identical => {
                    converses() && !self.should_be_known(samples)
                }
                Payloads::Structured => {
                    converses() || group.port.is_some() && !self.has_odd_senders(group, samples)
                }
            },
            (Traffic::Udp, Some(Anomaly::FirstFragment)) => {
                converses() && Payloads::of(samples) == Payloads::Structured
            }
            // Whole datagrams are judged by their first fragments.
            (_, Some(Anomaly::LaterFragment)) => {
                let is_first =
                    |it: &&&Observed| it.record.get(Field::Fragment) == Fragment::First as u16;
                let senders = distinct(self.samples.iter().filter(is_first).map(|it| it.source));
                let whole = samples
                    .iter()
                    .filter(|it| senders.binary_search(&it.source).is_ok());
                10 * whole.count() >= samples.len()
            }
            _ => false,
        }
    }

    /// Whether real clients would have a rank by now. None is earned while a rule is in force, so
    /// then only callers of an address that is under attack are held to it.
    fn should_be_known(&self, samples: &[&Observed]) -> bool {
        let is_attacked = |sample: &&Observed| {
            let mut targets = self.in_force.iter().flat_map(|it| &it.to);
            targets.any(|it| it.contains(&sample.destination))
        };
        self.attack_seconds >= RANKING_TIME
            && (self.in_force.is_empty() || samples.iter().all(is_attacked))
    }

    /// Whether the fields that do not depend on the service set these apart from all customers.
    fn has_odd_senders(&self, group: Group, samples: &[&Observed]) -> bool {
        let mut matcher = Matcher::new(group.kind, group.is_ipv6);
        let normal = Vec::from_iter(self.normal_in(&matcher));
        let training = Vec::from_iter(normal.iter().filter(|it| it.caller & 1 == 0));
        grow(
            &mut matcher,
            samples,
            &training,
            &[Field::SourcePort, Field::Ttl],
            true,
        );
        callers(&normal) >= FAMILIAR_CALLERS
            && !normal.iter().any(|it| matcher.matches_record(it))
            && 3 * samples.iter().filter(|it| matcher.matches(it)).count() >= 2 * samples.len()
    }

    fn syn_rate(&self) -> f64 {
        let syns = self.samples.iter().copied();
        packets(syns.filter(|it| it.record.kind.traffic() == Traffic::TcpSyn)) / self.seconds
    }

    fn are_handshakes_finishing(&self) -> bool {
        self.handshake_rate >= self.syn_rate() / 3.0
    }

    /// Real clients get through a SYN cookie, so its rule may match them.
    fn cookies(&self, mut matcher: Matcher, samples: &[&Observed], usual: f64) -> Option<Found> {
        let rate = self.rate_of(samples);
        let growth = self.normal_rate.map_or(0.0, |normal| {
            (self.rate - self.covered_rate - self.syn_rate()) / normal
        });
        // Where handshakes are out of sight, SYNs that grew with everything else are a crowd's.
        let is_crowd = !self.sees_handshakes && rate < 4.0 * growth * usual;
        if is_crowd || rate < (4.0 * usual).max(self.rate / 50.0) {
            return None;
        }
        let fields = matcher.kind.fields();
        narrow_fields(&mut matcher, samples, fields, 0.9);
        let flood = Vec::from_iter(samples.iter().copied().filter(|it| matcher.matches(it)));
        matcher.to = targets(&flood);
        Some(Found {
            normal_share: self.share_of(self.normal_in(&matcher).count()),
            rate: self.rate_of(&flood),
            action: Action::Challenge,
            is_for_closed_ports: false,
            matcher,
        })
    }
}
