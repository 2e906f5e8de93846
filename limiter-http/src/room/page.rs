//! A waiting room's response to those who are not admitted. It holds nothing that the caller sent.

use bytes::Bytes;
use http::{Response, StatusCode};
use limiter_policy::http::Room;
use limiter_policy::text::format_count;
use serde_json::json;

use super::outcome::{Phase, QueuePosition};
use super::state::{MAX_POLL_MS, millis};
use crate::Format;
use crate::refusal::{PAGE, filled, reloading, respond, wait_in_words};

const FORM_NOT_SENT: &str = "What you submitted has not been sent.";
/// Reloading by itself would repeat the request as a GET, without the form.
const RESEND: &str = "When it is your turn, reload this page and confirm to send it. You can \
    <a href=\"\" target=\"_blank\">wait in a new tab</a>, which keeps your place.";

pub(super) struct RoomPage {
    state: &'static str,
    title: &'static str,
    message: String,
    position: Option<u64>,
    /// In seconds, as is `poll`, which is `None` when there is nothing to wait for.
    wait: Option<u64>,
    pub poll: Option<u64>,
}

impl RoomPage {
    fn new(state: &'static str, title: &'static str, message: &str, poll: Option<u64>) -> Self {
        Self {
            state,
            title,
            message: message.to_owned(),
            position: None,
            wait: None,
            poll,
        }
    }

    /// Carries a cookie that the client must return to get in.
    pub fn admitted() -> Self {
        Self::new("admitted", "It is your turn", "Taking you in.", Some(1))
    }

    pub fn of(room: &Room, position: &QueuePosition, now: u64) -> Self {
        match (position.phase, position.ahead) {
            (Phase::SoldOut, _) => Self::new("sold-out", "Sold out", "All places are taken.", None),
            (Phase::Closed, _) => Self::new("closed", "Closed", "Admission has ended.", None),
            (Phase::Early, _) => {
                let left = room.opens.map_or(0, millis).saturating_sub(now);
                let message = format!(
                    "The queue opens in {}. All who are here by then get a place at random.",
                    wait_in_words(left.div_ceil(1000))
                );
                let poll = (left + position.stagger)
                    .clamp(1, MAX_POLL_MS)
                    .div_ceil(1000);
                Self::new("not-open-yet", "Not open yet", &message, Some(poll))
            }
            (Phase::Open, Some(ahead)) => Self::queueing(room, ahead, position),
            (Phase::Open | Phase::Paused, ahead) => Self {
                position: ahead.map(|ahead| ahead + 1),
                ..Self::new(
                    "paused",
                    "Closed for now",
                    "Nobody is being let in just now. If you have a place in the queue, you keep it.",
                    Some(position.max_poll / 1000),
                )
            },
        }
    }

    fn queueing(room: &Room, ahead: u64, position: &QueuePosition) -> Self {
        let wait = ((ahead + 1) as f64 / room.admit.per_second()).ceil() as u64;
        let place = format!("You are number {} in the queue.", format_count(ahead + 1));
        let (state, title, outlook) = match position.seats_left.filter(|left| ahead >= *left) {
            None => (
                "waiting",
                "You are in the queue",
                format!("The expected wait is {}.", wait_in_words(wait)),
            ),
            Some(left) => (
                "too-far-back",
                "You are unlikely to get in",
                format!(
                    "Places left: {}. You get one only if people ahead of you leave.",
                    format_count(left)
                ),
            ),
        };
        // Half the wait, since abandoned places bring a turn forward.
        let poll = (wait / 2).clamp(1, position.max_poll / 1000);
        Self {
            position: Some(ahead + 1),
            wait: Some(wait),
            ..Self::new(state, title, &format!("{place} {outlook}"), Some(poll))
        }
    }

    fn html(&self, template: &str, message: &str) -> String {
        let number = |it: Option<u64>| it.map(|it| it.to_string()).unwrap_or_default();
        let page = template
            .replace("{{state}}", self.state)
            .replace(
                "{{position}}",
                &self.position.map(format_count).unwrap_or_default(),
            )
            .replace(
                "{{expected_wait}}",
                &self.wait.map(wait_in_words).unwrap_or_default(),
            )
            .replace("{{retry_after}}", &number(self.poll));
        let Some(seconds) = self.poll else {
            return filled(&page, self.title, message, "");
        };
        let advice = "Keep this page open: it updates itself.";
        reloading(&filled(&page, self.title, message, advice), seconds)
    }

    /// `template` is the room's `page`. `is_form` says that the request's method was not safe.
    pub fn response(
        &self,
        room: &Room,
        template: Option<&str>,
        format: Format,
        is_form: bool,
    ) -> Response<Bytes> {
        let status = match self.poll {
            Some(_) => StatusCode::SERVICE_UNAVAILABLE,
            None => StatusCode::GONE,
        };
        let parts = [
            room.message.as_deref(),
            Some(&self.message),
            is_form.then_some(FORM_NOT_SENT),
        ];
        let mut message = Vec::from_iter(parts.into_iter().flatten()).join(" ");
        if let (Some(closes), Some(_)) = (room.closes, self.poll) {
            let time = closes.strftime("%H:%M UTC on %-d %B %Y");
            message += &format!(" The queue closes at {time}.");
        }
        let body = match format {
            Format::Text => message + "\n",
            // The operator's page might leave the notice out, or reload by itself.
            Format::Page if is_form => {
                filled(PAGE, self.title, &message, self.poll.map_or("", |_| RESEND))
            }
            Format::Page => self.html(template.unwrap_or(PAGE), &message),
            Format::Problem => {
                let problem = json!({
                    "type": "about:blank",
                    "title": status.canonical_reason(),
                    "status": status.as_u16(),
                    "detail": message,
                    "room": room.name,
                    "state": self.state,
                    "position": self.position,
                    "expected_wait": self.wait,
                    "retry_after": self.poll,
                    "opens": room.opens,
                    "closes": room.closes,
                });
                problem.to_string() + "\n"
            }
        };
        respond(status, format, body.into(), self.poll.map(Into::into))
    }
}
