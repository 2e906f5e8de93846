//! The one spelling in which account names are compared.

use std::borrow::Cow;

use icu_normalizer::DecomposingNormalizerBorrowed;
use icu_properties::props::{DefaultIgnorableCodePoint, Script};
use icu_properties::{CodePointMapData, CodePointSetData};

use super::normal::lower_case;

/// Removes every difference that a framework or a database commonly ignores in a name: case, outer
/// and repeated spaces, compatibility forms (Django applies NFKC), and accents and invisible
/// characters (MySQL's default collations). Bytes that are not UTF-8 are read as Latin-1.
pub fn fold(text: &[u8]) -> Cow<'_, [u8]> {
    if text.iter().all(u8::is_ascii_graphic) {
        return lower_case(text);
    }
    let characters = text.utf8_chunks().flat_map(|chunk| {
        let latin_1 = chunk.invalid().iter().copied().map(char::from);
        chunk.valid().chars().chain(latin_1)
    });
    let folded: String = DecomposingNormalizerBorrowed::new_nfkd()
        .normalize_iter(characters)
        .filter(|&character| !is_ignored(character))
        // Through upper case, `ß` and `ẞ` meet `ss`, and `ς` meets `σ`.
        .flat_map(char::to_lowercase)
        .flat_map(char::to_uppercase)
        .flat_map(char::to_lowercase)
        .collect();
    let words = Vec::from_iter(folded.split_whitespace());
    words.join(" ").into_bytes().into()
}

/// Accents belong to no script. The vowel signs of Indic scripts do, and tell names apart.
fn is_ignored(character: char) -> bool {
    (character.is_control() && !character.is_whitespace())
        || CodePointMapData::<Script>::new().get(character) == Script::Inherited
        || CodePointSetData::new::<DefaultIgnorableCodePoint>().contains(character)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_a_name_agree() {
        for (name, folded) in [
            ("Admin", "admin"),
            (" \t\u{a0}admin\u{3000}\u{1f}\0\r\n", "admin"),
            ("ＡＤＭＩＮ", "admin"),
            ("ªdmın", "admin"),
            ("𝐚d\u{200b}m\u{ad}İn\u{feff}", "admin"),
            ("Jose\u{301}  Núñez", "jose nunez"),
            ("STRAẞE", "strasse"),
            ("Νίκος", "νικοσ"),
            ("किरण", "किरण"),
            ("\u{a0}", ""),
        ] {
            assert_eq!(fold(name.as_bytes()), folded.as_bytes(), "{name}");
        }
        assert_eq!(*fold(b"\xa0Jos\xe9"), *b"jose");
    }
}
