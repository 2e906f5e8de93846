//! Where the policy, the state and the kernel's pins live.

use std::path::PathBuf;

#[derive(clap::Args, Clone, Debug)]
#[command(next_help_heading = "Locations")]
pub struct Paths {
    /// The policy file
    #[arg(long, global = true, value_name = "FILE")]
    #[arg(env = "LIMITER_CONFIG", default_value = "/etc/limiter/limiter.toml")]
    pub config: PathBuf,
    /// Where live entries and the applied policy are kept
    #[arg(long, global = true, value_name = "DIR")]
    #[arg(env = "LIMITER_STATE_DIR", default_value = "/var/lib/limiter")]
    pub state_dir: PathBuf,
    /// Where programs and tables are pinned, on a BPF file system
    #[arg(long, global = true, value_name = "DIR")]
    #[arg(env = "LIMITER_PIN_DIR", default_value = "/sys/fs/bpf/limiter")]
    pub pin_dir: PathBuf,
}
