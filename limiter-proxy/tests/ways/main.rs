//! The limiter over real sockets, through each way in, on a clock that the tests move.

mod cases;
mod challenge;
mod concurrent;
mod cors;
mod costs;
mod decide;
mod escalation;
mod keys;
mod like_nginx;
mod overload;
mod parity;
mod proxy;
mod readings;
mod refusals;
mod rig;
mod rooms;
mod rules;
mod store;
mod usage;
