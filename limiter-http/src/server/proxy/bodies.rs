//! The two bodies of a proxied exchange. Both stream, and neither is ever held whole.

use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use hyper::body::Incoming;

use super::link::{Link, Progress};
use super::{Fault, Gateway};
use crate::server::client_io::{Activity, LINGER, Streaming};

/// A request's body on its way to the upstream; `None` if it has none.
pub(super) struct Upload(pub Option<Sending>);

pub(super) struct Sending {
    pub body: Incoming,
    /// What is left of `max_body`.
    pub room: u64,
    pub progress: Rc<Progress>,
    pub activity: Arc<Activity>,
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
        let polled = Pin::new(&mut sending.body).poll_frame(cx);
        sending.progress.awaits_client.set(polled.is_pending());
        let frame = ready!(polled);
        sending.progress.step();
        if frame.is_none() || sending.body.is_end_stream() {
            sending.activity.body_was_read();
        }
        let within_room = |frame: Frame<Bytes>| {
            let length = frame.data_ref().map_or(0, Bytes::len) as u64;
            sending.room = sending.room.checked_sub(length).ok_or(Fault::TooLarge)?;
            Ok(frame)
        };
        let frame = frame.map(|frame| frame.map_err(|_| Fault::BrokenBody).and_then(within_room));
        Poll::Ready(frame.map(|frame| {
            frame.map_err(|fault| {
                sending.progress.fault.set(Some(fault));
                "the client's body failed"
            })
        }))
    }

    fn is_end_stream(&self) -> bool {
        self.0
            .as_ref()
            .is_none_or(|sending| sending.body.is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        self.0
            .as_ref()
            .map_or(SizeHint::with_exact(0), |sending| sending.body.size_hint())
    }
}

/// Reads a refused HTTP/2 request's body for a while. Dropping it resets the stream, and some
/// clients then report the reset in place of the refusal.
pub(super) async fn discard(mut body: Incoming) {
    let read =
        async { while let Some(Ok(_)) = poll_fn(|cx| Pin::new(&mut body).poll_frame(cx)).await {} };
    let _ = tokio::time::timeout(LINGER, read).await;
}

/// A response's body on its way to the client. It carries the link, and then gives it back.
pub(in crate::server) struct Download {
    body: Incoming,
    link: Option<Box<Link>>,
    gateway: Rc<Gateway>,
    streaming: Streaming,
}

impl Download {
    pub(super) fn new(
        body: Incoming,
        link: Box<Link>,
        gateway: Rc<Gateway>,
        streaming: Streaming,
    ) -> Self {
        Self {
            body,
            link: Some(link),
            gateway,
            streaming,
        }
    }
}

impl Body for Download {
    type Data = Bytes;
    type Error = Fault;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, Fault>>> {
        let Self {
            body,
            link: Some(link),
            streaming,
            ..
        } = self.get_mut()
        else {
            return Poll::Ready(None);
        };
        let frame = ready!(link.drive(cx, |cx| Pin::new(&mut *body).poll_frame(cx)))?;
        streaming.step();
        Poll::Ready(frame.map(|frame| frame.map_err(|error| link.blame(error))))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for Download {
    fn drop(&mut self) {
        if let Some(link) = self.link.take() {
            self.gateway.give_back(link);
        }
    }
}
