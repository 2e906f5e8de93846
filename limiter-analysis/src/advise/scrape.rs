//! Finds a distributed scrape: many addresses that each stay under any per-address limit.
//!
//! Each caller is assigned to the path group of one of its page requests, picked by hash. A group is
//! being scraped if most of its callers act like scripts, and in a way that visitors do not.

use std::collections::BTreeSet;
use std::hash::BuildHasher;

use foldhash::HashMap;
use foldhash::fast::FixedState;
use indexmap::IndexSet;
use jiff::Timestamp;
use limiter_http::internal::Caller;
use limiter_policy::http::{normal, parse_path};
use serde::Serialize;

use super::policy::Rule;
use crate::history::{LoggedRequest, SECOND, TextCache, timestamp};
use crate::rank::TopCounts;
use crate::survey::classify::{AgentKind, path_group, static_kind};
use crate::survey::demand::{Demand, DemandTracker};

/// Fewer addresses can be listed in `deny`, and do not distort the advice.
const MIN_ADDRESSES: usize = 200;
const MIN_GROUP_ADDRESSES: usize = 50;
/// Of addresses, where the site's static files cannot tell scripts from browsers.
const MANY: usize = 1000;
/// Of other callers, enough to compare with and to set the limits.
const SOME: usize = 20;
/// Of requests from one address.
const LIGHT: u32 = 10;
const MAX_GROUPS: usize = 10_000;
/// Each takes about 50 bytes. Later callers are not judged.
const MAX_CALLERS: usize = 2_000_000;
const SHOWN: usize = 10;

#[derive(Serialize)]
pub struct Scrape {
    pub addresses: u64,
    pub requests: u64,
    pub first: Timestamp,
    pub last: Timestamp,
    pub paths: Vec<Requested>,
    pub user_agents: Vec<Requested>,
    /// The challenge that would stop it.
    pub recommended: Option<Rule>,
    /// The path groups to challenge, or none for the whole site, and what everyone else asked of them together.
    #[serde(skip)]
    pub groups: Vec<String>,
    #[serde(skip)]
    pub others: Demand,
}

#[derive(Serialize)]
pub struct Requested {
    pub name: String,
    pub requests: u64,
}

#[derive(Default)]
struct Profile {
    requests: u32,
    fetched_static: bool,
    /// It sent more than GET and HEAD.
    is_interactive: bool,
    agent: AgentKind,
    page: Option<Page>,
}

#[derive(Clone, Copy)]
struct Page {
    /// The page of the lowest rank is the one kept.
    rank: u16,
    group: u16,
    url: u32,
}

/// The first pass over the requests.
#[derive(Default)]
pub struct Profiler {
    callers: HashMap<Caller, Profile>,
    groups: IndexSet<Box<[u8]>, foldhash::fast::RandomState>,
    agents: TextCache<AgentKind>,
}

impl Profiler {
    #[inline]
    pub fn add(&mut self, caller: Caller, request: &LoggedRequest) {
        let agent = self.agents.get(request.agent, AgentKind::of);
        if self.callers.len() >= MAX_CALLERS && !self.callers.contains_key(&caller) {
            return;
        }
        let profile = self.callers.entry(caller).or_default();
        profile.requests = profile.requests.saturating_add(1);
        profile.agent = profile.agent.max(agent);
        profile.is_interactive |= !matches!(request.method, b"GET" | b"HEAD" | b"");
        if static_kind(request.target).is_some() {
            profile.fetched_static = true;
            return;
        }
        // Scanners ask for what is not there.
        if request.target.is_empty() || request.status == 404 {
            return;
        }
        let url = FixedState::default().hash_one(request.target) as u32;
        let rank = FixedState::default().hash_one((url, caller)) as u16;
        if profile.page.is_none_or(|page| rank < page.rank) {
            let name = path_group(request.target);
            let group = match self.groups.get_index_of(&name[..]) {
                None if self.groups.len() < MAX_GROUPS => self.groups.insert_full(name.into()).0,
                known => known.unwrap_or(MAX_GROUPS),
            } as u16;
            profile.page = Some(Page { rank, group, url });
        }
    }

    /// Crawlers have rules of their own. But anyone can claim a crawler's name, and no real one
    /// uses a new address every few seconds.
    fn drop_crawlers(&mut self, seconds: u64) {
        let mut addresses = HashMap::<AgentKind, usize>::default();
        for profile in self.callers.values().filter(|it| it.requests <= LIGHT) {
            *addresses.entry(profile.agent).or_default() += 1;
        }
        addresses.retain(|_, count| *count >= MANY.max(seconds as usize / 4));
        self.callers.retain(|_, profile| match profile.agent {
            AgentKind::Crawler(_) => {
                profile.requests <= LIGHT && addresses.contains_key(&profile.agent)
            }
            _ => true,
        });
    }

    /// `span` is that of the log, in nanoseconds.
    pub fn scrapers(mut self, span: u64) -> Scrapers {
        self.drop_crawlers(span / SECOND);
        let mut groups = HashMap::<u16, Vec<&Profile>>::default();
        for profile in self.callers.values() {
            if let Some(page) = profile.page {
                groups.entry(page.group).or_default().push(profile);
            }
        }
        let visitors = groups.values().flatten();
        let site = Site {
            visitors: visitors.clone().count(),
            browsers: visitors.clone().filter(|it| it.fetched_static).count(),
            heavy: visitors.filter(|it| it.requests > LIGHT).count(),
            seconds: span / SECOND,
        };
        let tests: HashMap<u16, Test> = (groups.iter())
            .filter_map(|(group, callers)| Some((*group, site.test_for(callers)?)))
            .collect();
        self.callers.retain(|_, profile| {
            let test = profile.page.and_then(|page| tests.get(&page.group));
            test.is_some_and(|test| test.matches(profile))
        });
        if self.callers.len() < MIN_ADDRESSES {
            self.callers.clear();
        }
        self.callers.shrink_to_fit();
        let scraped = tests.keys().filter(|_| !self.callers.is_empty());
        let name = |group: &u16| {
            Some(String::from_utf8_lossy(self.groups.get_index((*group).into())?).into_owned())
        };
        let mut groups: BTreeSet<String> = scraped.filter_map(name).collect();
        // If a group cannot be written as a pattern, the rule covers the whole site.
        if groups
            .iter()
            .any(|it| it.contains(',') || parse_path(it).is_err())
        {
            groups.clear();
        }
        Scrapers {
            groups,
            callers: self.callers,
            ..Scrapers::default()
        }
    }
}

/// Which of a group's callers are scrapers.
struct Test {
    max_requests: u32,
    may_fetch_static: bool,
}

impl Test {
    fn matches(&self, caller: &Profile) -> bool {
        !caller.is_interactive
            && caller.requests <= self.max_requests
            && (self.may_fetch_static || !caller.fetched_static)
    }
}

/// Counts of the callers that fetched a page.
struct Site {
    visitors: usize,
    /// Those that fetched static files too.
    browsers: usize,
    heavy: usize,
    seconds: u64,
}

impl Site {
    /// `None` unless the group is being scraped.
    fn test_for(&self, callers: &[&Profile]) -> Option<Test> {
        self.without_static_files(callers)
            .or_else(|| self.without_popular_pages(callers))
    }

    /// Browsers fetch this site's static files, and three quarters of these callers fetch none.
    fn without_static_files(&self, callers: &[&Profile]) -> Option<Test> {
        let mut test = Test {
            max_requests: u32::MAX,
            may_fetch_static: false,
        };
        let typical = Cohort::of(callers, &test)?.requests_p90;
        // A much heavier caller is something else, and may be a customer.
        test.max_requests = typical.saturating_mul(4);
        let cohort = Cohort::of(callers, &test)?;
        let others = callers.len() - cohort.addresses;
        // A feed or a health check is one URL, and its readers come slowly.
        let is_varied = cohort.urls >= MIN_GROUP_ADDRESSES / 2;
        let is_flood = cohort.addresses >= MANY.max(self.seconds as usize);
        // Heavier callers could be an API's clients, who would then be missing from the advice.
        let is_no_api = typical <= LIGHT
            || (cohort.are_browsers && (others >= SOME || 2 * cohort.urls >= cohort.addresses));
        let is_scrape = self.browsers >= SOME && !cohort.are_apps && cohort.addresses >= 3 * others;
        (is_scrape && (is_varied || is_flood) && is_no_api).then_some(test)
    }

    /// Nearly all of the site's callers are light, claim to be browsers, and spread evenly over the pages.
    fn without_popular_pages(&self, callers: &[&Profile]) -> Option<Test> {
        let test = Test {
            max_requests: LIGHT,
            may_fetch_static: true,
        };
        let cohort = Cohort::of(callers, &test)?;
        let is_scrape = (SOME / 2..self.visitors / 50).contains(&self.heavy)
            && cohort.addresses >= MANY
            && cohort.are_browsers
            && 200 * cohort.most_on_one_url <= cohort.addresses;
        is_scrape.then_some(test)
    }
}

/// The callers of one group that match a test.
struct Cohort {
    addresses: usize,
    requests_p90: u32,
    /// By their user agents, most of them are.
    are_browsers: bool,
    are_apps: bool,
    /// Among their sampled pages.
    urls: usize,
    most_on_one_url: usize,
}

impl Cohort {
    /// `None` if they are too few to judge.
    fn of(callers: &[&Profile], test: &Test) -> Option<Self> {
        let members = || callers.iter().filter(|caller| test.matches(caller));
        let mut requests: Vec<u32> = members().map(|caller| caller.requests).collect();
        let addresses = Some(requests.len()).filter(|count| *count >= MIN_GROUP_ADDRESSES)?;
        let mut urls = HashMap::<u32, usize>::default();
        for page in members().filter_map(|caller| caller.page) {
            *urls.entry(page.url).or_default() += 1;
        }
        let most_are = |kind| 2 * members().filter(|it| it.agent == kind).count() > addresses;
        Some(Self {
            addresses,
            requests_p90: *requests.select_nth_unstable(addresses * 9 / 10).1,
            are_browsers: most_are(AgentKind::Browser),
            are_apps: most_are(AgentKind::App),
            urls: urls.len(),
            most_on_one_url: urls.into_values().max()?,
        })
    }
}

/// The second pass, which describes what the scrapers did.
#[derive(Default)]
pub struct Scrapers {
    callers: HashMap<Caller, Profile>,
    /// Empty for the whole site.
    groups: BTreeSet<String>,
    others: DemandTracker<()>,
    requests: u64,
    span: Option<(u64, u64)>,
    paths: TopCounts,
    agents: TopCounts,
}

impl Scrapers {
    /// Whether `caller` is a scraper. If so, the request is counted.
    #[inline]
    pub fn count(&mut self, caller: Caller, utc: u64, request: &LoggedRequest) -> bool {
        let is_scraper = self.callers.contains_key(&caller);
        if is_scraper {
            self.requests += 1;
            self.span.get_or_insert((utc, utc)).1 = utc;
            self.paths
                .add(&String::from_utf8_lossy(&path_group(request.target)));
            self.agents.add(request.agent.text);
        } else if !self.callers.is_empty() && self.would_challenge(request.target) {
            self.others.add((), utc, 1, false);
        }
        is_scraper
    }

    fn would_challenge(&self, target: &[u8]) -> bool {
        let path = normal::path(target);
        let covers = |group: &String| match group.strip_suffix("/*") {
            Some(folder) => matches!(path.strip_prefix(folder.as_bytes()), Some([] | [b'/', ..])),
            None => *path == *group.as_bytes(),
        };
        static_kind(target).is_none() && (self.groups.is_empty() || self.groups.iter().any(covers))
    }

    pub fn finish(mut self) -> Option<Scrape> {
        let (first, last) = self.span?;
        // Some light customers are taken for scrapers, and this leaves out what only they asked for.
        let main = |counts: &TopCounts| {
            let top = counts
                .top(SHOWN)
                .filter(|(_, count)| 100 * count >= self.requests);
            top.map(|(name, requests)| Requested { name, requests })
                .collect()
        };
        Some(Scrape {
            addresses: self.callers.len() as u64,
            requests: self.requests,
            first: timestamp(first),
            last: timestamp(last),
            paths: main(&self.paths),
            user_agents: main(&self.agents),
            recommended: None,
            groups: self.groups.into_iter().collect(),
            others: self.others.take(last, 1).remove(&()).unwrap_or_default(),
        })
    }
}
