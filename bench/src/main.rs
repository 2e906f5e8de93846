//! The benchmarks. `cargo xtask bench` builds and runs this.

mod auto;
mod http;
mod on_sale;
mod overload;
mod packet;
mod programs;
mod replay;
mod report;
mod soak;
mod store;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};

#[derive(Parser)]
#[command(bin_name = "cargo xtask bench")]
struct Arguments {
    /// Without one, all run
    #[command(subcommand)]
    benchmark: Option<Benchmark>,
}

#[derive(Subcommand)]
enum Benchmark {
    /// Automatic mitigation: how soon it refuses a flood, and what the daemon costs
    Auto,
    /// The HTTP tier, beside the governor crate, nginx and HAProxy
    Http(http::Options),
    /// The proxy with TLS, beside nginx; it takes about five minutes
    Https(http::https::Options),
    /// A crowd at a waiting room, over sockets and in real time
    OnSale(on_sale::Options),
    /// The shedder at ten times an application's capacity, over sockets
    Overload,
    /// The XDP program, beside a textbook limiter, nftables and iptables
    Packet(packet::Options),
    /// replay and advise, beside GoAccess
    Replay(replay::Options),
    /// Floods, attacks, requests, reloads and store restarts for a long time; it runs only when named
    Soak(soak::Options),
    /// Decisions through Redis, beside plain INCR
    Store,
}

fn main() -> Result<()> {
    if let Some(benchmark) = Arguments::parse().benchmark {
        return run(benchmark);
    }
    let command = Arguments::command();
    command
        .get_subcommands()
        .filter_map(|it| Arguments::parse_from(["bench", it.get_name()]).benchmark)
        .filter(|it| !matches!(it, Benchmark::Soak(_)))
        .try_for_each(run)
}

fn run(benchmark: Benchmark) -> Result<()> {
    match benchmark {
        Benchmark::Auto => auto::run(),
        Benchmark::Http(options) => http::run(options),
        Benchmark::Https(options) => http::https::run(options),
        Benchmark::OnSale(options) => on_sale::run(options),
        Benchmark::Overload => overload::run(),
        Benchmark::Soak(options) => soak::run(options),
        Benchmark::Store => store::run(),
        Benchmark::Packet(options) => packet::run(options),
        Benchmark::Replay(options) => replay::run(options),
    }
}
