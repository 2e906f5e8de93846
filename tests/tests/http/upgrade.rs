//! An upgrade from the last release: of its counters in a store, and of a whole host under load.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread::{self, sleep};
use std::time::Duration;

use limiter_tests::address::Family::V4;
use limiter_tests::http::{App, Connection, Daemon, Message, head, serve};
use limiter_tests::{Flood, Lab, Outcome, Packet, Redis, eventually, released_binary};
use serde_json::Value;

use crate::shared::Host;

#[test]
fn counters_that_the_last_release_wrote_are_carried_over() {
    let Some(released) = released_binary() else {
        return;
    };
    let (Some(single), Some(cluster)) = (Redis::start(""), Redis::cluster()) else {
        return;
    };
    let rules = "http = [
        { name = 'a', paths = ['/a'], rate = '1/day', burst = 5 },
        { name = 'b', paths = ['/b'], rate = '5/366d', algorithm = 'fixed-window', per = 'header:k' },
        { name = 'c', paths = ['/c'], rate = '5/day', algorithm = 'sliding-log', per = 'subnet' },
        { name = 'd', paths = ['/d'], rate = '50/366d', algorithm = 'sliding-window', per = 'total' }]";
    for url in [single.url(), cluster[0].url()] {
        let policy = format!("store = {{ url = '{url}', deadline = '60s' }}\n{rules}");
        let admitted = |host: &Host, times: usize| {
            ["a", "b", "c", "d"].map(|path| {
                let admits = |caller: &u8| {
                    let address = format!("X-Forwarded-For: 198.18.{caller}.1");
                    let headers = [&*address, &format!("K: key-{caller}")];
                    host.connect()
                        .ask(&format!("GET /{path}"), &headers)
                        .status()
                        == 200
                };
                (0..10).cycle().take(10 * times).filter(admits).count()
            })
        };
        let old = Host::of_build(released.clone(), &policy);
        assert_eq!(admitted(&old, 2), [20; 4]);
        drop(Host::start(&policy));
        // What an old host counts while others are being upgraded is not lost.
        assert_eq!(admitted(&old, 1), [10; 4]);
        drop(old);
        let mut new = Host::start(&policy);
        assert_eq!(admitted(&new, 3), [20; 4], "{url}");
        new.restart();
        assert_eq!(admitted(&new, 1), [0; 4], "{url}");
        // The old counters do not come back after a reset.
        new.command("reset 198.18.0.1").succeeds();
        new.restart();
        assert_eq!(admitted(&new, 6), [5, 0, 5, 0], "{url}");
    }
}

const BUSY_HOST: &str = "deny = ['@listed']
    lists = { listed = { files = ['listed.txt'] } }
    packet = [
        { name = 'udp', traffic = ['udp'], rate = '1/h', burst = 20 },
        { name = 'strays', traffic = ['tcp-stray'], per = 'total', rate = '1/h', burst = 1 }]
    room = [{ name = 'sale', paths = ['/buy'], admit = '1/day', burst = 1, seats = 50 }]
    [[http]]
    name = 'api'
    paths = ['/api']
    per = 'header:key'
    rate = '1/day'
    burst = 3
    [[http]]
    name = 'login'
    paths = ['/login']
    rate = '1/day'
    burst = 1
    escalate = { after = 3, within = '1h', for = '1h' }
    [proxy]
    listen = '192.0.2.1:80'
    upstream = 'http://127.0.0.1:3000'
    upstream_timeout = '10min'
    drain_timeout = '10min'";

/// Callers that flood: one is over its limit, one is in a list, and one has a live entry.
const FLOODERS: [u8; 3] = [66, 67, 68];

fn connect(lab: &Lab, caller: u8) -> io::Result<Connection> {
    let stream = lab.client.connect(V4.caller(caller), V4.host_port(80))?;
    Ok(Connection::over(stream))
}

fn get(lab: &Lab, caller: u8, path: &str, header: &str) -> io::Result<Message> {
    let mut connection = connect(lab, caller)?;
    let request = head(&format!("GET {path}"), &[header]);
    connection.0.get_mut().write_all(request.as_bytes())?;
    connection.read()
}

/// Uses up one key after another until `stop`. Gives the keys, the 200s, and the failed connections.
fn spend_keys(lab: &Lab, answers: &AtomicU64, stop: &AtomicBool) -> [u64; 3] {
    let [mut keys, mut admitted, mut failed] = [0; 3];
    while !stop.load(Relaxed) {
        loop {
            sleep(Duration::from_millis(10));
            let Ok(response) = get(lab, 1, "/api", &format!("Key: {keys}")) else {
                failed += 1;
                assert!(!stop.load(Relaxed), "the proxy is not back");
                continue;
            };
            answers.fetch_add(1, Relaxed);
            match response.status() {
                200 => admitted += 1,
                429 => break,
                _ => panic!("{response:?}"),
            }
        }
        keys += 1;
    }
    [keys, admitted, failed]
}

/// Sends from one end of a connection to the other until `stop`, and counts the bytes.
fn transfer([mut from, mut to]: [TcpStream; 2], stop: &AtomicBool) -> usize {
    let (mut bytes, sent, mut received) = (0, [7; 8000], [0; 8000]);
    while !stop.load(Relaxed) {
        from.write_all(&sent).unwrap();
        to.read_exact(&mut received).unwrap();
        assert!(received == sent);
        bytes += sent.len();
        sleep(Duration::from_millis(5));
    }
    bytes
}

/// Ends the threads of a scope even if an assertion fails.
struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

#[test]
fn an_upgrade_under_load_loses_nothing() {
    let Some(released) = released_binary() else {
        return;
    };
    let Some(lab) = Lab::for_replies() else {
        return;
    };
    let Some(redis) = lab.host.run(|| Redis::start("")) else {
        return;
    };
    let store = format!("store = {{ url = '{}', deadline = '60s' }}", redis.url());
    lab.write_policy(&format!("{store}\n{BUSY_HOST}"));
    lab.write("listed.txt", format!("{}\n", V4.caller(FLOODERS[1])));
    let (slow_app, served) = (App::default(), Arc::new(AtomicU64::new(0)));
    let (slow, count) = (slow_app.clone(), Arc::clone(&served));
    serve(lab.host.listen(([127, 0, 0, 1], 3000)), move |request| {
        count.fetch_add(request.first_line.contains("/api").into(), Relaxed);
        match request.first_line.contains("/slow") {
            true => slow.answer(request),
            false => 200,
        }
    });
    let old = |arguments: &str| lab.command_of(&released, arguments);
    let old_json = |arguments: &str| -> Value {
        serde_json::from_str(&old(arguments).arg("--json").succeeds()).unwrap()
    };
    let mut daemon = Daemon::start(&mut old("run --drain-apart"));

    // With over 500 entries, the state folder changes its format.
    let many = (0..600).map(|it| format!("198.18.{}.{}", it / 200, it % 200));
    old("deny add").args(many).succeeds();
    old("deny add 198.51.100.68 --for 1h --note flood").succeeds();
    old("allow add 198.51.100.10 --note admin").succeeds();
    eventually("a caller is banned", || {
        get(&lab, 4, "/login", "A: b").is_err()
    });
    let visit = |caller, cookie: &str| get(&lab, caller, "/buy", cookie).unwrap();
    let [pass, places @ ..] = [20, 21, 22, 23].map(|caller| {
        let cookie = visit(caller, "A: b").header("set-cookie");
        format!("Cookie: {}", cookie.split(';').next().unwrap())
    });
    // Only the old daemon sees these callers.
    (100..150).for_each(|caller| drop(get(&lab, caller, "/", "A: b").unwrap()));
    let held = slow_app.hold();
    let mut in_flight = connect(&lab, 2).unwrap();
    in_flight.send(&head("GET /slow", &[]));
    eventually("a request is in flight", || slow_app.seen().len() == 1);

    let game = lab.host.udp(V4.host_port(5000));
    let frames = FLOODERS.map(|caller| Packet::udp(V4.caller(caller), 5000).frame());
    let mut frames = frames.into_iter().cycle();
    let gap = Duration::from_micros(500);
    let flood = Flood::paced(&lab.client, gap, move || frames.next().unwrap());
    let listener = lab.host.listen(V4.host_port(22));
    let ends = [
        lab.client.connect(V4.caller(3), V4.host_port(22)).unwrap(),
        listener.accept().unwrap().0,
    ];
    let (answers, stop) = (AtomicU64::new(0), AtomicBool::new(false));
    let go_on = || {
        let before = (answers.load(Relaxed), flood.frames_so_far());
        eventually("the traffic goes on", || {
            answers.load(Relaxed) > before.0 + 50 && flood.frames_so_far() > before.1 + 1000
        });
    };
    let lists = ["deny list", "allow list"];
    let (entries, bytes, [keys, admitted, failed], _daemon) = thread::scope(|scope| {
        let stopper = SetOnDrop(&stop);
        let transfer = scope.spawn(|| transfer(ends, &stop));
        let client = scope.spawn(|| spend_keys(&lab, &answers, &stop));
        go_on();
        let entries = lists.map(old_json);
        daemon.process.signal("TERM");
        assert!(daemon.process.0.wait().unwrap().success());
        let daemon = Daemon::start(&mut lab.command("run --drain-apart"));
        go_on();
        drop(stopper);
        let bytes = transfer.join().unwrap();
        (entries, bytes, client.join().unwrap(), daemon)
    });
    let flooded = flood.stop().frames;
    drop(held);
    assert_eq!(in_flight.response().status(), 200);
    lab.limiter("status --check");
    assert_eq!(lab.status().rule("strays").seen(), 0);

    lab.deliver(&[]);
    game.set_nonblocking(true).unwrap();
    let sources = std::iter::from_fn(|| Some(game.recv_from(&mut [0]).ok()?.1.ip()));
    let sources = Vec::from_iter(sources);
    assert_eq!(sources, [V4.caller(FLOODERS[0]); 20]);

    assert_eq!([admitted, served.load(Relaxed)], [3 * keys; 2]);
    for key in 0..keys {
        let response = get(&lab, 1, "/api", &format!("Key: {key}")).unwrap();
        assert_eq!(response.status(), 429, "key {key}");
    }

    assert_eq!(lists.map(|list| lab.json(list)), entries);
    let entries = entries.map(|it| it["entries"].as_array().unwrap().len());
    assert_eq!(entries, [602, 1]);
    let banned = connect(&lab, 4).map(drop).map_err(|it| it.kind());
    assert_eq!(banned, Err(io::ErrorKind::ConnectionRefused));

    // In reverse, so that a room which had lost its queue would give other numbers.
    for (place, cookie) in places.iter().enumerate().rev() {
        let page = visit(21, cookie).body;
        assert!(page.contains(&format!("number {} ", place + 1)), "{page}");
    }
    assert_eq!(visit(20, &pass).status(), 200);
    let room = lab.json("status")["http"]["rooms"][0].take();
    assert_eq!([&room["waiting"], &room["seats_left"]], [3, 49]);

    let callers = lab.json("advise")["streams"][0]["callers"]
        .as_u64()
        .unwrap();
    assert!(callers > 50, "{callers} callers were observed");
    println!(
        "{} of {flooded} flood packets got in; {bytes} bytes crossed one connection; \
         {keys} keys got {admitted} requests; {failed} connections failed while no daemon ran; \
         kept {} entries with a ban, a pass, {} places, and observations of {callers} callers",
        sources.len(),
        entries.iter().sum::<usize>(),
        places.len(),
    );
}
