//! A request's body, streamed to the upstream.

use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use hyper::body::Incoming;
use limiter_http::internal::RequestBody;
use limiter_policy::http::Proxy;

use super::io::Progress;
use crate::activity::Activity;
use crate::error::ProxyError;

pub type ClientBody = RequestBody<Incoming>;

/// A request's body on its way to the upstream; `None` if it has none.
pub struct Upload(pub Option<Sending>);

pub struct Sending {
    body: ClientBody,
    /// What is left of `max_body`.
    remaining: u64,
    rate: MinRate,
    progress: Rc<Progress>,
    activity: Arc<Activity>,
}

/// Holds a body to `min_body_rate`. Only time spent waiting for the client counts.
struct MinRate {
    bytes_per_second: u64,
    timeout: Duration,
    waiting_since: Option<Instant>,
    /// How far the client has fallen behind that rate.
    lag: Duration,
}

impl MinRate {
    fn receive(&mut self, bytes: u64) -> Result<(), ProxyError> {
        let waited = self.waiting_since.take().map(|since| since.elapsed());
        let Some(earned) = (bytes * 1_000_000).checked_div(self.bytes_per_second) else {
            return Ok(());
        };
        self.lag += waited.unwrap_or_default();
        self.lag = self.lag.saturating_sub(Duration::from_micros(earned));
        (self.lag < self.timeout)
            .then_some(())
            .ok_or(ProxyError::ClientStalled)
    }
}

impl Sending {
    pub fn new(
        body: ClientBody,
        settings: &Proxy,
        progress: Rc<Progress>,
        activity: Arc<Activity>,
    ) -> Self {
        progress.has_body_left.set(true);
        Self {
            body,
            remaining: settings.max_body,
            rate: MinRate {
                bytes_per_second: settings.min_body_rate,
                timeout: settings.client_timeout,
                waiting_since: None,
                lag: Duration::ZERO,
            },
            progress,
            activity,
        }
    }

    fn poll_frame(&mut self, cx: &mut Context) -> Poll<Option<Result<Frame<Bytes>, ProxyError>>> {
        let polled = Pin::new(&mut self.body).poll_frame(cx);
        self.progress.awaits_client.set(polled.is_pending());
        let Poll::Ready(frame) = polled else {
            self.rate.waiting_since.get_or_insert_with(Instant::now);
            return Poll::Pending;
        };
        self.progress.step();
        let slot = self.progress.slot.borrow();
        if let (Some(slot), Some(_), Some(Ok(_)) | None) = (&*slot, self.rate.waiting_since, &frame)
        {
            slot.resume()?;
        }
        if frame.is_none() || self.body.is_end_stream() {
            self.activity.body_was_read();
        }
        Poll::Ready(frame.map(|frame| {
            let frame = frame.map_err(|_| ProxyError::BrokenBody)?;
            let length = frame.data_ref().map_or(0, Bytes::len) as u64;
            self.remaining = (self.remaining.checked_sub(length)).ok_or(ProxyError::TooLarge)?;
            self.rate.receive(length)?;
            Ok(frame)
        }))
    }
}

impl Drop for Sending {
    fn drop(&mut self) {
        self.progress.has_body_left.set(false);
    }
}

impl Body for Upload {
    type Data = Bytes;
    type Error = &'static str;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        let Some(sending) = &mut self.0 else {
            return Poll::Ready(None);
        };
        sending.poll_frame(cx).map_err(|error| {
            sending.progress.body_failed.set(true);
            sending.progress.error.set(Some(error));
            "the client's body failed"
        })
    }

    fn is_end_stream(&self) -> bool {
        (self.0.as_ref()).is_none_or(|sending| sending.body.is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        (self.0.as_ref()).map_or(SizeHint::with_exact(0), |sending| sending.body.size_hint())
    }
}
