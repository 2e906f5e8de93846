//! The `limiter` command.

mod advise;
mod change;
mod clock;
mod commands;
mod daemon;
mod document;
mod history;
mod http_tier;
mod kernel;
mod net;
mod paths;
mod replay;
mod state;
mod status;
mod survey;

use std::process::ExitCode;

use clap::Parser;

/// Refuses floods at the NIC, and gives the remaining callers a good 429.
#[derive(Parser)]
#[command(name = "limiter", version)]
struct Cli {
    #[command(flatten)]
    paths: paths::Paths,
    #[command(subcommand)]
    command: commands::Command,
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    match cli.command.run(&cli.paths) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
