//! `limiter usage`: what each named customer has used.

use std::io::{self, BufWriter, Write};

use anyhow::Result;
use limiter_analysis::document::columns;
use limiter_policy::text::{format_count, printable};
use limiter_user::control::{self, Request};
use limiter_user::http_tier::message::CustomerUsage;
use limiter_user::paths::Paths;
use serde::Serialize;

use super::report;

const COLUMNS: [&str; 7] = [
    "customer",
    "rule",
    "rate",
    "used",
    "limit",
    "remaining",
    "window_ends",
];

#[derive(clap::Args)]
pub struct Args {
    /// Only this HTTP rule
    #[arg(long, value_name = "NAME")]
    rule: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Print CSV
    #[arg(long, conflicts_with = "json")]
    csv: bool,
}

#[derive(Serialize)]
struct Report {
    usage: Vec<CustomerUsage>,
}

impl Args {
    pub fn run(self, paths: &Paths) -> Result<()> {
        // Nothing is printed until all is read, so that a failure leaves no partial bill.
        let mut usage = Vec::<CustomerUsage>::new();
        loop {
            let request = Request::Usage {
                rule: self.rule.clone(),
                after: (usage.last().map(|it| it.customer.clone())).unwrap_or_default(),
            };
            let page: Vec<CustomerUsage> = control::ask_http(paths, &request)?;
            if page.is_empty() {
                break;
            }
            usage.extend(page);
        }
        if self.json {
            return report::json(&Report { usage });
        }
        let mut out = BufWriter::new(io::stdout().lock());
        if self.csv {
            writeln!(out, "{}", COLUMNS.join(","))?;
            for row in &usage {
                writeln!(
                    out,
                    "{}",
                    cells(row, csv_text, |it| it.to_string()).join(",")
                )?;
            }
        } else if usage.is_empty() {
            writeln!(
                out,
                "No rule counts a named customer. A name goes beside its key, in a key list."
            )?;
        } else {
            let heading = COLUMNS.map(|it| it.replace('_', " ").to_uppercase());
            let mut rows = vec![heading.to_vec()];
            rows.extend(usage.iter().map(|it| cells(it, printable, format_count)));
            columns(&rows, |column| (3..6).contains(&column))
                .try_for_each(|line| writeln!(out, "{line}"))?;
        }
        Ok(out.flush()?)
    }
}

fn cells(row: &CustomerUsage, text: fn(&str) -> String, number: fn(u64) -> String) -> Vec<String> {
    let texts = [&row.customer, &row.rule, &row.rate].map(|it| text(it));
    let numbers = [row.used, row.limit, row.remaining].map(number);
    let ends = row.window_ends.map(|it| it.to_string()).unwrap_or_default();
    texts.into_iter().chain(numbers).chain([ends]).collect()
}

/// A spreadsheet runs a cell that starts as a formula does, even in quotes, but not after a `'`.
fn csv_text(text: &str) -> String {
    let is_formula = (text.trim_start()).starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']);
    let text = [if is_formula { "'" } else { "" }, text].concat();
    // Some spreadsheets also split at a semicolon or a tab.
    match text.contains([',', ';', '"', '\t', '\r', '\n']) {
        true => format!("\"{}\"", text.replace('"', "\"\"")),
        false => text,
    }
}
