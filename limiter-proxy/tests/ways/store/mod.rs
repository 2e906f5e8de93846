//! `[store]`, and what its tests share. `each_way` runs every other test on a store too.

mod acl;
mod availability;
mod cluster;
mod eviction;
mod sharing;
mod table;

use std::convert::Infallible;

use http::{Request, Response};
use limiter_http::internal::StoreReport;
use limiter_http::{Limiter, Origin};
use limiter_tests::{Redis, eventually};

use crate::rig::{Rig, block_on};

pub const ALGORITHMS: [&str; 4] = ["bucket", "fixed-window", "sliding-window", "sliding-log"];
pub const THREE_AN_HOUR: &str = "http = [{ name = 'r', rate = '1/h', burst = 3 }]\n";
/// No stall of a busy machine counts as the store's failure.
pub const PATIENT: &str = "deadline = '60s'";

pub fn store(url: &str, keys: &str) -> String {
    format!("store = {{ url = '{url}', {keys} }}\n")
}

pub fn report(limiter: &Limiter) -> StoreReport {
    block_on(limiter.admission_report()).store.unwrap()
}

pub fn until_in_use(rig: &Rig) {
    eventually("the store is in use", || {
        report(&rig.limiter).fault.is_none()
    });
}

pub async fn status(limiter: &Limiter) -> u16 {
    let application = async |_| Ok::<_, Infallible>(Response::new(()));
    let origin = Origin::new([192, 0, 2, 1].into());
    let Ok(response) = limiter.handle(Request::new(()), origin, application).await;
    response.status().as_u16()
}

/// How many of `each` requests to each box, all sent at once, are admitted.
fn admitted(boxes: &[&Limiter], each: usize) -> usize {
    block_on(async {
        let mut requests = tokio::task::JoinSet::new();
        for limiter in boxes.iter().cycle().take(each * boxes.len()) {
            let limiter = Limiter::clone(limiter);
            requests.spawn(async move { usize::from(status(&limiter).await == 200) });
        }
        requests.join_all().await.into_iter().sum()
    })
}

fn rule(algorithm: &str, amount: u32) -> String {
    let burst = match algorithm {
        "bucket" => format!("burst = {amount}"),
        _ => String::new(),
    };
    format!("[[http]]\nname = 'r'\nrate = '{amount}/s'\nalgorithm = '{algorithm}'\n{burst}\n")
}

/// Runs `test` with the servers of a single store and of a Cluster.
pub fn each_kind(test: impl Fn(&mut [Redis])) {
    if let (Some(single), Some(mut cluster)) = (Redis::start(""), Redis::cluster()) {
        test(&mut [single]);
        test(&mut cluster);
    }
}
