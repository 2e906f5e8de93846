//! `replay` and `advise` beside GoAccess, on one generated access log.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::net::Ipv4Addr;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use limiter_tests::limiter_binary;

use crate::report::{self, Target};

const POLICY: &str = "[[http]]\nname = \"site\"\nrate = \"10/s\"\nburst = 10\n";
const CALLERS: u32 = 100_000;
const VISITS_A_SECOND: u32 = 10;

#[derive(clap::Args)]
pub struct Options {
    /// The length of the log
    #[arg(long, default_value_t = 10_000_000)]
    lines: u64,
}

struct Cost {
    seconds: f64,
    cpu_seconds: f64,
    megabytes: f64,
}

pub fn run(options: Options) -> Result<()> {
    let folder = tempfile::tempdir_in("/var/tmp")?;
    let [log, short_log, policy] =
        ["access.log", "short.log", "limiter.toml"].map(|name| folder.path().join(name));
    fs::write(&policy, POLICY)?;
    write_log(&log, options.lines)?;
    write_log(&short_log, options.lines / 4)?;
    let limiter = |command: &str, log: &Path| {
        measure(
            Command::new(limiter_binary())
                .arg(command)
                .arg(log)
                .arg("--config")
                .arg(&policy),
        )
    };

    let size = fs::metadata(&log)?.len() / 1_000_000;
    report::heading(&format!(
        "An access log of {} lines ({size} MB) from {CALLERS} callers",
        options.lines
    ));
    let (replay, advise) = (limiter("replay", &log)?, limiter("advise", &log)?);
    let shorter = [
        limiter("replay", &short_log)?,
        limiter("advise", &short_log)?,
    ];
    let goaccess = measure(Command::new("goaccess").arg(&log).args([
        "--no-global-config",
        "--log-format=COMBINED",
        "--process-and-exit",
        "--no-progress",
    ]))?;
    for (name, cost) in [
        ("GoAccess", &goaccess),
        ("replay", &replay),
        ("advise", &advise),
    ] {
        report::figure(name, cost.seconds, "s");
        report::figure(&format!("{name}, CPU time"), cost.cpu_seconds, "s");
        report::figure(&format!("{name}, peak memory"), cost.megabytes, "MB");
    }
    for ((name, cost, least), shorter) in [("replay", replay, 10.0), ("advise", advise, 5.0)]
        .into_iter()
        .zip(shorter)
    {
        report::ratio(
            &format!("GoAccess / {name}"),
            goaccess.seconds / cost.seconds,
            Target::AtLeast(least),
        );
        report::ratio(
            &format!("GoAccess / {name}, CPU time"),
            goaccess.cpu_seconds / cost.cpu_seconds,
            Target::None,
        );
        report::ratio(
            &format!("{name}'s memory / that for a quarter of the lines"),
            cost.megabytes / shorter.megabytes,
            Target::None,
        );
    }
    Ok(())
}

fn measure(command: &mut Command) -> Result<Cost> {
    let start = Instant::now();
    let child = command
        .stdout(Stdio::null())
        .spawn()
        .with_context(|| format!("cannot run {command:?}"))?;
    let mut status = 0;
    // SAFETY: all zeros is a valid `rusage`, and both pointers outlive the call.
    let (waited, usage) = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        (
            libc::wait4(child.id() as i32, &mut status, 0, &mut usage),
            usage,
        )
    };
    ensure!(waited > 0 && status == 0, "{command:?} failed");
    let seconds = |time: libc::timeval| time.tv_sec as f64 + time.tv_usec as f64 / 1e6;
    Ok(Cost {
        seconds: start.elapsed().as_secs_f64(),
        cpu_seconds: seconds(usage.ru_utime) + seconds(usage.ru_stime),
        megabytes: usage.ru_maxrss as f64 * 1024.0 / 1e6,
    })
}

/// A shop's log: shoppers fetch a page and its images, and crawlers fetch pages that seldom repeat.
/// Some lines are written up to three seconds late.
fn write_log(path: &Path, lines: u64) -> io::Result<()> {
    let mut out = BufWriter::with_capacity(1 << 20, File::create(path)?);
    let mut random = fastrand::Rng::with_seed(1);
    let (mut written, mut visit) = (0, 0);
    while written < lines {
        visit += 1;
        let late = if random.u8(..20) == 0 {
            random.u32(1..=3)
        } else {
            0
        };
        let second = 1_800_000_000 + i64::from(visit / VISITS_A_SECOND) - i64::from(late);
        let time = jiff::Timestamp::from_second(second).map_err(io::Error::other)?;
        let time = time.strftime("%d/%b/%Y:%H:%M:%S %z").to_string();
        let popular = |random: &mut fastrand::Rng, most: f64| (most * random.f64().powi(3)) as u32;
        let (caller, page, images, agent) = if random.u8(..10) < 7 {
            let page = format!(
                "/filter/b{},p{}?page={}",
                random.u16(..900),
                random.u16(..900),
                random.u8(..9)
            );
            let agent =
                "Mozilla/5.0 (compatible; ExampleBot/2.1; +http://crawler.example/bot.html)";
            (random.u32(..200), page, 0, agent.to_owned())
        } else {
            let caller = random.u32(200..CALLERS);
            let agent = format!(
                "Mozilla/5.0 (Linux; Android 14; Model-{}) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/{}.0.0.0 Mobile Safari/537.36",
                caller % 97,
                100 + caller % 41,
            );
            (
                caller,
                format!("/product/{}", popular(&mut random, 20_000.0)),
                popular(&mut random, 40.0),
                agent,
            )
        };
        let address = Ipv4Addr::from_bits(Ipv4Addr::new(100, 64, 0, 0).to_bits() + 37 * caller);
        for request in (0..=images).take((lines - written) as usize) {
            let (target, referer) = match request {
                0 => (page.clone(), "-".to_owned()),
                _ => (
                    format!("/image/{}/product/200x200", popular(&mut random, 60_000.0)),
                    format!("https://shop.example{page}"),
                ),
            };
            let bytes = random.u32(500..40_000);
            writeln!(
                out,
                r#"{address} - - [{time}] "GET {target} HTTP/1.1" 200 {bytes} "{referer}" "{agent}""#
            )?;
            written += 1;
        }
    }
    out.into_inner()?.sync_all()
}
