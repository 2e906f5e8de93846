//! The `limiter` command.

mod change;
mod clock;
mod commands;
mod daemon;
mod http_tier;
mod kernel;
mod net;
mod paths;
mod state;
mod status;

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
