//! Sets of `*` patterns, where matching costs about the same however many there are.
//!
//! A pattern's folder is its whole segments before any star. One lookup finds a folder, where a trie
//! would wait for memory at each fork. Most patterns are no more than a folder, or all that is in it.

use foldhash::HashMap;
use smallvec::SmallVec;

use super::trie::Node;

/// A set of patterns, each with a number.
#[derive(Debug, Default)]
pub(crate) struct Patterns {
    folders: HashMap<SmallVec<[u8; 32]>, Folder>,
    /// Bit `n` is set if a folder has `n` slashes.
    depths: u64,
    without_folder: Option<Box<Node>>,
}

#[derive(Debug, Default)]
struct Folder {
    itself: SmallVec<[u32; 4]>,
    all_in_it: SmallVec<[u32; 4]>,
    /// What follows the folder, for the other patterns.
    some_in_it: Option<Box<Node>>,
}

impl Patterns {
    /// Numbers texts by their position.
    pub fn of_texts<'a>(patterns: impl IntoIterator<Item = &'a String>) -> Self {
        Self::numbered(patterns, Self::insert)
    }

    /// Numbers paths, which are in normal form, by their position.
    pub fn of_paths<'a>(patterns: impl IntoIterator<Item = &'a String>) -> Self {
        Self::numbered(patterns, Self::insert_path)
    }

    fn numbered<'a>(
        patterns: impl IntoIterator<Item = &'a String>,
        insert: fn(&mut Self, &str, u32),
    ) -> Self {
        let mut set = Self::default();
        for (number, pattern) in (0..).zip(patterns) {
            insert(&mut set, pattern, number);
        }
        set
    }

    /// Normal form drops the slash of `/api/`, so `/api/*` must match `/api` too.
    pub fn insert_path(&mut self, pattern: &str, number: u32) {
        self.insert(pattern, number);
        if let Some(folder) = pattern.strip_suffix("/*") {
            self.insert(folder, number);
        }
    }

    pub fn insert(&mut self, pattern: &str, number: u32) {
        let end = match pattern.find('*') {
            Some(star) => pattern[..star].rfind('/'),
            None => Some(pattern.len()),
        };
        let depth = |end: usize| u32::try_from(pattern[..end].matches('/').count()).ok();
        let Some((end, bit)) = end.and_then(|end| Some((end, 1_u64.checked_shl(depth(end)?)?)))
        else {
            let trie = self.without_folder.get_or_insert_default();
            return trie.insert(pattern.as_bytes(), number);
        };
        self.depths |= bit;
        let (name, rest) = pattern.as_bytes().split_at(end);
        let folder = self.folders.entry(name.into()).or_default();
        match rest {
            b"" => folder.itself.push(number),
            b"/*" => folder.all_in_it.push(number),
            _ => folder
                .some_in_it
                .get_or_insert_default()
                .insert(rest, number),
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.depths == 0 && self.without_folder.is_none()
    }

    /// Reports the number of each pattern that matches all of `text`, at least once.
    #[inline]
    pub fn each_match(&self, text: &[u8], mut found: impl FnMut(u32)) {
        if let Some(trie) = &self.without_folder {
            trie.each_match(text, &mut found);
        }
        let mut ends = memchr::memchr_iter(b'/', text).chain([text.len()]);
        let mut depths = self.depths;
        while depths != 0
            && let Some(end) = ends.next()
        {
            let (name, rest) = text.split_at(end);
            if depths & 1 != 0
                && let Some(folder) = self.folders.get(name)
            {
                let whole = if rest.is_empty() {
                    &folder.itself
                } else {
                    &folder.all_in_it
                };
                whole.iter().copied().for_each(&mut found);
                if let Some(trie) = &folder.some_in_it {
                    trie.each_match(rest, &mut found);
                }
            }
            depths >>= 1;
        }
    }

    pub fn matches(&self, text: &[u8]) -> bool {
        let mut matches = false;
        self.each_match(text, |_| matches = true);
        matches
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    fn plainly_matches(pattern: &[u8], text: &[u8]) -> bool {
        match pattern {
            [] => text.is_empty(),
            [b'*', rest @ ..] => (0..=text.len()).any(|skip| plainly_matches(rest, &text[skip..])),
            [byte, rest @ ..] => text.first() == Some(byte) && plainly_matches(rest, &text[1..]),
        }
    }

    proptest! {
        #[test]
        fn finds_what_matching_one_by_one_finds(
            patterns in prop::collection::vec("[ab/*]{0,6}", 0..12),
            text in "[ab/]{0,8}",
        ) {
            let mut found = BTreeSet::new();
            Patterns::of_texts(&patterns).each_match(text.as_bytes(), |number| {
                found.insert(number as usize);
            });
            let expected: BTreeSet<usize> = (0..patterns.len())
                .filter(|&index| plainly_matches(patterns[index].as_bytes(), text.as_bytes()))
                .collect();
            prop_assert_eq!(found, expected);
        }
    }

    #[test]
    fn many_stars_do_not_multiply_the_work() {
        let patterns = Patterns::of_texts(&["*a*a*a*a*a*a*a*a*b".to_owned()]);
        assert!(!patterns.matches(&[b'a'; 60_000]));
    }
}
