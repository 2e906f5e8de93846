//! The challenge page. The challenge itself is in the cookie, so the page is the same for everyone.

use std::time::Duration;

use bytes::Bytes;
use limiter_policy::http::HttpRule;

use crate::refusal::{PAGE, filled, reloading};

/// The page reloads after this long, which is the way in without JavaScript.
pub(super) const REFRESH: Duration = Duration::from_secs(5);

const TITLE: &str = "One moment, please";
const MESSAGE: &str = "This site is busy, so it is checking that you are using a browser.";
const STATUS: &str = "<span id=\"limiter-status\" role=\"status\" \
    data-no-cookies=\"Allow cookies for this site to continue.\">\
    There is nothing to do: your page will load in a few seconds.</span>";

pub(super) struct Pages {
    pub challenge: Bytes,
    /// Carries a new pass through a gateway.
    pub solved: Bytes,
}

impl Pages {
    /// `template` is the rule's `page`.
    pub fn new(rule: &HttpRule, template: Option<&str>) -> Self {
        let seconds = REFRESH.as_secs().to_string();
        let page = template
            .unwrap_or(PAGE)
            .replace("{{retry_after}}", &seconds);
        let message = rule.wording.message.as_deref().unwrap_or(MESSAGE);
        let page = reloading(&filled(&page, TITLE, message, STATUS), REFRESH.as_secs());
        let with = |script: &str| Bytes::from(format!("{page}<script>{script}</script>\n"));
        let lines = include_str!("solver.js").lines().map(str::trim);
        let solver: String = lines.filter(|line| !line.starts_with("//")).collect();
        Self {
            challenge: with(&solver),
            solved: with("location.reload()"),
        }
    }
}
