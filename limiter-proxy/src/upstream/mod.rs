//! The HTTP/1.1 client for the upstream.

mod conn;
mod download;
mod io;
mod pool;
mod upload;

pub use conn::UpstreamConn;
pub use download::{Download, Unsettled};
pub use pool::Upstream;
pub use upload::ClientBody;
