//! A frame in words and figures: whole for a pipe, and in parts for the screen.

use std::io::{self, Write};

use limiter_analysis::attacks;
use limiter_analysis::document::columns;
use limiter_policy::text::{counted, format_count, printable};

use super::breakdown::Row;
use super::floods::Flood;
use super::ranking::Source;
use super::{Frame, Rates};
use crate::messages::{self, percent};

const ROWS: usize = 10;
pub(super) const RATE_HEADINGS: [&str; 3] = ["ADMITTED/s", "REFUSED/s", "WOULD REFUSE/s"];

pub(super) fn rate(per_second: f64) -> String {
    match per_second {
        0.05..9.95 => format!("{per_second:.1}"),
        _ => format_count(per_second.round() as u64),
    }
}

/// In at most four characters, with an SI prefix.
pub(super) fn short(number: f64) -> String {
    let mut scaled = number;
    for prefix in ["", "k", "M", "G"] {
        match scaled {
            ..9.95 => return format!("{scaled:.1}{prefix}"),
            ..999.5 => return format!("{scaled:.0}{prefix}"),
            _ => scaled /= 1000.0,
        }
    }
    format!("{scaled:.1}T")
}

impl Flood {
    /// What it is, and where it comes from.
    fn lines(&self) -> [String; 2] {
        let volume = self.volume;
        let possible = if self.certain { "" } else { "Possible " };
        let target = self.destination.as_deref().unwrap_or("many addresses");
        let port = self
            .port
            .as_ref()
            .map_or(String::new(), |it| format!(" {it}"));
        let outcome = match volume.would_refuse > volume.refused {
            true => format!(
                "{} would be refused",
                percent(volume.would_refuse / volume.packets)
            ),
            false => format!("{} refused", percent(volume.refused / volume.packets)),
        };
        let sampled = self.sources_sampled as u64;
        let sources = match self.spread_thin {
            true => format!(
                "sources spoofed or spread thin ({} or more)",
                format_count(sampled)
            ),
            false => format!("from {}", counted(sampled, "source")),
        };
        let (packets, bits) = (rate(volume.packets), short(volume.bits));
        [
            format!(
                "{possible}{} at {target}{port}: {packets} packets/s, {bits}bit/s",
                self.name
            ),
            format!("  {outcome}; {sources}"),
        ]
    }
}

impl Rates {
    pub(super) fn cells(self) -> [String; 3] {
        [self.admitted, self.refused, self.would_refuse].map(rate)
    }
}

impl Frame {
    pub(super) fn heading(&self) -> String {
        match self.interfaces.is_empty() {
            true => "HTTP requests only.".to_owned(),
            false => messages::attached(&self.interfaces),
        }
    }

    /// The `most` largest floods in words.
    pub(super) fn alarms(&self, most: usize) -> Vec<String> {
        let (shown, rest) = self.floods.split_at(most.min(self.floods.len()));
        let mut lines = Vec::from_iter(shown.iter().flat_map(Flood::lines));
        if !rest.is_empty() {
            let names = Vec::from_iter(rest.iter().map(|it| &*it.name));
            lines.push(format!("Also: {}", names.join(", ")));
        }
        if self.sources.spread_thin && !shown.iter().any(|it| it.spread_thin) {
            lines.push(
                "Refused sources are spoofed or spread thin: denying them will not help.".into(),
            );
        }
        lines
    }

    /// What the reader must know to make sense of the figures.
    pub(super) fn notices(&self) -> Vec<String> {
        let panic = self.observes.then(|| messages::PANIC_SWITCH.to_owned());
        let trial = self.undone_in_seconds.map(messages::on_trial);
        let drift = self.drift.iter().map(|it| format!("Drift: {it}."));
        panic
            .into_iter()
            .chain(self.attack.as_ref().map(attacks::headline))
            .chain(trial)
            .chain(drift)
            .chain(self.bans.notice())
            .collect()
    }
}

pub fn print(frame: &Frame, out: &mut impl Write) -> io::Result<()> {
    writeln!(out, "{:.0}  {}", frame.time, frame.heading())?;
    frame
        .notices()
        .iter()
        .chain(&frame.alarms(usize::MAX))
        .try_for_each(|it| writeln!(out, "{it}"))?;

    let row = |name: &str, tier: &str, rates: [String; 3], rule: &str| {
        let cells = [name, tier].map(str::to_owned).into_iter().chain(rates);
        cells.chain([rule.to_owned()]).collect()
    };
    let heading = |title, last| row(title, "TIER", RATE_HEADINGS.map(str::to_owned), last);
    let mut rows = vec![Vec::new(), heading("RULE", "")];
    rows.extend(
        frame
            .rules
            .iter()
            .map(|it| row(&it.name, it.tier.name(), it.rates.cells(), "")),
    );
    for (title, sources) in [
        ("BUSIEST CUSTOMERS", &frame.customers.busiest),
        ("MOST REFUSED CUSTOMERS", &frame.customers.most_refused),
        ("BUSIEST SOURCES", &frame.sources.busiest),
        ("MOST REFUSED SOURCES", &frame.sources.most_refused),
        ("BUSIEST SUBNETS", &frame.subnets.busiest),
        ("MOST REFUSED SUBNETS", &frame.subnets.most_refused),
    ] {
        let source = |it: &Source| {
            row(
                &printable(&it.source),
                it.tier.name(),
                it.rates.cells(),
                it.rule.as_deref().unwrap_or(""),
            )
        };
        if !sources.is_empty() {
            rows.extend([Vec::new(), heading(title, "BY")]);
            rows.extend(sources.iter().take(ROWS).map(source));
        }
    }
    columns(&rows, |column| (2..5).contains(&column))
        .try_for_each(|line| writeln!(out, "{line}"))?;
    print_breakdown(frame, out)?;
    writeln!(out)
}

fn print_breakdown(frame: &Frame, out: &mut impl Write) -> io::Result<()> {
    let row = |Row { value, volume }: &Row| {
        let share = percent(volume.packets / frame.traffic.total.packets);
        let [packets, refused, would_refuse] =
            [volume.packets, volume.refused, volume.would_refuse].map(rate);
        vec![
            value.clone(),
            share,
            packets,
            short(volume.bits),
            refused,
            would_refuse,
        ]
    };
    let mut rows = Vec::new();
    for (title, table) in frame.traffic.tables() {
        if !table.is_empty() {
            let [_, refused, would_refuse] = RATE_HEADINGS;
            let headings = [
                &title.to_uppercase(),
                "SHARE",
                "PACKETS/s",
                "BITS/s",
                refused,
                would_refuse,
            ];
            rows.extend([Vec::new(), headings.map(str::to_owned).into()]);
            rows.extend(table.iter().map(row));
        }
    }
    columns(&rows, |column| column > 0).try_for_each(|line| writeln!(out, "{line}"))
}
