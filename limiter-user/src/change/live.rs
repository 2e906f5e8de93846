//! Live entries, as the kernel takes them.

use jiff::Timestamp;
use limiter_common::compile::{Ban, live_tree};
use limiter_common::gcra::Ticks;
use limiter_common::rules::acl::Live;
use limiter_common::rules::tree::Node;

use crate::clock::monotonic;
use crate::kernel::Kernel;
use crate::state::{Entry, EntryKind};

pub(super) fn tree(live: &[Entry], kernel: &Kernel) -> Vec<Node> {
    // The same instant on the two clocks.
    let (date, uptime) = (Timestamp::now(), monotonic());
    let (mut entries, mut bans) = (Vec::new(), Vec::new());
    for entry in live {
        let until = entry.expires.map_or(Ticks(u64::MAX), |expires| {
            kernel.ticks(uptime + expires.duration_since(date).try_into().unwrap_or_default())
        });
        let mut live = Live::default();
        match entry.treatment {
            EntryKind::Allow => live.allowed_until = until,
            EntryKind::Deny => live.denied_until = until,
            EntryKind::Ban => {
                bans.extend(entry.ban.as_ref().map(|ban| Ban {
                    prefix: entry.prefix,
                    until,
                    rule: ban.rule.clone(),
                    action: ban.penalty.action,
                    ports: ban.penalty.ports.clone(),
                }));
                continue;
            }
        }
        entries.push((entry.prefix, live));
    }
    live_tree(entries, &bans)
}
