//! Builds one rule's claims in place, a part of its key at a time.

use smallvec::SmallVec;

use super::KeyFault;
use crate::{Caller, Claim};

/// The most buckets of one rule that a request's keys are charged to.
const MAX_KEYS: usize = 8;

/// `claims[start..part]` are the combinations of the parts so far, and the rest are the distinct
/// values of the next part.
pub(super) struct ClaimBuilder<'c> {
    claims: &'c mut Vec<Claim>,
    /// Each claim is this one with another caller.
    template: &'c Claim,
    start: usize,
    part: usize,
    pub has_dropped: bool,
}

impl<'c> ClaimBuilder<'c> {
    #[inline]
    pub fn new(claims: &'c mut Vec<Claim>, template: &'c Claim) -> Self {
        Self {
            start: claims.len(),
            part: claims.len(),
            claims,
            template,
            has_dropped: false,
        }
    }

    #[inline]
    pub fn add(&mut self, caller: Caller) {
        let values = &self.claims[self.part..];
        if values.iter().all(|claim| claim.caller != caller) {
            // Applications read the first value or the last, so both always stay.
            if values.len() == MAX_KEYS {
                self.has_dropped = true;
                self.claims.pop();
            }
            self.claims.push(Claim {
                caller,
                ..*self.template
            });
        }
    }

    #[inline]
    pub fn part_is_empty(&self) -> bool {
        self.claims.len() == self.part
    }

    pub fn clear(&mut self) {
        self.claims.truncate(self.start);
        self.part = self.start;
    }

    #[inline]
    pub fn end_part(&mut self) -> Result<(), KeyFault> {
        if self.part > self.start {
            self.combine()?;
        }
        self.part = self.claims.len();
        Ok(())
    }

    fn combine(&mut self) -> Result<(), KeyFault> {
        let (earlier, values) = self.claims[self.start..].split_at(self.part - self.start);
        if earlier.len() * values.len() > MAX_KEYS {
            return Err(KeyFault::TooManyValues);
        }
        let with_each =
            |&Claim { caller, .. }| values.iter().map(move |it| caller.joined(it.caller));
        let combined: SmallVec<[_; MAX_KEYS]> = earlier.iter().flat_map(with_each).collect();
        self.clear();
        combined.into_iter().for_each(|caller| self.add(caller));
        Ok(())
    }
}
