use std::fs;
use std::path::Path;

use jiff::SignedDuration;

use super::expiry::Clocks;
use super::*;

fn policy(text: &str) -> Applied {
    Applied::from_text(text.to_owned(), Path::new("policy")).unwrap()
}

fn save(folder: &StateDir, applied: &Applied) -> State {
    let mut state = State::default();
    state.confirmed.policy = Some(applied.id);
    state.advance_serial();
    folder.store(applied, Durability::Disk).unwrap();
    for file in folder.stage(&state, Durability::Disk).unwrap().0 {
        file.commit().unwrap();
    }
    state
}

#[test]
fn a_truncated_stored_policy_is_detected_and_rewritten() {
    let root = tempfile::tempdir().unwrap();
    let folder = StateDir::new(root.path());
    let applied = policy("deny = ['192.0.2.0/24']\nallow = ['192.0.2.1']\n");
    save(&folder, &applied);
    let address = [192, 0, 2, 1].into();
    for (extension, kept) in [("toml", 24), ("lists", 1), ("index", 0)] {
        let file = root
            .path()
            .join(format!("policies/{}.{extension}", applied.id));
        let whole = fs::read(&file).unwrap();
        fs::write(&file, &whole[..kept]).unwrap();
        assert!(
            folder.applied(applied.id).is_err()
                || folder.lists_holding(applied.id, address).is_err()
        );
        folder.store(&applied, Durability::Disk).unwrap();
        assert_eq!(fs::read(&file).unwrap(), whole);
    }
}

#[test]
fn a_damaged_state_is_kept_and_costs_no_stored_policy() {
    let root = tempfile::tempdir().unwrap();
    let (folder, applied) = (StateDir::new(root.path()), policy("interfaces = []"));
    let state = save(&folder, &applied);
    assert_eq!(folder.read().unwrap(), state);

    fs::write(folder.state_file(), "{").unwrap();
    assert!(folder.read().unwrap_err().is::<DamagedState>());
    folder.remove_unused_policies(&folder.read_or_reset().unwrap());
    assert_eq!(folder.oldest_policy().unwrap().id, applied.id);
    assert_eq!(fs::read(folder.find("state.json.damaged")).unwrap(), b"{");

    fs::write(folder.state_file(), r#"{"version": 3, "state": 0}"#).unwrap();
    assert!(folder.read_or_reset().is_err());
}

#[test]
fn only_the_policies_that_the_state_names_are_kept() {
    let root = tempfile::tempdir().unwrap();
    let folder = StateDir::new(root.path());
    let (old, new) = (policy("interfaces = []"), policy("mode = 'observe'"));
    save(&folder, &old);
    folder.remove_unused_policies(&save(&folder, &new));
    assert!(folder.applied(old.id).is_err() && folder.applied(new.id).is_ok());
}

#[test]
fn a_timed_entry_lasts_its_time_whatever_the_date_does() {
    const YEAR: i64 = 525_600;
    // A boot, and the uptime and date in minutes.
    let clocks = |(boot, uptime, date): (&str, u64, i64)| Clocks {
        boot_id: boot.to_owned(),
        uptime: Duration::from_mins(uptime),
        date: Timestamp::UNIX_EPOCH + SignedDuration::from_mins(57 * YEAR + date),
    };
    // An entry is added for 100 minutes at ("a", 0, 0). Then come readings, and the minutes left.
    let cases: [(&str, &[_]); 8] = [
        (
            "a right clock",
            &[(("a", 40, 40), Some(60)), (("a", 100, 100), None)],
        ),
        (
            "set ahead, then right",
            &[(("a", 10, YEAR), Some(90)), (("a", 20, 20), Some(80))],
        ),
        ("set back after the end", &[(("a", 101, 50), None)]),
        (
            "set back",
            &[(("a", 10, -YEAR), Some(90)), (("a", 100, 90 - YEAR), None)],
        ),
        (
            "a reboot",
            &[(("b", 1, 30), Some(70)), (("b", 2, YEAR), Some(69))],
        ),
        (
            "a boot with no date",
            &[(("b", 1, -57 * YEAR), Some(99)), (("b", 2, 30), Some(98))],
        ),
        (
            "a boot in the future",
            &[
                (("b", 1, YEAR), None),
                (("b", 2, -YEAR), None),
                (("b", 3, 30), Some(70)),
            ],
        ),
        (
            "a long outage",
            &[
                (("b", 1, 200), None),
                (("b", 61, 260), None),
                (("b", 62, 50), None),
            ],
        ),
    ];
    for (name, readings) in cases {
        let mut state = State::default();
        state.expiry.clocks = Some(clocks(("a", 0, 0)));
        state.confirmed.live.push(Entry {
            prefix: "192.0.2.1/32".parse().unwrap(),
            treatment: EntryKind::Deny,
            expires: Some(clocks(("a", 0, 100)).date),
            note: None,
            ban: None,
        });
        for &(reading, expected) in readings {
            let now = clocks(reading);
            state.expire_entries(&now);
            state = serde_json::from_value(serde_json::json!(state)).unwrap();
            let left = state
                .confirmed
                .live
                .first()
                .map(|it| it.end().duration_since(now.date).as_mins());
            assert_eq!(left, expected, "{name}, at {reading:?}");
        }
    }
}
