//! The reconciler on policies with no interfaces, which need no privileges.

use std::collections::HashSet;

use jiff::Timestamp;
use tempfile::TempDir;

use super::*;
use crate::state::{Entry, EntryKind};

const FIRST: &str = "deny = ['192.0.2.1']\n";
const SECOND: &str = "deny = ['192.0.2.2']\n";
const NOW: Options = Options {
    confirm_within: None,
    force: false,
    json: false,
};

struct Host {
    paths: Paths,
    _root: TempDir,
}

impl Host {
    /// With `FIRST` in force.
    fn new() -> Self {
        let root = tempfile::tempdir().unwrap();
        let paths = Paths {
            config: root.path().join("limiter.toml"),
            state_dir: root.path().join("state"),
            pin_dir: root.path().join("pins"),
        };
        let host = Self { paths, _root: root };
        assert!(host.apply(FIRST, &NOW).unwrap().changed);
        host
    }

    fn change<'a>(&'a self, options: &'a Options) -> Change<'a> {
        Change::begin(&self.paths, options).unwrap()
    }

    fn apply(&self, text: &str, options: &Options) -> Result<Outcome> {
        fs::write(&self.paths.config, text)?;
        self.change(options)
            .apply(&Applied::from_file(&self.paths.config)?)
    }

    /// The text of the policy in force, and of the file.
    fn texts(&self) -> [String; 2] {
        let change = self.change(&NOW);
        let id = change.state.in_force().policy.unwrap();
        [
            change.folder.applied(id).unwrap().text,
            change.policy_file().unwrap(),
        ]
    }
}

fn on_trial(within: Duration) -> Options {
    Options {
        confirm_within: Some(within),
        ..NOW
    }
}

#[test]
fn applying_again_writes_nothing() {
    let host = Host::new();
    let before = host.change(&NOW).state;
    assert!(!host.apply(FIRST, &NOW).unwrap().changed);
    assert_eq!(host.change(&NOW).state, before);
}

#[test]
fn an_edit_on_trial_reaches_the_file_only_when_confirmed() {
    let (host, trial) = (Host::new(), on_trial(Duration::from_hours(1)));
    host.change(&trial).edit(|_| Ok(SECOND.into())).unwrap();
    assert_eq!(host.texts(), [SECOND, FIRST]);
    assert!(host.apply(FIRST, &NOW).is_err());
    host.change(&NOW).confirm().unwrap();
    assert_eq!(host.texts(), [SECOND, SECOND]);
}

#[test]
fn a_rollback_keeps_other_changes_and_is_not_reapplied_unattended() {
    let (host, trial) = (Host::new(), on_trial(Duration::from_hours(1)));
    host.apply(SECOND, &trial).unwrap();
    let entries = [Entry {
        prefix: "192.0.2.3/32".parse().unwrap(),
        treatment: EntryKind::Allow,
        expires: None,
        note: None,
        ban: None,
    }];
    host.change(&NOW).amend(|it| it.add(&entries)).unwrap();
    host.apply(SECOND, &on_trial(Duration::ZERO)).unwrap();

    assert_eq!(host.texts(), [FIRST, SECOND]);
    assert_eq!(host.change(&NOW).state.confirmed.live, entries);
    let file = Applied::from_file(&host.paths.config).unwrap();
    assert!(host.change(&NOW).apply_unattended(&file).is_err());
    host.change(&NOW).apply(&file).unwrap();
    assert_eq!(host.texts(), [SECOND, SECOND]);
}

#[test]
fn a_change_that_cannot_be_saved_changes_neither_the_file_nor_the_state() {
    let host = Host::new();
    fs::create_dir(host.paths.state_dir.join(".state.json.new")).unwrap();
    assert!(host.change(&NOW).edit(|_| Ok(SECOND.into())).is_err());
    assert_eq!(host.texts(), [FIRST, FIRST]);
}

#[test]
fn an_empty_file_is_neither_applied_nor_edited() {
    let host = Host::new();
    for text in ["", " \r\n", "\u{feff}", "# managed by Ansible\n"] {
        let applied = host.apply(text, &NOW).unwrap_err();
        let edited = host.change(&NOW).edit(|_| Ok(SECOND.into())).err().unwrap();
        for error in [applied, edited] {
            assert!(error.to_string().contains("is empty"), "{text:?}: {error}");
        }
        assert_eq!(host.texts()[0], FIRST);
    }
}

/// Nested and repeated prefixes of both families, with several notes and ends.
fn random_entry(random: &mut fastrand::Rng) -> Entry {
    let (host, length) = (random.u16(..4096), random.choice([0, 0, 0, 3, 8]).unwrap());
    let prefix = match random.bool() {
        true => format!("198.18.{}.{}/{}", host / 256, host % 256, 32 - length),
        false => format!("2001:db8::{host:x}/{}", 128 - length),
    };
    let hours = Duration::from_hours(random.u64(1..4));
    Entry {
        prefix: prefix.parse::<IpNet>().unwrap().trunc(),
        treatment: random.choice([EntryKind::Allow, EntryKind::Deny]).unwrap(),
        expires: random.bool().then(|| Timestamp::now() + hours),
        note: random.choice([None, Some("a\nb")]).unwrap().map(Into::into),
        ban: None,
    }
}

fn with_many_entries(random: &mut fastrand::Rng) -> (Host, Setting) {
    let (host, mut model) = (Host::new(), Setting::default());
    (0..2 * MAX_RECENT).for_each(|_| model.add(&[random_entry(random)]));
    let fill = |it: &mut Setting| it.live.clone_from(&model.live);
    host.change(&NOW).amend(fill).unwrap();
    (host, model)
}

#[test]
fn changes_beside_an_archive_give_what_changes_to_all_entries_give() {
    let random = &mut fastrand::Rng::with_seed(1);
    let (host, mut model) = with_many_entries(random);
    let folder = StateDir::new(&host.paths.state_dir);
    let digest = || {
        folder
            .read_recent()
            .unwrap()
            .confirmed
            .archive
            .unwrap()
            .digest
    };
    let mut rewrites = 0;
    for _ in 0..100 {
        let (entry, is_removal, before) = (random_entry(random), random.u8(..4) == 0, digest());
        let edit = |setting: &mut Setting| match is_removal {
            true => setting.live.retain(|it| it.prefix != entry.prefix),
            false => setting.add(std::slice::from_ref(&entry)),
        };
        let near = |setting: &Setting| -> HashSet<Entry> {
            let overlaps = |it: IpNet| it.contains(&entry.prefix) || entry.prefix.contains(&it);
            let entries = setting.live.iter().filter(|it| overlaps(it.prefix));
            entries.cloned().collect()
        };
        let change = Change::begin_near(&host.paths, &NOW, &[entry.prefix]).unwrap();
        assert_eq!(near(&change.state.confirmed), near(&model));
        assert_eq!(change.state.confirmed.entry_count(), model.live.len());
        change.amend(edit).unwrap();
        edit(&mut model);
        let saved = folder.read().unwrap().confirmed.live;
        assert_eq!(saved.len(), model.live.len());
        assert_eq!(
            HashSet::<&Entry>::from_iter(&saved),
            HashSet::from_iter(&model.live)
        );
        rewrites += usize::from(digest() != before);
    }
    assert!((1..40).contains(&rewrites), "{rewrites}");
    let archives = fs::read_dir(host.paths.state_dir.join("entries")).unwrap();
    assert_eq!(archives.count(), 1);
}

#[test]
fn a_damaged_archive_is_an_error_and_costs_only_its_own_entries() {
    let (host, _) = with_many_entries(&mut fastrand::Rng::with_seed(2));
    let folder = StateDir::new(&host.paths.state_dir);
    let mut archives = fs::read_dir(folder.find("entries")).unwrap();
    let file = archives.next().unwrap().unwrap().path();
    host.change(&NOW).amend(|it| it.observe = true).unwrap();
    let before = folder.read_recent().unwrap();
    let text = fs::read_to_string(&file).unwrap();
    fs::write(&file, text.split_once('\n').unwrap().1).unwrap();
    let error = format!("{:#}", folder.read().unwrap_err());
    assert!(error.contains(file.to_str().unwrap()), "{error}");
    let near = ["192.0.2.1/32".parse().unwrap()];
    assert!(Change::begin_near(&host.paths, &NOW, &near).is_err());

    let change = Change::begin_or_reset(&host.paths, &NOW).unwrap();
    change.resume().unwrap();
    let after = folder.read().unwrap();
    assert!(after.confirmed.observe && after.confirmed.policy == before.confirmed.policy);
    assert_ne!(after.began, before.began);
    assert!(folder.find("entries.damaged").exists());
}

#[test]
fn the_archive_of_a_lost_state_is_kept() {
    let (host, _) = with_many_entries(&mut fastrand::Rng::with_seed(2));
    fs::remove_file(host.paths.state_dir.join("state.json")).unwrap();
    host.apply(FIRST, &NOW).unwrap();
    let mut files = fs::read_dir(&host.paths.state_dir).unwrap().flatten();
    let kept = files.find(|it| it.file_name().to_string_lossy().starts_with("entries."));
    assert_eq!(fs::read_dir(kept.unwrap().path()).unwrap().count(), 1);
}
