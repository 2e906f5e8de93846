//! A response's body, streamed to the client.

use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use hyper::body::Incoming;
use limiter_http::{InFlight, Settlement};
use tokio::time::timeout;

use super::conn::UpstreamConn;
use super::pool::Upstream;
use crate::abandoned::{CostWait, MAX_WAIT_FOR_UNANNOUNCED};
use crate::activity::Streaming;
use crate::error::ProxyError;

/// Drives the upstream connection, and returns it to the pool when dropped.
pub struct Download {
    pub body: Option<Incoming>,
    pub unsettled: Option<Unsettled>,
    pub conn: Option<Box<UpstreamConn>>,
    pub upstream: Rc<Upstream>,
    pub streaming: Streaming,
    /// The upstream has accepted the request, so it gets all of it, however early it has answered.
    pub is_success: bool,
}

/// The response's cost may still come, as a trailer.
pub struct Unsettled {
    pub settlement: Settlement,
    pub is_announced: bool,
    /// The upstream works until an announced cost even if the client leaves, so the request stays
    /// in flight.
    pub in_flight: Option<InFlight>,
    pub wait: Rc<CostWait>,
}

impl Body for Download {
    type Data = Bytes;
    type Error = ProxyError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, ProxyError>>> {
        let Self {
            body: Some(body),
            conn: Some(conn),
            unsettled,
            ..
        } = self.get_mut()
        else {
            return Poll::Ready(None);
        };
        let frame = ready!(conn.drive(cx, |cx| Pin::new(&mut *body).poll_frame(cx)));
        let is_data = matches!(&frame, Ok(Some(Ok(frame))) if frame.is_data());
        unsettled.take_if(|_| !is_data || body.is_end_stream());
        Poll::Ready(frame?.map(|frame| frame.map_err(|error| conn.classify(error))))
    }

    fn is_end_stream(&self) -> bool {
        self.body.as_ref().is_none_or(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.body.as_ref().map(Body::size_hint).unwrap_or_default()
    }
}

impl Download {
    /// Otherwise a client could read all but the end of a response, and never pay for it.
    async fn read_cost(mut self, settlement: Settlement, _in_flight: Option<InFlight>) {
        while let Some(Ok(frame)) = poll_fn(|cx| Pin::new(&mut self).poll_frame(cx)).await {
            if let Some(trailers) = frame.trailers_ref() {
                settlement.settle_from(trailers);
            }
        }
    }
}

impl Drop for Download {
    fn drop(&mut self) {
        if let Some(unsettled) = self.unsettled.take()
            && !self.is_end_stream()
        {
            let rest = Self {
                body: self.body.take(),
                unsettled: None,
                conn: self.conn.take(),
                upstream: self.upstream.clone(),
                streaming: self.streaming.clone(),
                is_success: self.is_success,
            };
            let reading = rest.read_cost(unsettled.settlement, unsettled.in_flight);
            match unsettled.is_announced {
                true => unsettled.wait.go_on(reading),
                false => (unsettled.wait).go_on(timeout(MAX_WAIT_FOR_UNANNOUNCED, reading)),
            }
        }
        match self.conn.take() {
            Some(mut conn) if self.is_success && conn.progress.is_sending() => {
                let streaming = self.streaming.clone();
                tokio::task::spawn_local(async move {
                    conn.finish_sending().await;
                    drop(streaming);
                });
            }
            Some(conn) => self.upstream.release(conn),
            None => {}
        }
    }
}
