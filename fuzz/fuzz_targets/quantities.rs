//! A value that is read prints as text that reads back the same. Any other gets a harmless message.

#![no_main]

use std::fmt::Debug;

use limiter_fuzz::assert_printable;
use limiter_policy::text::{self, TextError};

fn round_trip<T: PartialEq + Debug>(
    input: &str,
    parse: fn(&str) -> Result<T, TextError>,
    format: fn(&T) -> String,
) {
    match parse(input) {
        Ok(value) => assert_eq!(parse(&format(&value)), Ok(value)),
        Err(error) => assert_printable(error),
    }
}

libfuzzer_sys::fuzz_target!(|input: &str| {
    round_trip(input, text::parse_rate, |it| text::format_rate(*it));
    round_trip(input, text::parse_burst, |it| {
        text::format_burst(it.0, it.1)
    });
    round_trip(input, text::parse_duration, |it| text::format_duration(*it));
    round_trip(input, text::parse_prefix, |it| text::format_prefix(*it));
    round_trip(input, text::parse_ports, text::format_ports);
});
