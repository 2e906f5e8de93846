//! Splits a file into lines, whichever system saved it.

#[derive(Clone, Copy)]
pub struct Line<'a> {
    /// From 1.
    pub number: usize,
    pub text: &'a str,
    /// From the start of this line to the end of the file.
    pub(crate) onward: &'a str,
}

/// Lines end in LF, CRLF or CR.
#[inline]
pub fn lines(text: &str) -> impl Iterator<Item = Line<'_>> {
    let (mut rest, mut number) = (text, 0);
    std::iter::from_fn(move || {
        let onward = Some(rest).filter(|rest| !rest.is_empty())?;
        let end = memchr::memchr2(b'\n', b'\r', onward.as_bytes()).unwrap_or(onward.len());
        let (text, after) = onward.split_at(end);
        rest = after.strip_prefix("\r\n").or(after.get(1..)).unwrap_or("");
        number += 1;
        Some(Line {
            number,
            text,
            onward,
        })
    })
}
