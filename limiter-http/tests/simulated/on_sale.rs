//! Crowds at a room. Each person keeps their cookie, and comes back exactly when told.

use std::collections::BTreeMap;
use std::time::Duration;

use http::header::{COOKIE, RETRY_AFTER, SET_COOKIE};
use http::{HeaderValue, Request};
use limiter_http::Limiter;
use limiter_policy::{Lists, Policy};

use crate::{limiter, through};

#[derive(Clone, Default)]
struct Person {
    cookie: Option<HeaderValue>,
    polls: u32,
    /// In milliseconds.
    admitted_at: Option<u64>,
    told_too_far_back: bool,
}

/// `arrival` gives each person's millisecond. Those who `leave` do so after their first answer.
async fn crowd(
    policy: &str,
    people: usize,
    arrival: fn(usize) -> u64,
    leaves: fn(usize) -> bool,
) -> Vec<Person> {
    let (limiter, advance) = limiter(policy);
    let mut crowd = vec![Person::default(); people];
    let mut agenda: BTreeMap<u64, Vec<usize>> = BTreeMap::new();
    (0..people).for_each(|who| agenda.entry(arrival(who)).or_default().push(who));
    let mut last = 0;
    while let Some((now, due)) = agenda.pop_first() {
        advance(Duration::from_millis(
            now - std::mem::replace(&mut last, now),
        ));
        for who in due {
            let person = &mut crowd[who];
            if let Some(seconds) = person.ask(&limiter, now).await.filter(|_| !leaves(who)) {
                agenda.entry(now + seconds * 1000).or_default().push(who);
            }
        }
    }
    crowd
}

impl Person {
    /// The seconds after which to ask again, unless there is no point.
    async fn ask(&mut self, limiter: &Limiter, now: u64) -> Option<u64> {
        let mut request = Request::default();
        request
            .headers_mut()
            .extend(self.cookie.clone().map(|it| (COOKIE, it)));
        let (head, body) = through(limiter, request, async {}).await.into_parts();
        self.cookie = head.headers.get(SET_COOKIE).cloned().or(self.cookie.take());
        self.polls += 1;
        if head.status.is_success() {
            self.admitted_at = Some(now);
        } else if self.polls == 1 {
            let text = axum::body::to_bytes(axum::body::Body::new(body), 1000)
                .await
                .unwrap();
            self.told_too_far_back = str::from_utf8(&text).unwrap().contains("Places left");
        }
        let wait = head
            .headers
            .get(RETRY_AFTER)
            .filter(|_| !self.told_too_far_back)?;
        wait.to_str().unwrap().parse().ok()
    }
}

fn admitted_within(crowd: &[Person], seconds: std::ops::Range<u64>) -> usize {
    let times = crowd.iter().filter_map(|person| person.admitted_at);
    times
        .filter(|time| seconds.contains(&(time / 1000)))
        .count()
}

#[tokio::test]
async fn two_hundred_thousand_people_come_for_forty_thousand_seats() {
    let policy = "room = [{ name = 'sale', admit = '500/s', burst = 500, seats = 40000 }]";
    let crowd = crowd(policy, 200_000, |who| who as u64 * 3 / 10, |_| false).await;
    let (seated, rest) = crowd.split_at(40_000);
    assert!(
        rest.iter()
            .all(|it| it.told_too_far_back && it.admitted_at.is_none())
    );
    for (who, person) in (0_u64..).zip(seated) {
        // Nobody goes before their turn, or later than their next poll after it.
        let turn = (who.saturating_sub(499) * 2).max(who * 3 / 10);
        let at = person.admitted_at.unwrap();
        assert!((turn..=turn + 1000).contains(&at), "{who}: {at}");
        assert!(person.polls <= 12);
    }
    assert_eq!(admitted_within(&crowd, 0..80), 40_000);
    // The two halves of those who queued enter, on average, half of the sale apart.
    let mean = |half: &[Person]| {
        half.iter().filter_map(|it| it.admitted_at).sum::<u64>() as f64 / 19_500.0
    };
    let rate = 19_500_000.0 / (mean(&seated[20_500..]) - mean(&seated[1000..20_500]));
    eprintln!("{rate:.1} a second");
    assert!((rate - 500.0).abs() <= 5.0);
}

#[tokio::test]
async fn abandoned_places_and_their_seats_go_to_those_behind() {
    let policy = "room = [{ name = 'sale', admit = '10/s', burst = 10 }]";
    let people = crowd(policy, 3000, |who| who as u64, |who| who % 2 == 1).await;
    let admitted = admitted_within(&people, 60..140);
    assert!(admitted.abs_diff(800) <= 40, "{admitted}");
    assert!(people.iter().step_by(2).all(|it| it.admitted_at.is_some()));

    // Three leave, and their seats are free again when the next come.
    let policy = "room = [{ name = 'sale', admit = '1/s', burst = 1, seats = 3 }]";
    let arrival = |who| [0, 1, 2, 15_000, 30_000, 45_000, 60_000][who];
    let people = crowd(policy, 7, arrival, |who| (1..=3).contains(&who)).await;
    let seated = (0..7).filter(|who| people[*who].admitted_at.is_some());
    assert_eq!(Vec::from_iter(seated), [0, 4, 5]);
}

#[tokio::test]
async fn those_who_come_before_the_opening_are_shuffled_and_later_ones_follow() {
    let policy =
        "room = [{ name = 'sale', admit = '50/s', burst = 1, opens = 2027-03-01T10:01:40Z }]";
    let arrival = |who| if who < 1000 { who as u64 * 10 } else { 100_001 };
    let crowd = crowd(policy, 1010, arrival, |_| false).await;
    let times: Vec<u64> = crowd.iter().map(|it| it.admitted_at.unwrap()).collect();
    assert!(times.iter().all(|time| (100_000..122_000).contains(time)));
    assert!(times[1000..].iter().all(|time| *time >= 120_000));
    // Of the first half to come, about half are in the first half to enter: 250, give or take 8.
    let lucky = times[..500].iter().filter(|time| **time < 110_500).count();
    assert!((180..320).contains(&lucky), "{lucky}");
}

#[tokio::test]
async fn a_room_that_was_tried_out_before_it_was_given_its_opening_still_shuffles() {
    let room = "[[room]]\nname = 'sale'\nadmit = '1/s'\nburst = 1\n";
    let (limiter, advance) = limiter(room);
    Person::default().ask(&limiter, 0).await;
    let timed = format!("{room}opens = 2027-03-01T10:01:00Z");
    let timed = Policy::parse(&timed, "test.toml".as_ref()).unwrap();
    limiter.reload(&timed, &Lists::default()).unwrap();
    let mut crowd = vec![Person::default(); 100];
    for second in [0, 60, 70, 80, 90] {
        for person in &mut crowd {
            if person.admitted_at.is_none() {
                person.ask(&limiter, second).await;
            }
        }
        advance(Duration::from_secs(if second == 0 { 60 } else { 10 }));
    }
    let mut admitted = crowd.iter().map(|person| person.admitted_at.is_some());
    assert_eq!(admitted.clone().filter(|it| *it).count(), 30);
    assert!(admitted.rposition(|it| it) > Some(29));
}

#[tokio::test]
async fn nobody_who_polls_as_told_is_overtaken_however_many_leave_or_slow_the_room() {
    type Each<T> = fn(usize) -> T;
    let rooms: [(_, _, Each<u64>, Each<bool>); 2] = [
        (
            "'10/s', burst = 10",
            4000,
            |who| who as u64,
            |who| who % 5 > 0,
        ),
        ("'1/min', burst = 1", 40, |who| who as u64 * 7300, |_| false),
    ];
    for (keys, people, arrival, leaves) in rooms {
        let policy = format!("room = [{{ name = 'sale', admit = {keys} }}]");
        let crowd = crowd(&policy, people, arrival, leaves).await;
        let mut latest = 0;
        for who in (0..people).filter(|who| !leaves(*who)) {
            let at = crowd[who].admitted_at.unwrap();
            assert!(
                at + 10_000 > latest,
                "{keys}: {who} at {at}, before {latest}"
            );
            latest = latest.max(at);
        }
    }
}
