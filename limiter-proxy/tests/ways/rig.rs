//! One policy, served one way, in front of an application.

use std::net::{SocketAddr, TcpListener};
use std::num::NonZeroUsize;
use std::time::{Duration, SystemTime};
use std::{fs, thread};

use axum::extract::ConnectInfo;
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode};
use limiter_http::{Clock, Limiter, Origin};
use limiter_policy::{Lists, Policy};
use limiter_proxy::{Server, listen};
use limiter_tests::Redis;
use limiter_tests::http::{App, Connection, Message};
use tempfile::TempDir;

/// A midnight, in UTC.
pub const START: Duration = Duration::from_secs(20_000 * 86_400);
const ANY_PORT: &str = "127.0.0.1:0";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Way {
    Layer,
    Proxy,
    Decide,
    DecideForNginx,
}

/// Runs `test` through every way in, in memory and with a store. Loopback, where the test's client is, is a trusted proxy.
pub fn each_way(policy: &str, test: impl Fn(&Rig)) {
    each_way_with(
        &[],
        &format!("trusted_proxies = ['127.0.0.1', '198.18.0.0/15']\n{policy}"),
        test,
    );
}

/// The same, for a policy as it stands and the files that it names.
pub fn each_way_with(files: &[(&str, &str)], policy: &str, test: impl Fn(&Rig)) {
    let redis = Redis::start("");
    for way in [Way::Layer, Way::Proxy, Way::Decide, Way::DecideForNginx] {
        eprintln!("through {way:?}");
        test(&Rig::with_files(way, files, policy));
        if let Some(url) = redis.as_ref().map(Redis::url) {
            eprintln!("through {way:?}, with a store");
            let store = format!(
                "store = {{ url = '{url}', namespace = '{way:?}', deadline = '60s', on_failure = 'refuse' }}\n"
            );
            let mut rig = Rig::with_files(way, files, &(store.clone() + policy));
            rig.store = store;
            test(&rig);
        }
    }
}

pub struct Rig {
    pub way: Way,
    pub limiter: Limiter,
    pub app: App,
    pub address: SocketAddr,
    pub server: Option<Server>,
    advance: Box<dyn Fn(Duration) + Send + Sync>,
    folder: TempDir,
    /// Goes before the policy of each reload.
    store: String,
}

pub fn loopback() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind(ANY_PORT).unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

impl Rig {
    pub fn new(way: Way, policy: &str) -> Self {
        Self::with_files(way, &[], policy)
    }

    fn with_files(way: Way, files: &[(&str, &str)], policy: &str) -> Self {
        let (listener, upstream) = loopback();
        let mut rig = match way {
            Way::Proxy => Self::serving(way, files, &with_proxy(policy, upstream, "")),
            _ => Self::serving(way, files, policy),
        };
        match way {
            Way::Proxy => rig.app = App::serve(listener),
            Way::Layer => {
                rig.address = upstream;
                serve_with_layer(listener, &rig.limiter, rig.app.clone());
            }
            Way::Decide | Way::DecideForNginx => {}
        }
        rig
    }

    /// A proxy with these settings, in front of an upstream that the test plays itself.
    pub fn before(upstream: SocketAddr, policy: &str, settings: &str) -> Self {
        Self::serving(Way::Proxy, &[], &with_proxy(policy, upstream, settings))
    }

    fn serving(way: Way, files: &[(&str, &str)], policy: &str) -> Self {
        let folder = TempDir::new().unwrap();
        for (name, text) in files {
            fs::write(folder.path().join(name), text).unwrap();
        }
        let (policy, lists) = load(&folder, policy);
        let (clock, advance) = Clock::manual(SystemTime::UNIX_EPOCH + START);
        let limiter = Limiter::new(&policy, &lists, clock).unwrap();
        let socket = listen(ANY_PORT.parse().unwrap(), false).unwrap();
        let address = socket.local_addr().unwrap();
        let mut server = Server::start(limiter.clone(), NonZeroUsize::new(2).unwrap()).unwrap();
        let decide = || load(&folder, &format!("decide.listen = '{ANY_PORT}'")).0;
        let served = if way == Way::Proxy { policy } else { decide() };
        server.serve(&served, &lists, vec![socket.into()]).unwrap();
        Self {
            way,
            limiter,
            app: App::default(),
            address,
            server: Some(server),
            advance: Box::new(advance),
            folder,
            store: String::new(),
        }
    }

    pub fn reload(&self, policy: &str) {
        let (policy, lists) = load(&self.folder, &(self.store.clone() + policy));
        self.limiter.reload(&policy, &lists).unwrap();
    }

    pub fn advance_ms(&self, milliseconds: u64) {
        (self.advance)(Duration::from_millis(milliseconds));
    }

    pub fn sees_responses(&self) -> bool {
        matches!(self.way, Way::Layer | Way::Proxy)
    }

    pub fn connect(&self) -> Connection {
        Connection::to(self.address)
    }

    /// What the caller finally gets for a request such as `GET /`.
    pub fn ask(&self, request: &str, headers: &[&str]) -> Message {
        let check = match self.way {
            Way::Layer | Way::Proxy => return self.connect().ask(request, headers),
            Way::Decide => "GET /check",
            Way::DecideForNginx => "GET /check/nginx",
        };
        let (method, target) = request.split_once(' ').unwrap();
        let mut told = vec![
            format!("X-Forwarded-Method: {method}"),
            format!("X-Forwarded-Uri: {target}"),
        ];
        told.extend(
            headers
                .iter()
                .map(|line| line.replace("Host:", "X-Forwarded-Host:")),
        );
        let mut answer = self
            .connect()
            .ask(check, &told.iter().map(String::as_str).collect::<Vec<_>>());
        if self.way == Way::DecideForNginx && answer.status() != 200 {
            assert_eq!((answer.status(), &*answer.body), (403, ""));
            answer.first_line = format!("HTTP/1.1 {}", answer.header("x-limiter-status"));
            answer.body = answer.header("x-limiter-body") + "\n";
            answer.headers.push((
                "content-type".into(),
                answer.header("x-limiter-content-type"),
            ));
        }
        answer
    }

    /// How many of `times` such requests are admitted.
    pub fn admits(&self, times: usize, request: &str, headers: &[&str]) -> usize {
        let statuses = (0..times).map(|_| self.ask(request, headers).status());
        statuses
            .inspect(|status| assert!([200, 429].contains(status), "{status}"))
            .filter(|&status| status == 200)
            .count()
    }

    /// Whether any rule counts this request.
    pub fn counts(&self, request: &str, headers: &[&str]) -> bool {
        !self.ask(request, headers).header("ratelimit").is_empty()
    }
}

fn with_proxy(policy: &str, upstream: SocketAddr, settings: &str) -> String {
    format!("{policy}\n[proxy]\nlisten = '{ANY_PORT}'\nupstream = 'http://{upstream}'\n{settings}")
}

fn load(folder: &TempDir, text: &str) -> (Policy, Lists) {
    let policy =
        Policy::parse(text, "test.toml".as_ref()).unwrap_or_else(|error| panic!("{error}"));
    let lists = Lists::load(&policy, folder.path()).unwrap();
    (policy, lists)
}

/// The application gives `X-Account` as its key, and `X-Cost` as its cost.
fn origin(request: &Parts) -> Origin {
    let peer = request.extensions.get::<ConnectInfo<SocketAddr>>().unwrap();
    let mut origin = Origin::new(peer.ip());
    if let Some(account) = request.headers.get("x-account") {
        origin = origin.with_key(account.as_bytes());
    }
    match request.headers.get("x-cost") {
        Some(cost) => origin.with_cost(cost.to_str().unwrap().parse().unwrap()),
        None => origin,
    }
}

fn serve_with_layer(listener: TcpListener, limiter: &Limiter, app: App) {
    let handler = |headers: HeaderMap, body: String| async move {
        let lines = headers
            .iter()
            .map(|(name, value)| (name.to_string(), value.to_str().unwrap().to_owned()));
        let request = Message {
            headers: lines.collect(),
            body,
            ..Message::default()
        };
        let status = tokio::task::spawn_blocking(move || app.answer(request)).await;
        (StatusCode::from_u16(status.unwrap()).unwrap(), "hello\n")
    };
    let router = axum::Router::new()
        .fallback(handler)
        .layer(limiter.layer(origin));
    let service = router.into_make_service_with_connect_info::<SocketAddr>();
    listener.set_nonblocking(true).unwrap();
    thread::spawn(|| {
        block_on(async { axum::serve(tokio::net::TcpListener::from_std(listener)?, service).await })
    });
}

pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build();
    runtime.unwrap().block_on(future)
}
