//! The headers that tell a caller its quota. The IETF's are a draft that still moves
//! (draft-ietf-httpapi-ratelimit-headers), and only this module knows their shape.

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue};
use limiter_common::rate::Cost;
use limiter_policy::http::{HttpRule, QuotaHeaders};

use crate::refusal::whole_seconds;
use crate::{Decision, Quota, Reading, Rule, Verdict};

const POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");
const REMAINING: HeaderName = HeaderName::from_static("ratelimit");
const X_LIMIT: HeaderName = HeaderName::from_static("x-ratelimit-limit");
const X_REMAINING: HeaderName = HeaderName::from_static("x-ratelimit-remaining");
const X_RESET: HeaderName = HeaderName::from_static("x-ratelimit-reset");

/// The members that the draft adds to the problem+json of a refusal by this rule.
pub(crate) fn problem_members(rule: &HttpRule) -> serde_json::Value {
    if rule.blocks {
        return serde_json::json!({ "type": "about:blank" });
    }
    serde_json::json!({
        "type": "https://iana.org/assignments/http-problem-types#quota-exceeded",
        "violated-policies": [rule.name],
    })
}

/// What is fixed in one rule's headers.
pub(crate) struct Fields {
    style: QuotaHeaders,
    policy: HeaderValue,
    /// The policy under `concurrent`.
    in_flight_policy: HeaderValue,
    remaining_start: String,
}

impl Fields {
    pub fn new(rule: &HttpRule) -> Self {
        // The window is stated in whole seconds, and the quota scaled to it.
        let rate = rule.algorithm.rate();
        let window = whole_seconds(rate.period());
        let scaled = u128::from(rate.amount()) * u128::from(window) * 1_000_000_000;
        let quota = scaled / rate.period().as_nanos();
        let (name, most) = (&rule.name, rule.concurrent.unwrap_or(0));
        Self {
            in_flight_policy: value(
                format!("\"{name}\";q={most};qu=\"concurrent-requests\"").into(),
            ),
            style: rule.wording.quota_headers,
            policy: value(format!("\"{}\";q={quota};w={window}", rule.name).into()),
            remaining_start: format!("\"{}\";r=", rule.name),
        }
    }
}

/// Adds a member for each rule that is enforced. The application's own members stay.
pub(crate) fn write(rules: &[Rule], decision: &Decision, headers: &mut HeaderMap) {
    let (mut policies, mut members) = (None::<HeaderValue>, Vec::new());
    let mut tightest: Option<(u64, u64, u64)> = None;
    for claim in decision.by_rule().filter(|claim| claim.enforced) {
        let rule = &rules[claim.rule];
        let fields = &rule.notices.fields;
        let is_admitted = claim.verdict == Verdict::Admitted;
        let (policy, limit, quota) = match rule.spec().concurrent.map(u64::from) {
            Some(most) if claim.reads_in_flight => {
                let quota = Quota {
                    remaining: most.saturating_sub(claim.reading.used + u64::from(is_admitted)),
                    renews_in: claim.reading.renews_in.to_duration(),
                };
                (&fields.in_flight_policy, most, quota)
            }
            Some(_) if !rule.spec().has_rate => continue,
            _ => {
                let charged = if is_admitted { claim.cost } else { Cost(0) };
                let quota = rule.counters().quota(&claim.reading, charged);
                (&fields.policy, rule.spec().algorithm.at_once(), quota)
            }
        };
        let seconds = whole_seconds(match claim.reading.wait {
            wait if claim.reading.fits() || wait == Reading::NEVER => quota.renews_in,
            wait => wait.to_duration(),
        });
        match fields.style {
            QuotaHeaders::Ietf => {
                policies = Some(match policies {
                    None => policy.clone(),
                    Some(others) => value([others.as_bytes(), policy.as_bytes()].join(&b", "[..])),
                });
                let (mut remaining, mut reset) = (itoa::Buffer::new(), itoa::Buffer::new());
                let parts = [
                    if members.is_empty() { "" } else { ", " },
                    &fields.remaining_start,
                    remaining.format(quota.remaining),
                    ";t=",
                    reset.format(seconds),
                ];
                members.reserve_exact(parts.iter().map(|part| part.len()).sum());
                parts
                    .iter()
                    .for_each(|part| members.extend(part.as_bytes()));
            }
            // These headers have room for one rule: the one that refuses longest, or has least left.
            QuotaHeaders::XRateLimit => {
                let remaining = if claim.reading.fits() {
                    quota.remaining
                } else {
                    0
                };
                if tightest.is_none_or(|(_, left, wait)| (remaining, wait) < (left, seconds)) {
                    tightest = Some((limit, remaining, seconds));
                }
            }
            QuotaHeaders::Off => {}
        }
    }
    if let Some(policies) = policies {
        headers.append(POLICY, policies);
        headers.append(REMAINING, value(members));
    }
    if let Some((limit, remaining, seconds)) = tightest {
        headers.insert(X_LIMIT, limit.into());
        headers.insert(X_REMAINING, remaining.into());
        headers.insert(X_RESET, seconds.into());
    }
}

fn value(text: Vec<u8>) -> HeaderValue {
    HeaderValue::from_maybe_shared(Bytes::from(text)).expect("rules have plain names")
}
