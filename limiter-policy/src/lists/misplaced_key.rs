//! Finds a key that a key file has in a name's place, where `usage` and the log would show it.

use hex::FromHex;

use crate::text::TextError;

const KEY_PREFIXES: [&str; 12] = [
    "sk_live_",
    "sk_test_",
    "rk_live_",
    "pk_live_",
    "pk_test_",
    "sk-proj-",
    "sk-ant-",
    "ghp_",
    "github_pat_",
    "glpat-",
    "xoxb-",
    "sha256:",
];

/// A name may be an id that looks as random as a key, so that alone is not an error.
pub(super) fn check(key: &str, name_words: &[&str]) -> Result<(), TextError> {
    if is_misspelt_digest(key) {
        return Err(TextError::new(
            "this looks like a digest with a misspelt label, and would count as a key",
            "start it with `sha256:`",
        ));
    }
    let is_reversed = !may_be_key(key) && name_words.iter().any(|it| is_random(it));
    let has_two_keys =
        matches!(name_words, [second, _, ..] if second.len() == key.len() && is_random(second));
    if is_reversed || has_two_keys || name_words.iter().any(|it| has_key_prefix(it)) {
        return Err(TextError::new(
            "the customer's name on this line looks like a key, and names are shown",
            "write one key a line, first the key and then the name",
        ));
    }
    Ok(())
}

fn is_misspelt_digest(key: &str) -> bool {
    let Some((label, digits)) = key.split_once([':', '=']) else {
        return false;
    };
    let mut letters = label
        .to_ascii_lowercase()
        .replace(['-', '_'], "")
        .into_bytes();
    let is_sha = (letters.strip_prefix(b"sha")).is_some_and(|it| it.iter().all(u8::is_ascii_digit));
    letters.sort_unstable();
    (is_sha || letters == b"256ahs") && !has_key_prefix(key) && <[u8; 32]>::from_hex(digits).is_ok()
}

fn has_key_prefix(word: &str) -> bool {
    KEY_PREFIXES
        .iter()
        .any(|prefix| (word.get(..prefix.len())).is_some_and(|it| it.eq_ignore_ascii_case(prefix)))
}

fn may_be_key(word: &str) -> bool {
    has_key_prefix(word)
        || word.len() >= 20
        || (word.len() >= 8 && word.contains(|c: char| c.is_ascii_digit()))
}

/// A UUID, or a long run in which letters and digits take turns.
fn is_random(word: &str) -> bool {
    let is_uuid = word.len() == 36 && word.chars().all(|c| c.is_ascii_hexdigit() || c == '-');
    let turns = |run: &str| {
        run.as_bytes()
            .chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit())
            .count()
    };
    let mut runs = word.split(|c: char| !c.is_ascii_alphanumeric());
    is_uuid || runs.any(|run| run.len() >= 16 && turns(run) >= 4)
}
