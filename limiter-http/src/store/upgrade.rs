//! Version 0.1 kept all of a Cluster's counters in the home slot. This copies each to its caller's
//! shard under its old name, where `counters.lua` finds it as it would on a single server.
//! Keys that were imported from a single server lie there too, and are copied in the same way.
//!
//! Every process does so when it starts, so the last host to be upgraded brings along what the old
//! ones have counted meanwhile. Once a scan has found none, none is made again.

use std::collections::BTreeMap;
use std::io;
use std::sync::LazyLock;
use std::time::Duration;

use redis::{RedisResult, Script, ScriptInvocation};
use tokio::time::timeout;

use super::BACKGROUND_TIMEOUT;
use super::connection::Connection;
use super::shards::{Shard, shard_of_bits};

static UPGRADE: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("upgrade.lua")));

/// A counter's key after the prefix, its seconds to live, and its value.
type OldCounter = (String, u64, Vec<u8>);

const COPIED: &str = "copied";
const NONE_LEFT: &str = "none-left";

fn step(shard: &Shard, name: &str) -> ScriptInvocation<'static> {
    let mut call = UPGRADE.key(shard.key("upgrade"));
    call.arg(name);
    call
}

/// Waits for the namespace's first copy to end. A later one only refreshes it, and so goes on in
/// the background after `patience`.
pub(super) async fn copy_old_counters(
    mut connection: Connection,
    home: Shard,
    shards: Vec<Shard>,
    patience: Duration,
) -> RedisResult<()> {
    let progress: Option<String> =
        (connection.call_within(&step(&home, "progress"), BACKGROUND_TIMEOUT)).await?;
    let patience = match progress.as_deref() {
        Some(NONE_LEFT) => return Ok(()),
        Some(_) => patience,
        None => Duration::MAX,
    };
    let copying = tokio::spawn(async move { copy(&mut connection, &home, &shards).await });
    match timeout(patience, copying).await {
        Ok(copied) => copied.map_err(io::Error::from)?,
        Err(_) => Ok(()),
    }
}

async fn copy(connection: &mut Connection, home: &Shard, shards: &[Shard]) -> RedisResult<()> {
    let (mut cursor, mut copied) = (0_u64, 0);
    loop {
        let mut read = step(home, "read");
        read.arg(cursor).arg(&home.prefix);
        let (next, counters): (u64, Vec<OldCounter>) =
            connection.call_within(&read, BACKGROUND_TIMEOUT).await?;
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
    if copied > 0 {
        tracing::info!("spread {copied} counters from one hash slot over the Cluster");
    }
    let mut finish = step(home, "progress");
    finish.arg(if copied > 0 { COPIED } else { NONE_LEFT });
    connection.call_within(&finish, BACKGROUND_TIMEOUT).await
}

/// A name ends in its caller, in hex with no leading zeros.
fn caller_in(name: &str) -> Option<u128> {
    match name.rsplit_once(':')?.1 {
        "" => Some(0),
        digits => u128::from_str_radix(digits, 16).ok(),
    }
}
