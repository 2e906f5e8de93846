//! The HTTP tier's part of a policy: its rules, servers, shedder, rooms and store.

mod challenge;
mod endpoint;
mod escalate;
mod fold;
mod jwt;
mod keys;
mod model;
pub mod normal;
mod queue;
mod quota;
mod room;
pub(crate) mod rules;
pub(crate) mod servers;
mod shed;
pub(crate) mod store;
mod values;
mod words;

pub use challenge::{Challenge, ChallengeCounter};
pub use endpoint::{ListenAddress, Upstream};
pub use escalate::{Escalation, Penalty};
pub use fold::fold;
pub use jwt::Jwt;
pub use keys::{Key, KeyLists, KeyOptions, KeySource, WithoutKey};
pub use model::*;
pub use queue::Queue;
pub use quota::MAX_SETTLED_COST;
pub use room::Room;
pub use rules::parse_path;
pub use servers::{Decide, Proxy, Role, TlsFiles};
pub use shed::{Cap, Shed};
pub use store::{OnFailure, Store};
pub use values::ValueMatch;
