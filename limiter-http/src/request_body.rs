//! Reads a request's body ahead for the rules that need it, and gives it back unchanged.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::{LazyLock, Mutex};
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use foldhash::HashMap;
use http::request::Parts;
use http_body::{Body, Frame, SizeHint};
use limiter_policy::Prefix;

use crate::{Caller, KeyFault, Limiter, LiveRequest, Origin, locked};

/// The memory that all bodies of a process may take, beyond [`FREE_BYTES`] each.
const MAX_HELD_BYTES: usize = 256 << 20;
/// What one client may take of that, unless a single body may be larger.
const MAX_CLIENT_BYTES: usize = MAX_HELD_BYTES / 32;
/// Large bodies never keep out one of this size, such as a sign-in.
const FREE_BYTES: usize = 16 << 10;

static HELD: LazyLock<Mutex<HeldBytes>> = LazyLock::new(Mutex::default);

#[derive(Default)]
struct HeldBytes {
    total: usize,
    by_client: HashMap<Caller, usize>,
}

/// How much of a body the rules need to see, and whose it is.
#[derive(Clone, Copy)]
pub struct BodyNeed {
    limit: u64,
    client: Caller,
}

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

/// Counts in [`HELD`] for as long as it lives.
struct Buffer {
    data: Vec<u8>,
    need: BodyNeed,
}

impl Buffer {
    fn held(&self) -> usize {
        self.data.len().saturating_sub(FREE_BYTES)
    }

    /// Keeps the data, and says whether there is memory for more.
    fn push(&mut self, data: &[u8]) -> bool {
        let before = self.held();
        self.data.extend_from_slice(data);
        let added = self.held() - before;
        if added == 0 {
            return true;
        }
        let all = &mut *locked(&HELD);
        let own = all.by_client.entry(self.need.client).or_default();
        *own += added;
        all.total += added;
        all.total <= MAX_HELD_BYTES && *own <= MAX_CLIENT_BYTES.max(self.need.limit as usize)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let held @ 1.. = self.held() {
            let mut all = locked(&HELD);
            all.total -= held;
            if let Some(own) = all
                .by_client
                .remove(&self.need.client)
                .filter(|own| *own > held)
            {
                all.by_client.insert(self.need.client, own - held);
            }
        }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        &self.data
    }
}

#[doc(hidden)]
impl Limiter {
    /// What the rules need to see of this request's body. If nothing, `origin` is told so;
    /// otherwise [`RequestBody::read_ahead`] must tell it.
    #[inline]
    pub fn body_needed(
        &self,
        head: &Parts,
        body: &impl Body,
        origin: &mut Origin,
    ) -> Option<BodyNeed> {
        let needed = (!body.is_end_stream()).then(|| {
            let pipeline = self.pipeline();
            let engine = Some(pipeline.engine()).filter(|engine| engine.reads_bodies())?;
            let client = engine.trust().client(origin.peer, &head.headers);
            let limit = engine.body_needed(&LiveRequest {
                head,
                origin,
                client,
            })?;
            let client = Caller::of_address(client, Prefix::ADDRESS);
            Some(BodyNeed { limit, client })
        });
        let needed = needed.flatten();
        if needed.is_none() && origin.body.is_err() {
            origin.body = Ok(None);
        }
        needed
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

    /// Reads the whole body if it has at most the needed bytes and comes within `timeout`, and leaves
    /// it, or the reason why not, in `origin`.
    pub async fn read_ahead(&mut self, need: BodyNeed, timeout: Duration, origin: &mut Origin) {
        let mut ahead = Box::new(Ahead {
            frames: VecDeque::new(),
            is_all: false,
            is_exact: self.rest.size_hint().exact().is_some(),
        });
        let mut buffer = Buffer {
            data: Vec::new(),
            need,
        };
        let reading = async {
            while buffer.data.len() as u64 + self.rest.size_hint().lower() <= need.limit {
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

    async fn read(client: u8, limit: usize, bytes: usize) -> (Origin, Option<KeyFault>) {
        let address = Ipv4Addr::new(192, 0, 2, client).into();
        let need = BodyNeed {
            limit: limit as u64,
            client: Caller::of_address(address, Prefix::ADDRESS),
        };
        let mut origin = Origin::new(address);
        let mut body = RequestBody::new(axum_core::body::Body::from(vec![0; bytes]));
        body.read_ahead(need, Duration::MAX, &mut origin).await;
        let fault = origin.body.as_ref().err().copied();
        (origin, fault)
    }

    #[tokio::test]
    async fn large_bodies_share_a_fixed_memory_and_never_keep_out_small_ones() {
        let fault = async |client, bytes| read(client, 1 << 20, bytes).await.1;
        for (held, of_another) in [
            (MAX_CLIENT_BYTES, None),
            (MAX_HELD_BYTES, Some(KeyFault::NoMemory)),
        ] {
            let large = read(1, held + FREE_BYTES, held + FREE_BYTES).await;
            assert_eq!(large.1, None);
            assert_eq!(fault(1, FREE_BYTES + 1).await, Some(KeyFault::NoMemory));
            assert_eq!(fault(2, FREE_BYTES + 1).await, of_another);
            assert_eq!(fault(1, FREE_BYTES).await, None);
            let need = BodyNeed {
                limit: 1 << 20,
                client: Caller::EVERYONE,
            };
            let mut in_pieces = Buffer {
                data: Vec::new(),
                need,
            };
            assert!(in_pieces.push(&[0; 10 << 10]) && in_pieces.push(&[0; 2 << 10]));
        }
        assert_eq!(fault(1, FREE_BYTES + 1).await, None);
        assert!(locked(&HELD).by_client.is_empty());
    }
}
