//! Runs each HTTP/2 stream on its connection's thread, and resets one whose client stops reading.
//! The connection stays: behind a load balancer its other streams are other people's.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use tokio::time::{Instant, sleep};

tokio::task_local!(static ANSWERED: Cell<bool>);

#[derive(Clone)]
pub(super) struct Streams {
    pub client_timeout: Duration,
}

/// Awaits a stream's response, within its task. Until then it may rightly be still, in a queue.
pub(super) async fn answering<T>(response: impl Future<Output = T>) -> T {
    let response = response.await;
    ANSWERED.with(|answered| answered.set(true));
    response
}

impl<F: Future + 'static> hyper::rt::Executor<F> for Streams {
    fn execute(&self, stream: F) {
        let watched = until_still(stream, self.client_timeout);
        tokio::task::spawn_local(ANSWERED.scope(Cell::new(false), watched));
    }
}

/// A stream that awaits the upstream is woken by its link's timer, so one that nothing wakes awaits
/// a window from its client.
async fn until_still(stream: impl Future, patience: Duration) {
    let (mut stream, mut timer) = (pin!(stream), pin!(sleep(patience)));
    poll_fn(|cx| {
        if stream.as_mut().poll(cx).is_ready() || timer.is_elapsed() {
            return Poll::Ready(());
        }
        if !ANSWERED.with(Cell::get) {
            return Poll::Pending;
        }
        timer.as_mut().reset(Instant::now() + patience);
        timer.as_mut().poll(cx)
    })
    .await;
}
