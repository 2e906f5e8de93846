//! The proxy's request handler: validates a request, applies the limits, and forwards it.

use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;

use http::header::{EXPECT, TE};
use http::request::Parts;
use http::{HeaderValue, Method, Request, Response, StatusCode, Version};
use http_body::Body;
use hyper::body::Incoming;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use limiter_http::internal::{
    Format, Permit, Pipeline, RequestBody, X_FORWARDED_PROTO, wants_head_only,
};
use limiter_http::{InFlight, Origin, ResponseBody, Settlement};
use tokio::io::AsyncWriteExt;
use tokio::task::spawn_local;

use crate::abandoned::{CostWait, Persistent};
use crate::client_io::LINGER;
use crate::counts::Event;
use crate::error::ProxyError;
use crate::headers::{self, Forwarding};
use crate::state::ConnCtx;
use crate::upstream::{ClientBody, Download, Unsettled, Upstream, UpstreamConn};

/// A refused body up to this size is read, so that its connection can be reused.
const MAX_DISCARDED: u64 = 64 * 1024;

pub type ProxyResponse = Response<ResponseBody<Download>>;

/// The head is borrowed all the way down, since each `async fn` keeps a copy of its arguments.
pub async fn respond(
    ctx: &Rc<ConnCtx>,
    upstream: &Rc<Upstream>,
    head: &mut Parts,
    body: Incoming,
) -> ProxyResponse {
    if ctx.peer.get().over_tls {
        // Before the limits, since a waiting room's cookie depends on it.
        let https = const { HeaderValue::from_static("https") };
        head.headers.entry(&X_FORWARDED_PROTO).or_insert(https);
    }
    let (version, has_body) = (head.version, !body.is_end_stream());
    let is_coming = has_body && !head.headers.contains_key(EXPECT);
    let (is_head, mut unread) = (wants_head_only(head), Some(RequestBody::new(body)));
    let mut response = match headers::validate(head) {
        Ok(()) => limit(ctx, upstream, head, &mut unread).await,
        Err(error) => fail(ctx, upstream, &error, Format::accepted(&head.headers)),
    };
    if is_head {
        ResponseBody::withhold_own(&mut response);
    }
    let is_short = |body: &ClientBody| {
        body.size_hint()
            .upper()
            .is_some_and(|it| it <= MAX_DISCARDED)
    };
    ctx.was_refused.set(unread.is_some());
    match unread {
        Some(_) if !has_body => ctx.wants_fast_path.set(version == Version::HTTP_11),
        Some(body) if version == Version::HTTP_2 || (is_coming && is_short(&body)) => {
            let activity = ctx.activity.clone();
            spawn_local(async move {
                if discard(body).await {
                    activity.body_was_read();
                }
            });
        }
        // hyper would close without saying so, and the client's next request would be lost.
        _ if version != Version::HTTP_2 && ctx.activity.is_body_unread() => {
            headers::set_close(response.headers_mut());
        }
        _ => {}
    }
    response
}

/// Reads a refused request's body for a while, and says whether that was all of it. Dropping it
/// would close an HTTP/1 connection, or reset a stream, which some clients report in place of the
/// refusal.
async fn discard(mut body: ClientBody) -> bool {
    let read =
        async { while let Some(Ok(_)) = poll_fn(|cx| Pin::new(&mut body).poll_frame(cx)).await {} };
    tokio::time::timeout(LINGER, read).await.is_ok()
}

/// Leaves the body in `unread` if the request is refused.
async fn limit(
    ctx: &Rc<ConnCtx>,
    upstream: &Rc<Upstream>,
    head: &mut Parts,
    unread: &mut Option<ClientBody>,
) -> ProxyResponse {
    let mut origin = Origin::new(ctx.peer.get().address).with_socket_peer(ctx.peer.get().socket);
    let limiter = ctx.listener().limiter();
    if let Some(body) = unread
        && let Some(need) = limiter.body_needed(head, body, &mut origin)
    {
        if let Some(refusal) = limiter.refuse_unread(head, &origin) {
            return refusal;
        }
        Box::pin(body.read_ahead(need, upstream.settings.client_timeout, &mut origin)).await;
        if body.is_read_ahead() {
            ctx.activity.body_was_read();
        }
    }
    let pipeline = limiter.owned_pipeline();
    if !pipeline.settles_costs() {
        return admit(ctx, upstream, &pipeline, head, &origin, unread, None).await;
    }
    let (wait, ctx, upstream) = (CostWait::new(ctx), ctx.clone(), upstream.clone());
    let mut head = std::mem::replace(head, Request::new(()).into_parts().0);
    let (own, mut body) = (wait.clone(), unread.take());
    let exchange = Box::pin(async move {
        let response = admit(
            &ctx,
            &upstream,
            &pipeline,
            &mut head,
            &origin,
            &mut body,
            Some(&own),
        )
        .await;
        (response, body)
    });
    let response;
    (response, *unread) = Persistent {
        exchange: Some(exchange),
        wait,
    }
    .await;
    response
}

/// Forwards the request unless it is refused. There is a `wait` if the policy has a `cost_header`.
async fn admit(
    ctx: &Rc<ConnCtx>,
    upstream: &Rc<Upstream>,
    pipeline: &Pipeline,
    head: &mut Parts,
    origin: &Origin,
    unread: &mut Option<ClientBody>,
    wait: Option<&Rc<CostWait>>,
) -> ProxyResponse {
    let permit = match ctx.listener().limiter().admit(pipeline, head, origin).await {
        Ok(permit) => permit,
        Err(refusal) => return refusal,
    };
    let format = Format::accepted(&head.headers);
    let body = unread.take().expect("it is forwarded once");
    let response = forward(ctx, upstream, head, body, &permit, wait).await;
    let response = response.unwrap_or_else(|error| fail(ctx, upstream, &error, format));
    permit.settle(response).map(ResponseBody::flatten)
}

async fn forward(
    ctx: &Rc<ConnCtx>,
    upstream: &Rc<Upstream>,
    head: &mut Parts,
    body: ClientBody,
    permit: &Permit<'_>,
    wait: Option<&Rc<CostWait>>,
) -> Result<ProxyResponse, ProxyError> {
    if body.size_hint().lower() > upstream.settings.max_body {
        return Err(ProxyError::TooLarge);
    }
    if !headers::take_hop(head) {
        let is_options = head.method == Method::OPTIONS;
        return is_options
            .then(Response::default)
            .ok_or(ProxyError::LastHop);
    }
    ctx.was_refused.set(false);
    let upgrade = head.extensions.remove::<OnUpgrade>();
    let upgrade = upgrade.filter(|_| headers::is_websocket_upgrade(&head.headers));
    let in_flight = head.extensions.remove::<InFlight>();
    let settlement = head.extensions.remove::<Settlement>().zip(wait);
    if let Some((_, wait)) = settlement {
        wait.is_charged.set(true);
        // Some servers send a trailer only to a client that says it takes them.
        (head.headers).append(TE, const { HeaderValue::from_static("trailers") });
    }
    rewrite(ctx, upstream, head)?;
    if upgrade.is_some() {
        headers::set_websocket_upgrade(&mut head.headers);
    }
    let (conn, mut response) = upstream
        .send(head, body, &ctx.activity, permit.slot.clone())
        .await?;
    let switched = response.status() == StatusCode::SWITCHING_PROTOCOLS;
    let to_websocket = switched && headers::is_websocket_upgrade(response.headers());
    headers::strip(response.headers_mut(), |_| false)
        .map_err(|_| ProxyError::UnsupportedResponse)?;
    *response.version_mut() = Version::HTTP_11;
    if switched {
        let client = upgrade
            .filter(|_| to_websocket)
            .ok_or(ProxyError::UnsupportedResponse)?;
        spawn_local(tunnel((ctx.clone(), in_flight), client, conn));
        headers::set_websocket_upgrade(response.headers_mut());
        return Ok(response.map(|_| ResponseBody::default()));
    }
    let is_success = response.status().is_success();
    let is_chunked = response.body().size_hint().exact().is_none();
    let unsettled = settlement.and_then(|(settlement, wait)| {
        let is_announced = settlement.is_announced_in(response.headers());
        (is_announced || is_chunked).then(|| Unsettled {
            settlement,
            is_announced,
            in_flight: permit.in_flight.clone().filter(|_| is_announced),
            wait: wait.clone(),
        })
    });
    Ok(response.map(|body| {
        ResponseBody::streamed(Download {
            body: Some(body),
            unsettled,
            conn: Some(conn),
            upstream: upstream.clone(),
            streaming: ctx.activity.stream(),
            is_success,
        })
    }))
}

fn rewrite(ctx: &ConnCtx, upstream: &Upstream, head: &mut Parts) -> Result<(), ProxyError> {
    let address = ctx.peer.get().address;
    let text = || {
        address
            .to_string()
            .parse()
            .expect("an address is plain text")
    };
    let pipeline = ctx.listener().limiter().pipeline();
    let forwarding = Forwarding {
        address,
        over_tls: ctx.peer.get().over_tls,
        text: ctx.peer_text.get_or_init(text),
        trust: pipeline.engine().trust(),
    };
    headers::rewrite(head, &forwarding, &upstream.authority)
}

/// Counts and logs `error`, and returns its response.
fn fail(ctx: &ConnCtx, upstream: &Upstream, error: &ProxyError, format: Format) -> ProxyResponse {
    let response = error.response(format).map(ResponseBody::whole);
    let (worker, name) = (&ctx.listener().worker, &upstream.settings.upstream);
    let message = format_args!("the upstream {name} failed: {error}");
    match response.status() {
        StatusCode::BAD_GATEWAY => worker.report(Event::UpstreamFailure, 1, message),
        StatusCode::GATEWAY_TIMEOUT => worker.report(Event::UpstreamTimeout, 1, message),
        // The shedder has counted it.
        StatusCode::SERVICE_UNAVAILABLE => {}
        _ => ctx.report_bad_request(error),
    }
    response
}

/// Joins the two ends of a WebSocket. `_held` makes a drain wait for it, and keeps its leases.
async fn tunnel(
    _held: (Rc<ConnCtx>, Option<InFlight>),
    client: OnUpgrade,
    conn: Box<UpstreamConn>,
) -> Option<()> {
    let (mut upstream, buffered) = conn.into_upgraded()?;
    let mut client = TokioIo::new(client.await.ok()?);
    // Either end may close at any time, which is no error.
    client.write_all(&buffered).await.ok()?;
    tokio::io::copy_bidirectional(&mut client, &mut upstream)
        .await
        .ok()
        .map(drop)
}
