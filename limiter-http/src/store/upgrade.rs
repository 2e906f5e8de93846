//! Version 0.1 kept all of a Cluster's counters in the home slot. This copies each to its caller's
//! shard under its old name, where `counters.lua` finds it as it would on a single server.
//!
//! Every process does so when it starts, so the last host to be upgraded brings along what the old
//! ones have counted meanwhile. Once a scan has found none, none is made again.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use redis::{RedisResult, Script};

use super::BACKGROUND_TIMEOUT;
use super::connection::Connection;
use super::shards::{Shard, shard_of_bits};

static UPGRADE: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("upgrade.lua")));

/// A counter's key after the prefix, its seconds to live, and its value.
type OldCounter = (String, u64, Vec<u8>);

pub(super) async fn copy_old_counters(
    connection: &mut Connection,
    home: &Shard,
    shards: &[Shard],
) -> RedisResult<()> {
    let step = |shard: &Shard, name: &str| {
        let mut call = UPGRADE.key(shard.key("upgrade"));
        call.arg(name);
        call
    };
    let (mut cursor, mut copied) = (0_u64, 0);
    loop {
        let mut read = step(home, "read");
        read.arg(cursor).arg(&home.prefix);
        let page: Option<(u64, Vec<OldCounter>)> =
            connection.call_within(&read, BACKGROUND_TIMEOUT).await?;
        let Some((next, counters)) = page else {
            return Ok(());
        };
        let mut writes = BTreeMap::new();
        for (name, seconds, value) in counters {
            let Some(index) = caller_in(&name).map(shard_of_bits) else {
                continue;
            };
            let shard = &shards[index];
            let write = writes.entry(index).or_insert_with(|| step(shard, "write"));
            write.key(shard.key(&name)).arg(seconds).arg(value);
            copied += 1;
        }
        for write in writes.values() {
            (connection.call_within::<()>(write, BACKGROUND_TIMEOUT)).await?;
        }
        cursor = next;
        if cursor == 0 {
            break;
        }
    }
    if copied == 0 {
        return (connection.call_within(&step(home, "finish"), BACKGROUND_TIMEOUT)).await;
    }
    tracing::info!("spread {copied} counters of version 0.1 over the Cluster");
    Ok(())
}

/// A name ends in its caller, in hex with no leading zeros.
fn caller_in(name: &str) -> Option<u128> {
    match name.rsplit_once(':')?.1 {
        "" => Some(0),
        digits => u128::from_str_radix(digits, 16).ok(),
    }
}
