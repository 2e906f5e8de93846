//! The HTTP tier through the binary, alone and behind real servers, each in a namespace of its own.

mod behind;
mod container;
mod customers;
mod fail2ban;
mod jwt;
mod process;
mod shared;
mod tls;
mod unix;
mod upgrade;
