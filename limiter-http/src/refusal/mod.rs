//! Every response that the limiter gives in the application's place. None holds anything that
//! the caller sent.

mod format;

use std::sync::OnceLock;
use std::time::Duration;

use arc_swap::ArcSwapOption;
use bytes::Bytes;
pub use format::Format;
use html_escape::encode_quoted_attribute as escaped;
use http::header::{CACHE_CONTROL, CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderValue, Response, StatusCode};
use limiter_policy::http::HttpRule;
use limiter_policy::text::counted;
use serde_json::{Value, json};

use crate::Claim;
use crate::quota::{self, Fields};

pub(crate) const PAGE: &str = include_str!("page.html");
/// How many different waits keep their responses. A flooder is told the same one for a second.
const CACHED_WAITS: usize = 64;

/// Rounds up, so that a caller who waits this long is never early.
pub(crate) fn whole_seconds(wait: Duration) -> u64 {
    wait.as_secs() + u64::from(wait.subsec_nanos() > 0)
}

/// A status and a sentence, ready to be given as a page, as problem+json or as text.
#[derive(Debug)]
pub struct Notice {
    pub(crate) status: StatusCode,
    sentence: String,
    page: Option<String>,
    members: Value,
    /// The latest responses, by the low bits of their seconds, then by format.
    cached: OnceLock<Box<[[ArcSwapOption<Rendered>; 3]]>>,
}

#[derive(Debug)]
struct Rendered {
    seconds: Option<u64>,
    body: Bytes,
    retry_after: Option<HeaderValue>,
}

impl Notice {
    pub fn new(status: StatusCode, sentence: impl Into<String>) -> Self {
        Self {
            status,
            sentence: sentence.into(),
            page: None,
            members: json!({ "type": "about:blank" }),
            cached: OnceLock::new(),
        }
    }

    /// The whole response. With a `wait`, it says when to come back.
    pub fn response(&self, format: Format, wait: Option<Duration>) -> Response<Bytes> {
        let seconds = wait.map(|wait| whole_seconds(wait).max(1));
        let empty = || (0..CACHED_WAITS).map(|_| Default::default()).collect();
        let cached = &self.cached.get_or_init(empty)[seconds.unwrap_or(0) as usize % CACHED_WAITS];
        let cached = &cached[format as usize];
        let give =
            |it: &Rendered| respond(self.status, format, it.body.clone(), it.retry_after.clone());
        if let Some(rendered) = cached.load().as_deref().filter(|it| it.seconds == seconds) {
            return give(rendered);
        }
        let rendered = Rendered {
            seconds,
            body: self.body(format, seconds).into(),
            retry_after: seconds.map(HeaderValue::from),
        };
        let response = give(&rendered);
        cached.store(Some(rendered.into()));
        response
    }

    fn body(&self, format: Format, seconds: Option<u64>) -> String {
        let title = self.status.canonical_reason().unwrap_or("Request Refused");
        let advice = seconds.map(advice).unwrap_or_default();
        let both = || {
            let gap = if advice.is_empty() { "" } else { " " };
            [&self.sentence, gap, &advice].concat()
        };
        match format {
            Format::Text => both() + "\n",
            Format::Page => {
                let page = self.page.as_deref().unwrap_or(PAGE);
                let page = page.replace("{{retry_after}}", &seconds.unwrap_or(0).to_string());
                filled(&page, title, &self.sentence, &advice)
            }
            Format::Problem => {
                let mut problem = self.members.clone();
                problem["title"] = title.into();
                problem["status"] = self.status.as_u16().into();
                problem["detail"] = both().into();
                if let Some(seconds) = seconds {
                    problem["retry_after"] = seconds.into();
                }
                problem.to_string() + "\n"
            }
        }
    }
}

#[inline]
pub(crate) fn respond(
    status: StatusCode,
    format: Format,
    body: Bytes,
    retry_after: Option<HeaderValue>,
) -> Response<Bytes> {
    let mut response = Response::new(body);
    *response.status_mut() = status;
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, format.content_type());
    headers.insert(
        CACHE_CONTROL,
        const { HeaderValue::from_static("no-store") },
    );
    if let Some(seconds) = retry_after {
        headers.insert(RETRY_AFTER, seconds);
    }
    response
}

pub(crate) fn filled(page: &str, title: &str, message: &str, advice: &str) -> String {
    page.replace("{{title}}", &escaped(title))
        .replace("{{advice}}", advice)
        .replace("{{message}}", &escaped(message))
}

/// Makes a page load its own URL again after `seconds`. Browsers obey these tags anywhere in a page.
///
/// At a URL with a fragment, a plain refresh only scrolls. So it serves only where a
/// Content-Security-Policy blocks the script.
pub(crate) fn reloading(page: &str, seconds: u64) -> String {
    let refresh = |content| format!("<meta http-equiv=\"refresh\" content=\"{content}\">");
    // URL parsers strip a control character. What is left means the base URL without its fragment.
    let same_url = if page.to_ascii_lowercase().contains("<base ") {
        ""
    } else {
        ";url=&#1;"
    };
    format!(
        "{page}<noscript>{}</noscript>{}<script>setTimeout(function(){{location.reload()}},{seconds}000)</script>\n",
        refresh(format!("{seconds}{same_url}")),
        refresh((seconds + 1).to_string()),
    )
}

pub(crate) fn wait_in_words(seconds: u64) -> String {
    match seconds {
        ..120 => counted(seconds, "second"),
        120..7200 => counted(seconds.div_ceil(60), "minute"),
        7200..=172_800 => counted(seconds.div_ceil(3600), "hour"),
        _ => counted(seconds.div_ceil(86_400), "day"),
    }
}

fn advice(seconds: u64) -> String {
    format!("Try again in {}.", wait_in_words(seconds))
}

/// All that one rule tells callers.
pub(crate) struct RuleNotices {
    pub fields: Fields,
    pub over_limit: Notice,
    /// `None` without `concurrent`.
    in_flight: Option<Box<Notice>>,
    /// For a rule that blocks, or a cost from the application that is above all that the rule allows at once.
    pub never_fits: Notice,
}

impl RuleNotices {
    pub fn new(rule: &HttpRule, page: Option<&str>) -> Self {
        let name = &rule.name;
        let notice = |sentence| Notice {
            page: page.map(str::to_owned),
            members: quota::problem_members(rule),
            ..Notice::new(
                StatusCode::from_u16(rule.wording.status).unwrap_or(StatusCode::TOO_MANY_REQUESTS),
                sentence,
            )
        };
        let who = rule.prefix().map_or("Callers together", |_| "You");
        let reached = |limit| format!("{who} have reached the \"{name}\" limit of {limit}.");
        let usual = || reached(rule.rate_limit_in_words());
        // In a rule with both limits, `message` speaks of the rate.
        let own = rule.wording.message.clone().filter(|_| !rule.has_rate);
        let in_flight = (rule.concurrent_in_words()).map(|it| own.unwrap_or_else(|| reached(it)));
        let blocked = || format!("The \"{name}\" rule blocks this request.");
        let most = rule.algorithm.at_once();
        Self {
            fields: Fields::new(rule),
            over_limit: notice(rule.wording.message.clone().unwrap_or_else(usual)),
            in_flight: in_flight.map(|sentence| Box::new(notice(sentence))),
            never_fits: notice(match rule.blocks {
                true => rule.wording.message.clone().unwrap_or_else(blocked),
                false => format!(
                    "This request costs more than the {most} that the \"{name}\" limit allows at once."
                ),
            }),
        }
    }

    /// The notice of the limit that this claim must wait for.
    #[inline]
    pub fn reached(&self, claim: &Claim) -> &Notice {
        match (claim.reads_in_flight, &self.in_flight) {
            (true, Some(in_flight)) => in_flight,
            _ => &self.over_limit,
        }
    }
}
