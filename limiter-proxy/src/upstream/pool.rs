//! One thread's pool of upstream connections.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use http::header::TRANSFER_ENCODING;
use http::request::Parts;
use http::{HeaderValue, Request, Response};
use http_body::Body;
use hyper::body::Incoming;
use limiter_http::internal::Slot;
use limiter_policy::http::{Proxy, Upstream as Address};

use super::conn::UpstreamConn;
use super::upload::{ClientBody, Sending, Upload};
use crate::activity::Activity;
use crate::error::ProxyError;

/// An unused connection is closed within two of these. Applications close theirs after as little
/// as two seconds, and a POST that crossed such a close could not be sent again.
const SWEEP_INTERVAL: Duration = Duration::from_millis(750);

pub struct Upstream {
    pub settings: Proxy,
    /// The `Host` for a request that names none.
    pub authority: HeaderValue,
    /// The last used is on top, so that spare ones age.
    #[expect(
        clippy::vec_box,
        reason = "a connection moves twice a request, and a pointer moves faster"
    )]
    idle: RefCell<Vec<Box<UpstreamConn>>>,
}

impl Upstream {
    pub fn start(settings: Proxy) -> Rc<Self> {
        let authority = match &settings.upstream {
            Address::Tcp(authority) => authority.parse(),
            Address::Unix(_) => "localhost".parse(),
        };
        let upstream = Rc::new(Self {
            authority: authority.expect("the policy checked it"),
            settings,
            idle: RefCell::default(),
        });
        let weak = Rc::downgrade(&upstream);
        tokio::task::spawn_local(async move {
            while let Some(()) = weak.upgrade().map(|upstream| upstream.sweep()) {
                tokio::time::sleep(SWEEP_INTERVAL).await;
            }
        });
        upstream
    }

    fn sweep(&self) {
        let mut idle = self.idle.borrow_mut();
        idle.retain_mut(|conn| !std::mem::replace(&mut conn.stale, true));
    }

    fn take_idle(&self) -> Option<Box<UpstreamConn>> {
        let mut idle = self.idle.borrow_mut();
        std::iter::from_fn(|| idle.pop()).find_map(|mut conn| conn.is_ready().then_some(conn))
    }

    pub(super) fn release(&self, mut conn: Box<UpstreamConn>) {
        if !conn.is_abandoned() && conn.is_ready() {
            conn.stale = false;
            conn.progress.slot.take();
            self.idle.borrow_mut().push(conn);
        }
    }

    /// Sends a request, and returns the response's head with the connection that has its body.
    pub async fn send(
        &self,
        head: &mut Parts,
        body: ClientBody,
        activity: &Arc<Activity>,
        slot: Option<Slot>,
    ) -> Result<(Box<UpstreamConn>, Response<Incoming>), ProxyError> {
        let mut pooled = self.take_idle();
        // The upstream may be closing a pooled connection just now. Then a request that is safe to
        // repeat is retried on a new one.
        if body.is_end_stream()
            && head.method.is_idempotent()
            && let Some(mut conn) = pooled.take()
        {
            let request = Request::from_parts(head.clone(), Upload(None));
            match conn.send(request, slot.clone()).await {
                Err(ProxyError::BadResponse(error)) if !error.is_parse() => {}
                response => return Ok((conn, response?)),
            }
        }
        let mut conn = match pooled {
            Some(conn) => conn,
            None => Box::pin(UpstreamConn::connect(&self.settings)).await?,
        };
        // Without this header, hyper would drop such a body from a GET.
        if !body.is_end_stream() && body.size_hint().exact().is_none() {
            let chunked = const { HeaderValue::from_static("chunked") };
            head.headers.insert(TRANSFER_ENCODING, chunked);
        }
        let sending = Sending::new(
            body,
            &self.settings,
            conn.progress.clone(),
            activity.clone(),
        );
        let head = std::mem::replace(head, Request::new(()).into_parts().0);
        let request = Request::from_parts(head, Upload(Some(sending)));
        let response = conn.send(request, slot).await?;
        Ok((conn, response))
    }
}
