//! One client connection, from its first byte until it closes or times out.

use std::convert::Infallible;
use std::future::poll_fn;
use std::io;
use std::net::IpAddr;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use http::{Request, Version};
use http_body::Body;
use hyper::body::Incoming;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use limiter_http::internal::{Listing, LiveRequest};
use limiter_http::{Origin, ResponseBody};
use limiter_policy::http::Role;
use proxy_header::{ParseConfig, ProxyHeader};
use rustix::buffer::spare_capacity;
use rustix::net::{RecvFlags, SendFlags, recv, send};
use rustls::ServerConfig;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{sleep, timeout};

use crate::activity::Waiting;
use crate::client_io::{ClientIo, READ_AHEAD};
use crate::fast_path::{self, Next};
use crate::forward::{self, ProxyResponse};
use crate::http2::StreamExecutor;
use crate::idle_timer::IdleTimer;
use crate::socket::Accepted;
use crate::state::{ConnCtx, ConnGuard, ListenerState, Peer};
use crate::transport::{MAX_BUFFER, Transport};
use crate::{decide, headers, tls};

const MAX_HEAD: usize = 64 * 1024;
const MAX_STREAMS: u32 = 128;
const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0";
/// Streams that a client has cancelled before they were read. A browser cancels all of a page's.
const MAX_RESET_STREAMS: usize = 8 * MAX_STREAMS as usize;
/// How long an idle connection outlasts its listener. A busy client then learns of the close from
/// a response, and no request crosses it.
const CLOSING_GRACE: Duration = Duration::from_secs(1);

/// A connection that has just been accepted.
struct NewConn {
    buffered: BytesMut,
    expects_proxy_header: bool,
    tls: Option<Arc<ServerConfig>>,
    /// What is still to be sent of a refusal of its first request.
    unsent: Vec<u8>,
    next: Next,
}

/// The first request has usually arrived with the connection. If it is refused and is the last,
/// no task is spawned.
pub fn start(guard: ConnGuard, (socket, address): Accepted) {
    let listener = &*guard.0;
    let mut buffered = Vec::with_capacity(READ_AHEAD);
    // The next read meets the same end or error.
    let _ = recv(&socket, spare_capacity(&mut buffered), RecvFlags::empty());
    let peer = Peer {
        address,
        socket: address,
        over_tls: false,
    };
    let mut conn = NewConn {
        buffered: Bytes::from(buffered).into(),
        expects_proxy_header: expects_proxy_header(listener, address),
        tls: listener.tls(),
        unsent: Vec::new(),
        next: match listener.role == Role::Decide || listener.worker.expects_refusal() {
            true => Next::FastPath,
            false => Next::Hyper,
        },
    };
    let is_request = !conn.expects_proxy_header && conn.tls.is_none() && !conn.buffered.is_empty();
    if listener.role == Role::Proxy && is_request && conn.next == Next::FastPath {
        let refused = fast_path::refuse(listener, peer, &mut conn.buffered, &mut conn.unsent);
        conn.next = refused.unwrap_or(Next::Hyper);
    }
    if conn.next == Next::Close {
        // Held back, so that the FIN leaves in the same segment.
        match send(&socket, &conn.unsent, SendFlags::MORE | SendFlags::NOSIGNAL) {
            Ok(sent) if sent < conn.unsent.len() => drop(conn.unsent.drain(..sent)),
            _ => return,
        }
    }
    if let Ok(stream) = Transport::accepted(socket, listener.is_unix) {
        ConnCtx::spawn(guard, peer, |ctx| {
            ctx.was_refused.set(!conn.unsent.is_empty());
            serve(ctx, stream, conn)
        });
    }
}

fn expects_proxy_header(listener: &ListenerState, peer: IpAddr) -> bool {
    listener.role == Role::Proxy && {
        let pipeline = listener.limiter().pipeline();
        let trust = pipeline.engine().trust();
        trust.header().is_none() && trust.trusts(peer)
    }
}

async fn serve(ctx: Rc<ConnCtx>, stream: Transport, mut conn: NewConn) {
    let listener = ctx.listener();
    let closed = async {
        if !listener.closing.get() {
            listener.on_closing.notified().await;
        }
        sleep(CLOSING_GRACE).await;
    };
    let opened = tokio::select! {
        biased;
        opened = timeout(listener.timeouts().client, conn.open(&ctx, stream)) => opened,
        () = closed => return,
    };
    let stream = match opened {
        Ok(Ok(stream)) => stream,
        Ok(Err(error)) if error.kind() == io::ErrorKind::InvalidData => {
            return ctx.report_bad_request(&match ctx.peer.get().over_tls {
                true => format!("the TLS handshake failed: {error}"),
                false => error.to_string(),
            });
        }
        _ => return,
    };
    let (mut next, is_http1) = (conn.next, !conn.buffered.starts_with(HTTP2_PREFACE));
    let mut io = ClientIo::new(stream, conn.buffered, ctx.activity.clone(), is_http1);
    if !is_http1 {
        return Box::pin(serve_http2(&ctx, io)).await;
    }
    loop {
        if next == Next::FastPath {
            next = match supervise(&ctx, pin!(fast_path::serve(&ctx, &mut io)), |_| {}).await {
                End::Finished(Ok(next)) => next,
                _ => Next::Close,
            };
        }
        if next == Next::Close {
            return;
        }
        match Box::pin(serve_http1(&ctx, io)).await {
            Some(returned) => (io, next) = (returned, Next::FastPath),
            None => return,
        }
    }
}

impl NewConn {
    /// Sends a refusal that is ready. Otherwise reads past the PROXY header and the TLS handshake,
    /// where they are due, and far enough to tell HTTP/2 from HTTP/1.
    async fn open(&mut self, ctx: &ConnCtx, mut stream: Transport) -> io::Result<Transport> {
        if !self.unsent.is_empty() {
            stream.write_all(&std::mem::take(&mut self.unsent)).await?;
            return Ok(stream);
        }
        loop {
            if self.expects_proxy_header && !self.buffered.is_empty() {
                self.parse_proxy_header(ctx)?;
            }
            if !self.expects_proxy_header && !HTTP2_PREFACE.starts_with(&self.buffered) {
                let Some(config) = self.tls.take() else {
                    return Ok(stream);
                };
                begin_tls(ctx)?;
                stream = tls::accept(config, stream, &mut self.buffered).await?;
            }
            self.buffered.reserve(READ_AHEAD);
            if stream.read_buf(&mut self.buffered).await? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
    }

    fn parse_proxy_header(&mut self, ctx: &ConnCtx) -> io::Result<()> {
        match ProxyHeader::parse(&self.buffered, ParseConfig::default()) {
            Ok((header, length)) => {
                let mut peer = ctx.peer.get();
                peer.over_tls = header.ssl().is_some_and(|ssl| ssl.client_ssl());
                if let Some(addresses) = header.proxied_address() {
                    peer.address = addresses.source.ip().to_canonical();
                }
                ctx.peer.set(peer);
                self.buffered.advance(length);
                self.expects_proxy_header = false;
                Ok(())
            }
            Err(proxy_header::Error::BufferTooShort) => Ok(()),
            Err(error) => Err(io::Error::new(
                io::ErrorKind::InvalidData,
                format!("no PROXY header: {error}"),
            )),
        }
    }
}

/// Fails for a banned client. XDP misses a connection that is older than the ban, or that comes on
/// another port or interface.
fn begin_tls(ctx: &ConnCtx) -> io::Result<()> {
    let (mut peer, pipeline) = (ctx.peer.get(), ctx.listener().limiter().pipeline());
    if pipeline.engine().listing(peer.address) == Listing::Banned {
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    peer.over_tls = true;
    ctx.peer.set(peer);
    Ok(())
}

/// Returns the connection if it is between requests after a refusal.
async fn serve_http1(ctx: &Rc<ConnCtx>, io: ClientIo) -> Option<ClientIo> {
    let service = service_fn(|request| {
        ctx.wants_fast_path.set(false);
        respond(ctx.clone(), request)
    });
    let mut connection = http1::Builder::new()
        .header_read_timeout(None)
        .max_header_size(MAX_HEAD)
        .max_buf_size(MAX_BUFFER)
        .serve_connection(TokioIo::new(io), service)
        .with_upgrades();
    match supervise(ctx, Pin::new(&mut connection), |_| {}).await {
        End::ToFastPath => {}
        End::Finished(Err(error)) if error.is_parse() => {
            ctx.report_bad_request(&error);
            return None;
        }
        _ => return None,
    }
    let parts = connection.into_parts()?;
    let mut io = parts.io.into_inner();
    io.buffered = [parts.read_buf, io.buffered.freeze()].concat()[..].into();
    Some(io)
}

async fn serve_http2(ctx: &Rc<ConnCtx>, io: ClientIo) {
    // Boxed, since the future takes kilobytes and is moved several times on its way to a task.
    let answer = |request| Box::pin(respond(ctx.clone(), request));
    let service = service_fn(|request| crate::http2::respond(answer(request)));
    let client_timeout = ctx.listener().timeouts().client;
    let connection = http2::Builder::new(StreamExecutor { client_timeout })
        .max_concurrent_streams(MAX_STREAMS)
        .max_pending_accept_reset_streams(MAX_RESET_STREAMS)
        .max_header_list_size(MAX_HEAD as u32)
        .serve_connection(TokioIo::new(io), service);
    supervise(ctx, pin!(connection), |it| it.graceful_shutdown()).await;
}

/// Not an `async fn`, which would keep a second copy of the request.
fn respond(
    ctx: Rc<ConnCtx>,
    request: Request<Incoming>,
) -> impl Future<Output = Result<ProxyResponse, Infallible>> {
    let (mut head, body) = request.into_parts();
    async move {
        let _unanswered = ctx.activity.request(!body.is_end_stream());
        let (listener, version) = (ctx.listener(), head.version);
        let mut response = match listener.upstream() {
            Some(upstream) => forward::respond(&ctx, &upstream, &mut head, body).await,
            None => {
                let client = ctx.peer.get().address;
                let subrequest = LiveRequest {
                    head: &head,
                    origin: &Origin::new(client),
                    client,
                };
                // Boxed, so that the proxy's requests need no room for it.
                let response = Box::pin(decide::answer(&listener.worker.shared, &subrequest));
                response.await.map(ResponseBody::whole)
            }
        };
        if ctx.was_refused.get() {
            listener.worker.note_refusal();
        }
        if version != Version::HTTP_2 && listener.closing.get() {
            headers::set_close(response.headers_mut());
        }
        Ok(response)
    }
}

enum End<T> {
    Finished(T),
    TimedOut,
    /// It is between requests, and the last was refused.
    ToFastPath,
}

/// Runs `connection` under the timeouts. If its listener closes, `shut_down` tells it so.
async fn supervise<C: Future>(
    ctx: &ConnCtx,
    mut connection: Pin<&mut C>,
    shut_down: impl FnOnce(Pin<&mut C>),
) -> End<C::Output> {
    let (listener, activity) = (ctx.listener(), &ctx.activity);
    let (mut shut_down, mut timer) = (Some(shut_down), None);
    let mut on_closing = pin!(listener.on_closing.notified());
    poll_fn(|cx| {
        if let Poll::Ready(output) = connection.as_mut().poll(cx) {
            return Poll::Ready(End::Finished(output));
        }
        if let Some(shut_down) = shut_down.take_if(|_| listener.closing.get()) {
            shut_down(connection.as_mut());
            timer = Some(IdleTimer::new(CLOSING_GRACE));
            cx.waker().wake_by_ref();
        }
        if ctx.wants_fast_path.take()
            && shut_down.is_some()
            && matches!(activity.waiting(), Waiting::NextRequest(_))
        {
            return Poll::Ready(End::ToFastPath);
        }
        let timer = timer.get_or_insert_with(|| {
            // Polled once, to leave this task's waker. After that the flag is cheaper to read.
            let _ = on_closing.as_mut().poll(cx);
            let timeouts = listener.timeouts();
            IdleTimer::new(timeouts.client.min(timeouts.idle))
        });
        match timer.poll(cx, || activity.waiting()) {
            Duration::ZERO => Poll::Pending,
            idle if idle < timeout_for(listener, activity.waiting()) => Poll::Pending,
            _ => Poll::Ready(End::TimedOut),
        }
    })
    .await
}

fn timeout_for(listener: &ListenerState, waiting: Waiting) -> Duration {
    match waiting {
        Waiting::ClientToRead(_) | Waiting::RestOfHead(_) => listener.timeouts().client,
        Waiting::NextRequest(_) if listener.closing.get() => CLOSING_GRACE,
        Waiting::NextRequest(_) => listener.timeouts().idle,
        // The upstream connection and HTTP/2 streams have their own timers.
        Waiting::Response => Duration::MAX,
    }
}
