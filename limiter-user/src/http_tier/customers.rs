//! The customers that key lists name, and the rules that count each.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Bound;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use limiter_http::internal::Caller;
use limiter_http::{Engine, Rule};
use limiter_policy::text::quoted;
use limiter_policy::{KeyList, Lists};

/// One reload logs no more renamed customers than this.
const MAX_LOGGED_RENAMES: usize = 20;
/// A rule with a period this long is a quota.
const MIN_QUOTA_PERIOD: Duration = Duration::from_secs(86_400);

/// Its indexes are built when first used, so that a reload does not wait for them.
#[derive(Default)]
pub(super) struct Customers {
    lists: Vec<CountedList>,
    /// The positions of the rules with an array for `per`, each with a list that one part is in.
    combined: Vec<(usize, Arc<KeyList>)>,
    /// The positions of the quotas that go by a list. A customer of another list may have used one.
    quotas: BTreeSet<usize>,
    /// Each name's positions in `lists`.
    by_name: OnceLock<BTreeMap<Box<str>, Vec<usize>>>,
    by_caller: OnceLock<HashMap<Caller, Box<str>>>,
}

struct CountedList {
    keys: Arc<KeyList>,
    /// The positions of the rules that give each of its customers a bucket.
    rules: Vec<usize>,
}

impl Customers {
    pub fn new(engine: &Engine, lists: &Lists) -> Self {
        let (mut counted, mut combined) = (BTreeMap::new(), Vec::new());
        let mut quotas = BTreeSet::new();
        for (position, rule) in engine.rules().iter().map(Rule::spec).enumerate() {
            let Some(key) = &rule.key else {
                continue;
            };
            // A rule may match by a list, and count by something else.
            let entries = (rule.matching.keys.iter()).filter(|it| key.sources.contains(&it.source));
            for name in entries.flat_map(|it| &it.lists) {
                let is_combined = key.sources.len() > 1 || key.with_address;
                if !is_combined && rule.algorithm.rate().period() >= MIN_QUOTA_PERIOD {
                    quotas.insert(position);
                }
                let Some(keys) = lists
                    .keys(name)
                    .filter(|it| it.customers().next().is_some())
                else {
                    continue;
                };
                if is_combined {
                    combined.push((position, keys.clone()));
                    continue;
                }
                let list = counted.entry(name).or_insert_with(|| CountedList {
                    keys: keys.clone(),
                    rules: Vec::new(),
                });
                list.rules.push(position);
            }
        }
        Self {
            lists: counted.into_values().collect(),
            combined,
            quotas,
            ..Self::default()
        }
    }

    /// Whether the rule has a bucket for each combination of this customer and something else.
    pub fn is_combined(&self, rule: usize, name: &str) -> bool {
        (self.combined.iter()).any(|(position, keys)| *position == rule && keys.has_customer(name))
    }

    fn key_lists(&self) -> impl Iterator<Item = &KeyList> {
        let combined = self.combined.iter().map(|(_, keys)| &**keys);
        self.lists.iter().map(|list| &*list.keys).chain(combined)
    }

    pub fn is_empty(&self) -> bool {
        self.key_lists().next().is_none()
    }

    /// A name that differs from this one only in case.
    pub fn spelt_like(&self, text: &str) -> Option<&str> {
        let (text, mut names) = (
            text.to_lowercase(),
            self.key_lists().flat_map(KeyList::customers),
        );
        names.find(|name| name.to_lowercase() == text)
    }

    /// Counters go by name, so a customer with a new name starts from zero.
    pub fn warn_of_renames(&self, earlier: &Self) {
        let since = |old| self.key_lists().flat_map(move |new| new.renamed_since(old));
        let mut renamed = BTreeSet::from_iter(earlier.key_lists().flat_map(since));
        let has = |all: &Self, name| all.name(Caller::of_customer(name)).is_some();
        renamed.retain(|&(old, new)| !has(self, old) && !has(earlier, new));
        for (old, new) in renamed.iter().take(MAX_LOGGED_RENAMES) {
            let (old, new) = (quoted(old), quoted(new));
            tracing::warn!(
                "the customer {old} is now {new}, whose usage starts from zero: it is counted by name, and comes back with the old one"
            );
        }
        if let more @ 1.. = renamed.len().saturating_sub(MAX_LOGGED_RENAMES) {
            tracing::warn!("{more} more customers have new names, and start from zero");
        }
    }

    pub fn has_rule(&self, rule: usize) -> bool {
        self.quotas.contains(&rule) || self.lists.iter().any(|list| list.rules.contains(&rule))
    }

    pub fn quotas(&self) -> &BTreeSet<usize> {
        &self.quotas
    }

    pub fn name(&self, caller: Caller) -> Option<&str> {
        let by_caller = self.by_caller.get_or_init(|| {
            let names = self.key_lists().flat_map(KeyList::customers);
            HashMap::from_iter(names.map(|name| (Caller::of_customer(name), name.into())))
        });
        by_caller.get(&caller).map(|name| &**name)
    }

    /// Each customer whose name sorts after this one, with the positions of its rules.
    pub fn after(&self, name: &str) -> impl Iterator<Item = (&str, BTreeSet<usize>)> {
        let by_name = self.by_name.get_or_init(|| {
            let mut by_name = BTreeMap::<_, Vec<_>>::new();
            for (position, list) in self.lists.iter().enumerate() {
                for name in list.keys.customers() {
                    by_name.entry(name.into()).or_default().push(position);
                }
            }
            by_name.values_mut().for_each(Vec::dedup);
            by_name
        });
        let later = by_name.range::<str, _>((Bound::Excluded(name), Bound::Unbounded));
        later.map(|(name, lists)| {
            let rules = lists.iter().flat_map(|&list| &self.lists[list].rules);
            (&**name, rules.copied().collect())
        })
    }
}
