//! Turns the HTTP process's reports into bans.
//!
//! That process faces the network, so it is believed only as to an address and a rule's name. The
//! time, the action, the ports and who may be banned at all come from the policy in force.

use std::collections::HashSet;

use anyhow::Result;
use ipnet::IpNet;
use jiff::Timestamp;
use limiter_http::internal::{BanRules, MAX_BANS, Offence};
use limiter_policy::AddressSet;
use limiter_policy::text::{counted, format_duration, format_prefix};

use super::offenders::Offenders;
use crate::change::{Change, Options};
use crate::net::route::own_addresses;
use crate::paths::Paths;
use crate::state::{Ban, Entry, EntryKind, PolicyId, Setting, StateDir, StateFile};

/// How many bans of one batch the log names.
const MAX_LOGGED: usize = 10;

#[derive(Default)]
pub(super) struct Bans {
    rules: Option<(PolicyId, BanRules)>,
    pub offenders: Offenders,
    /// This host's addresses, from which a health check or a web server may call.
    own: AddressSet,
    was_full: bool,
}

impl Bans {
    pub fn new(offenders: StateFile) -> Self {
        Self {
            offenders: Offenders::new(offenders),
            ..Self::default()
        }
    }

    /// Bans those of the offenders who may be banned, in one change.
    pub fn add(&mut self, paths: &Paths, offences: &[Offence]) -> Result<()> {
        if offences.is_empty() {
            return Ok(());
        }
        let options = Options::default();
        let near = Vec::from_iter(offences.iter().map(|it| it.address.to_canonical().into()));
        let change = Change::begin_near(paths, &options, &near)?;
        let setting = change.state().in_force();
        let Some(id) = setting.policy else {
            return Ok(());
        };
        if self.rules.as_ref().is_none_or(|(held, _)| *held != id) {
            let applied = StateDir::new(&paths.state_dir).applied(id)?;
            self.rules = Some((id, BanRules::new(&applied.policy, &applied.lists)));
        }
        let now = Timestamp::now();
        self.own = own_addresses()?.into_iter().map(IpNet::from).collect();
        self.offenders.follow(&setting.live, now);
        let entries = self.new_bans(setting, offences, now);
        if entries.is_empty() {
            return Ok(());
        }
        change.amend(|setting| {
            // The other side of a trial may still hold a ban that the side in force has lifted.
            let prefixes: HashSet<_> = entries.iter().map(|it| it.prefix).collect();
            let is_replaced = |it: &Entry| it.ban.is_some() && prefixes.contains(&it.prefix);
            setting.live.retain(|it| !is_replaced(it));
            setting.live.extend_from_slice(&entries);
        })?;
        self.offenders.remember(&entries);
        let saved = self.offenders.save();
        log(&entries, now);
        saved
    }

    fn new_bans(&mut self, setting: &Setting, offences: &[Offence], now: Timestamp) -> Vec<Entry> {
        let Some((_, rules)) = self.rules.as_ref().filter(|_| !setting.observe) else {
            return Vec::new();
        };
        self.offenders.forget(rules.longest_memory(), now);
        // Whatever an entry says of an address, it leaves nothing for a ban to add.
        let listed: AddressSet = setting.live.iter().map(|it| it.prefix).collect();
        let mut banned = HashSet::new();
        let ban = |offence: &Offence| {
            let last = |prefix| self.offenders.last(prefix);
            let (prefix, next, penalty) = rules.ban(offence, &self.own, last, now)?;
            (!listed.contains(offence.address) && banned.insert(prefix)).then(|| Entry {
                prefix,
                treatment: EntryKind::Ban,
                expires: Some(next.ends),
                note: None,
                ban: Some(Ban {
                    rule: offence.rule.clone(),
                    nth: next.nth,
                    penalty: penalty.clone(),
                }),
            })
        };
        let mut entries: Vec<_> = offences.iter().filter_map(ban).collect();

        let room = MAX_BANS.saturating_sub(setting.bans().count());
        let is_full = entries.len() > room;
        if is_full && !self.was_full {
            tracing::warn!(
                "there is room for {MAX_BANS} bans; further offenders go on getting 429s"
            );
        }
        self.was_full = is_full;
        entries.truncate(room);
        entries
    }
}

fn log(entries: &[Entry], now: Timestamp) {
    for entry in entries.iter().take(MAX_LOGGED) {
        let length = entry.expires.unwrap_or(now).duration_since(now);
        let (prefix, length) = (
            format_prefix(entry.prefix),
            format_duration(length.unsigned_abs()),
        );
        tracing::info!("banned {prefix} for {length}: {}", entry.reason());
    }
    if let more @ 1.. = entries.len().saturating_sub(MAX_LOGGED) {
        tracing::info!("banned {} besides", counted(more as u64, "address"));
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;
    use std::time::Duration;

    use super::*;
    use crate::state::Applied;

    const POLICY: &str = "
        allow = ['192.0.2.10']
        trusted_proxies = ['192.0.2.20', '2001:db8:1::20']
        [[http]]
        name = 'site'
        rate = '1/s'
        burst = 1
        escalate = { after = 1, within = '1s', for = '1min', max_for = '3min' }
        [[http]]
        name = 'watched'
        mode = 'observe'
        rate = '1/s'
        burst = 1
        escalate = { after = 1, within = '1s', for = '1min' }
        [[http]]
        name = 'mild'
        rate = '1/s'
        burst = 1";
    const START: Timestamp = Timestamp::UNIX_EPOCH;

    fn bans() -> Bans {
        let applied = Applied::from_text(POLICY.into(), Path::new("policy")).unwrap();
        Bans {
            rules: Some((applied.id, BanRules::new(&applied.policy, &applied.lists))),
            own: ["192.0.2.40/32", "2001:db8:4::40/128"]
                .into_iter()
                .map(|it| it.parse().unwrap())
                .collect(),
            ..Bans::default()
        }
    }

    fn offence(address: &str, rule: &str) -> Offence {
        Offence {
            address: address.parse().unwrap(),
            rule: rule.into(),
        }
    }

    #[test]
    fn a_report_bans_only_whom_the_policy_would() {
        let allowed = Entry {
            prefix: "192.0.2.30/32".parse().unwrap(),
            treatment: EntryKind::Allow,
            expires: None,
            note: None,
            ban: None,
        };
        let mut setting = Setting {
            live: vec![allowed],
            ..Setting::default()
        };
        for (address, rule, banned) in [
            ("192.0.2.1", "site", Some("192.0.2.1/32")),
            ("::ffff:192.0.2.1", "site", Some("192.0.2.1/32")),
            ("2001:db8:2::1", "site", Some("2001:db8:2::/64")),
            ("2001:db8:1::1", "site", Some("2001:db8:1::1/128")),
            ("192.0.2.10", "site", None),
            ("::ffff:192.0.2.20", "site", None),
            ("192.0.2.30", "site", None),
            ("192.0.2.40", "site", None),
            ("2001:db8:4::1", "site", Some("2001:db8:4::1/128")),
            ("127.0.0.1", "site", None),
            ("::", "site", None),
            ("192.0.2.1", "watched", None),
            ("192.0.2.1", "mild", None),
            ("192.0.2.1", "unknown", None),
        ] {
            let twice = [offence(address, rule), offence(address, rule)];
            let entries = bans().new_bans(&setting, &twice, START);
            let prefixes = Vec::from_iter(entries.iter().map(|it| it.prefix.to_string()));
            assert_eq!(prefixes, Vec::from_iter(banned), "{address} by {rule}");
        }
        setting.observe = true;
        assert_eq!(
            bans().new_bans(&setting, &[offence("192.0.2.1", "site")], START),
            []
        );
    }

    #[test]
    fn repeats_last_longer_until_an_unban_or_a_quiet_period() {
        let (mut bans, mut setting) = (bans(), Setting::default());
        let mut minutes_for_offence_at = |minute| {
            let now = START + Duration::from_mins(minute);
            setting.live.clear();
            bans.offenders.follow(&setting.live, now);
            setting.live = bans.new_bans(&setting, &[offence("192.0.2.1", "site")], now);
            bans.offenders.follow(&setting.live, now);
            setting.live[0]
                .expires
                .unwrap()
                .duration_since(now)
                .as_mins()
        };
        // The ban of minute 6 is lifted at minute 7, and that of minute 8 is forgotten at 13.
        let lengths = [0, 1, 3, 6, 7, 8, 13].map(&mut minutes_for_offence_at);
        assert_eq!(lengths, [1, 2, 3, 3, 1, 2, 1]);
    }

    #[test]
    fn there_are_only_so_many_bans() {
        let crowd = |network| {
            let address = |host| offence(&format!("2001:db8:{network}:{host:x}::1"), "site");
            Vec::from_iter((0..MAX_BANS - 1).map(address))
        };
        let (mut bans, mut setting) = (bans(), Setting::default());
        setting.live = bans.new_bans(&setting, &crowd(2), START);
        assert_eq!(bans.new_bans(&setting, &crowd(3), START).len(), 1);
    }
}
