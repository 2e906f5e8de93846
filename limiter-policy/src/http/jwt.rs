//! `[jwt]`: how the tokens behind `jwt:CLAIM` keys are verified.

use std::path::PathBuf;
use std::time::Duration;

use super::KeySource;
use crate::Resource;
use crate::parse::{Field, Parsed};
use crate::text::{self, TextError, format_duration, printable, quoted, series};

const KEYS: [&str; 6] = [
    "jwks_file",
    "key_file",
    "issuer",
    "audience",
    "token",
    "leeway",
];
const MAX_LEEWAY: Duration = Duration::from_secs(3600);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Jwt {
    /// [`Resource::Jwks`] or [`Resource::JwtKey`].
    pub(crate) resource: Resource,
    pub(crate) file: PathBuf,
    /// If not empty, a token's `iss` must be one of these.
    pub issuers: Vec<String>,
    /// If not empty, a token's `aud` must have one of these.
    pub audiences: Vec<String>,
    /// A header, cookie or query parameter.
    pub token: KeySource,
    /// How far outside `nbf` and `exp` a token still verifies.
    pub leeway: Duration,
}

impl Jwt {
    pub(crate) fn read(table: &Field) -> Parsed<Self> {
        let section = table.section(&KEYS)?;
        section.not_empty(&["issuer", "audience"])?;
        let (resource, file) = match (section.get("jwks_file"), section.get("key_file")) {
            (Some(file), None) => (Resource::Jwks, file),
            (None, Some(file)) => (Resource::JwtKey, file),
            (Some(_), Some(second)) => {
                let cause = "[jwt] has both `jwks_file` and `key_file`";
                return Err(second.key_problem(cause, "remove one of the two"));
            }
            (None, None) => {
                let help = "add jwks_file = \"jwks.json\", or key_file = \"public.pem\"";
                return Err(section.problem("[jwt] has no keys to verify tokens with", help));
            }
        };
        if file.text()?.contains("://") {
            let help = "download it on a timer, and name the file: it is reloaded when it changes";
            return Err(file.problem(format!("`{}` takes a file, not a URL", file.key), help));
        }
        let texts = |key| section.each(key, |field| Ok(field.text()?.into_owned()));
        let token = section.optional("token", |field| field.parse(parse_token))?;
        let leeway = section.optional("leeway", |field| field.parse(parse_leeway))?;
        Ok(Self {
            resource,
            file: file.path()?,
            issuers: texts("issuer")?,
            audiences: texts("audience")?,
            token: token.unwrap_or_else(|| KeySource::Header("authorization".to_owned())),
            leeway: leeway.unwrap_or_default(),
        })
    }

    pub(super) fn in_words(&self) -> String {
        let clause = |lead: &str, items: &[String], any: &str| match items {
            [] => format!("{lead} any {any}"),
            _ => format!(
                "{lead} {}",
                series(items.iter().map(|it| printable(it)), "or")
            ),
        };
        let leeway = match self.leeway {
            Duration::ZERO => String::new(),
            leeway => format!(", give or take {}", format_duration(leeway)),
        };
        format!(
            "A JWT in {} counts if a key in {} signed it, it is {} {}, and it has not expired{leeway}.",
            self.token,
            printable(&self.file.to_string_lossy()),
            clause("from", &self.issuers, "issuer"),
            clause("for", &self.audiences, "audience"),
        )
    }
}

fn parse_token(text: &str) -> Result<KeySource, TextError> {
    match KeySource::parse(text) {
        Ok(it @ (KeySource::Header(_) | KeySource::Cookie(_) | KeySource::Query(_))) => Ok(it),
        _ => Err(TextError::new(
            format!("{} does not say where a token is found", quoted(text)),
            "write \"header:NAME\", \"cookie:NAME\" or \"query:NAME\"",
        )),
    }
}

fn parse_leeway(text: &str) -> Result<Duration, TextError> {
    match text::parse_duration(text)? {
        leeway if leeway <= MAX_LEEWAY => Ok(leeway),
        _ => Err(TextError::new(
            "`leeway` is at most 1h",
            "write it as \"30s\"",
        )),
    }
}
