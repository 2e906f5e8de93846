//! Puts rule sets and live entries into slots that no packet reads, then selects them in one step.

use std::ops::Range;
use std::thread;

use anyhow::{Context, Result};
use aya::maps::MapData;
use aya_obj::generated::bpf_map_type::BPF_MAP_TYPE_ARRAY;
use aya_obj::generated::{BPF_F_INNER_MAP, BPF_F_MMAPABLE};
use limiter_common::compile::Compiled;
use limiter_common::gcra::Ticks;
use limiter_common::rules::Maps;
use limiter_common::rules::generation::{FIRST_OVERLAY_TREE, SLOTS, Selection, Side, TREE_SLOTS};
use limiter_common::rules::tree::Node;
use limiter_common::rules::{FIRST_OVERLAY_TABLE, Rule, TABLE_SLOTS};
use limiter_policy::text::format_size;

use super::layout_1::Layout1;
use super::mapped::Copied;
use super::{Kernel, Pins, Slots, syscall};

/// Nodes and sets are both one cache line.
const LINE: u32 = size_of::<Node>() as u32;
const POLICY_TABLES: Range<usize> = 0..FIRST_OVERLAY_TABLE;

/// Where a selection has one kind of tree.
type TreeSlot = fn(Selection) -> Option<u32>;

pub struct Stage<'a> {
    kernel: &'a mut Kernel,
    /// What packets may be reading, and what has been staged since.
    taken: Vec<Selection>,
}

impl<'a> Stage<'a> {
    pub fn new(kernel: &'a mut Kernel) -> Self {
        let taken = kernel.shared().generation.selections().to_vec();
        Self { kernel, taken }
    }

    pub fn kernel(&self) -> &Kernel {
        self.kernel
    }

    /// The slot of the rule set that `digest` names. `compile` runs only if it is not there yet.
    pub fn rules(
        &mut self,
        digest: [u8; 32],
        compile: impl FnOnce() -> Result<Compiled>,
    ) -> Result<u32> {
        let taken: Vec<u32> = self.taken.iter().filter_map(|it| it.rule_slot()).collect();
        let has_it = |slot: &&u32| {
            self.kernel
                .rule_set(**slot)
                .is_some_and(|it| it.digest == digest)
        };
        if let Some(&slot) = taken.iter().find(has_it) {
            return Ok(slot);
        }
        let slot = (0..SLOTS)
            .find(|slot| !taken.contains(slot))
            .context("no free slot for rules")?;
        let mut compiled = compile()?;
        compiled.rules.digest = digest;
        let existing = self.rules_of(&self.taken);
        self.kernel
            .load(compiled, [slot; 2], &existing, POLICY_TABLES)?;
        self.taken.push(Selection::new(Some(slot), None));
        Ok(slot)
    }

    pub fn live(&mut self, tree: &[Node]) -> Result<u32> {
        self.put_tree(
            tree,
            |slot| Selection::new(None, Some(slot)),
            Selection::live_slot,
        )
    }

    /// The slot of the archive that `digest` names. `build` runs only if it is not there yet.
    pub fn archive(
        &mut self,
        digest: &[u8; 32],
        build: impl FnOnce(&Kernel) -> Result<Vec<Node>>,
    ) -> Result<u32> {
        let name = bytemuck::pod_read_unaligned(&digest[..8]);
        let select = |slot| Selection::default().with_archive(slot);
        let has_it = |&slot: &u32| {
            self.is_taken(select(slot), Selection::archive_slot)
                && self.kernel.shared().archives[slot as usize].get() == name
        };
        if let Some(slot) = (0..SLOTS).find(has_it) {
            return Ok(slot);
        }
        let slot = self.put_tree(&build(self.kernel)?, select, Selection::archive_slot)?;
        self.kernel.shared().archives[slot as usize].set(name);
        Ok(slot)
    }

    fn is_taken(&self, selection: Selection, tree_slot: TreeSlot) -> bool {
        self.taken
            .iter()
            .any(|&it| tree_slot(it) == tree_slot(selection))
    }

    /// Takes the first free slot among those that `select` names.
    fn put_tree(
        &mut self,
        tree: &[Node],
        select: fn(u32) -> Selection,
        tree_slot: TreeSlot,
    ) -> Result<u32> {
        let mut free = (0..SLOTS).filter(|&slot| !self.is_taken(select(slot), tree_slot));
        let free = free.find_map(|slot| Some((slot, tree_slot(select(slot))?)));
        let (slot, place) = free.context("no free slot for live entries")?;
        self.kernel
            .install(vec![(Slots::Trees, place, tree_map(tree)?)])?;
        self.taken.push(select(slot));
        Ok(slot)
    }

    /// The one step. `serial` names the state that this carries out.
    pub fn publish(&self, confirmed: Side<'_>, trial: Option<(Side<'_>, Ticks)>, serial: u64) {
        self.kernel.select(confirmed, trial);
        self.kernel.shared().published.set(serial);
    }

    /// Waits until no packet reads anything but what is selected, then frees the rest.
    pub fn retire(self) -> Result<()> {
        let placeholder = |slots, slot| Ok((slots, slot, array("limiter_unused", 1)?));
        let idle_slot = free_table_slots(&self.rules_of(&self.taken), POLICY_TABLES).next();
        self.kernel.install(vec![placeholder(
            Slots::Tables,
            idle_slot.context("no idle slot")?,
        )?])?;

        let selected = self.kernel.shared().generation.selections();
        let trees: Vec<u32> = selected
            .iter()
            .flat_map(|it| [it.rule_slot(), it.live_slot(), it.archive_slot()])
            .flatten()
            .collect();
        let tables: Vec<u32> = self
            .rules_of(&selected)
            .iter()
            .map(|rule| rule.table_slot)
            .collect();
        let mut placeholders = Vec::new();
        for (slots, used, overlay) in [
            (Slots::Trees, trees, FIRST_OVERLAY_TREE),
            (Slots::Tables, tables, FIRST_OVERLAY_TABLE as u32),
        ] {
            for (slot, bytes) in self.kernel.filled(slots)? {
                if bytes > LINE.into() && slot < overlay && !used.contains(&slot) {
                    placeholders.push(placeholder(slots, slot));
                }
            }
        }
        self.kernel
            .install(placeholders.into_iter().collect::<Result<_>>()?)
    }

    fn rules_of(&self, selections: &[Selection]) -> Vec<Rule> {
        let sets = selections
            .iter()
            .filter_map(|it| self.kernel.rule_set(it.rule_slot()?));
        sets.flat_map(|set| set.iter().map(|(_, rule)| *rule))
            .collect()
    }
}

impl Kernel {
    /// Writes a rule set and its lists to slots that no packet reads. A rule that is the same as an
    /// `existing` one shares its table, and the others take new ones from `tables`.
    pub(super) fn load(
        &mut self,
        Compiled { mut rules, lists }: Compiled,
        [slot, tree_slot]: [u32; 2],
        existing: &[Rule],
        tables: Range<usize>,
    ) -> Result<()> {
        let mut maps = vec![(Slots::Trees, tree_slot, tree_map(&lists)?)];
        (rules.fields.tree_slot, rules.fields.id) = (tree_slot, self.monotonic_nanos());
        let counted = self.raw_counters()?;
        let mut free = free_table_slots(existing, tables);
        for only in rules.iter().map(|(only, _)| only).collect::<Vec<_>>() {
            let rule = &mut rules.rules[only.place()];
            let is_same = |it: &&Rule| it.label.digest == rule.label.digest;
            if let Some(same) = existing.iter().find(is_same) {
                *rule = *same;
                continue;
            }
            rule.table_slot = free.next().context("no free slot for a rule's table")?;
            rule.label.counted_before = counted.rules[rule.table_slot as usize];
            let kept = Layout1::table_of(self, rule);
            let table = kept.map_or_else(|| array("limiter_table", rule.sets), Ok)?;
            maps.push((Slots::Tables, rule.table_slot, table));
        }
        self.install(maps)?;
        self.rules
            .write(slot as usize, std::slice::from_ref(&*rules));
        self.rule_sets[slot as usize] = rules.into();
        Ok(())
    }

    /// The kernel returns from each of these only once every program that was running has ended
    /// (`maybe_wait_bpf_programs`). That takes milliseconds, so they all wait together.
    fn install(&self, maps: Vec<(Slots, u32, MapData)>) -> Result<()> {
        thread::scope(|scope| {
            let mut updates = Vec::new();
            for (slots, slot, map) in maps {
                let mut outer = self.outer(slots)?;
                updates.push(scope.spawn(move || outer.set(slot, &map, 0)));
            }
            for update in updates {
                update
                    .join()
                    .expect("setting a slot does not panic")
                    .context("installing a table")?;
            }
            Ok(())
        })
    }

    /// Keeps the selection in force, but for these interfaces. No trial may be running.
    pub fn exempt(&self, exempt: &[u32]) {
        let selection = self.selection();
        self.select(Side { selection, exempt }, None);
    }

    fn select(&self, confirmed: Side<'_>, trial: Option<(Side<'_>, Ticks)>) {
        // Packets look at what is exempt only while there is a deadline, be it long past.
        let over = (!confirmed.exempt.is_empty()).then_some((confirmed, Ticks(0)));
        self.shared().generation.publish(confirmed, trial.or(over));
    }
}

fn free_table_slots(rules: &[Rule], among: Range<usize>) -> impl Iterator<Item = u32> {
    among
        .map(|slot| slot as u32)
        .filter(|&slot| rules.iter().all(|rule| rule.table_slot != slot))
}

/// Makes the arrays of maps ahead of aya. Its template would carry BTF, and Linux 6.1 then refuses
/// to hold an array without.
pub(super) fn pin_empty_slots(pins: &Pins) -> Result<()> {
    let template = array("limiter_empty", 1)?;
    for (slots, count) in [
        (Slots::Trees, TREE_SLOTS),
        (Slots::Tables, TABLE_SLOTS as u32),
    ] {
        let outer = MapData::from_fd(syscall::create_array_of_maps(count, &template)?)?;
        outer.pin(pins.maps().join(slots.name()))?;
    }
    Ok(())
}

pub(super) fn array(name: &str, lines: u32) -> Result<MapData> {
    let flags = BPF_F_MMAPABLE | BPF_F_INNER_MAP;
    let shape = aya_obj::Map::new_from_params(BPF_MAP_TYPE_ARRAY as u32, 4, LINE, lines, flags);
    MapData::create(shape, name, None).with_context(|| {
        let size = format_size(u64::from(lines) * u64::from(LINE));
        format!(
            "the kernel has no room for a table of {size}: lower `callers`, or shorten the lists"
        )
    })
}

fn tree_map(nodes: &[Node]) -> Result<MapData> {
    let map = array("limiter_tree", nodes.len().max(1) as u32)?;
    Copied::new(&map)?.write(0, nodes);
    Ok(map)
}
