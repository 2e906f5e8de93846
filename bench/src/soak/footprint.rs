//! The resident memory and open descriptors of the daemon's processes, over time.

use std::collections::BTreeMap;
use std::fs;

use limiter_tests::http::Daemon;
use limiter_tests::resident_kilobytes;

/// The allocator's own drift.
const MEMORY_SLACK_PERCENT: u64 = 5;
/// Connections that come and go: the fresh client's, and those to the application.
const DESCRIPTOR_SLACK: u64 = 4;

#[derive(Clone, Copy)]
struct Sample {
    kilobytes: u64,
    descriptors: u64,
}

/// By process id and subcommand.
#[derive(Default)]
pub struct Footprints {
    processes: BTreeMap<(u32, String), Vec<Sample>>,
    samples: usize,
}

impl Footprints {
    pub fn sample(&mut self, daemon: &Daemon) {
        self.samples += 1;
        for id in [vec![daemon.process.0.id()], daemon.children()].concat() {
            if let Some((name, sample)) = read(id) {
                self.processes.entry((id, name)).or_default().push(sample);
            }
        }
    }

    /// Prints each third's medians, and says whether the last is level with the middle one.
    pub fn judge(&self) -> bool {
        println!("  {:<48}{:>10}{:>10}{:>10}", "", "warm-up", "middle", "end");
        let mut is_flat = true;
        for ((id, name), samples) in &self.processes {
            if samples.len() < self.samples {
                println!("  limiter {name}, process {id}, did not last the whole run");
                is_flat = false;
                continue;
            }
            let memory = medians_of_thirds(samples, |it| it.kilobytes);
            let slack = memory[1] * MEMORY_SLACK_PERCENT / 100;
            is_flat &= row(&format!("{name}: kB resident"), memory, slack);
            let open = medians_of_thirds(samples, |it| it.descriptors);
            is_flat &= row(&format!("{name}: descriptors"), open, DESCRIPTOR_SLACK);
        }
        is_flat
    }
}

fn read(id: u32) -> Option<(String, Sample)> {
    let arguments = fs::read_to_string(format!("/proc/{id}/cmdline")).ok()?;
    let sample = Sample {
        kilobytes: resident_kilobytes(id)?,
        descriptors: fs::read_dir(format!("/proc/{id}/fd")).ok()?.count() as u64,
    };
    Some((arguments.split('\0').nth(1)?.to_owned(), sample))
}

fn medians_of_thirds(samples: &[Sample], value: fn(&Sample) -> u64) -> [u64; 3] {
    [0, 1, 2].map(|third| {
        let [from, to] = [third, third + 1].map(|it| it * samples.len() / 3);
        let mut values: Vec<_> = samples[from..to].iter().map(value).collect();
        values.sort_unstable();
        values[values.len() / 2]
    })
}

fn row(what: &str, [warm_up, middle, end]: [u64; 3], slack: u64) -> bool {
    let is_flat = end <= middle + slack;
    let verdict = if is_flat { "flat" } else { "GREW" };
    println!("  limiter {what:<40}{warm_up:>10}{middle:>10}{end:>10}   {verdict}");
    is_flat
}
