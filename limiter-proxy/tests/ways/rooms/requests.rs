//! Which requests take a place or a seat, how long a pass lasts, and what a page says.

use std::io::Write;
use std::net::TcpListener;
use std::process::Command;

use limiter_tests::browser::browse;
use limiter_tests::http::Connection;
use limiter_tests::{eventually, installed};

use super::{Person, report, room};
use crate::rig::{Rig, Way, each_way, each_way_with};

const BROWSER: &str = "Accept: text/html,*/*;q=0.8";

#[test]
fn only_a_returned_cookie_takes_a_seat() {
    each_way(
        &room("seats = 2").replace("burst = 1", "burst = 50"),
        |rig| {
            for request in ["GET /buy/1", "POST /buy/1"].repeat(10) {
                assert_eq!(rig.ask(request, &[]).status(), 503);
            }
            assert_eq!((report(rig).admitted, rig.app.seen().len()), (0, 0));
            let mut buyer = Person::default();
            let entered = (0..12).any(|_| {
                rig.advance_ms(10_000);
                buyer.ask(rig) == "in"
            });
            assert!(entered);
            assert_eq!(report(rig).seats_left, Some(1));
        },
    );
}

#[test]
fn heads_and_assets_take_no_place_and_pass_only_while_nobody_waits() {
    let requests: [(_, &[_]); 5] = [
        ("HEAD /buy/1", &[]),
        ("GET /buy/a.png", &["Accept: image/avif,image/*,*/*;q=0.8"]),
        ("GET /buy/a.js", &["Sec-Fetch-Dest: script"]),
        (
            "GET /buy/a.css",
            &["Accept: text/css", "Cookie: limiter-room-sale=00"],
        ),
        ("GET /buy/2", &[BROWSER, "Sec-Purpose: prefetch"]),
    ];
    for keys in ["seats = 2", ""] {
        each_way(&room(keys), |rig| {
            let admitted = || {
                let statuses =
                    requests.map(|(request, headers)| match (rig.sees_responses(), request) {
                        (true, "HEAD /buy/1") => {
                            let head = limiter_tests::http::head(request, headers);
                            rig.connect().send(&head).read_head().unwrap().status()
                        }
                        _ => rig.ask(request, headers).status(),
                    });
                statuses.iter().filter(|it| **it == 200).count()
            };
            assert_eq!([admitted(), admitted()], [5, 5]);
            assert_eq!([(); 2].map(|()| Person::default().ask(rig)), ["in", "1"]);
            assert_eq!(admitted(), 0);
            assert_eq!((report(rig).admitted, report(rig).waiting), (1, 1));
        });
    }
}

#[test]
fn a_pass_in_use_is_extended_and_an_idle_one_ends() {
    each_way(&room("seats = 1, pass = '100s'"), |rig| {
        let mut buyer = Person::default();
        assert_eq!(buyer.ask(rig), "in");
        for idle_ms in [5000, 30_000, 89_000, 60_000, 89_000] {
            rig.advance_ms(idle_ms);
            assert_eq!(buyer.ask(rig), "in");
        }
        rig.advance_ms(89_000);
        let payment = rig.ask("POST /buy/pay", &[&format!("Cookie: {}", buyer.0)]);
        assert_eq!(payment.status(), 200);
        assert!(payment.header("set-cookie").contains("Max-Age=100;"));
        assert_eq!(report(rig).admitted, 1);
        rig.advance_ms(11_000);
        assert_eq!(buyer.ask(rig), "sold-out");
    });
}

#[test]
fn a_form_that_must_wait_is_announced_and_not_turned_into_a_get() {
    each_way(&room(""), |rig| {
        Person::default().ask(rig);
        let page = rig.ask("POST /buy/1", &[BROWSER]);
        assert!(page.body.contains("has not been sent") && page.body.contains("number 1 "));
        assert!(!page.body.contains("refresh"), "{}", page.body);
        let cookie = format!("Cookie: {}", page.header("set-cookie"));
        assert!(
            rig.ask("GET /buy/1", &[BROWSER, &cookie])
                .body
                .contains("refresh")
        );
        rig.advance_ms(4000);
        assert_eq!(rig.ask("POST /buy/1", &[BROWSER, &cookie]).status(), 200);
    });
}

#[test]
fn a_room_has_its_own_message_and_page() {
    let template = "<h1>{{state}}: {{position}} in {{expected_wait}}</h1>{{message}}";
    let policy = room("message = 'Tickets <3 you.', page = 'room.html'");
    each_way_with(&[("room.html", template)], &policy, |rig| {
        Person::default().ask(rig);
        let page = rig.ask("GET /buy/1", &[BROWSER]).body;
        let start = "<h1>waiting: 1 in 4 seconds</h1>Tickets &lt;3 you. You are number 1 ";
        assert!(
            page.starts_with(start) && page.contains("content=\"2;"),
            "{page}"
        );
        assert!(
            rig.ask("GET /buy/1", &[])
                .body
                .starts_with("Tickets <3 you. You are number 2 ")
        );
    });
}

#[test]
fn the_redirect_that_sets_the_cookie_stays_on_the_site() {
    let policy = "room = [{ name = 'sale', admit = '1/s', burst = 9, seats = 9 }]";
    let rig = Rig::new(Way::Proxy, policy);
    for (target, location) in [
        ("/", "./"),
        ("/a/b?c=/d", "./b?c=/d"),
        ("//example.com", "./example.com"),
    ] {
        let answer = rig.ask(&format!("GET {target}"), &[BROWSER]);
        assert_eq!(
            (answer.status(), &*answer.header("location")),
            (307, location)
        );
    }
}

#[test]
fn a_browser_takes_a_free_seat_unseen_and_its_form_arrives() {
    if !installed("chromium") {
        return;
    }
    let rig = Rig::new(Way::Proxy, &room("seats = 5"));
    let form = format!(
        "<form method=post action='http://{}/buy/1?a=b'><input name=row value=7></form>\
         <script>document.forms[0].submit()</script>",
        rig.address
    );
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let length = form.len();
            let _ = Connection::over(stream.try_clone().unwrap()).read();
            let _ = write!(
                stream,
                "HTTP/1.0 200 OK\r\nContent-Type: text/html\r\nContent-Length: {length}\r\n\r\n{form}"
            );
        }
    });
    let profile = tempfile::tempdir().unwrap();
    let _browser = browse(Command::new("chromium"), profile.path(), &url);
    eventually("the form arrives", || {
        let seen = rig.app.seen();
        seen.iter()
            .any(|it| it.first_line.starts_with("POST /buy/1?a=b ") && it.body == "row=7")
    });
    assert_eq!((report(&rig).admitted, report(&rig).waiting), (1, 0));
}
