//! A whole request through the tower layer, beside tower_governor with its quota headers on.

use std::convert::Infallible;
use std::future::{Ready, ready};
use std::net::SocketAddr;
use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use anyhow::{Context as _, Result};
use axum::body::Body;
use axum::extract::ConnectInfo;
use http::request::Parts;
use http::{Request, Response};
use limiter_http::{Limiter, Origin};
use tower_governor::GovernorLayer;
use tower_governor::governor::GovernorConfigBuilder;
use tower_layer::Layer;
use tower_service::Service;

use super::decisions::{address, time};
use crate::report::{self, Target};

const ROUNDS: usize = 7;

#[derive(Clone)]
struct Application;

impl Service<Request<()>> for Application {
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = Ready<Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Request<()>) -> Self::Future {
        ready(Ok(Response::default()))
    }
}

/// Whether the caller numbered `key` is admitted. Its address travels as it does in axum.
fn admits<B>(service: &mut impl Service<Request<()>, Response = Response<B>>, key: u32) -> bool {
    let mut request = Request::new(());
    request
        .extensions_mut()
        .insert(ConnectInfo(SocketAddr::new(address(key), 1)));
    match pin!(service.call(request)).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(Ok(response)) => response.status().is_success(),
        _ => unreachable!("neither layer waits or fails"),
    }
}

pub fn run() -> Result<()> {
    for (outcome, burst) in [("refused", 1), ("admitted", 500_000)] {
        report::heading(&format!(
            "A request through the layer, {outcome}: tower_governor ÷ ours"
        ));
        for keys in [100, 100_000, 1_000_000] {
            let limiter = Limiter::from_toml(&format!(
                "http = [{{ name = 'r', rate = '1/min', burst = {burst}, callers = 1000000 }}]"
            ))?;
            let origin = |head: &Parts| {
                Origin::new(
                    head.extensions
                        .get::<ConnectInfo<SocketAddr>>()
                        .expect("an address")
                        .ip(),
                )
            };
            let ours = limiter.layer(origin).layer(Application);
            let mut builder = GovernorConfigBuilder::default();
            builder.period(Duration::from_secs(60)).burst_size(burst);
            let settings = builder.use_headers().finish().context("a quota")?;
            let theirs = GovernorLayer::new(settings).layer(Application);
            let (mut first, mut second) = (theirs.clone(), ours.clone());
            for key in 0..keys {
                assert!(
                    admits(&mut first, key),
                    "tower_governor refused caller {key}"
                );
                assert!(admits(&mut second, key), "limiter refused caller {key}");
            }
            let contenders: [&dyn Fn() -> f64; 2] =
                [&|| measure(&theirs, keys), &|| measure(&ours, keys)];
            let [theirs, ours] = report::medians(ROUNDS, contenders, |measure| measure());
            let name = format!("{keys} callers: {theirs:.0} ÷ {ours:.0} ns");
            report::ratio(&name, theirs / ours, Target::None);
        }
    }
    Ok(())
}

fn measure<B>(
    service: &(impl Service<Request<()>, Response = Response<B>> + Clone + Sync),
    keys: u32,
) -> f64 {
    time(1, keys, || {
        let mut service = service.clone();
        move |key| admits(&mut service, key)
    })
}
