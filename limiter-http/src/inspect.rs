//! Reads and resets counters for an operator, apart from any request.

use std::net::IpAddr;

use crate::{Caller, Claim, Cost, Pipeline, Unavailable};

/// One script call reads no more than this, so that requests do not wait behind it.
const MAX_READ: usize = 256;

impl Pipeline {
    /// What each rule that covers `client` would make of a request with no key. Charges nothing.
    pub async fn read(&self, client: IpAddr) -> Vec<Claim> {
        let mut claims = self.engine.claims_by_address(client);
        // Without the store, this host's own counters decide.
        let _ = self.read_claims(&mut claims).await;
        claims
    }

    /// What the rule at this position would ask of one request from `caller`.
    pub fn claim(&self, rule: usize, caller: Caller) -> Claim {
        let enforced = self.engine.enforces(&self.engine.rules[rule]);
        Claim::new(rule, caller, Cost::ONE, enforced)
    }

    /// Gives each claim its reading, and charges none. After a failure, the readings are those of
    /// this host's own counters.
    pub async fn read_claims(&self, claims: &mut [Claim]) -> Result<(), Unavailable> {
        let mut outcome = Ok(());
        for chunk in claims.chunks_mut(MAX_READ) {
            let mut read = chunk.to_vec();
            outcome = outcome.and(self.backend.read(&mut read).get().await);
            chunk.copy_from_slice(&read);
        }
        outcome
    }

    /// How many requests the claim's caller has in flight, if its rule limits them.
    pub async fn in_flight(&self, claim: &Claim) -> Option<u32> {
        self.leases.as_ref()?.count(claim).await
    }

    /// Forgets what each claim's caller has used, on every host that shares the store.
    pub async fn reset(&self, claims: &[Claim]) -> Result<(), Unavailable> {
        self.backend.reset(claims).get().await?;
        self.shared.corrections.note();
        Ok(())
    }
}
