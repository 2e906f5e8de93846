//! Deletes counters, and makes every host doubt the refusals that it has cached.
//!
//! Each reset writes a new stamp. A cached refusal holds only while the stamp is the one that its
//! host knew before asking.

use std::sync::LazyLock;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use redis::Script;
use tokio::time::{Instant, sleep};

use super::shards::shard_of;
use super::{BACKGROUND_TIMEOUT, StoreClient, StoredRule, Unavailable};
use crate::counters::RESET_KEPT_FOR;
use crate::{Caller, Clock};

static DELETE: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("reset.lua")));
static STAMP: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "if ARGV[1] then redis.call('SET', KEYS[1], ARGV[1]) end return redis.call('GET', KEYS[1]) or 0",
    )
});
/// Twice within the second that a reset may take to reach every host.
const POLL_EVERY: Duration = Duration::from_millis(500);

impl StoreClient {
    pub async fn reset(
        &self,
        counters: &[(&StoredRule, Caller)],
        clock: &Clock,
    ) -> Result<(), Unavailable> {
        let time = if clock.is_manual() {
            clock.now().utc_nanos / 1000
        } else {
            0
        };
        let shards = self.shards().await?;
        for &(rule, caller) in counters {
            // On a Cluster, an old counter that stayed in the home slot would be copied again.
            let own = shards.map(|shards| &shards[shard_of(caller)]);
            for shard in [&self.home].into_iter().chain(own) {
                let mut key = Vec::new();
                rule.write_key(shard, caller, &mut key);
                let mut call = DELETE.key(key);
                call.key(shard.key("upgrade"));
                call.arg(time).arg(RESET_KEPT_FOR.as_secs());
                (self.call::<()>(&call, Instant::now() + BACKGROUND_TIMEOUT)).await?;
            }
        }
        self.sync_stamp(Some(fastrand::u64(1..))).await
    }

    pub fn reset_stamp(&self) -> u64 {
        self.reset_stamp.load(Relaxed)
    }

    pub(super) async fn follow_resets(&self) {
        loop {
            self.until_up().await;
            // A failure marks the store as down.
            let _ = self.sync_stamp(None).await;
            sleep(POLL_EVERY).await;
        }
    }

    async fn sync_stamp(&self, new: Option<u64>) -> Result<(), Unavailable> {
        let mut call = STAMP.key(self.key("reset"));
        call.arg(new);
        let stamp = self.call(&call, Instant::now() + BACKGROUND_TIMEOUT);
        self.reset_stamp.store(stamp.await?, Relaxed);
        Ok(())
    }
}
