//! The HTTP tier's part of a policy: `[[http]]`, `[proxy]`, `[decide]` and `client_address`.

mod escalate;
mod model;
pub mod normal;
pub(crate) mod rules;
pub(crate) mod servers;
mod words;

pub use escalate::{Escalation, Penalty};
pub use model::*;
