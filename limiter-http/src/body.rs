//! The body of a response that has been through the limiter.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::header::CONTENT_LENGTH;
use http::request::Parts;
use http::{Method, Response, Version};
use http_body::{Body, Frame, SizeHint};

use crate::settlement::CostHeaders;
use crate::shed::Slot;
use crate::{InFlight, Settlement};

pin_project_lite::pin_project! {
    /// The application's body, or the limiter's own.
    #[derive(Debug)]
    pub struct ResponseBody<B> {
        #[pin]
        streamed: Option<B>,
        whole: Bytes,
        slot: Option<Slot>,
        ending: Option<Box<Ending>>,
    }
}

/// What `concurrent` and `cost_header` need of the end of a body.
#[derive(Debug)]
pub(crate) struct Ending {
    pub _in_flight: Option<InFlight>,
    pub settlement: Option<Settlement>,
    pub cost_headers: Option<Arc<CostHeaders>>,
}

impl Ending {
    /// Settles from a body's last frame, and gives what the client gets of it.
    fn finish(self, mut frame: Frame<Bytes>) -> Option<Frame<Bytes>> {
        if let (Some(trailers), Some(names)) = (frame.trailers_mut(), &self.cost_headers) {
            if let Some(settlement) = &self.settlement {
                settlement.settle_from(trailers);
            }
            names.remove_from(trailers);
            if trailers.is_empty() {
                return None;
            }
        }
        Some(frame)
    }
}

/// hyper leaves the body out of a response to HEAD in HTTP/1, but not in HTTP/2.
pub fn wants_head_only(request: &Parts) -> bool {
    request.version == Version::HTTP_2 && request.method == Method::HEAD
}

impl<B> ResponseBody<B> {
    #[doc(hidden)]
    pub fn streamed(body: B) -> Self {
        Self {
            streamed: Some(body),
            whole: Bytes::new(),
            slot: None,
            ending: None,
        }
    }

    #[doc(hidden)]
    pub fn whole(whole: Bytes) -> Self {
        Self {
            streamed: None,
            whole,
            slot: None,
            ending: None,
        }
    }

    /// Leaves only the length of a body that is the limiter's own.
    #[doc(hidden)]
    pub fn withhold_own(response: &mut Response<Self>) {
        if let length @ 1.. = std::mem::take(&mut response.body_mut().whole).len() {
            response.headers_mut().insert(CONTENT_LENGTH, length.into());
        }
    }

    /// Keeps the slot until the body ends or is dropped.
    pub(crate) fn hold(&mut self, slot: Slot) {
        self.slot = Some(slot);
    }

    pub(crate) fn end_with(&mut self, ending: Ending) {
        self.ending = Some(Box::new(ending));
    }
}

impl<B> ResponseBody<ResponseBody<B>> {
    #[doc(hidden)]
    pub fn flatten(self) -> ResponseBody<B> {
        let mut inner = (self.streamed).unwrap_or_else(|| ResponseBody::whole(self.whole));
        (inner.slot, inner.ending) = (self.slot, self.ending);
        inner
    }
}

impl<B> Default for ResponseBody<B> {
    fn default() -> Self {
        Self::whole(Bytes::new())
    }
}

impl<B: Body<Data = Bytes>> Body for ResponseBody<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        let this = self.project();
        match this.streamed.as_pin_mut() {
            Some(mut body) => {
                let mut frame = body.as_mut().poll_frame(cx);
                // The leases go before the last bytes, which the client's next request may follow.
                if let Some(ending) = this.ending.take_if(|_| match &frame {
                    Poll::Ready(Some(Ok(frame))) => frame.is_trailers() || body.is_end_stream(),
                    other => other.is_ready(),
                }) && let Poll::Ready(Some(Ok(last))) = frame
                {
                    frame = Poll::Ready(ending.finish(last).map(Ok));
                }
                if let Poll::Ready(None) = frame {
                    *this.slot = None;
                }
                frame
            }
            None if this.whole.is_empty() => Poll::Ready(None),
            None => Poll::Ready(Some(Ok(Frame::data(std::mem::take(this.whole))))),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.streamed
            .as_ref()
            .map_or(self.whole.is_empty(), B::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        match &self.streamed {
            Some(body) => body.size_hint(),
            None => SizeHint::with_exact(self.whole.len() as u64),
        }
    }
}
