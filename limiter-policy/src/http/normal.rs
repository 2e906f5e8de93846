//! The one spelling in which paths and hosts are compared, for patterns and requests alike.

use std::borrow::Cow;

use percent_encoding::percent_decode;

/// Splits a request target into the authority of an absolute URL, if it is one, and the rest.
#[inline]
pub fn split_authority(target: &[u8]) -> (Option<&[u8]>, &[u8]) {
    if target.starts_with(b"/") {
        return (None, target);
    }
    let scheme = target.iter().take_while(|byte| byte.is_ascii_alphabetic());
    let Some(rest) = target[scheme.count()..].strip_prefix(b"://") else {
        return (None, target);
    };
    let (authority, rest) = rest.split_at(before(rest, b"/?#").len());
    (Some(authority), rest)
}

/// A request target's path: decoded and in lower case, with no query, `;parameters`, dot
/// segments, or doubled or trailing slashes.
#[inline]
pub fn path(target: &[u8]) -> Cow<'_, [u8]> {
    let (_, target) = split_authority(target);
    let mut previous = 0;
    let plain = target.iter().take_while(|&&byte| {
        let class = CLASSES[usize::from(byte)];
        let ordinary = class & (SPECIAL | previous) == 0;
        previous = if byte == b'/' { SPECIAL_AFTER_SLASH } else { 0 };
        ordinary
    });
    match target.split_at(plain.count()) {
        (path @ [b'/', rest @ ..], [] | [b'?', ..]) if !rest.ends_with(b"/") => path.into(),
        _ => rewritten_path(before(target, b"?#")).into(),
    }
}

const SPECIAL: u8 = 1;
const SPECIAL_AFTER_SLASH: u8 = 2;
/// The bytes that end a path, or show that it may not be in normal form.
const CLASSES: [u8; 256] = {
    let mut classes = [0; 256];
    let mut byte = 0;
    while byte < classes.len() {
        classes[byte] = match byte as u8 {
            b'A'..=b'Z' | b'%' | b';' | b'\\' | b'?' | b'#' | 0x80.. => SPECIAL,
            b'/' | b'.' => SPECIAL_AFTER_SLASH,
            _ => 0,
        };
        byte += 1;
    }
    classes
};

fn rewritten_path(raw: &[u8]) -> Vec<u8> {
    let decoded = Cow::from(percent_decode(raw));
    let mut path = Vec::with_capacity(decoded.len() + 1);
    for segment in decoded.split(|byte| matches!(byte, b'/' | b'\\')) {
        match before(segment, b";") {
            b"" | b"." => {}
            b".." => path.truncate(path.iter().rposition(|&byte| byte == b'/').unwrap_or(0)),
            name => {
                path.push(b'/');
                path.extend_from_slice(name);
            }
        }
    }
    if path.is_empty() {
        path.push(b'/');
    }
    if !path.is_ascii() {
        return String::from_utf8_lossy(&path).to_lowercase().into_bytes();
    }
    path.make_ascii_lowercase();
    path
}

/// An authority's host: in lower case, with no user, port or final dot.
pub fn host(authority: &[u8]) -> Cow<'_, [u8]> {
    let authority = authority.rsplit(|&byte| byte == b'@').next();
    let authority = authority.unwrap_or_default().trim_ascii();
    let mut host = match authority.strip_prefix(b"[") {
        Some(address) => before(address, b"]"),
        None => before(authority, b":"),
    };
    while let Some(shorter) = host.strip_suffix(b".") {
        host = shorter;
    }
    lower_case(host)
}

/// Lowers ASCII letters, and copies only if there are any to lower.
pub fn lower_case(text: &[u8]) -> Cow<'_, [u8]> {
    if text.iter().any(u8::is_ascii_uppercase) {
        return text.to_ascii_lowercase().into();
    }
    text.into()
}

/// All of `text` up to the first of `ends`.
#[inline]
fn before<'a>(text: &'a [u8], ends: &[u8]) -> &'a [u8] {
    let end = text.iter().position(|byte| ends.contains(byte));
    &text[..end.unwrap_or(text.len())]
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn spellings_of_a_path_agree() {
        for (target, normal) in [
            ("/login", "/login"),
            ("/LOGIN/?next=/a/../b", "/login"),
            ("/%6cogin;jsessionid=1", "/login"),
            ("//a/.//%2e%2E/..;x/login#top", "/login"),
            ("/a\\..%2flogin", "/login"),
            ("HTTP://Shop.Example:80/login", "/login"),
            ("http://shop.example?x=/login", "/"),
            ("/CAF%C3%89", "/café"),
            ("/.well-known/x.y", "/.well-known/x.y"),
            ("/%256cogin", "/%6cogin"),
            ("", "/"),
        ] {
            assert_eq!(path(target.as_bytes()), normal.as_bytes(), "{target}");
        }
    }

    #[test]
    fn spellings_of_a_host_agree() {
        for authority in ["Shop.Example:443.", "shop.example.:80", " me@SHOP.example"] {
            assert_eq!(*host(authority.as_bytes()), *b"shop.example");
        }
        assert_eq!(*host(b"[2001:DB8::1]:8080"), *b"2001:db8::1");
    }

    proptest! {
        #[test]
        fn the_shortcut_agrees_with_rewriting(target in r"[/aB.;%2f?#\\é]{0,9}") {
            let target = target.as_bytes();
            prop_assert_eq!(path(target), rewritten_path(before(target, b"?#")));
        }
    }
}
