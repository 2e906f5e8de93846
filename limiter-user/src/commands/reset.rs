//! `limiter reset`: gives one caller full buckets.

use std::io::{self, Write};

use anyhow::Result;
use limiter_policy::text::{format_count, printable};
use limiter_user::control::{self, Request};
use limiter_user::explain::{AddressStatus, Explanation};
use limiter_user::http_tier::message::{CallerState, TypedCaller};
use limiter_user::paths::Paths;
use serde_json::json;

use super::caller::{self, CallerArg};
use super::report;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    caller: caller::Args,
    /// Only under this HTTP rule
    #[arg(long, value_name = "NAME")]
    rule: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Args {
    pub fn run(self, paths: &Paths) -> Result<()> {
        let (caller, address) = match self.caller.read()? {
            CallerArg::Address(address) => {
                let (text, is_key) = (address.to_string(), false);
                (TypedCaller { text, is_key }, Some(address))
            }
            CallerArg::Named(caller) => (caller, None),
        };
        let rule = self.rule;
        let before: CallerState = control::ask_http(paths, &Request::Reset { caller, rule })?;
        let rules = (before.rules.iter()).map(|it| (it, before.name_of(it)));
        if self.json {
            let rules = Vec::from_iter(rules.map(
                |(it, caller)| json!({ "name": it.name, "caller": caller, "had_used": it.used }),
            ));
            return report::json(
                &json!({ "customer": before.customer, "rules": rules, "not_reset": before.not_reset }),
            );
        }
        let mut out = io::stdout().lock();
        if before.rules.iter().all(|it| it.used == 0) {
            writeln!(out, "This caller's buckets were full already.")?;
        }
        for (rule, caller) in rules.filter(|(rule, _)| rule.used > 0) {
            let [used, limit] = [rule.used, rule.at_once].map(format_count);
            let (name, caller) = (&rule.name, printable(&caller));
            writeln!(
                out,
                "Reset `{name}` for {caller}, who had used {used} of {limit}."
            )?;
        }
        for name in &before.not_reset {
            writeln!(
                out,
                "`{name}` was not reset: it has a bucket for each combination. Name one, as in 'acme + /search'."
            )?;
        }
        if let Some(address) = address
            && let AddressStatus::Denied | AddressStatus::Banned =
                Explanation::gather(paths, address)?.standing
        {
            writeln!(
                out,
                "It is still denied or banned: see `limiter explain {address}`."
            )?;
        }
        Ok(())
    }
}
