//! The limiter as tower middleware.

use std::any::Any;
use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use axum_core::body::Body;
use http::request::Parts;
use http::{Request, Response};
use limiter_policy::http::Proxy;
use tower_layer::Layer;
use tower_service::Service;

use crate::{Limiter, Origin, RequestBody, ResponseBody};

impl Limiter {
    /// A tower layer that limits the service inside it. `origin` says who sent each request:
    /// tower itself does not know the peer's address.
    ///
    /// A rule with a `form:` or `json:` key needs requests with axum's `Body`, and answers any
    /// others with a 500. Under another server, map each body with `Body::new` first.
    pub fn layer<F: Fn(&Parts) -> Origin + Clone>(&self, origin: F) -> LimitLayer<F> {
        LimitLayer {
            limiter: self.clone(),
            origin,
        }
    }
}

/// Made by [`Limiter::layer`].
#[derive(Clone)]
pub struct LimitLayer<F> {
    limiter: Limiter,
    origin: F,
}

/// A service behind a [`LimitLayer`].
#[derive(Clone)]
pub struct Limit<S, F> {
    inner: S,
    layer: LimitLayer<F>,
}

impl<F> fmt::Debug for LimitLayer<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("LimitLayer").field(&self.limiter).finish()
    }
}

impl<S: fmt::Debug, F> fmt::Debug for Limit<S, F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Limit").field(&self.inner).finish()
    }
}

impl<S, F: Clone> Layer<S> for LimitLayer<F> {
    type Service = Limit<S, F>;

    fn layer(&self, inner: S) -> Self::Service {
        Limit {
            inner,
            layer: self.clone(),
        }
    }
}

impl<S, F, B, R> Service<Request<B>> for Limit<S, F>
where
    S: Service<Request<B>, Response = Response<R>> + Clone + Send + 'static,
    S::Future: Send,
    F: Fn(&Parts) -> Origin,
    B: Send + 'static,
{
    type Response = Response<ResponseBody<R>>;
    type Error = S::Error;
    type Future = Pin<Box<dyn Future<Output = Result<Self::Response, S::Error>> + Send>>;

    /// Always ready, so that a refusal never waits for the service that it protects.
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let (mut head, mut body) = request.into_parts();
        let mut origin = (self.layer.origin)(&head);
        let (limiter, mut inner) = (self.layer.limiter.clone(), self.inner.clone());
        let needed = as_axum(&mut body).and_then(|it| limiter.body_needed(&head, it, &mut origin));
        // Awaiting `Limiter::handle` here would copy the request twice more.
        Box::pin(async move {
            if let Some(need) = needed {
                if let Some(refusal) = limiter.refuse_unread(&head, &origin) {
                    return Ok(refusal);
                }
                let boxed = as_axum(&mut body).expect("its type has not changed");
                let mut read = RequestBody::new(std::mem::take(boxed));
                Box::pin(read.read_ahead(need, Proxy::CLIENT_TIMEOUT, &mut origin)).await;
                *boxed = Body::new(read);
            }
            let pipeline = limiter.owned_pipeline();
            let permit = match limiter.admit(&pipeline, &mut head, &origin).await {
                Ok(permit) => permit,
                Err(refusal) => return Ok(refusal),
            };
            std::future::poll_fn(|cx| inner.poll_ready(cx)).await?;
            Ok(permit.settle(inner.call(Request::from_parts(head, body)).await?))
        })
    }
}

/// Only a boxed body can be read and put back as the same type. Wrapping every body instead would
/// cost each request an allocation, whatever the policy. The compiler decides this test.
fn as_axum(body: &mut impl Any) -> Option<&mut Body> {
    (body as &mut dyn Any).downcast_mut()
}
