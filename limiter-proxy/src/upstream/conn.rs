//! One connection to the upstream.
//!
//! hyper expects a task of its own to drive it. Here the task that wants the response does, which
//! saves several trips through the scheduler on every request.

use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Wake, Waker, ready};
use std::time::Duration;

use atomic_waker::AtomicWaker;
use bytes::Bytes;
use http::{Request, Response};
use hyper::body::Incoming;
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use limiter_http::internal::Slot;
use limiter_policy::http::Proxy;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::io::{Progress, UpstreamIo};
use super::upload::Upload;
use crate::error::ProxyError;
use crate::idle_timer::IdleTimer;
use crate::transport::{MAX_BUFFER, Transport};

type Driver = http1::Connection<TokioIo<UpstreamIo>, Upload>;

pub struct UpstreamConn {
    sender: SendRequest<Upload>,
    /// `None` once hyper has let go of the socket.
    driver: Option<Driver>,
    released: Option<(Transport, Bytes)>,
    wakeup: Arc<DriverWaker>,
    waker: Waker,
    idle_timer: IdleTimer<u64>,
    client_timeout: Duration,
    upstream_timeout: Duration,
    pub progress: Rc<Progress>,
    /// What the application had yet to send when this was last driven.
    awaited: Option<Awaited>,
    /// It has been in the pool through one sweep.
    pub stale: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Awaited {
    Head,
    Body,
}

/// The driver's waker. It wakes the task that holds the connection, unless that is driving already.
/// All of this happens on one thread.
#[derive(Default)]
struct DriverWaker {
    woken: AtomicBool,
    waited_on: AtomicBool,
    task: AtomicWaker,
}

impl Wake for DriverWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.woken.store(true, Relaxed);
        if self.waited_on.load(Relaxed) {
            self.task.wake();
        }
    }
}

impl UpstreamConn {
    pub async fn connect(settings: &Proxy) -> Result<Box<Self>, ProxyError> {
        let connecting = Transport::connect(&settings.upstream);
        let transport = tokio::time::timeout(settings.upstream_timeout, connecting)
            .await
            .map_err(|_| ProxyError::UpstreamStalled)?
            .map_err(ProxyError::Unreachable)?;
        let progress = Rc::<Progress>::default();
        let io = UpstreamIo {
            transport,
            progress: progress.clone(),
        };
        let (sender, driver) = http1::Builder::new()
            .max_buf_size(MAX_BUFFER)
            // A proxy repairs these in a response (RFC 9112, 5.1 and 5.2).
            .allow_spaces_after_header_name_in_responses(true)
            .allow_obsolete_multiline_headers_in_responses(true)
            .handshake(TokioIo::new(io))
            .await
            .map_err(ProxyError::BadResponse)?;
        let wakeup = Arc::new(DriverWaker::default());
        wakeup.wake_by_ref();
        Ok(Box::new(Self {
            sender,
            driver: Some(driver),
            released: None,
            waker: wakeup.clone().into(),
            wakeup,
            idle_timer: IdleTimer::new(settings.client_timeout.min(settings.upstream_timeout)),
            client_timeout: settings.client_timeout,
            upstream_timeout: settings.upstream_timeout,
            progress,
            awaited: None,
            stale: false,
        }))
    }

    /// Lets the connection act on whatever has woken it. Says whether anything had.
    fn poll_driver(&mut self) -> bool {
        self.wakeup.waited_on.store(false, Relaxed);
        let woken = self.wakeup.woken.load(Relaxed);
        if woken && let Some(driver) = &mut self.driver {
            self.wakeup.woken.store(false, Relaxed);
            // Its error, if any, also reaches the response or the body.
            if Pin::new(driver)
                .poll(&mut Context::from_waker(&self.waker))
                .is_ready()
            {
                self.release();
            }
            return true;
        }
        false
    }

    /// Takes the transport from hyper, with what it had read ahead.
    fn release(&mut self) {
        if let Some(parts) = self.driver.take().map(Driver::into_parts) {
            self.released = Some((parts.io.into_inner().transport, parts.read_buf));
            self.progress.write_blocked.set(false);
        }
    }

    /// After a 101 response: the transport, and the bytes that followed the response.
    pub fn into_upgraded(mut self) -> Option<(Transport, Bytes)> {
        self.release();
        self.released.take()
    }

    /// Whether it is open, and done with its last request.
    pub fn is_ready(&mut self) -> bool {
        while self.poll_driver() {}
        self.driver.is_some() && self.sender.is_ready() && !self.progress.is_sending()
    }

    /// Drives the connection until `wanted`, which only the connection can make ready, is so.
    pub fn drive<T>(
        &mut self,
        cx: &mut Context,
        mut wanted: impl FnMut(&mut Context) -> Poll<T>,
    ) -> Poll<Result<T, ProxyError>> {
        self.poll_driver();
        loop {
            if let Poll::Ready(got) = wanted(&mut Context::from_waker(Waker::noop())) {
                self.progress.step();
                self.awaited = None;
                return Poll::Ready(Ok(got));
            }
            if !self.poll_driver() {
                break;
            }
        }
        self.awaited.get_or_insert(Awaited::Body);
        self.wait(cx).map(Err)
    }

    /// Has this task woken when the connection is. Ready if it has waited too long.
    fn wait(&mut self, cx: &Context) -> Poll<ProxyError> {
        self.wakeup.task.register(cx.waker());
        self.wakeup.waited_on.store(true, Relaxed);
        let progress = &self.progress;
        if let Some(slot) = progress
            .slot
            .borrow()
            .as_ref()
            .filter(|_| progress.awaits_client.get())
            && let Err(preempted) = slot.wait_for_client(cx.waker())
        {
            return Poll::Ready(preempted.into());
        }
        let own = &mut Context::from_waker(&self.waker);
        let idle = self.idle_timer.poll(own, || progress.steps.get());
        match progress.awaits_client.get() {
            true if idle >= self.client_timeout => Poll::Ready(ProxyError::ClientStalled),
            false if idle >= self.upstream_timeout => Poll::Ready(ProxyError::UpstreamStalled),
            _ => Poll::Pending,
        }
    }

    /// Not an `async fn`, which would keep two more copies of the request.
    pub fn send(
        &mut self,
        request: Request<Upload>,
        slot: Option<Slot>,
    ) -> impl Future<Output = Result<Response<Incoming>, ProxyError>> {
        self.progress.step();
        self.progress.awaits_client.set(false);
        self.progress.slot.replace(slot);
        self.awaited = Some(Awaited::Head);
        let mut response = Box::pin(self.sender.send_request(request));
        poll_fn(move |cx| {
            let response = ready!(self.drive(cx, |cx| response.as_mut().poll(cx)))?;
            Poll::Ready(response.map_err(|error| self.classify(error)))
        })
    }

    /// Sends the rest of a request that has had its response, unless either end stalls or goes.
    pub async fn finish_sending(&mut self) {
        let progress = self.progress.clone();
        let sent = |_: &mut Context| match progress.is_sending() {
            true => Poll::Pending,
            false => Poll::Ready(()),
        };
        // The client has its response, so an error has no recipient.
        let _ = poll_fn(|cx| self.drive(cx, sent)).await;
        self.awaited = None;
    }

    /// hyper reports an error in the request's body as its own.
    pub fn classify(&mut self, error: hyper::Error) -> ProxyError {
        let Some(error) = self.progress.error.take() else {
            return ProxyError::BadResponse(error);
        };
        self.awaited = Some(Awaited::Body);
        error
    }

    /// Whether the application may still be at work on a request that holds a slot.
    pub fn is_abandoned(&self) -> bool {
        self.awaited.is_some() && self.progress.slot.borrow().is_some()
    }
}

/// Few applications stop work when a connection closes. So an abandoned request keeps its slot
/// until the application writes or closes, or the slot expires.
impl Drop for UpstreamConn {
    fn drop(&mut self) {
        let (Some(awaited), Some(slot)) = (self.awaited, self.progress.slot.take()) else {
            return;
        };
        let is_incomplete = self.progress.is_sending() || self.progress.body_failed.get();
        self.release();
        let Some((mut transport, _)) = self.released.take() else {
            return;
        };
        tokio::task::spawn_local(tokio::time::timeout(slot.time_left(), async move {
            if is_incomplete {
                // It may be waiting for the rest of the body.
                let _ = transport.shutdown().await;
            }
            let has_written = transport.read_u8().await.is_ok();
            if has_written && awaited == Awaited::Head && !is_incomplete {
                slot.answered();
            }
        }));
    }
}
