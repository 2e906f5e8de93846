//! Under `cost_header`, a response is awaited even after its client has left. Otherwise a client with
//! a timeout would never pay for the work that it started.

use std::cell::{Cell, OnceCell};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::task::spawn_local;
use tokio::time::{Instant, timeout_at};

use crate::counts::Event;
use crate::state::ConnCtx;

const MAX_WAIT_FOR_COST: Duration = Duration::from_secs(60);
/// A client may leave at a stream's last event, just before a trailer that was not announced. A longer
/// wait would keep the upstream at work on streams that have none.
pub const MAX_WAIT_FOR_UNANNOUNCED: Duration = Duration::from_secs(1);

/// One request's wait for its cost: first in the response's head, and then in its trailer.
pub struct CostWait {
    /// Makes a drain wait, and keeps the request counted among the open connections.
    ctx: Rc<ConnCtx>,
    /// The request has been charged on arrival, and is being forwarded.
    pub is_charged: Cell<bool>,
    /// Set when the client leaves.
    deadline: OnceCell<Instant>,
}

impl CostWait {
    pub fn new(ctx: &Rc<ConnCtx>) -> Rc<Self> {
        Rc::new(Self {
            ctx: ctx.clone(),
            is_charged: Cell::new(false),
            deadline: OnceCell::new(),
        })
    }

    /// Runs `rest` without the client, for what is left of the wait.
    pub fn go_on(self: Rc<Self>, rest: impl Future + 'static) {
        let deadline = *(self.deadline).get_or_init(|| Instant::now() + MAX_WAIT_FOR_COST);
        spawn_local(async move {
            if timeout_at(deadline, rest).await.is_err() {
                let message = format_args!(
                    "a response named no cost within a minute of its client leaving, so its request keeps the cost that it had"
                );
                (self.ctx.listener().worker).report(Event::CostMissed, 1, message);
            }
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
