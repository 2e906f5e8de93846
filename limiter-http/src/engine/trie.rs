//! Many `*` patterns in one trie, so that matching costs about the same however many there are.

use smallvec::SmallVec;

/// Patterns are UTF-8, which leaves bytes unused, so no node has this many children.
const NO_CHILD: u8 = u8::MAX;

#[derive(Debug, Default)]
pub(super) struct Node {
    /// The text that leads here from the parent, after the byte that chose this child.
    label: SmallVec<[u8; 16]>,
    /// The patterns that end here.
    ends: SmallVec<[u32; 4]>,
    /// For each byte from `lowest` on, the child that it chooses, or [`NO_CHILD`].
    choices: SmallVec<[u8; 16]>,
    lowest: u8,
    children: Vec<Node>,
    star: Option<Box<Node>>,
}

impl Node {
    pub fn insert(&mut self, pattern: &[u8], number: u32) {
        let mut pieces = pattern.split(|&byte| byte == b'*');
        let mut node = self.descend(pieces.next().unwrap_or_default());
        let mut on_star = false;
        for piece in pieces {
            if !on_star {
                node = node.star.get_or_insert_default();
            }
            node = node.descend(piece);
            on_star = piece.is_empty();
        }
        node.ends.push(number);
    }

    #[inline]
    pub fn each_match(&self, text: &[u8], found: &mut impl FnMut(u32)) {
        self.walk(text, None, found);
    }

    /// The node that `text` leads to, made if need be.
    fn descend(&mut self, text: &[u8]) -> &mut Self {
        let Some((&first, text)) = text.split_first() else {
            return self;
        };
        let index = self
            .choice(first)
            .filter(|&index| index < self.children.len());
        let index = index.unwrap_or_else(|| {
            self.adopt(
                first,
                Self {
                    label: text.into(),
                    ..Self::default()
                },
            )
        });
        let child = &mut self.children[index];
        let pairs = child.label.iter().zip(text);
        let shared = pairs.take_while(|(a, b)| a == b).count();
        if shared < child.label.len() {
            let mut below = std::mem::take(child);
            child.label = below.label.drain(..shared).collect();
            child.adopt(below.label.remove(0), below);
        }
        child.descend(&text[shared..])
    }

    fn adopt(&mut self, first: u8, child: Self) -> usize {
        let lowest = if self.children.is_empty() {
            first
        } else {
            first.min(self.lowest)
        };
        if !self.children.is_empty() {
            self.choices
                .insert_many(0, (lowest..self.lowest).map(|_| NO_CHILD));
        }
        self.lowest = lowest;
        let (place, index) = (usize::from(first - lowest), self.children.len());
        self.choices
            .resize(self.choices.len().max(place + 1), NO_CHILD);
        self.choices[place] = index as u8;
        self.children.push(child);
        index
    }

    /// A lookup rather than a search, whose length the CPU could not predict.
    #[inline]
    fn choice(&self, byte: u8) -> Option<usize> {
        self.choices
            .get(usize::from(byte.checked_sub(self.lowest)?))
            .map(|&index| index.into())
    }

    /// The child that `text` begins with, and what is left of `text`.
    #[inline]
    fn step<'t>(&self, text: &'t [u8]) -> Option<(&Self, &'t [u8])> {
        let (first, text) = text.split_first()?;
        let child = self.children.get(self.choice(*first)?)?;
        let (label, rest) = text.split_at_checked(child.label.len())?;
        // Labels are too short for a call to `memcmp` to pay.
        label.iter().eq(&child.label).then_some((child, rest))
    }

    /// `tried` holds the stars already reached from the star above. Reaching one again, later in
    /// the text, can match nothing new; skipping it keeps the time linear in the text.
    #[inline]
    fn walk<'a>(
        &'a self,
        mut text: &[u8],
        mut tried: Option<&mut Vec<&'a Self>>,
        found: &mut impl FnMut(u32),
    ) {
        let mut node = self;
        loop {
            if let Some(star) = node.star.as_deref()
                && tried.as_mut().is_none_or(|tried| {
                    let new = !tried.iter().any(|known| std::ptr::eq(*known, star));
                    tried.extend(new.then_some(star));
                    new
                })
            {
                star.ends.iter().copied().for_each(&mut *found);
                if !star.children.is_empty() {
                    star.search(text, found);
                }
            }
            if text.is_empty() {
                return node.ends.iter().copied().for_each(found);
            }
            let Some(next) = node.step(text) else { return };
            (node, text) = next;
        }
    }

    /// Tries what follows this star at every place in `text`.
    #[inline(never)]
    fn search(&self, text: &[u8], found: &mut impl FnMut(u32)) {
        let mut tried = Vec::new();
        for start in 0..text.len() {
            if let Some((child, rest)) = self.step(&text[start..]) {
                child.walk(rest, Some(&mut tried), found);
            }
        }
    }
}
