//! `limiter advise`: rates and bursts from past traffic.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use limiter_policy::{Lists, Policy, PolicyError, base_dir};

use super::report;
use crate::advise::{Advice, Base};
use crate::history::{History, Options};
use crate::paths::Paths;
use crate::replay::requests::wanted_headers;

#[derive(clap::Args)]
pub struct Args {
    /// Access logs or packet captures, plain or gzipped; `-` is standard input
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// Print only the recommended policy
    #[arg(long, conflicts_with = "json")]
    toml: bool,
    /// Also write a self-contained page with plots
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    reading: Options,
}

impl Args {
    pub fn run(self, paths: &Paths) -> Result<()> {
        self.html.as_deref().map(check_page_path).transpose()?;
        let base = base(&paths.config)?;
        let history = History::read(&self.files, self.reading, wanted_headers(&base.policy))?;
        let advice = Advice::from_history(&history, &base)?;
        if let Some(path) = &self.html {
            fs::write(path, advice.html()?)
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
        let mut out = io::stdout().lock();
        if self.json {
            report::json(&advice)?;
        } else if self.toml {
            write!(out, "{}", advice.toml)?;
            advice
                .notes
                .iter()
                .for_each(|note| eprintln!("note: {note}"));
        } else {
            advice.document()?.print(&mut out)?;
        }
        Ok(())
    }
}

/// `advise --html *.log` would otherwise write the page over the first log.
fn check_page_path(path: &Path) -> Result<()> {
    let is_page = path
        .extension()
        .is_some_and(|ending| ending == "html" || ending == "htm");
    let has_content = path
        .metadata()
        .is_ok_and(|file| file.is_file() && file.len() > 0);
    anyhow::ensure!(
        is_page || !has_content,
        "--html would overwrite {}, which is not a page\n  try: --html advice.html",
        path.display()
    );
    Ok(())
}

fn base(config: &Path) -> Result<Base> {
    let text = match Policy::read_text(config) {
        Err(PolicyError::Read { source, .. }) if source.kind() == io::ErrorKind::NotFound => {
            return Ok(Base::default());
        }
        text => text?,
    };
    let policy = Policy::parse(&text, config)?;
    let lists = Lists::load(&policy, base_dir(config))?;
    Ok(Base {
        text,
        policy,
        lists,
    })
}
