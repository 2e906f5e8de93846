//! The customers that key lists name, and the rules that count each.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Bound;
use std::sync::{Arc, OnceLock};

use limiter_http::Engine;
use limiter_http::internal::Caller;
use limiter_policy::{KeyList, Lists};

/// Its indexes are built when first used, so that a reload does not wait for them.
#[derive(Default)]
pub(super) struct Customers {
    lists: Vec<CountedList>,
    /// The `per` of the rules that count them.
    pers: BTreeSet<String>,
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
        let (mut counted, mut pers) = (BTreeMap::new(), BTreeSet::new());
        for (position, rule) in engine.rules().iter().enumerate() {
            for name in rule.spec().matching.keys.iter().flat_map(|it| &it.lists) {
                let Some(keys) = lists.keys(name) else {
                    continue;
                };
                let (list, example) = counted.entry(name).or_insert_with(|| {
                    let list = CountedList {
                        keys: keys.clone(),
                        rules: Vec::new(),
                    };
                    (list, keys.customers().next())
                });
                // A rule may match by a list, and count by something else.
                if example.is_some_and(|it| rule.caller_named(it) == Some(Caller::of_customer(it)))
                {
                    list.rules.push(position);
                    pers.insert(rule.spec().counted_per());
                }
            }
        }
        let lists = counted.into_values().map(|(list, _)| list);
        Self {
            lists: lists.filter(|list| !list.rules.is_empty()).collect(),
            pers,
            ..Self::default()
        }
    }

    pub fn are_counted_per(&self, per: &str) -> bool {
        self.pers.contains(per)
    }

    pub fn has_rule(&self, rule: usize) -> bool {
        self.lists.iter().any(|list| list.rules.contains(&rule))
    }

    pub fn name(&self, caller: Caller) -> Option<&str> {
        let by_caller = self.by_caller.get_or_init(|| {
            let names = self.lists.iter().flat_map(|list| list.keys.customers());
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
