//! Reading packets, and building TCP segments.

mod fields;
mod headers;
mod parse;
mod segment;
mod shape;

pub use fields::{Fields, Fragment, PAYLOAD_BYTES, Payload};
pub use headers::*;
pub(crate) use parse::field;
pub use parse::{parse, parse_plain, parse_quoted, parse_start};
pub use segment::{Received, Reply, Segment, ip_header};
pub(crate) use segment::{TEXT_ROOM, put};
pub use shape::Shape;
