//! A `form:` or `json:` key. Rails, Laravel and others merge the query, the form and a JSON body
//! into one set of parameters, and many handlers parse JSON whatever its `Content-Type`. So both
//! kinds are looked for in all of those, and a body that parsers might disagree on is a fault.

use std::borrow::Cow;

use http::header::{CONNECTION, CONTENT_ENCODING, CONTENT_TYPE};
use memchr::memchr;

use super::location::{form_decoded, pairs, words};
use super::{KeyFault, json, multipart};
use crate::RequestView;

/// For all of a field's values together. It bounds the work of folding them.
const MAX_VALUE_BYTES: usize = 4096;

/// Each value that the application might read.
pub(crate) type FieldValues = Result<Vec<Vec<u8>>, KeyFault>;

#[derive(PartialEq)]
pub(crate) struct Field {
    /// The names that lead to it in JSON.
    path: Vec<Name>,
    /// All of them in one, as in a form's `user[email]`.
    whole: Name,
    expects_json: bool,
}

/// A name without its case and its separators, which frameworks ignore or rewrite.
#[derive(PartialEq)]
pub(super) struct Name {
    pub text: String,
    letters: Vec<char>,
}

#[derive(Default)]
pub(super) struct Values {
    found: Vec<Vec<u8>>,
    bytes: usize,
    may_be_latin_1: bool,
    may_be_windows_1252: bool,
}

impl Field {
    pub fn of_form(name: &str) -> Self {
        let path = name.split(['[', ']']).filter(|it| !it.is_empty());
        Self {
            path: path.map(Name::new).collect(),
            whole: Name::new(name),
            expects_json: false,
        }
    }

    pub fn of_json(pointer: &str) -> Self {
        let unescaped = |name: &str| name.replace("~1", "/").replace("~0", "~");
        let path = Vec::from_iter(pointer.split('/').skip(1).map(unescaped));
        Self {
            whole: Name::new(&path.concat()),
            path: path.iter().map(|name| Name::new(name)).collect(),
            expects_json: true,
        }
    }

    pub fn values(&self, request: &impl RequestView) -> FieldValues {
        let (body, target, mut values) = (request.body()?, request.target(), Values::default());
        if !body.is_empty() {
            self.read_body(&content_type(request)?, body, &mut values)?;
        }
        if let Some(start) = memchr(b'?', target) {
            self.read_urlencoded(&target[start + 1..], &mut values);
        }
        values.finish()
    }

    fn read_body(&self, kind: &str, body: &[u8], values: &mut Values) -> Result<(), KeyFault> {
        values.note_charset(kind)?;
        if kind.to_ascii_lowercase().contains("multipart/") {
            return multipart::read(kind, body, &self.whole, values);
        }
        let essence = kind.split(';').next().unwrap_or_default();
        let essence = essence.trim().to_ascii_lowercase();
        let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
        // Lenient parsers find an object after a comment, or in UTF-16.
        let is_json = essence.ends_with("json")
            || matches!(body.trim_ascii_start(), [b'{' | b'[', ..])
            || (self.expects_json && body.contains(&b'{'));
        match &*essence {
            "application/json" => return json::read(body, &self.path, values),
            _ if is_json => json::read(body, &self.path, values)?,
            "" | "application/x-www-form-urlencoded" | "text/plain" => {}
            _ => return Err(KeyFault::Unsupported),
        }
        // One stray byte makes Django read the whole form as Latin-1.
        str::from_utf8(body).map_err(|_| KeyFault::Malformed)?;
        self.read_urlencoded(body, values);
        Ok(())
    }

    fn read_urlencoded(&self, text: &[u8], values: &mut Values) {
        for pair in text.split(|&byte| byte == b'&') {
            // Older frameworks also split at a semicolon.
            let pieces = if pair.contains(&b';') { pair } else { b"" };
            for (name, value) in pairs(pair, b'&').chain(pairs(pieces, b';')) {
                if self.whole.is_form_name(&form_decoded(name)) {
                    values.add(form_decoded(value));
                }
            }
        }
    }
}

/// The media type of a body that has no content coding.
fn content_type(request: &impl RequestView) -> Result<Cow<'_, str>, KeyFault> {
    let is_plain = |it: &[u8]| it.is_empty() || it.eq_ignore_ascii_case(b"identity");
    if !request.header(&CONTENT_ENCODING).all(is_plain) {
        return Err(KeyFault::Unsupported);
    }
    static NAME: http::HeaderName = CONTENT_TYPE;
    let mut lines = request.header(&NAME);
    let first = lines.next().unwrap_or_default();
    // A proxy removes a header that `Connection` names, and Rack reads an untyped body as a form.
    let names_it = |line: &[u8]| words(line).any(|it| it.eq_ignore_ascii_case(NAME.as_ref()));
    match lines.all(|line| line == first) && !request.header(&CONNECTION).any(names_it) {
        true => Ok(String::from_utf8_lossy(first)),
        false => Err(KeyFault::Malformed),
    }
}

fn is_separator(character: char) -> bool {
    matches!(character, '[' | ']' | '.' | '_') || character.is_whitespace()
}

/// Go's JSON decoder takes `ſ` for `s`, and the Kelvin sign for `k`.
fn without_case(character: char) -> char {
    let mut folded = character.to_uppercase().flat_map(char::to_lowercase);
    folded.next().unwrap_or(character)
}

impl Name {
    fn new(text: &str) -> Self {
        let letters = text.chars().filter(|&it| !is_separator(it));
        Self {
            letters: letters.map(without_case).collect(),
            text: text.to_owned(),
        }
    }

    /// What follows this name, if `found` starts with a spelling of it.
    fn strip_from<'f>(&self, found: &'f str) -> Option<&'f str> {
        let mut rest = found.chars();
        let mut next = || rest.find(|&it| !is_separator(it)).map(without_case);
        let is_prefix = self.letters.iter().all(|&letter| next() == Some(letter));
        is_prefix.then_some(rest.as_str())
    }

    /// `userName` is `user_name` to Protocol Buffers, but `_id` is not `id` to anyone.
    pub fn is_json_name(&self, found: &str) -> bool {
        found.starts_with('_') == self.text.starts_with('_')
            && (self.strip_from(found)).is_some_and(|rest| rest.chars().all(is_separator))
    }

    /// PHP ends a name at a NUL and at its last `]`, and `name[0]` is an element of `name`.
    pub fn is_form_name(&self, found: &[u8]) -> bool {
        let found = String::from_utf8_lossy(&found[..memchr(0, found).unwrap_or(found.len())]);
        self.strip_from(&found).is_some_and(|rest| {
            rest.chars().all(is_separator)
                || match rest.as_bytes() {
                    [b'[', next, ..] | [b']', b'[', next, ..] => {
                        next.is_ascii_digit() || *next == b']'
                    }
                    other => other.starts_with(b"]"),
                }
        })
    }
}

impl Values {
    pub fn add(&mut self, value: impl AsRef<[u8]>) {
        self.bytes += value.as_ref().len().max(1);
        if self.bytes <= MAX_VALUE_BYTES {
            self.found.push(value.as_ref().into());
        }
    }

    /// Django and Rack decode in whatever character set a `Content-Type` names.
    pub fn note_charset(&mut self, content_type: &str) -> Result<(), KeyFault> {
        for rest in content_type.to_ascii_lowercase().split("charset").skip(1) {
            let name = rest.split(';').next().unwrap_or_default();
            match name.trim_matches([' ', '\t', '=', '"']) {
                "utf-8" | "utf8" | "us-ascii" => {}
                "iso-8859-1" | "latin1" => self.may_be_latin_1 = true,
                "windows-1252" | "cp1252" => self.may_be_windows_1252 = true,
                _ => return Err(KeyFault::Unsupported),
            }
        }
        Ok(())
    }

    fn finish(mut self) -> Result<Vec<Vec<u8>>, KeyFault> {
        // Only in these bytes does it differ from Latin-1.
        if self.may_be_windows_1252
            && self
                .found
                .iter()
                .flatten()
                .any(|it| (0x80..0xa0).contains(it))
        {
            return Err(KeyFault::Unsupported);
        }
        if self.may_be_latin_1 || self.may_be_windows_1252 {
            let decoded = |it: &Vec<u8>| String::from_iter(it.iter().copied().map(char::from));
            let others = Vec::from_iter(self.found.iter().map(decoded));
            self.found.extend(others.into_iter().map(Vec::from));
        }
        match self.bytes {
            ..=MAX_VALUE_BYTES => Ok(self.found),
            _ => Err(KeyFault::TooManyValues),
        }
    }
}
