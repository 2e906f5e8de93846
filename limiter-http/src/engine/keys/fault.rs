//! Why a rule cannot tell whom to charge, and what the client is told.

use std::sync::OnceLock;
use std::time::Duration;

use bytes::Bytes;
use http::header::WWW_AUTHENTICATE;
use http::{HeaderValue, Response, StatusCode};

use crate::{Format, Notice};

/// Each refuses the request, but for [`KeyFault::Unseen`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyFault {
    /// Under `without_key = "refuse"`.
    Missing,
    /// The same, for a claim.
    NoValidToken,
    TooManyValues,
    TooLarge,
    /// A content coding, media type or character set that is not read.
    Unsupported,
    Malformed,
    TooSlow,
    /// The bodies that are held already take all of their memory.
    NoMemory,
    /// Nothing has read the body yet.
    Unread,
    /// A gateway or a log never shows the body. The rule counts by address.
    Unseen,
}

impl KeyFault {
    /// For the operator's log.
    pub(crate) fn cause(self) -> &'static str {
        match self {
            Self::Missing => "it lacks the key",
            Self::NoValidToken => "its token lacks the claim",
            Self::TooManyValues => "its key is too long, or has too many values",
            Self::TooLarge => "its body is over `max_key_body`",
            Self::Unsupported => "its body has an unsupported type, coding or charset",
            Self::Malformed => "its body is malformed",
            Self::TooSlow => "its body arrived too slowly",
            Self::NoMemory => "there was no memory for its body",
            Self::Unread | Self::Unseen => "the server did not give limiter its body",
        }
    }

    fn notice(self) -> Notice {
        let (status, sentence) = match self {
            Self::Missing => (
                StatusCode::FORBIDDEN,
                "This request lacks the key that its limit is counted by.",
            ),
            Self::NoValidToken => (
                StatusCode::UNAUTHORIZED,
                "This request needs a valid token.",
            ),
            Self::TooManyValues => (
                StatusCode::BAD_REQUEST,
                "This request's key is too long, or has too many values.",
            ),
            Self::TooLarge => (
                StatusCode::PAYLOAD_TOO_LARGE,
                "The request's body is larger than this endpoint accepts.",
            ),
            Self::Unsupported => (
                StatusCode::UNSUPPORTED_MEDIA_TYPE,
                "The request's body must be a form or JSON, in UTF-8 and not compressed.",
            ),
            Self::Malformed => (StatusCode::BAD_REQUEST, "The request's body is malformed."),
            Self::TooSlow => (
                StatusCode::REQUEST_TIMEOUT,
                "The request arrived too slowly.",
            ),
            Self::NoMemory => (
                StatusCode::SERVICE_UNAVAILABLE,
                "This service is too busy just now.",
            ),
            Self::Unread | Self::Unseen => (
                StatusCode::INTERNAL_SERVER_ERROR,
                "A rule needs the request's body, and this server has not given it to limiter.",
            ),
        };
        Notice::new(status, sentence)
    }

    pub(crate) fn response(self, format: Format) -> Response<Bytes> {
        static NOTICES: [OnceLock<Notice>; KeyFault::Unseen as usize + 1] =
            [const { OnceLock::new() }; _];
        let notice = NOTICES[self as usize].get_or_init(|| self.notice());
        let wait = (self == Self::NoMemory).then_some(Duration::from_secs(1));
        let mut response = notice.response(format, wait);
        if self == Self::NoValidToken {
            let scheme = const { HeaderValue::from_static("Bearer") };
            response.headers_mut().insert(WWW_AUTHENTICATE, scheme);
        }
        response
    }
}
