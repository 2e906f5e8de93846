//! `[[room]]`.

mod outages;
mod requests;

use std::process::Command;

use limiter_http::internal::{Phase, RoomCommand, RoomReport};
use limiter_tests::browser::{browse, document};
use limiter_tests::http::Message;
use limiter_tests::{eventually, installed};
use serde_json::Value;

use crate::rig::{Rig, Way, block_on, each_way};

pub fn room(keys: &str) -> String {
    format!("room = [{{ name = 'sale', paths = ['/buy/*'], admit = '1/4s', burst = 1, {keys} }}]\n")
}

pub fn report(rig: &Rig) -> RoomReport {
    block_on(rig.limiter.admission_report()).rooms.remove(0)
}

pub fn control(rig: &Rig, command: RoomCommand) {
    block_on(rig.limiter.control_room("sale", command)).unwrap();
}

/// An app that keeps its cookie.
#[derive(Clone, Default)]
pub struct Person(pub String);

impl Person {
    fn get(&mut self, rig: &Rig) -> Message {
        let cookie = format!("Cookie: theme=dark; {}", self.0);
        let answer = rig.ask("GET /buy/1", &["Accept: application/json", &cookie]);
        if let Some((cookie, _)) = answer.header("set-cookie").split_once(';') {
            self.0 = cookie.to_owned();
            assert_eq!(answer.header("cache-control"), "no-store");
        }
        answer
    }

    /// `in`, a position, or the room's state.
    pub fn ask(&mut self, rig: &Rig) -> String {
        let answer = self.get(rig);
        if answer.status() == 200 {
            return "in".to_owned();
        }
        let told: Value = serde_json::from_str(&answer.body).expect(&answer.body);
        match told["state"].as_str().expect(&answer.body) {
            "admitted" => self.ask(rig),
            "waiting" => told["position"].to_string(),
            state => state.to_owned(),
        }
    }
}

fn ask_all<const N: usize>(rig: &Rig, people: &mut [Person; N]) -> [String; N] {
    people.each_mut().map(|person| person.ask(rig))
}

#[test]
fn people_enter_in_order_and_reloading_changes_nothing() {
    each_way(&room(""), |rig| {
        let mut people: [Person; 3] = Default::default();
        for _ in 0..3 {
            assert_eq!(ask_all(rig, &mut people), ["in", "1", "2"]);
        }
        rig.reload(&room("pass = '1h'"));
        rig.advance_ms(4000);
        people.reverse();
        assert_eq!(ask_all(rig, &mut people), ["1", "in", "in"]);
        assert_eq!(rig.ask("GET /", &[]).status(), 200);
        assert_eq!((report(rig).waiting, report(rig).admitted), (1, 2));
    });
}

#[test]
fn a_forged_or_expired_pass_joins_the_queue() {
    each_way(&room("pass = '3s'"), |rig| {
        let mut holder = Person::default();
        assert_eq!(holder.ask(rig), "in");
        let value = holder.0.find('=').unwrap() + 1;
        for (position, index) in (1..).zip([value + 1, value + 5, holder.0.len() - 1]) {
            let mut forged = holder.clone();
            let other = if holder.0.as_bytes()[index] == b'0' {
                "1"
            } else {
                "0"
            };
            forged.0.replace_range(index..=index, other);
            assert_eq!(forged.ask(rig), position.to_string());
        }
        assert_eq!(Person("limiter-room-sale=<b>".into()).ask(rig), "4");
        rig.advance_ms(3000);
        assert_eq!(holder.ask(rig), "5");
    });
}

#[test]
fn a_ticket_used_twice_takes_one_seat_and_gains_no_time() {
    each_way(&room("pass = '2s'"), |rig| {
        let mut people: [Person; 3] = Default::default();
        ask_all(rig, &mut people);
        rig.advance_ms(4000);
        let replay = || people[1].clone().ask(rig);
        assert_eq!([replay(), replay()], ["in", "in"]);
        assert_eq!(report(rig).admitted, 2);
        rig.advance_ms(2000);
        assert_eq!(replay(), "2");
    });
}

#[test]
fn a_latecomer_is_honoured_for_three_minutes() {
    each_way(&room(""), |rig| {
        let mut people: [Person; 3] = Default::default();
        ask_all(rig, &mut people);
        for (ms, who, told) in [(8000, 0, "in"), (170_000, 1, "in"), (11_000, 0, "in")] {
            rig.advance_ms(ms);
            assert_eq!(people[who].ask(rig), told);
        }
        assert_eq!(
            [Person::default().ask(rig), people[2].ask(rig)],
            ["in", "1"]
        );
    });
}

#[test]
fn polls_spend_no_tokens_but_taking_a_place_does() {
    each_way(
        &(room("") + "http = [{ name = 'r', rate = '1/h', burst = 3 }]"),
        |rig| {
            Person::default().ask(rig);
            let mut waiting = Person::default();
            assert!((0..10).all(|_| waiting.ask(rig) == "1"));
            assert_eq!(
                [503, 429],
                [(); 2].map(|()| Person::default().get(rig).status())
            );
            assert_eq!(waiting.ask(rig), "1");
        },
    );
}

#[test]
fn those_beyond_the_seats_are_told_at_once() {
    each_way(&room("seats = 2"), |rig| {
        let mut people: [Person; 3] = Default::default();
        assert_eq!(ask_all(rig, &mut people), ["in", "1", "too-far-back"]);
        rig.advance_ms(9000);
        assert_eq!(ask_all(rig, &mut people), ["in", "in", "sold-out"]);
        let answer = Person::default().get(rig);
        assert_eq!((answer.status(), &*answer.header("retry-after")), (410, ""));
    });
}

#[test]
fn it_keeps_its_hours_unless_an_operator_overrides_them() {
    let hours = "opens = 2024-10-04T00:01:00Z, closes = '2024-10-04T02:05:00+02:00'";
    each_way(&room(hours), |rig| {
        let mut people: [Person; 1] = Default::default();
        assert_eq!(ask_all(rig, &mut people), ["not-open-yet"]);
        rig.advance_ms(60_000);
        assert_eq!(ask_all(rig, &mut people), ["in"]);
        let mut people = [people[0].clone(), Person::default()];
        assert_eq!(ask_all(rig, &mut people), ["in", "1"]);

        control(rig, RoomCommand::Close);
        rig.advance_ms(200_000);
        assert_eq!(ask_all(rig, &mut people), ["in", "paused"]);
        control(rig, RoomCommand::Open);
        assert_eq!(ask_all(rig, &mut people), ["in", "in"]);

        rig.advance_ms(40_000);
        assert_eq!(Person::default().ask(rig), "closed");
        control(rig, RoomCommand::Reset);
        assert_eq!(ask_all(rig, &mut people), ["closed", "closed"]);
        control(rig, RoomCommand::Open);
        assert_eq!(ask_all(rig, &mut people), ["in", "1"]);
        assert_eq!(report(rig).phase, Phase::Open);
    });
}

#[test]
fn allowed_addresses_and_observe_mode_skip_the_queue() {
    each_way(&format!("allow = ['127.0.0.1']\n{}", room("")), |rig| {
        assert_eq!(rig.admits(3, "GET /buy/1", &[]), 3);
    });
    each_way(&format!("mode = 'observe'\n{}", room("")), |rig| {
        assert_eq!(rig.admits(3, "GET /buy/1", &[]), 3);
    });
}

#[test]
fn a_browser_sees_its_place_and_is_let_in_without_a_click() {
    if !installed("chromium") {
        return;
    }
    let rig = Rig::new(Way::Proxy, &room("closes = 2024-10-04T18:30:00Z"));
    let profiles = tempfile::tempdir().unwrap();
    let url = format!("http://{}/buy/1", rig.address);
    let [first, second] = ["first", "second"].map(|name| profiles.path().join(name));
    Person::default().ask(&rig);
    let page = document(Command::new("chromium"), &first, &url);
    for words in [
        "number 1 in the queue",
        "wait is 4 seconds",
        "closes at 18:30 UTC on 4 October 2024",
    ] {
        assert!(page.contains(words), "{page}");
    }

    let _browser = browse(Command::new("chromium"), &second, &url);
    eventually("it queues", || report(&rig).waiting == 2);
    rig.advance_ms(8000);
    eventually("it reloads, and is let in", || report(&rig).admitted == 2);
    assert_eq!(report(&rig).waiting, 0);
}

#[test]
fn behind_tls_the_cookie_comes_back_from_a_payment_page() {
    each_way(&room(""), |rig| {
        let cookie = |headers| rig.ask("GET /buy/1", headers).header("set-cookie");
        assert!(cookie(&["X-Forwarded-Proto: https"]).ends_with("; SameSite=None; Secure"));
        assert!(cookie(&[]).ends_with("; SameSite=Lax"));
    });
}

#[test]
fn a_call_does_not_lapse_while_the_room_is_closed() {
    each_way(&room(""), |rig| {
        let mut people: [Person; 4] = Default::default();
        ask_all(rig, &mut people);
        rig.advance_ms(4000);
        control(rig, RoomCommand::Close);
        rig.advance_ms(600_000);
        assert_eq!(people[1].ask(rig), "paused");
        control(rig, RoomCommand::Open);
        assert_eq!(ask_all(rig, &mut people)[1..], ["in", "in", "1"]);
    });
}

#[test]
fn opening_one_sale_by_hand_does_not_open_the_next() {
    each_way(&room("opens = 2024-10-04T01:00:00Z"), |rig| {
        control(rig, RoomCommand::Open);
        assert_eq!(Person::default().ask(rig), "in");
        rig.reload(&room("opens = 2024-11-04T01:00:00Z"));
        assert_eq!(Person::default().ask(rig), "not-open-yet");
    });
}

#[test]
fn the_page_reloads_at_a_url_with_a_fragment_with_or_without_scripts() {
    if !installed("chromium") {
        return;
    }
    for scripts in [true, false] {
        let rig = Rig::new(Way::Proxy, &room(""));
        Person::default().ask(&rig);
        let (profile, mut chromium) = (tempfile::tempdir().unwrap(), Command::new("chromium"));
        chromium.arg(format!("--blink-settings=scriptEnabled={scripts}"));
        let url = format!("http://{}/buy/2?q=1#tickets", rig.address);
        let _browser = browse(chromium, profile.path(), &url);
        eventually("it queues", || report(&rig).waiting == 1);
        rig.advance_ms(4000);
        eventually("it reloads, and is let in", || {
            (rig.app.seen().iter()).any(|it| it.first_line.starts_with("GET /buy/2?q=1 "))
        });
    }
}
