//! The HTTP tier of limiter: rate limits from a policy file, and a 429 that says which limit was
//! reached and exactly when to come back.
//!
//! In an application it is a tower layer:
//!
//! ```
//! use std::net::SocketAddr;
//!
//! use axum::Router;
//! use axum::extract::ConnectInfo;
//! use axum::routing::get;
//! use limiter_http::{Limiter, Origin};
//!
//! let limiter = Limiter::from_toml(
//!     r#"
//!     [[http]]
//!     name = "site"
//!     rate = "10/s"
//!     burst = 100
//!     "#,
//! )?;
//! let layer = limiter.layer(|request| {
//!     let peer = request.extensions.get::<ConnectInfo<SocketAddr>>();
//!     Origin::new(peer.expect("served with connect info").ip())
//! });
//! let app = Router::new().route("/", get("hello")).layer(layer);
//! let service = app.into_make_service_with_connect_info::<SocketAddr>();
//! # Ok::<(), limiter_http::LoadError>(())
//! ```
//!
//! [`Origin`] also takes the application's own key and cost, and [`Limiter::engine`] gives each
//! rule's counts. The default features `redis` and `jwt` serve a policy's `[store]` and `[jwt]`.

#![deny(unsafe_code)]
#![cfg_attr(
    not(feature = "redis"),
    allow(unused, reason = "some code serves only the store")
)]

mod admission;
mod backend;
mod body;
mod caller;
mod challenge;
mod client;
mod clock;
mod cookie;
mod cors;
mod counters;
mod engine;
mod escalation;
mod inspect;
mod layer;
mod leases;
mod limiter;
mod origin;
mod permit;
mod pipeline;
mod quota;
mod refusal;
mod replay;
mod request_body;
mod room;
mod sample;
mod settlement;
mod shed;
#[cfg_attr(not(feature = "redis"), path = "store/disabled.rs")]
mod store;
mod usage;
mod view;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use body::ResponseBody;
pub use clock::Clock;
pub use engine::{Counts, Engine, Rule, TableError};
use internal::*;
pub use layer::{Limit, LimitLayer};
pub use leases::InFlight;
pub use limiter::{Limiter, LoadError};
pub use origin::Origin;
pub use room::RoomError;
pub use settlement::Settlement;
pub use usage::UsageError;

/// Reads a policy and the files that it names, for [`Limiter::new`] and [`Limiter::reload`].
pub mod policy {
    pub use limiter_policy::{ListError, Lists, Policy, PolicyError, base_dir};
}

/// Not part of the API: what limiter's other crates need. It may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use limiter_common::rate::Cost;

    pub use crate::admission::AdmissionReport;
    pub use crate::backend::{StoreReport, Unavailable};
    pub use crate::body::wants_head_only;
    pub use crate::caller::Caller;
    pub use crate::client::{Trust, X_FORWARDED_FOR, X_FORWARDED_PROTO};
    pub use crate::clock::Moment;
    pub use crate::counters::{Counters, Pressure, Quota, Reading};
    pub use crate::engine::{Claim, Decision, KeyFault, Listing, Overrides, Verdict};
    pub use crate::escalation::{Ban, BanRules, Bans, LastBan, MAX_BANS, MAX_OFFENCES, Offence};
    pub use crate::permit::Permit;
    pub use crate::pipeline::{Deployment, Pipeline};
    pub use crate::refusal::{Format, Notice};
    pub use crate::replay::Replayer;
    pub use crate::request_body::RequestBody;
    pub use crate::room::{Phase, RoomCommand, RoomReport};
    pub use crate::sample::{Observed, Observer, Sample, Sampler};
    pub use crate::shed::{Preempted, ShedReport, Slot};
    #[cfg(feature = "redis")]
    pub use crate::store::{Edit, Snapshot, Store, StoreSettings};
    pub use crate::view::{LiveRequest, RequestView, lines};
}

/// One request's panic must not fail all that follow.
fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
