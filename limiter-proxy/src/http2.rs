//! Runs each HTTP/2 stream on its connection's thread, and resets one whose client stops reading.
//! The connection stays: behind a load balancer its other streams are other people's.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use bytes::Bytes;
use http::Response;
use http_body::{Body, Frame, SizeHint};
use tokio::time::{Instant, Sleep, sleep};

/// HTTP/2's usual frame.
const MAX_FRAME: usize = 16 * 1024;

tokio::task_local!(static ANSWERED: Cell<bool>);

#[derive(Clone)]
pub struct StreamExecutor {
    pub client_timeout: Duration,
}

/// Awaits a stream's response, within its task. Until then it may be idle, in a queue.
pub async fn respond<B, E>(
    response: impl Future<Output = Result<Response<B>, E>>,
) -> Result<Response<FrameSized<B>>, E> {
    let (response, rest) = (response.await?, Bytes::new());
    ANSWERED.with(|answered| answered.set(true));
    Ok(response.map(|body| FrameSized { body, rest }))
}

/// A stream is woken only once a whole chunk is sent, so a slow reader needs small ones.
pub struct FrameSized<B> {
    body: B,
    rest: Bytes,
}

impl<B: Body<Data = Bytes> + Unpin> Body for FrameSized<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        if self.rest.is_empty() {
            match ready!(Pin::new(&mut self.body).poll_frame(cx)?).map(Frame::into_data) {
                Some(Ok(data)) => self.rest = data,
                Some(Err(trailers)) => return Poll::Ready(Some(Ok(trailers))),
                None => return Poll::Ready(None),
            }
        }
        let length = self.rest.len().min(MAX_FRAME);
        Poll::Ready(Some(Ok(Frame::data(self.rest.split_to(length)))))
    }

    fn is_end_stream(&self) -> bool {
        self.rest.is_empty() && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        let whole = self.body.size_hint().exact();
        whole.map_or_else(SizeHint::new, |it| {
            SizeHint::with_exact(it + self.rest.len() as u64)
        })
    }
}

impl<F: Future + 'static> hyper::rt::Executor<F> for StreamExecutor {
    fn execute(&self, stream: F) {
        let watched = run_until_stalled(stream, self.client_timeout);
        let mut task = Box::pin(ANSWERED.scope(Cell::new(false), watched));
        // A refusal is ready at once, and needs no task.
        let first_poll = task.as_mut().poll(&mut Context::from_waker(Waker::noop()));
        if first_poll.is_pending() {
            tokio::task::spawn_local(task);
        }
    }
}

/// A stream that awaits the upstream is woken by that connection's timer, so one that nothing wakes awaits
/// a window from its client.
async fn run_until_stalled(stream: impl Future, timeout: Duration) {
    let (mut stream, mut timer) = (pin!(stream), pin!(None::<Sleep>));
    poll_fn(|cx| {
        let has_stalled = timer
            .as_ref()
            .as_pin_ref()
            .is_some_and(|it| it.is_elapsed());
        if stream.as_mut().poll(cx).is_ready() || has_stalled {
            return Poll::Ready(());
        }
        if !ANSWERED.with(Cell::get) {
            return Poll::Pending;
        }
        if timer.is_none() {
            timer.set(Some(sleep(timeout)));
        }
        let mut timer = timer.as_mut().as_pin_mut().expect("it has just been set");
        timer.as_mut().reset(Instant::now() + timeout);
        timer.poll(cx)
    })
    .await;
}
