//! Reads a request's body ahead for the rules that need it, and gives it back unchanged.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http::request::Parts;
use http_body::{Body, Frame, SizeHint};

use crate::{KeyFault, Limiter, LiveRequest, Origin};

/// The memory that all bodies of a process may take, beyond [`FREE_BYTES`] each.
const MAX_HELD_BYTES: usize = 256 << 20;
/// Large bodies never keep out one of this size, such as a sign-in.
const FREE_BYTES: usize = 16 << 10;

static HELD_BYTES: AtomicUsize = AtomicUsize::new(0);

/// A body, of which some or all may have been read already.
pub struct RequestBody<B: Body> {
    ahead: Option<Box<Ahead<B::Error>>>,
    rest: B,
}

struct Ahead<E> {
    frames: VecDeque<Result<Frame<Bytes>, E>>,
    is_all: bool,
    /// Whether the body stated its length.
    is_exact: bool,
}

/// Counts in [`HELD_BYTES`] for as long as it lives.
#[derive(Default)]
struct Buffer(Vec<u8>);

impl Buffer {
    fn held(&self) -> usize {
        self.0.capacity().saturating_sub(FREE_BYTES)
    }

    /// Keeps the data, and says whether there is memory for more.
    fn push(&mut self, data: &[u8]) -> bool {
        let before = self.held();
        self.0.extend_from_slice(data);
        let added = self.held() - before;
        added == 0 || HELD_BYTES.fetch_add(added, Relaxed) + added <= MAX_HELD_BYTES
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let held @ 1.. = self.held() {
            HELD_BYTES.fetch_sub(held, Relaxed);
        }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

#[doc(hidden)]
impl Limiter {
    /// How many bytes of this request's body the rules need to see. If none, `origin` is told so;
    /// otherwise [`RequestBody::read_ahead`] must tell it.
    #[inline]
    pub fn body_needed(&self, head: &Parts, body: &impl Body, origin: &mut Origin) -> Option<u64> {
        let needed = (!body.is_end_stream()).then(|| {
            let pipeline = self.pipeline();
            let engine = Some(pipeline.engine()).filter(|engine| engine.reads_bodies())?;
            let client = engine.trust().client(origin.peer, &head.headers);
            engine.body_needed(&LiveRequest {
                head,
                origin,
                client,
            })
        });
        if origin.body.is_err() {
            origin.body = Ok(None);
        }
        needed.flatten()
    }
}

impl<B: Body<Data = Bytes> + Unpin> RequestBody<B> {
    #[inline]
    pub fn new(body: B) -> Self {
        Self {
            ahead: None,
            rest: body,
        }
    }

    /// Reads the whole body if it has at most `limit` bytes and comes within `timeout`, and leaves
    /// it, or the reason why not, in `origin`.
    pub async fn read_ahead(&mut self, limit: u64, timeout: Duration, origin: &mut Origin) {
        let mut ahead = Box::new(Ahead {
            frames: VecDeque::new(),
            is_all: false,
            is_exact: self.rest.size_hint().exact().is_some(),
        });
        let mut buffer = Buffer::default();
        let reading = async {
            while buffer.0.len() as u64 + self.rest.size_hint().lower() <= limit {
                let frame = poll_fn(|cx| Pin::new(&mut self.rest).poll_frame(cx)).await;
                match frame.map(|frame| frame.map(Frame::into_data)) {
                    Some(Ok(Ok(data))) if buffer.push(&data) => {}
                    Some(Ok(Ok(_))) => return Err(KeyFault::NoMemory),
                    Some(Ok(Err(trailers))) => ahead.frames.push_back(Ok(trailers)),
                    Some(Err(error)) => {
                        ahead.frames.push_back(Err(error));
                        return Err(KeyFault::Malformed);
                    }
                    None => return Ok(()),
                }
            }
            Err(KeyFault::TooLarge)
        };
        let read = tokio::time::timeout(timeout, reading).await;
        let (read, data) = (
            read.unwrap_or(Err(KeyFault::TooSlow)),
            Bytes::from_owner(buffer),
        );
        if !data.is_empty() {
            ahead.frames.push_front(Ok(Frame::data(data.clone())));
        }
        ahead.is_all = read.is_ok();
        origin.body = read.map(|()| Some(data));
        self.ahead = Some(ahead);
    }

    /// Whether the client has nothing more to send.
    pub fn is_read_ahead(&self) -> bool {
        self.ahead.as_ref().is_some_and(|ahead| ahead.is_all)
    }
}

impl<B: Body<Data = Bytes> + Unpin> Body for RequestBody<B> {
    type Data = Bytes;
    type Error = B::Error;

    #[inline]
    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        match &mut self.ahead {
            Some(ahead) if ahead.is_all || !ahead.frames.is_empty() => {
                Poll::Ready(ahead.frames.pop_front())
            }
            _ => Pin::new(&mut self.rest).poll_frame(cx),
        }
    }

    #[inline]
    fn is_end_stream(&self) -> bool {
        match &self.ahead {
            None => self.rest.is_end_stream(),
            Some(ahead) => ahead.frames.is_empty() && (ahead.is_all || self.rest.is_end_stream()),
        }
    }

    /// A body that stated no length gets none, so that it keeps its framing and its trailers.
    #[inline]
    fn size_hint(&self) -> SizeHint {
        let rest = self.rest.size_hint();
        let Some(ahead) = &self.ahead else {
            return rest;
        };
        let data = ahead.frames.iter().flatten().filter_map(Frame::data_ref);
        let mut hint = SizeHint::new();
        hint.set_lower(rest.lower() + data.map(|it| it.len() as u64).sum::<u64>());
        if ahead.is_exact {
            hint.set_upper(hint.lower());
        }
        hint
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    async fn read(bytes: usize) -> (Origin, Option<KeyFault>) {
        let mut origin = Origin::new(Ipv4Addr::LOCALHOST.into());
        let mut body = RequestBody::new(axum_core::body::Body::from(vec![0; bytes]));
        body.read_ahead(u64::MAX, Duration::MAX, &mut origin).await;
        let fault = origin.body.as_ref().err().copied();
        (origin, fault)
    }

    #[tokio::test]
    async fn large_bodies_share_a_fixed_memory_and_never_keep_out_small_ones() {
        let (large, fault) = read(MAX_HELD_BYTES + FREE_BYTES).await;
        assert_eq!(fault, None);
        assert_eq!(read(FREE_BYTES + 1).await.1, Some(KeyFault::NoMemory));
        assert_eq!(read(FREE_BYTES).await.1, None);
        drop(large);
        assert_eq!(read(FREE_BYTES + 1).await.1, None);
    }
}
