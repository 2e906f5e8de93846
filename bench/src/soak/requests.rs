//! The soak's HTTP traffic: admitted and refused, from many callers, on kept and fresh connections.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle, sleep};
use std::time::{Duration, Instant};

use limiter_tests::Lab;
use limiter_tests::address::Family::V4;
use limiter_tests::http::{head, serve};

use super::Sum;
use super::dialer::{Dialer, PROXY};

const DECIDE: u16 = 8429;
/// Between one client's requests.
const GAP: Duration = Duration::from_millis(8);

/// Traffic that a rule of its own counts. The rule has the same name as its path.
#[derive(Clone, Copy)]
struct Client {
    name: &'static str,
    port: u16,
    keeps_connection: bool,
    /// The rest of its rule.
    keys: &'static str,
}

const CLIENTS: [Client; 6] = [
    Client {
        name: "kept-by-address",
        port: PROXY,
        keeps_connection: true,
        keys: "burst = 5",
    },
    Client {
        name: "kept-by-key",
        port: PROXY,
        keeps_connection: true,
        keys: "per = 'header:x-api-key'\nalgorithm = 'sliding-log'",
    },
    Client {
        name: "fresh-by-key",
        port: PROXY,
        keeps_connection: false,
        keys: "per = 'header:x-api-key'\nburst = 5",
    },
    Client {
        name: "leased",
        port: PROXY,
        keeps_connection: true,
        keys: "per = 'header:x-api-key'\nburst = 5\nconcurrent = 1\ncost_header = 'x-cost'",
    },
    Client {
        name: "challenged",
        port: PROXY,
        keeps_connection: true,
        keys: "per = 'subnet'\nburst = 5\naction = 'challenge'\ndifficulty = 1\npass_for = '1min'",
    },
    Client {
        name: "decided",
        port: DECIDE,
        keeps_connection: true,
        keys: "algorithm = 'sliding-window'",
    },
];

/// The tables are small, so that the warm-up fills them.
pub fn policy(dialer: &Dialer) -> String {
    let rule = |Client { name, keys, .. }| {
        format!(
            "[[http]]\nname = '{name}'\npaths = ['/{name}']\nrate = '5/min'\ncallers = 1000\n{keys}\n"
        )
    };
    let (client, proxy, decide) = (V4.client(), V4.host_port(PROXY), V4.host_port(DECIDE));
    format!(
        "trusted_proxies = ['{client}']
        decide = {{ listen = '{decide}' }}
        shed = {{ max_in_flight = 1000 }}
        [proxy]
        listen = '{proxy}'
        upstream = 'http://127.0.0.1:3000'
        {}
        [[http]]
        name = 'abandoned'
        paths = ['/abandoned']
        concurrent = 2
        {}",
        dialer.settings(),
        CLIENTS.map(rule).concat()
    )
}

#[derive(Default)]
struct Answers {
    admitted: u64,
    refused: u64,
    other: u64,
}

impl Client {
    /// Half of its requests are from a few callers far over their limits, and half from new ones.
    /// The few share a cookie, and guess at a challenge's solution.
    fn run(self, dialer: &Dialer, end: Instant) -> Answers {
        let mut cookie = String::new();
        let (mut answers, mut kept) = (Answers::default(), None);
        let request = match self.port {
            DECIDE => "GET /check".to_owned(),
            _ => format!("GET /{}", self.name),
        };
        while Instant::now() < end {
            let is_regular = fastrand::bool();
            let caller = match is_regular {
                true => V4.caller(fastrand::u8(..10)),
                false => V4.spoofed(),
            };
            let headers = [
                &*format!("X-Forwarded-For: {caller}"),
                &format!("X-Forwarded-Uri: /{}", self.name),
                &format!("X-Api-Key: key-{caller}"),
                &format!("Cookie: {}", if is_regular { &cookie } else { "" }),
                "Accept: text/html",
            ];
            let connection = kept.get_or_insert_with(|| dialer.connect(self.port));
            let response = connection.ask(&request, &headers);
            if is_regular && let Some((given, _)) = response.header("set-cookie").split_once(';') {
                cookie = match response.status() {
                    200 => given.to_owned(),
                    _ => format!("{given}.{}", fastrand::u8(..)),
                };
            }
            match response.status() {
                200 => answers.admitted += 1,
                429 => answers.refused += 1,
                _ => answers.other += 1,
            }
            kept.take_if(|_| !self.keeps_connection);
            sleep(GAP);
        }
        answers
    }
}

/// Leaves in the middle of a head, or before the answer. No count depends on these.
fn leave_early(dialer: &Dialer, end: Instant) {
    let request = head("GET /abandoned", &[]);
    while Instant::now() < end {
        let length = request.len() - fastrand::usize(..2) * 10;
        dialer.connect(PROXY).send(&request[..length]);
        sleep(10 * GAP);
    }
}

pub struct Requests {
    clients: [JoinHandle<Answers>; CLIENTS.len()],
    leaver: JoinHandle<()>,
    served: Arc<AtomicU64>,
}

impl Requests {
    /// Starts the application, and clients that stop at `end`.
    pub fn start(lab: &Lab, dialer: &Dialer, end: Instant) -> Self {
        let served = Arc::<AtomicU64>::default();
        let count = Arc::clone(&served);
        serve(lab.host.listen(([127, 0, 0, 1], 3000)), move |request| {
            count.fetch_add((!request.first_line.contains("/abandoned")).into(), Relaxed);
            200
        });
        let (side, own) = (lab.client.clone(), dialer.clone());
        let leaver = thread::spawn(move || side.run(|| leave_early(&own, end)));
        let clients = CLIENTS.map(|client| {
            let (side, own) = (lab.client.clone(), dialer.clone());
            thread::spawn(move || side.run(|| client.run(&own, end)))
        });
        Self {
            clients,
            leaver,
            served,
        }
    }

    pub fn finish(self, lab: &Lab) -> Vec<Sum> {
        self.leaver.join().expect("the client that leaves");
        let answers = self.clients.map(|it| it.join().expect("a client"));
        let (status, mut sums) = (lab.status(), Vec::new());
        let (mut proxied, mut other) = (0, 0);
        for (Client { name, port, .. }, answers) in CLIENTS.into_iter().zip(answers) {
            let rule = status.rule(name);
            sums.extend([
                Sum::new(format!("{name}: 200s"), answers.admitted, rule.admitted),
                Sum::new(format!("{name}: 429s"), answers.refused, rule.refused),
            ]);
            proxied += if port == PROXY { answers.admitted } else { 0 };
            other += answers.other;
        }
        sums.extend([
            Sum::new(
                "the proxy's 200s, and what reached the application",
                proxied,
                self.served.load(Relaxed),
            ),
            Sum::new("responses with any other status", 0, other),
        ]);
        sums
    }
}
