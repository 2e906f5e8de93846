//! Finds a field in `multipart/form-data`. Servers' parsers each repair a malformed body in their
//! own way, so only the framing that clients really send is accepted.

use memchr::memmem;

use super::KeyFault::{self, Malformed, Unsupported};
use super::field::{Name, Values};
use super::location::form_decoded;

const MAX_HEAD_BYTES: usize = 8192;
/// How often `name=` may stand in one part's head.
const MAX_NAMES: usize = 4;

pub(super) fn read(
    content_type: &str,
    body: &[u8],
    field: &Name,
    values: &mut Values,
) -> Result<(), KeyFault> {
    let delimiter = format!("--{}", boundary(content_type).ok_or(Malformed)?);
    let delimiter = memmem::Finder::new(&delimiter);
    // Django takes a preamble for a part, and a delimiter in the middle of a line for a delimiter.
    let mut rest = (body.trim_ascii().strip_prefix(delimiter.needle())).ok_or(Malformed)?;
    while rest != b"--" {
        let (part, later) = rest.split_at(delimiter.find(rest).ok_or(Malformed)?);
        rest = &later[delimiter.needle().len()..];
        let part = part.strip_prefix(b"\r\n").ok_or(Malformed)?;
        let end = memmem::find(part, b"\r\n\r\n").filter(|&end| end <= MAX_HEAD_BYTES);
        let (head, content) = part.split_at(end.ok_or(Malformed)?);
        let content = content.strip_suffix(b"\r\n").ok_or(Malformed)?;
        let head = String::from_utf8_lossy(head).to_ascii_lowercase();
        let headers = Option::<Vec<_>>::from_iter(head.split("\r\n").map(header));
        let headers = headers.ok_or(Malformed)?;
        if is_named(&head, field)? {
            (headers.into_iter()).try_for_each(|it| check_coding(it, values))?;
            values.add(content.get(4..).unwrap_or_default());
        }
    }
    Ok(())
}

/// The only parameter but for `charset`, which leaves no doubt of where it starts and ends.
fn boundary(content_type: &str) -> Option<&str> {
    let starts = |text: &str, start: &str| {
        (text.get(..start.len())).is_some_and(|it| it.eq_ignore_ascii_case(start))
    };
    let pieces = content_type.split(';').map(str::trim);
    let mut pieces = pieces.filter(|it| !it.is_empty() && !starts(it, "charset="));
    let (Some(essence), Some(parameter), None) = (pieces.next(), pieces.next(), pieces.next())
    else {
        return None;
    };
    let value = starts(parameter, "boundary=").then(|| &parameter["boundary=".len()..])?;
    let unquoted = value.strip_prefix('"').and_then(|it| it.strip_suffix('"'));
    let value = unquoted.unwrap_or(value);
    let is_clear = starts(essence, "multipart/")
        && !essence.contains([' ', ',', '='])
        && !value.to_ascii_lowercase().contains("boundary=")
        && (1..=200).contains(&value.len())
        && value
            .chars()
            .all(|it| it.is_ascii_graphic() && !"\",\\".contains(it));
    is_clear.then_some(value)
}

/// `None` for a folded or broken line, and for `Content-ID`, which Rack may take for the name.
fn header(line: &str) -> Option<(&str, &str)> {
    let (name, value) = line.split_once(':')?;
    let is_token = name
        .chars()
        .all(|it| it.is_ascii_alphanumeric() || it == '-');
    (is_token && name != "content-id" && !value.contains(['\r', '\n', '\0']))
        .then(|| (name, value.trim()))
}

/// Parsers differ in which `name=` they take and where they end it, so each is tried each way.
fn is_named(head: &str, field: &Name) -> Result<bool, KeyFault> {
    let (mut names, mut is_named) = (0, false);
    for (at, word) in head.match_indices("name") {
        let value = match head[at + word.len()..].trim_start() {
            _ if head[..at].ends_with("file") => continue,
            rest if rest.starts_with('*') => return Err(Unsupported),
            rest => rest.strip_prefix('='),
        };
        let Some(value) = value else { continue };
        names += 1;
        if names > MAX_NAMES {
            return Err(Malformed);
        }
        let value = value.replace('\\', "");
        let value = value.trim_start().trim_start_matches(['=', '"', '\'']);
        // Some decode `=?utf-8?b?…?=`, as in mail.
        if value.starts_with('?') {
            return Err(Unsupported);
        }
        let ends_quoted: fn(char) -> bool = |it| "\"';\r".contains(it);
        let ends_token: fn(char) -> bool = |it| !it.is_alphanumeric() && !"-_.[]".contains(it);
        is_named |= [ends_quoted, ends_token].into_iter().any(|ends| {
            let name = value.split(ends).next().unwrap_or_default();
            field.is_form_name(&form_decoded(name.as_bytes()))
        });
    }
    (names > 0).then_some(is_named).ok_or(Malformed)
}

fn check_coding((name, value): (&str, &str), values: &mut Values) -> Result<(), KeyFault> {
    match (name, value) {
        ("content-type", _) if value.contains("multipart/") => Err(Unsupported),
        ("content-type", _) => values.note_charset(value),
        ("content-transfer-encoding", "7bit" | "8bit" | "binary") => Ok(()),
        ("content-transfer-encoding" | "content-encoding", _) => Err(Unsupported),
        _ => Ok(()),
    }
}
