//! A request as patterns see it: in normal form, and in each other reading that a framework may
//! give it.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::sync::Arc;

use http::HeaderName;
use limiter_policy::http::normal;
use memchr::{memchr, memrchr};
use percent_encoding::{NON_ALPHANUMERIC, percent_decode, percent_encode};

use super::keys::{Field, FieldValues, KeyFault, Token, Tokens, Verifier, each_query_value};
use super::patterns::Patterns;
use crate::RequestView;

static METHOD_OVERRIDES: [HeaderName; 3] = [
    HeaderName::from_static("x-http-method-override"),
    HeaderName::from_static("x-http-method"),
    HeaderName::from_static("x-method-override"),
];
/// A server runs such a file, and hands it the rest of the path as `PATH_INFO`.
const SCRIPT_EXTENSIONS: [&[u8]; 15] = [
    b"php", b"php5", b"php7", b"php8", b"phtml", b"cgi", b"fcgi", b"pl", b"py", b"asp", b"aspx",
    b"ashx", b"asmx", b"jsp", b"cfm",
];

/// One reading of a request, with each normal form worked out at most once.
pub(crate) struct Subject<'r, R> {
    pub request: &'r R,
    path: OnceCell<Path<'r>>,
    host: OnceCell<Cow<'r, [u8]>>,
    overrides: OnceCell<Vec<Cow<'r, [u8]>>>,
    verifier: Option<&'r Verifier>,
    /// Boxed, so that a request without any has little to drop.
    keys: OnceCell<Box<Keys>>,
    /// The whole path, if this reading took it apart at a script's name.
    whole_path: Option<&'r [u8]>,
}

/// The keys that are costly to read, and that several rules may share.
#[derive(Default)]
struct Keys {
    tokens: OnceCell<Tokens>,
    first_field: OnceCell<(Arc<Field>, FieldValues)>,
}

struct Path<'r> {
    text: Cow<'r, [u8]>,
    /// It was sent in normal form and has no dot, so it has no other reading.
    is_plain: bool,
}

impl<'r> From<Cow<'r, [u8]>> for Path<'r> {
    #[inline]
    fn from(text: Cow<'r, [u8]>) -> Self {
        let is_plain = matches!(text, Cow::Borrowed(text) if memchr(b'.', text).is_none());
        Self { text, is_plain }
    }
}

impl<'r, R: RequestView> Subject<'r, R> {
    #[inline]
    pub fn new(request: &'r R, verifier: Option<&'r Verifier>) -> Self {
        Self {
            request,
            path: OnceCell::new(),
            host: OnceCell::new(),
            overrides: OnceCell::new(),
            verifier,
            keys: OnceCell::new(),
            whole_path: None,
        }
    }

    fn with_path<'a>(&'a self, path: &'a [u8], whole_path: Option<&'a [u8]>) -> Subject<'a, R> {
        Subject {
            path: Path::from(Cow::from(path)).into(),
            whole_path,
            ..Subject::new(self.request, self.verifier)
        }
    }

    #[inline]
    fn parsed_path(&self) -> &Path<'r> {
        (self.path).get_or_init(|| normal::path(self.request.target()).into())
    }

    #[inline]
    pub fn path(&self) -> &[u8] {
        &self.parsed_path().text
    }

    pub fn host(&self) -> &[u8] {
        self.host.get_or_init(|| {
            let (in_target, _) = normal::split_authority(self.request.target());
            normal::host(in_target.unwrap_or_else(|| self.request.host()))
        })
    }

    /// The request's JWTs that are valid now.
    pub fn tokens(&self) -> Result<&[Arc<Token>], KeyFault> {
        let Some(verifier) = self.verifier else {
            return Ok(&[]);
        };
        let tokens = &self.keys.get_or_init(Box::default).tokens;
        let tokens = tokens.get_or_init(|| verifier.tokens(self.request));
        tokens.as_deref().map_err(|&fault| fault)
    }

    /// [`Field::values`]. The rules of one form mostly count by the same field, which is read once.
    pub fn values(&self, field: &Arc<Field>) -> Result<Cow<'_, [Vec<u8>]>, KeyFault> {
        let first = &self.keys.get_or_init(Box::default).first_field;
        match first.get_or_init(|| (field.clone(), field.values(self.request))) {
            (first, values) if first == field => values.as_deref().map(Cow::from).map_err(|&it| it),
            _ => field.values(self.request).map(Cow::from),
        }
    }

    /// Whether `holds` of the request's method, or of one that it asks to be taken for.
    pub fn any_method(&self, holds: impl Fn(&[u8]) -> bool) -> bool {
        let overrides = || {
            let lines = (METHOD_OVERRIDES.iter()).flat_map(|name| self.request.header(name));
            let methods = lines.flat_map(|line| line.split(|&byte| byte == b','));
            let mut methods = Vec::from_iter(methods.map(Cow::from));
            each_query_value(self.request.target(), b"_method", |it| methods.push(it));
            methods
        };
        holds(self.request.method())
            || (self.overrides.get_or_init(overrides).iter()).any(|it| holds(it.trim_ascii()))
    }

    /// Reports the number of each pattern that matches the path or one of its [routes](routes).
    #[inline]
    pub fn each_match(&self, patterns: &Patterns, mut found: impl FnMut(u32)) {
        let path = self.parsed_path();
        patterns.each_match(&path.text, &mut found);
        if !path.is_plain {
            routes(&path.text).for_each(|route| patterns.each_match(route, &mut found));
        }
    }

    /// The lowest number that [`Subject::each_match`] reports.
    pub fn first_match(&self, patterns: &Patterns) -> Option<u32> {
        let mut first = None;
        self.each_match(patterns, |it| first = Some(it.min(first.unwrap_or(it))));
        first
    }

    /// Visits the other readings of the path, if anything has asked for the path.
    #[inline]
    pub fn each_other_reading(&self, mut visit: impl FnMut(&Subject<R>)) {
        if let Some(path) = self.path.get().filter(|path| !path.is_plain) {
            self.each_script_reading(&mut visit);
            // Most routers take `..` for a name: `/api/user/..%2f..` is in `/api/*` for them.
            if let Cow::Owned(_) = path.text
                && let Some(unresolved) = without_climbing(self.request.target())
            {
                let unresolved = self.with_path(&unresolved, None);
                visit(&unresolved);
                unresolved.each_script_reading(&mut visit);
            }
        }
    }

    /// `/app/index.php/login` runs `/app/index.php`, which may route it as `/app/login`.
    fn each_script_reading(&self, visit: &mut impl FnMut(&Subject<R>)) {
        let (path, mut end) = (self.path(), 0);
        let script = path[1..].split(|&byte| byte == b'/').find(|name| {
            end += 1 + name.len();
            memrchr(b'.', name).is_some_and(|dot| SCRIPT_EXTENSIONS.contains(&&name[dot + 1..]))
        });
        let Some(name) = script else { return };
        let (folder, rest) = (&path[..end - name.len() - 1], &path[end..]);
        if !rest.is_empty() {
            visit(&self.with_path(&path[..end], Some(path)));
        }
        if !rest.is_empty() || name.starts_with(b"index.") {
            let routed = [folder, rest].concat();
            let routed = if routed.is_empty() { b"/" } else { &*routed };
            visit(&self.with_path(routed, Some(path)));
        }
    }
}

/// What is left of a path for a router that takes the end of its last segment for a format or for
/// padding: `/login.json` is `/login` to Rails, as `/login.a.b` and `/login%20` are to Spring.
fn routes(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    // A dot that starts a name starts no extension.
    let start = (memrchr(b'/', path).unwrap_or(0) + 2).min(path.len());
    let name = &path[start..];
    let (first, last) = (memchr(b'.', name), memrchr(b'.', name));
    let trimmed = Some(name.trim_ascii_end().len()).filter(|&end| end < name.len());
    let ends = [first, last.filter(|_| last != first), trimmed];
    (ends.into_iter().flatten()).map(move |end| &path[..start + end])
}

/// The normal form of a target's path with a plain name for each `..`, if it has any.
#[cold]
fn without_climbing(target: &[u8]) -> Option<Vec<u8>> {
    let (_, target) = normal::split_authority(target);
    let decoded = Cow::from(percent_decode(
        target.split(|byte| b"?#".contains(byte)).next()?,
    ));
    let segments = || decoded.split(|byte| b"/\\".contains(byte));
    let climbs = |segment: &[u8]| matches!(segment, [b'.', b'.'] | [b'.', b'.', b';', ..]);
    segments().any(climbs).then(|| {
        let named = segments().map(|segment| if climbs(segment) { b"_" } else { segment });
        let path = named.collect::<Vec<_>>().join(&b'/');
        let path = percent_encode(&path, NON_ALPHANUMERIC).to_string();
        normal::path(path.as_bytes()).into_owned()
    })
}

/// An `except_paths`.
pub(crate) struct Exceptions {
    all: Patterns,
    /// Those that name a path or a folder. A client can add an ending to a path to match the
    /// others, such as `*.css`, but cannot match these and still reach another route.
    anchored: Patterns,
}

impl Exceptions {
    pub fn new(patterns: &[String]) -> Self {
        let is_anchored = |pattern: &&String| !pattern.trim_end_matches('*').contains('*');
        Self {
            all: Patterns::of_paths(patterns),
            anchored: Patterns::of_paths(patterns.iter().filter(is_anchored)),
        }
    }

    /// Whether they take out this one reading.
    pub fn cover(&self, subject: &Subject<impl RequestView>) -> bool {
        if self.all.is_empty() {
            return false;
        }
        let path = subject.path();
        // Nobody posts to a static file, so `POST /login.css` is meant for `/login`.
        let may_be_file = || subject.request.is_safe() || self.anchored.matches(path);
        (subject.whole_path).is_some_and(|whole| self.anchored.matches(whole))
            || (self.all.matches(path)
                && (may_be_file() || routes(path).all(|route| self.all.matches(route))))
    }
}

/// A `paths` with its `except_paths`. Without `paths`, it takes every path that is not excepted.
pub(crate) struct PathFilter {
    paths: Patterns,
    exceptions: Exceptions,
}

impl PathFilter {
    pub fn new(paths: &[String], except_paths: &[String]) -> Self {
        Self {
            paths: Patterns::of_paths(paths),
            exceptions: Exceptions::new(except_paths),
        }
    }

    /// Whether any reading of the request matches.
    pub fn matches<R: RequestView>(&self, subject: &Subject<R>) -> bool {
        let takes = |reading: &Subject<R>| {
            (self.paths.is_empty() || reading.first_match(&self.paths).is_some())
                && !self.exceptions.cover(reading)
        };
        let mut matches = takes(subject);
        if !matches {
            subject.each_other_reading(|reading| matches |= takes(reading));
        }
        matches
    }
}
