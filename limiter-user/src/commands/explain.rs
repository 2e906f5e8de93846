//! `limiter explain`.

use std::io::{self, Write};

use anyhow::Result;
use jiff::SignedDuration;
use limiter_policy::text::{counted, format_count, format_prefix, printable, series};
use limiter_policy::{Mode, Tier};
use limiter_user::explain::{AddressStatus, Bucket, Explanation, NamedExplanation};
use limiter_user::messages;
use limiter_user::paths::Paths;
use limiter_user::recent::Refusals;
use limiter_user::sampled_event::{DENIED, FRAGMENTS, TURNED_AWAY, Verdict};

use super::caller::{self, CallerArg};
use super::report;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    caller: caller::Args,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Args {
    pub fn run(self, paths: &Paths) -> Result<()> {
        let out = &mut io::stdout();
        match (self.caller.read()?, self.json) {
            (CallerArg::Address(it), true) => report::json(&Explanation::gather(paths, it)?),
            (CallerArg::Address(it), false) => Ok(print(&Explanation::gather(paths, it)?, out)?),
            (CallerArg::Named(it), true) => report::json(&NamedExplanation::gather(paths, it)?),
            (CallerArg::Named(it), false) => {
                Ok(print_named(&NamedExplanation::gather(paths, it)?, out)?)
            }
        }
    }
}

/// `None` if no rule would refuse it now.
fn verdict_of_rules(rules: &[Bucket]) -> Option<String> {
    let exhausted = |mode| {
        let rules = rules
            .iter()
            .filter(|it| it.is_exhausted() && it.mode == mode);
        let names = series(rules.map(|rule| format!("`{}`", rule.name)), "and");
        Some(names).filter(|names| !names.is_empty())
    };
    let refused = exhausted(Mode::Enforce).map(|names| format!("is being refused by {names}"));
    let too_few = |mode| {
        let rules = (rules.iter()).filter(|it| it.mode == mode && !it.too_few_for.is_empty());
        let words = rules.map(|rule| {
            let paths = series(rule.too_few_for.iter().map(|it| printable(it)), "or");
            format!("in `{}` for {paths}", rule.name)
        });
        let words = Some(series(words, "and")).filter(|words| !words.is_empty());
        words.map(|words| format!("has too few tokens left {words}"))
    };
    let observed = (exhausted(Mode::Observe).map(|names| format!("would be refused by {names}")))
        .or(too_few(Mode::Observe));
    (refused.or(too_few(Mode::Enforce))).or(observed.map(|it| it + ", but is only counted"))
}

fn print_named(it: &NamedExplanation, out: &mut impl Write) -> io::Result<()> {
    let verdict = verdict_of_rules(&it.rules).unwrap_or("is within its limits".to_owned());
    writeln!(out, "The {} {verdict}.", printable(&it.caller))?;
    if it.observes {
        writeln!(out, "{}", messages::PANIC_SWITCH)?;
    }
    it.rules.iter().try_for_each(|rule| print_bucket(rule, out))
}

fn verdict(it: &Explanation) -> String {
    let lately = it
        .recent
        .refusals
        .iter()
        .min_by_key(|it| it.last_seconds_ago);
    let shared = series(shared_refusals(it).map(refuser), "and");
    let blocking = it.other_rules.iter().filter(|rule| rule.blocks);
    let blocking = series(blocking.map(|rule| format!("`{}`", rule.name)), "and");
    match it.standing {
        AddressStatus::Allowed => "is allowed, so nothing limits it".to_owned(),
        AddressStatus::Denied => "is denied".to_owned(),
        AddressStatus::Banned => "is banned from the HTTP ports, for ignoring refusals".to_owned(),
        AddressStatus::WouldDeny => "would be denied, but is only counted".to_owned(),
        AddressStatus::Ruled if let Some(verdict) = verdict_of_rules(&it.rules) => verdict,
        AddressStatus::Ruled if let Some(last) = lately => {
            let ago = seconds(last.last_seconds_ago);
            format!(
                "{} by {} {ago} ago",
                were_refused(last, "was"),
                refuser(last)
            )
        }
        AddressStatus::Ruled if !shared.is_empty() => {
            format!("may have been refused by {shared}, whose tokens it shares with others")
        }
        AddressStatus::Ruled if !blocking.is_empty() => format!(
            "is within its limits, though {blocking} would block any of its packets that match"
        ),
        AddressStatus::Ruled if it.rules.is_empty() && it.other_rules.is_empty() => {
            "is under no rule".to_owned()
        }
        AddressStatus::Ruled => "is within its limits".to_owned(),
    }
}

/// What its shared rules have enforced on anyone, if its own samples are too few to go by.
fn shared_refusals(it: &Explanation) -> impl Iterator<Item = &Refusals> {
    const TELLING_SAMPLES: u64 = 20;
    let is_unclear = !it.recent.exact && it.recent.samples < TELLING_SAMPLES;
    it.recent.all_refusals.iter().filter(move |refusals| {
        let own = it.rules.iter().map(|rule| (rule.shared, &rule.name));
        let mut rules = own.chain(it.other_rules.iter().map(|rule| (rule.shared, &rule.name)));
        is_unclear
            && (refusals.tier, refusals.verdict) == (Tier::Packet, Verdict::Refused)
            && rules.any(|(is_shared, name)| is_shared && Some(name) == refusals.rule.as_ref())
    })
}

fn refuser(refusals: &Refusals) -> String {
    match refusals.rule.as_deref() {
        None => "a rule that has since changed".to_owned(),
        Some(DENIED) => "a deny entry or a ban".to_owned(),
        Some(FRAGMENTS) => "the rule that refused the first fragment".to_owned(),
        Some(TURNED_AWAY) => "a 429 from XDP".to_owned(),
        Some(name) => format!("`{name}`"),
    }
}

fn were_refused(refusals: &Refusals, verb: &str) -> String {
    match refusals.verdict {
        Verdict::WouldRefuse => "would have been refused".to_owned(),
        _ => format!("{verb} refused"),
    }
}

fn seconds(count: u64) -> String {
    format!("{:#}", SignedDuration::from_secs(count.max(1) as i64))
}

fn print_history(it: &Explanation, out: &mut impl Write) -> io::Result<()> {
    let recent = &it.recent;
    if recent.seconds == 0 {
        return Ok(());
    }
    writeln!(out, "\nIn the last {}:", seconds(recent.seconds))?;
    let mut print = |refusals: &Refusals, whose: &str| {
        let count = format_count(refusals.count);
        let about = if recent.exact { "" } else { "About " };
        let amount = match refusals.share {
            Some(share) => format!("{about}{count} ({})", messages::percent(share)),
            None => format!("At least {count}"),
        };
        let things = match refusals.tier {
            Tier::Packet => "packets",
            Tier::Http => "requests",
        };
        let verb = if refusals.count == 1 { "was" } else { "were" };
        let (refused, by) = (were_refused(refusals, verb), refuser(refusals));
        let ago = seconds(refusals.last_seconds_ago);
        writeln!(
            out,
            "  {amount} of {whose} {things} {refused} by {by}, the last {ago} ago."
        )
    };
    recent.refusals.iter().try_for_each(|it| print(it, "its"))?;
    shared_refusals(it).try_for_each(|it| print(it, "all callers'"))?;
    if !recent.refusals.is_empty() {
        return Ok(());
    }
    match (recent.samples, recent.exact) {
        (0, true) => writeln!(out, "  Nothing arrived from it."),
        (_, true) => writeln!(out, "  Nothing that it sent was refused."),
        (0, false) => writeln!(out, "  Nothing from it was sampled."),
        (count, false) => writeln!(
            out,
            "  No refusal is among its {}.",
            counted(count, "sample")
        ),
    }
}

fn print(it: &Explanation, out: &mut impl Write) -> io::Result<()> {
    writeln!(out, "{} {}.", it.address, verdict(it))?;
    if it.tiers.is_empty() {
        writeln!(
            out,
            "Nothing is enforced now: limiter is neither attached nor serving HTTP."
        )?;
    }
    if it.observes {
        writeln!(out, "{}", messages::PANIC_SWITCH)?;
    }
    let lists: Vec<_> = it.lists.iter().map(|name| format!("@{name}")).collect();
    for (lead, names) in [
        ("It is in", &lists),
        ("The policy allows", &it.allowed_by),
        ("The policy denies", &it.denied_by),
    ] {
        if !names.is_empty() {
            writeln!(out, "{lead} {}.", series(names, "and"))?;
        }
    }
    for entry in &it.entries {
        let reason = Some(entry.reason()).filter(|it| !it.is_empty());
        let note = reason.map_or(String::new(), |it| format!(": {it}"));
        let (kind, prefix) = (entry.treatment.name(), format_prefix(entry.prefix));
        writeln!(
            out,
            "A live entry says {kind} {prefix} ({}){note}",
            report::time_left(entry)
        )?;
    }
    if it.trusted_proxy {
        writeln!(
            out,
            "It is a trusted proxy: packet rules pass it, and it may name the client."
        )?;
    }
    if it.tiers.contains(&Tier::Packet) && it.standing == AddressStatus::Ruled {
        let rank = match (it.known, it.verified) {
            (_, true) => "a known caller, verified by a handshake: it goes first",
            (true, _) => "a known caller, but not verified: it goes after verified ones",
            _ => "not a known caller: it goes last",
        };
        writeln!(
            out,
            "It is {rank} when a shared packet rule is out of tokens."
        )?;
    }
    print_history(it, out)?;
    for rule in &it.other_rules {
        writeln!(
            out,
            "\n{} (packet): it depends on the packet\n  {}",
            rule.name, rule.words
        )?;
    }
    it.rules.iter().try_for_each(|rule| print_bucket(rule, out))
}

fn print_bucket(rule: &Bucket, out: &mut impl Write) -> io::Result<()> {
    let [tokens, burst] = [rule.tokens, rule.burst].map(format_count);
    let unit = if rule.counts_bytes { "bytes" } else { "tokens" };
    let in_flight =
        (rule.in_flight).map(|it| format!("{} of {} requests in flight", it.requests, it.limit));
    let left = format!("{tokens} of {burst} {unit} left");
    let state = match in_flight {
        Some(in_flight) if rule.burst == 0 => in_flight,
        Some(in_flight) => format!("{in_flight}, {left}"),
        None => left,
    };
    write!(out, "\n{} ({}): {state}", rule.name, rule.tier.name())?;
    let wait = match rule.wait_seconds {
        seconds @ ..1.0 => SignedDuration::from_millis((seconds * 1e3).ceil() as i64),
        seconds => SignedDuration::from_secs(seconds.ceil() as i64),
    };
    if !wait.is_zero() {
        write!(out, ", and the next in {wait:#}")?;
    }
    writeln!(out, "\n  {}", rule.words)
}
