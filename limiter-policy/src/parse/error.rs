//! What is wrong with a policy, and where.

use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};

use crate::text::{TextError, lines};

#[derive(Debug, thiserror::Error)]
pub enum PolicyError {
    #[error("cannot read the policy {}", path.display())]
    Read { path: PathBuf, source: io::Error },
    /// `report` shows the file, the line and the suggestion. `error` is the same without the place.
    #[error("{report}")]
    Invalid {
        line: usize,
        error: TextError,
        report: String,
    },
}

/// An error at some bytes of the policy's text.
#[derive(Debug)]
pub(crate) struct Problem {
    pub span: Range<usize>,
    pub error: TextError,
    /// Bytes that may hold a secret, and are starred out in the report.
    pub hidden: Range<usize>,
}

impl Problem {
    pub fn of_syntax(error: &toml_edit::TomlError) -> Self {
        Self {
            hidden: 0..0,
            span: error.span().unwrap_or_default(),
            error: TextError::new(
                format!("the policy is not valid TOML: {}", error.message()),
                "write each setting once, as `key = value`, with plain spaces, and text in plain quotes: rate = \"10/s\"",
            ),
        }
    }

    pub fn locate(self, text: &str, path: &Path) -> PolicyError {
        let span =
            text.floor_char_boundary(self.span.start)..text.ceil_char_boundary(self.span.end);
        let line = text[..span.start].matches('\n').count() + 1;
        let snippet = Snippet::source(without_secrets(text, self.hidden))
            .path(path.to_string_lossy())
            .annotation(AnnotationKind::Primary.span(span));
        // The caller prints its own "error:".
        let group = Level::ERROR
            .no_name()
            .primary_title(&self.error.cause)
            .element(snippet)
            .element(Level::HELP.with_name("try").message(&self.error.help));
        // The renderer replaces only the control characters of ASCII.
        let report = Renderer::plain()
            .render(&[group])
            .replace(|c| matches!(c, '\u{80}'..='\u{9f}'), "\u{fffd}");
        PolicyError::Invalid {
            line,
            error: self.error,
            report,
        }
    }
}

/// Stars out `hidden`, what lies between each line's `://` and its last `@`, and the rest of a line
/// that sets something with a secret's name. No byte moves.
fn without_secrets(text: &str, hidden: Range<usize>) -> String {
    let mut shown = text.as_bytes().to_vec();
    let mut hide = |range: Range<usize>| {
        let bytes = shown[range].iter_mut();
        bytes
            .filter(|it| !it.is_ascii_whitespace())
            .for_each(|it| *it = b'*');
    };
    hide(hidden);
    for line in lines(text) {
        let start = text.len() - line.onward.len();
        if let Some(scheme) = line.text.find("://")
            && let Some(length) = line.text[scheme + 3..].rfind('@')
        {
            hide(start + scheme + 3..start + scheme + 3 + length);
        }
        let mut signs = line.text.match_indices('=').map(|(at, _)| at);
        if let Some(sign) = signs.find(|&at| names_a_secret(&line.text[..at])) {
            hide(start + sign + 1..start + line.text.len());
        }
    }
    String::from_utf8_lossy(&shown).into_owned()
}

/// No setting of a policy has such a name, so its value never matters to an error.
fn names_a_secret(before: &str) -> bool {
    let name = before.trim_end_matches([' ', '\t', '"', '\'']).as_bytes();
    let ends_in = |end: &&str| {
        name[name.len().saturating_sub(end.len())..].eq_ignore_ascii_case(end.as_bytes())
    };
    ["secret", "password", "key"].iter().any(ends_in) && !ends_in(&"without_key")
}
