//! The soak's policy, and what is done to the running daemon.

use std::fs;
use std::net::Ipv4Addr;

use limiter_tests::http::{Connection, Daemon};
use limiter_tests::{Lab, Redis};

use super::dialer::Dialer;
use super::{attacks, floods, requests};

const METRICS: u16 = 9429;

#[derive(Clone, Copy)]
pub enum Change {
    Apply,
    ListFile,
    StopStore,
    Hangup,
    StartStore,
    LiveEntry,
    /// It changes nothing, but takes connections and descriptors of its own.
    Watch,
}

impl Change {
    pub const ALL: [Self; 7] = [
        Self::Apply,
        Self::ListFile,
        Self::StopStore,
        Self::Hangup,
        Self::StartStore,
        Self::LiveEntry,
        Self::Watch,
    ];
}

pub struct Setup<'a> {
    pub lab: &'a Lab,
    pub dialer: &'a Dialer,
    pub store: Redis,
    pub daemon: Daemon,
}

impl Setup<'_> {
    pub fn make(&mut self, change: Change) {
        let lab = self.lab;
        match change {
            Change::Apply => {
                write_policy(lab, &self.store, self.dialer);
                lab.limiter("apply");
            }
            Change::ListFile => write_list(lab),
            Change::StopStore => self.store.stop(),
            Change::Hangup => {
                write_policy(lab, &self.store, self.dialer);
                self.daemon.process.signal("HUP");
            }
            Change::StartStore => self.store.restart(),
            Change::LiveEntry => {
                lab.limiter(&format!("deny add {} --for 20s", bystander()));
            }
            Change::Watch => {
                scrape();
                lab.limiter("top --count 1");
            }
        }
    }
}

pub fn scrape() -> String {
    let metrics = Connection::to(([127, 0, 0, 1], METRICS)).ask("GET /metrics", &[]);
    assert_eq!(metrics.status(), 200);
    metrics.body
}

/// A changed rule's counters start again, so only two rules that nobody adds up differ each time.
pub fn write_policy(lab: &Lab, store: &Redis, dialer: &Dialer) {
    let (url, burst) = (store.url(), fastrand::u32(1000..1_000_000));
    let policy = format!(
        "interfaces = ['eth0']
        deny = ['@listed']
        lists = {{ listed = {{ files = ['listed.txt'] }} }}
        store = {{ url = '{url}' }}
        metrics = {{ listen = '127.0.0.1:{METRICS}' }}
        {}
        {}
        {}
        [[packet]]
        name = 'changing-packet'
        rate = '1000000/s'
        burst = {burst}
        [[http]]
        name = 'changing-http'
        callers = 1000
        rate = '1000000/s'
        burst = {burst}",
        requests::policy(dialer),
        floods::policy(),
        attacks::policy(),
    );
    replace(lab, "limiter.toml", &policy);
}

/// One flood's source, among others that differ each time.
pub fn write_list(lab: &Lab) {
    let others: String = (0..5000).map(|_| format!("{}\n", bystander())).collect();
    replace(
        lab,
        "listed.txt",
        &format!("{others}{}\n", floods::denied()),
    );
}

/// From 198.18.0.0/15, where no traffic comes from.
fn bystander() -> Ipv4Addr {
    (Ipv4Addr::new(198, 18, 0, 0).to_bits() | fastrand::u32(..1 << 17)).into()
}

/// In one step, since the daemon may read it at any moment.
fn replace(lab: &Lab, name: &str, text: &str) {
    lab.write("new", text);
    fs::rename(lab.path("new"), lab.path(name)).expect(name);
}
