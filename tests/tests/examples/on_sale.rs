//! `examples/on-sale.toml`

use std::thread::sleep;
use std::time::Duration;

use limiter_tests::http::Connection;
use limiter_tests::{Lab, eventually};

use crate::{install, start, terminator};

const SEATS: usize = 300;
const FANS: usize = 400;

/// A browser.
struct Visitor {
    address: String,
    cookie: String,
    status: u16,
}

impl Visitor {
    fn arrive(number: usize, proxy: &mut Connection) -> Self {
        let mut visitor = Self {
            address: format!("X-Forwarded-For: 100.64.{}.{}", number / 256, number % 256),
            cookie: "Cookie: theme=dark".to_owned(),
            status: 0,
        };
        visitor.reload(proxy);
        visitor
    }

    fn reload(&mut self, proxy: &mut Connection) {
        let response = proxy.ask("GET /buy/", &[&self.address, &self.cookie]);
        if let Some((cookie, _)) = response.header("set-cookie").split_once(';') {
            self.cookie = format!("Cookie: {cookie}");
        }
        self.status = response.status();
    }
}

fn count(visitors: &[Visitor], status: u16) -> usize {
    visitors.iter().filter(|it| it.status == status).count()
}

#[test]
fn every_seat_goes_once_the_rest_are_told_and_a_script_gets_few_places() {
    let Some(lab) = Lab::over_veth() else { return };
    install(&lab, "on-sale.toml");
    let (shop, _daemon) = start(&lab);
    let proxy = &mut terminator(&lab);

    let script: Vec<_> = (0..200).map(|_| Visitor::arrive(FANS, proxy)).collect();
    assert_eq!([count(&script, 503), count(&script, 429)], [60, 140]);
    let mut fans: Vec<_> = (0..FANS).map(|n| Visitor::arrive(n, proxy)).collect();
    assert_eq!((count(&fans, 503), shop.seen().len()), (FANS, 0));

    // The script never comes for its places, so they pass to the next in line.
    lab.limiter("room open on-sale");
    eventually("nobody is left waiting", || {
        sleep(Duration::from_secs(1));
        let waiting = fans.iter_mut().filter(|fan| fan.status == 503);
        waiting.for_each(|fan| fan.reload(proxy));
        count(&fans, 503) == 0
    });
    assert_eq!(
        [count(&fans, 200), count(&fans, 410)],
        [SEATS, FANS - SEATS]
    );
    assert_eq!(shop.seen().len(), SEATS);

    let buyer = fans.iter_mut().find(|fan| fan.status == 200).unwrap();
    buyer.reload(proxy);
    assert_eq!(buyer.status, 200, "a pass outlasts the last seat");
    assert_eq!(proxy.ask("GET /", &[]).status(), 200);
}
