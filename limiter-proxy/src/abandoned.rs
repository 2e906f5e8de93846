//! Under `cost_header`, a response is awaited even after its client has left. Otherwise a client with
//! a timeout would never pay for the work that it started.

use std::cell::{Cell, OnceCell};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::task::spawn_local;
use tokio::time::{Instant, timeout_at};

use crate::state::ConnCtx;

const MAX_WAIT_FOR_COST: Duration = Duration::from_secs(60);

/// One request's wait for its cost: first in the response's head, and then in its trailer.
pub struct CostWait {
    /// Makes a drain wait, and keeps the request counted among the open connections.
    _ctx: Rc<ConnCtx>,
    /// The request has been charged on arrival, and is being forwarded.
    pub is_charged: Cell<bool>,
    /// Set when the client leaves.
    deadline: OnceCell<Instant>,
}

impl CostWait {
    pub fn new(ctx: &Rc<ConnCtx>) -> Rc<Self> {
        Rc::new(Self {
            _ctx: ctx.clone(),
            is_charged: Cell::new(false),
            deadline: OnceCell::new(),
        })
    }

    /// Runs `rest` without the client, for what is left of the wait.
    pub fn go_on(self: Rc<Self>, rest: impl Future + 'static) {
        let deadline = *(self.deadline).get_or_init(|| Instant::now() + MAX_WAIT_FOR_COST);
        spawn_local(async move {
            let _wait = self;
            drop(timeout_at(deadline, rest).await);
        });
    }
}

/// A request's exchange, which goes on by itself if this is dropped after the request was charged.
pub struct Persistent<T: 'static> {
    pub exchange: Option<Pin<Box<dyn Future<Output = T>>>>,
    pub wait: Rc<CostWait>,
}

impl<T> Future for Persistent<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<T> {
        let exchange = self
            .exchange
            .as_mut()
            .expect("it is not polled after its end");
        let output = ready!(exchange.as_mut().poll(cx));
        self.exchange = None;
        Poll::Ready(output)
    }
}

impl<T> Drop for Persistent<T> {
    fn drop(&mut self) {
        if let Some(exchange) = self.exchange.take().filter(|_| self.wait.is_charged.get()) {
            self.wait.clone().go_on(exchange);
        }
    }
}
