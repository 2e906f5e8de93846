//! limiter's reverse proxy and decision endpoint.
//!
//! Each core has a thread with a runtime of its own. A connection stays on one thread, with the
//! upstream connections that it uses, so a request crosses no core and takes no lock.
//!
//! The modules are layered. From the top: `server` → `listener` → `connection` → `fast_path`,
//! `forward` and `decide` → `state` → `upstream` → `transport`. None imports an earlier one.

#![deny(unsafe_code)]

mod abandoned;
mod activity;
mod client_io;
mod connection;
mod counts;
mod decide;
mod error;
mod eviction;
mod fast_path;
mod forward;
mod headers;
mod http2;
mod idle_timer;
mod listener;
mod request_line;
mod server;
mod simple_request;
mod socket;
mod state;
mod tls;
mod tls_stream;
mod transport;
mod upstream;
mod wiring;

pub use counts::ServerCounts;
pub use server::Server;
pub use socket::{listen, listen_unix, local_address};

/// Not part of the API: for the tests that hold the fast path to hyper.
#[doc(hidden)]
pub mod internal {
    pub use crate::headers::validate;
    pub use crate::request_line::{Rewrite, TargetScanner};
    pub use crate::simple_request::{MAX_HEADERS, SimpleRequest};
}
