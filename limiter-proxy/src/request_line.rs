//! Prepares an HTTP/1 request target for hyper, which rejects some that other servers accept, and
//! answers 431 to one that is too long.
//!
//! Only the target is ever changed, so a request's framing stays as the client sent it.

use percent_encoding::percent_encode_byte;

/// Leaves 4 KiB of the largest head for the headers.
pub const MAX_TARGET: usize = 60 * 1024;

/// Where a connection's input is, relative to a request target.
#[derive(Default)]
pub struct TargetScanner(Option<Position>);

#[derive(Clone, Copy, Default)]
struct Position {
    length: usize,
    in_query: bool,
}

/// What hyper must be given in place of the input.
pub enum Rewrite {
    /// The same with some bytes percent-encoded. It is scanned again.
    Escaped(Vec<u8>),
    /// The end of a last request whose target is over [`MAX_TARGET`].
    TooLong(Vec<u8>),
}

impl TargetScanner {
    /// `starts_head` says that `input` is the beginning of a request.
    pub fn scan(&mut self, input: &[u8], starts_head: bool) -> Option<Rewrite> {
        let (start, from) = match self.0 {
            Some(position) => (0, position),
            None if starts_head => (target_start(input)?, Position::default()),
            None => return None,
        };
        let end = memchr::memchr3(b' ', b'\r', b'\n', &input[start..]).map(|it| start + it);
        let (before, rest) = input.split_at(start);
        let (target, after) = rest.split_at(end.map_or(rest.len(), |end| end - start));
        if from.length + target.len() > MAX_TARGET {
            self.0 = None;
            let filler = vec![b'/'; MAX_TARGET + 1 - from.length];
            let last = b" HTTP/1.1\r\nConnection: close\r\n\r\n";
            return Some(Rewrite::TooLong([before, &filler, last].concat()));
        }
        let is_suspect = |byte: &u8| matches!(byte, b'"' | b'<' | b'>' | b'`' | 0x80..);
        if target.iter().any(is_suspect) {
            let escaped = escape(target, from.in_query);
            if escaped.len() > target.len() {
                return Some(Rewrite::Escaped([before, &escaped, after].concat()));
            }
        }
        self.0 = end.is_none().then(|| Position {
            length: from.length + target.len(),
            in_query: from.in_query || target.contains(&b'?'),
        });
        None
    }
}

/// The offset after any empty lines, the method and its space.
fn target_start(input: &[u8]) -> Option<usize> {
    let start = input.iter().position(|byte| !b"\r\n".contains(byte))?;
    let line = &input[start..];
    let method = line.iter().position(|byte| !byte.is_ascii_uppercase())?;
    let is_request = method > 0 && matches!(line[method..], [b' '] | [b' ', b'/' | b'h', ..]);
    is_request.then_some(start + method + 1)
}

/// Percent-encodes the bytes that `http::Uri` rejects, and no others.
fn escape(target: &[u8], mut in_query: bool) -> Vec<u8> {
    let (is_utf8, mut escaped) = (str::from_utf8(target).is_ok(), Vec::new());
    for &byte in target {
        in_query |= byte == b'?';
        let is_rejected = match byte {
            b'<' | b'>' => true,
            b'"' => in_query,
            b'`' => !in_query,
            _ => !byte.is_ascii() && !is_utf8,
        };
        match is_rejected {
            true => escaped.extend_from_slice(percent_encode_byte(byte).as_bytes()),
            false => escaped.push(byte),
        }
    }
    escaped
}
