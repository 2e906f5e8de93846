//! The table of live entries is read whole only where its recent edits do not tell what changed.

use std::path::Path;

use limiter_http::internal::{Edit, Snapshot, Store, StoreSettings};
use limiter_policy::{Lists, Policy};
use limiter_tests::eventually;

use super::{PATIENT, each_kind, store};

fn set(number: usize) -> Edit {
    let (key, value) = (format!("k{number}"), "v".to_owned());
    Edit::Set { key, value }
}

#[test]
fn a_host_that_keeps_up_reads_only_the_changed_rows() {
    each_kind(|servers| {
        let policy = Policy::parse(&store(&servers[0].url(), PATIENT), Path::new("p")).unwrap();
        let settings = StoreSettings::new(policy.store.as_ref().unwrap(), &Lists::default());
        let store = Store::open(settings).unwrap();
        eventually("the store is in use", || store.fault().is_none());
        let edit = |known: &str, edits: &[Edit]| store.edit_table("t", known, edits).ok().unwrap();
        let read = |since: &Snapshot| {
            let now = edit(&since.stamp, &[]);
            (now.is_whole, now.rows.len())
        };

        let empty = edit("", &[]);
        let full = edit(&empty.stamp, &Vec::from_iter((0..501).map(set)));
        assert_eq!([read(&empty), read(&full)], [(true, 501), (false, 0)]);

        let (key, value) = ("k0".to_owned(), "v".to_owned());
        edit("", &[Edit::Remove { key, value }]);
        let changes = edit(&full.stamp, &[set(600)]);
        let rows = [("k0", ""), ("k600", "v")].map(|it| (it.0.to_owned(), it.1.to_owned()));
        assert_eq!((changes.is_whole, &changes.rows), (false, &rows.into()));

        (700..764).for_each(|number| drop(edit("", &[set(number)])));
        assert_eq!([read(&full), read(&changes)], [(true, 565), (false, 64)]);

        // Version 0.1 changes the stamp and logs nothing.
        let before = edit("", &[]);
        servers
            .iter()
            .for_each(|it| drop(it.ask("HSET {limiter}:t #stamp 1 old v")));
        edit("", &[set(800)]);
        assert_eq!(read(&before), (true, 567));

        let newest = edit("", &[]);
        assert_eq!(newest.origin, empty.origin);
        (servers.iter()).for_each(|it| drop(it.ask("HSET {limiter}:t #stamp 2 #last 3")));
        assert_ne!(
            edit(&newest.stamp, &[]).origin,
            empty.origin,
            "an older snapshot"
        );
    });
}
