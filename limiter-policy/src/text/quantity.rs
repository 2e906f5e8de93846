//! Rates, bursts, sizes and durations. Decimals are kept as exact fractions.

use std::time::Duration;

use limiter_common::rate::{Burst, Rate, Unit};

use super::{TextError, quoted};

const SECOND: u128 = 1_000_000_000;

/// The period of a rate such as `1000/month`: the average month. A window follows the calendar instead.
pub const MONTH: Duration = Duration::from_secs(2_629_746);

/// Nanoseconds in each unit, and its names. The first name is the one printed.
const TIME_UNITS: [(u128, &[&str]); 8] = [
    (604_800 * SECOND, &["week", "weeks", "w"]),
    (86_400 * SECOND, &["day", "days", "d"]),
    (3600 * SECOND, &["h", "hr", "hrs", "hour", "hours"]),
    (60 * SECOND, &["min", "mins", "m", "minute", "minutes"]),
    (SECOND, &["s", "sec", "secs", "second", "seconds"]),
    (1_000_000, &["ms"]),
    (1000, &["us", "µs"]),
    (1, &["ns"]),
];

/// Bits in each unit, largest first.
const SIZE_UNITS: [(u128, &str); 14] = [
    (8 << 40, "TiB"),
    (8_000_000_000_000, "TB"),
    (1_000_000_000_000, "Tbit"),
    (8 << 30, "GiB"),
    (8_000_000_000, "GB"),
    (1_000_000_000, "Gbit"),
    (8 << 20, "MiB"),
    (8_000_000, "MB"),
    (1_000_000, "Mbit"),
    (8 << 10, "KiB"),
    (8000, "kB"),
    (1000, "kbit"),
    (8, "B"),
    (1, "bit"),
];

/// A number in lowest terms.
#[derive(Clone, Copy)]
struct Fraction {
    over: u128,
    under: u128,
}

impl Fraction {
    fn new(over: u128, under: u128) -> Self {
        let (mut divisor, mut rest) = (over, under);
        while rest != 0 {
            (divisor, rest) = (rest, divisor % rest);
        }
        Self {
            over: over / divisor,
            under: under / divisor,
        }
    }

    /// Splits a leading decimal number from what follows it. Its size leaves room to scale it.
    fn leading(text: &str) -> Option<(Self, &str)> {
        let rest = text.trim_start_matches(|c: char| c.is_ascii_digit() || matches!(c, '.' | '_'));
        let number = text[..text.len() - rest.len()].replace('_', "");
        let (whole, decimals) = number.split_once('.').unwrap_or((&number, ""));
        let over: u64 = format!("{whole}{decimals}").parse().ok()?;
        let under = 10_u64.checked_pow(decimals.len().try_into().ok()?)?;
        Some((Self::new(over.into(), under.into()), rest.trim_start()))
    }
}

/// Reads `20`, or a size such as `1.5MB`.
fn parse_amount(text: &str, example: &str) -> Result<(Fraction, Unit), TextError> {
    let bad = |cause: &str, help: &str| TextError::new(format!("{} {cause}", quoted(text)), help);
    let (number, unit) = Fraction::leading(text)
        .ok_or_else(|| bad("is not a positive number of up to 19 digits", example))?;
    if unit.is_empty() {
        return Ok((number, Unit::Events));
    }
    if unit.starts_with(',') {
        return Err(bad(
            "has a comma, which could mark thousands or decimals",
            "write 1000 for a thousand, and 0.5 for a half",
        ));
    }
    if unit.len() <= 2 && unit.ends_with('b') {
        return Err(bad(
            "could be bits or bytes",
            "write kbit, Mbit or Gbit for bits, and kB, MB or GB for bytes",
        ));
    }
    let (bits, _) = SIZE_UNITS
        .iter()
        .find(|(_, name)| name.eq_ignore_ascii_case(unit))
        .ok_or_else(|| bad("has an unknown unit", example))?;
    let bytes = Fraction::new(number.over * bits, number.under * 8);
    Ok((bytes, Unit::Bytes))
}

/// Reads `10/s`, `5/min`, `100/10s`, `0.5/s` or `100Mbit/s`.
pub fn parse_rate(text: &str) -> Result<Rate, TextError> {
    const EXAMPLE: &str = "write a rate such as \"10/s\", \"5/min\", \"100/10s\" or \"100Mbit/s\"";
    let text = text.trim();
    let bad = |cause: &str, help: &str| {
        TextError::new(format!("the rate {} {cause}", quoted(text)), help)
    };
    let Some((amount, period)) = text.split_once('/') else {
        let amount: String = text.split_whitespace().collect();
        let help = match parse_amount(text, EXAMPLE) {
            Ok(_) => &format!(
                "write \"{amount}/s\", \"{amount}/min\", \"{amount}/h\" or \"{amount}/day\""
            ),
            Err(_) => EXAMPLE,
        };
        return Err(bad("has no unit of time", help));
    };
    let (amount, unit) = parse_amount(amount.trim_end(), EXAMPLE)?;
    let period = period.trim_start();
    let names_months = period.to_ascii_lowercase().contains("month");
    let month = period.eq_ignore_ascii_case("month") || period.eq_ignore_ascii_case("1month");
    let period = nanoseconds(period)
        .or_else(|| time_unit(period))
        .or((month && amount.under == 1).then_some(MONTH.as_nanos()))
        .ok_or_else(|| match names_months {
            true => bad(
                "is not a whole number for one month",
                "write it as \"1000/month\", or give the period in days, as in \"1000/90d\"",
            ),
            false => bad("has an unknown unit of time", EXAMPLE),
        })?;
    if amount.over == 0 || period == 0 {
        return Err(bad(
            "holds a zero",
            "give a rate above zero; to refuse a source altogether, put it in `deny`",
        ));
    }
    let rate = || {
        let period = period.checked_mul(amount.under)?.try_into().ok()?;
        let period = Duration::from_nanos(period);
        Rate::new(amount.over.try_into().ok()?, unit, period)
    };
    rate().ok_or_else(|| bad("is out of range", EXAMPLE))
}

/// A decimal rate comes back as the fraction that it is: `0.5/s` as `1/2s`.
pub fn format_rate(rate: Rate) -> String {
    let (count, unit) = largest_time_unit(rate.period().as_nanos());
    let amount = format_amount(rate.amount(), rate.unit());
    match count {
        _ if rate.period() == MONTH => format!("{amount}/month"),
        1 => format!("{amount}/{unit}"),
        _ => format!("{amount}/{}", format_duration(rate.period())),
    }
}

/// Reads `20` or `1MB`, and says which of the two kinds it was.
pub fn parse_burst(text: &str) -> Result<(Burst, Unit), TextError> {
    const EXAMPLE: &str = "write how many may arrive at once, such as 20, or \"1MB\" for bytes";
    let (amount, unit) = parse_amount(text.trim(), EXAMPLE)?;
    let whole = u64::try_from(amount.over)
        .ok()
        .filter(|_| amount.under == 1);
    let burst = whole.and_then(Burst::new).ok_or_else(|| {
        let cause = format!(
            "the burst {} is not a whole number above zero",
            quoted(text)
        );
        TextError::new(cause, EXAMPLE)
    })?;
    Ok((burst, unit))
}

pub fn format_burst(burst: Burst, unit: Unit) -> String {
    format_amount(burst.get(), unit)
}

fn format_amount(amount: u64, unit: Unit) -> String {
    match unit {
        Unit::Events => amount.to_string(),
        Unit::Bytes => format_size(amount),
    }
}

/// Bytes, exactly, in the largest unit that divides them.
pub fn format_size(bytes: u64) -> String {
    let bits = u128::from(bytes) * 8;
    let divides = |&(unit, _): &(u128, &str)| bits >= unit && bits.is_multiple_of(unit);
    let (unit, name) = SIZE_UNITS.into_iter().find(divides).unwrap_or((8, "B"));
    format!("{}{name}", bits / unit)
}

/// Reads `60s`, `10min`, `1.5h`, `1h30m` or `7d`. Zero is refused.
pub fn parse_duration(text: &str) -> Result<Duration, TextError> {
    let text = text.trim();
    let cause = match nanoseconds(text).map(u64::try_from) {
        Some(Ok(0)) => "is zero",
        Some(Ok(nanos)) => return Ok(Duration::from_nanos(nanos)),
        Some(Err(_)) => "is longer than 584 years",
        None if text.parse::<f64>().is_ok() => "has no unit of time",
        None => "is not a duration",
    };
    Err(TextError::new(
        format!("{} {cause}", quoted(text)),
        "write a duration such as 500ms, 30s, 10min, 1h or 7d",
    ))
}

/// Exact, in the largest unit that divides it.
pub fn format_duration(duration: Duration) -> String {
    match largest_time_unit(duration.as_nanos()) {
        (0, _) => "0s".to_owned(),
        (weeks, "week") => format!("{}d", weeks * 7),
        (days, "day") => format!("{days}d"),
        (count, unit) => format!("{count}{unit}"),
    }
}

fn largest_time_unit(nanos: u128) -> (u128, &'static str) {
    let (unit, names) = TIME_UNITS
        .into_iter()
        .find(|(unit, _)| nanos.is_multiple_of(*unit))
        .expect("one nanosecond divides everything");
    (nanos / unit, names[0])
}

fn time_unit(name: &str) -> Option<u128> {
    let named = |names: &[&str]| names.iter().any(|known| known.eq_ignore_ascii_case(name));
    let found = TIME_UNITS.into_iter().find(|(_, names)| named(names));
    found.map(|(nanos, _)| nanos)
}

/// Adds up one or more pairs of number and unit.
fn nanoseconds(mut text: &str) -> Option<u128> {
    let mut total = 0_u128;
    loop {
        let (number, rest) = Fraction::leading(text)?;
        let after = rest.trim_start_matches(char::is_alphabetic);
        let unit = time_unit(&rest[..rest.len() - after.len()])?;
        total = total.checked_add(number.over * unit / number.under)?;
        text = after.trim_start();
        if text.is_empty() {
            return Some(total);
        }
    }
}
