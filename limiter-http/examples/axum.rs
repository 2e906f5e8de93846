//! An axum application that limits each account, and charges a search by its size.
//!
//! ```sh
//! cargo run -p limiter-http --example axum
//! curl -i -H 'Authorization: Bearer alice' 'http://127.0.0.1:3000/search?pages=4'
//! ```

use std::error::Error;
use std::net::SocketAddr;

use axum::extract::{ConnectInfo, Request};
use axum::http::request::Parts;
use axum::routing::get;
use axum::{Router, middleware};
use limiter_http::{Limiter, Origin};

const POLICY: &str = r#"
[[http]]
name = "account"
per = "app"      # the key that `origin` gives; visitors without one are counted by address
rate = "30/min"
burst = 10
"#;

#[derive(Clone)]
struct Account(u64);

/// Stands in for the application's real authentication, which runs before the limiter.
async fn sign_in(mut request: Request) -> Request {
    let token = request.headers().get("authorization");
    if token.is_some_and(|token| token == "Bearer alice") {
        request.extensions_mut().insert(Account(1));
    }
    request
}

fn origin(request: &Parts) -> Origin {
    let peer = request.extensions.get::<ConnectInfo<SocketAddr>>();
    let mut origin = Origin::new(peer.expect("served with connect info").ip());
    if let Some(Account(id)) = request.extensions.get() {
        origin = origin.with_key(id.to_string());
    }
    let pages = || request.uri.query()?.strip_prefix("pages=")?.parse().ok();
    origin.with_cost(pages().unwrap_or(1).max(1))
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let app = Router::new()
        .route("/search", get("results\n"))
        .layer(Limiter::from_toml(POLICY)?.layer(origin))
        .layer(middleware::map_request(sign_in));
    let address = std::env::args().nth(1);
    let listener =
        tokio::net::TcpListener::bind(address.as_deref().unwrap_or("127.0.0.1:3000")).await?;
    println!("listening on http://{}", listener.local_addr()?);
    let service = app.into_make_service_with_connect_info::<SocketAddr>();
    Ok(axum::serve(listener, service).await?)
}
