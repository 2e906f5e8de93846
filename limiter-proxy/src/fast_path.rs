//! Answers simple requests without hyper. A limiter's load is the traffic that it refuses, so a
//! connection that has just been refused is read here first. So is a new one, to the decision
//! endpoint or while its thread is refusing others.
//!
//! The proxy answers here only what the counters already refuse, and the decision endpoint every
//! simple request. At the first request that is anything else, hyper gets the connection with that
//! request unread and uncharged. So nothing is forwarded here, and no body is ever framed here.

use std::io;
use std::mem::MaybeUninit;

use bytes::{Buf, BytesMut};
use limiter_policy::http::Role;
use tokio::io::AsyncWriteExt;

use crate::client_io::ClientIo;
use crate::decide;
use crate::simple_request::{MAX_HEADERS, SimpleRequest};
use crate::state::{ConnCtx, ListenerState, Peer};

/// What reads a connection next.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Next {
    FastPath,
    Hyper,
    Close,
}

/// Answers requests for as long as it can.
pub async fn serve(ctx: &ConnCtx, io: &mut ClientIo) -> io::Result<Next> {
    match ctx.listener().role {
        Role::Proxy => {
            let answer = async |input: &mut _, reply: &mut _| {
                let next = refuse(ctx.listener(), ctx.peer.get(), input, reply)?;
                ctx.was_refused.set(true);
                drop(ctx.activity.request(false));
                Some(next)
            };
            answer_each(io, answer).await
        }
        Role::Decide => {
            let answer = async |input: &mut _, reply: &mut _| check(ctx, input, reply).await;
            // Boxed, so that the proxy's connections need no room for it.
            Box::pin(answer_each(io, answer)).await
        }
    }
}

/// `answer` consumes a request and writes its reply, or leaves it to hyper.
async fn answer_each(
    io: &mut ClientIo,
    answer: impl AsyncFn(&mut BytesMut, &mut Vec<u8>) -> Option<Next>,
) -> io::Result<Next> {
    let mut reply = Vec::new();
    loop {
        if io.buffered.is_empty() && io.read_ahead().await? == 0 {
            return Ok(Next::Close);
        }
        let Some(next) = answer(&mut io.buffered, &mut reply).await else {
            return Ok(Next::Hyper);
        };
        if next == Next::Close {
            return io.write_last(&reply).await.map(|()| next);
        }
        io.write_all(&reply).await?;
        io.flush().await?;
    }
}

/// If the first request in `input` is simple and refused, consumes it and writes its `reply`.
pub fn refuse(
    listener: &ListenerState,
    peer: Peer,
    input: &mut BytesMut,
    reply: &mut Vec<u8>,
) -> Option<Next> {
    let mut headers = [MaybeUninit::uninit(); MAX_HEADERS];
    let mut request = SimpleRequest::parse(input, &mut headers, peer.address, peer.socket)?;
    let pipeline = listener.limiter().pipeline();
    let trust = pipeline.engine().trust();
    if let Some(name) = trust.header() {
        request.client = trust.client_in(name, peer.address, request.lines(name));
    }
    let mut permit = pipeline.refuse_early(&request)?;
    let refusal = permit.refusal(&request)?;
    listener.worker.note_refusal();
    request.keep_alive &= !listener.closing.get() && !permit.closes_connection_of(peer.address);
    request.write_response(&refusal, permit.at(), reply);
    Some(consume(request.length, request.keep_alive, input))
}

/// The same for a request to the decision endpoint, whatever its answer.
async fn check(ctx: &ConnCtx, input: &mut BytesMut, reply: &mut Vec<u8>) -> Option<Next> {
    let peer = ctx.peer.get();
    let (listener, mut headers) = (ctx.listener(), [MaybeUninit::uninit(); MAX_HEADERS]);
    let mut request = SimpleRequest::parse(input, &mut headers, peer.address, peer.socket)?;
    let _unanswered = ctx.activity.request(false);
    let answer = decide::answer(&listener.worker.shared, &request).await;
    request.keep_alive &= !listener.closing.get();
    request.write_response(&answer, listener.limiter().clock().now(), reply);
    Some(consume(request.length, request.keep_alive, input))
}

fn consume(length: usize, keep_alive: bool, input: &mut BytesMut) -> Next {
    input.advance(length);
    if keep_alive {
        Next::FastPath
    } else {
        Next::Close
    }
}
