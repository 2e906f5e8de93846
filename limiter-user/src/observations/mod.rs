//! What `limiter run` records of both tiers, so that `advise` needs no logs.

mod archive;
pub mod arrivals;

use std::collections::VecDeque;
use std::path::Path;
use std::str::FromStr;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::time::{Duration, Instant};

pub use archive::Archive;
use archive::Hour;
use arrivals::Arrival;
use jiff::Timestamp;
use limiter_analysis::history::{SECOND, Time};
use limiter_analysis::survey::{Survey, SurveyBuilder};
use limiter_policy::text::{TextError, parse_duration};

use crate::kernel::PacketSample;

/// Of each stream: the callers that an hour keeps, and those whose debts are followed.
const KEPT_CALLERS: usize = 2000;
const FOLLOWED_CALLERS: usize = 10_000;
/// The builders are emptied after this many events, which bounds the callers that they gain.
const EVENTS_BETWEEN_FOLDS: usize = 10_000;
const SAVE_EVERY: Duration = Duration::from_secs(60);
const WAITING_BATCHES: usize = 16;
/// Two seconds of packet samples, which is longer than `[auto]` takes to find a flood.
const HELD_BATCHES: usize = 8;

enum Work {
    Requests(Vec<Arrival>),
    Packets(Vec<PacketSample>),
    Save(Box<dyn FnOnce() + Send>),
}

/// How long observations are kept; `None` for no recording.
#[derive(Clone, Copy)]
pub struct Keep(Option<Duration>);

impl FromStr for Keep {
    type Err = TextError;

    fn from_str(text: &str) -> Result<Self, TextError> {
        (text != "off")
            .then(|| parse_duration(text))
            .transpose()
            .map(Self)
    }
}

/// Records on a thread of its own, so that a slow disk never holds the daemon up.
pub struct Recorder {
    sender: Option<SyncSender<Work>>,
    /// The latest batches, oldest first.
    held: VecDeque<Vec<PacketSample>>,
}

impl Recorder {
    pub fn start(state_dir: &Path, Keep(keep): Keep) -> Self {
        let sender = keep.map(|keep| {
            let (sender, receiver) = mpsc::sync_channel(WAITING_BATCHES);
            let archive = Archive::in_state(state_dir);
            std::thread::spawn(move || {
                Journal::open(archive, keep, Timestamp::now()).follow(&receiver)
            });
            sender
        });
        Self {
            sender,
            held: VecDeque::new(),
        }
    }

    pub fn requests(&self, arrivals: Vec<Arrival>) {
        self.send(Work::Requests(arrivals));
    }

    /// Advice is to learn from customers, so a flood is left out, and so are the moments before it was found.
    pub fn packets(&mut self, samples: Vec<PacketSample>, is_flooded: bool) {
        self.held.push_back(samples);
        if is_flooded {
            self.held.clear();
        }
        self.release_all_but(HELD_BATCHES);
    }

    fn release_all_but(&mut self, kept: usize) {
        let released = self.held.drain(..self.held.len().saturating_sub(kept));
        let samples = released.flatten().collect();
        self.send(Work::Packets(samples));
    }

    /// Calls `done` once all that it was given is on disk, or drops it if it cannot try.
    pub fn save(&mut self, done: impl FnOnce() + Send + 'static) {
        self.release_all_but(0);
        self.send(Work::Save(Box::new(done)));
    }

    /// What the thread has no time for is lost: protection comes first.
    fn send(&self, work: Work) {
        if let Some(sender) = &self.sender {
            let _ = sender.try_send(work);
        }
    }
}

struct Journal {
    archive: Archive,
    keep: Duration,
    hour: Hour,
    survey: Survey,
    is_saved: bool,
    /// Whether the last save failed, and that has been logged.
    is_failing: bool,
    requests: Timed,
    packets: Timed,
    unfolded: usize,
}

/// A builder, on a clock that runs forwards even when the date is set back.
#[derive(Default)]
struct Timed {
    builder: SurveyBuilder,
    time: Time,
}

impl Timed {
    fn advance(&mut self, utc: u64) -> Time {
        /// Threads and CPUs hand over their events a little out of order.
        const DISORDER: u64 = 2 * SECOND;
        const LONGEST_STEP: u64 = 86_400 * SECOND;
        if utc >= self.time.utc || self.time.utc - utc > DISORDER {
            let step = utc.saturating_sub(self.time.utc).min(LONGEST_STEP);
            self.time = Time {
                utc,
                monotonic: self.time.monotonic + step,
            };
        }
        self.time
    }
}

impl Journal {
    /// Carries on with this hour's file, if the last daemon left one.
    fn open(archive: Archive, keep: Duration, now: Timestamp) -> Self {
        let hour = Hour::of(now);
        Self {
            survey: archive.load(&hour).ok().flatten().unwrap_or_default(),
            archive,
            keep,
            hour,
            is_saved: true,
            is_failing: false,
            requests: Timed::default(),
            packets: Timed::default(),
            unfolded: 0,
        }
    }

    fn follow(mut self, work: &Receiver<Work>) {
        let mut due = Instant::now();
        loop {
            if Instant::now() >= due {
                self.save(Timestamp::now());
                due = Instant::now() + SAVE_EVERY;
            }
            match work.recv_timeout(due.saturating_duration_since(Instant::now())) {
                Ok(Work::Requests(arrivals)) => self.add_requests(arrivals),
                Ok(Work::Packets(samples)) => self.add_packets(samples),
                Ok(Work::Save(done)) => {
                    self.save(Timestamp::now());
                    done();
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    fn add_requests(&mut self, mut arrivals: Vec<Arrival>) {
        arrivals.sort_by_key(|arrival| arrival.utc);
        for arrival in arrivals {
            let time = self.requests.advance(arrival.utc);
            let builder = &mut self.requests.builder;
            let crawler = arrival.crawler.and_then(|name| builder.crawler(&name));
            builder.request(
                time,
                arrival.client,
                arrival.weight.max(1),
                arrival.static_kind,
                crawler,
            );
            self.count_event();
        }
    }

    fn add_packets(&mut self, mut samples: Vec<PacketSample>) {
        samples.sort_by_key(|sample| sample.at);
        for sample in samples {
            let time = self
                .packets
                .advance(sample.at.as_nanosecond().try_into().unwrap_or(0));
            let weight = sample.weight.clamp(1, u32::MAX.into()) as u32;
            self.packets
                .builder
                .packet(time, sample.source, weight, sample.traffic, sample.reason);
            self.count_event();
        }
    }

    fn count_event(&mut self) {
        self.unfolded += 1;
        if self.unfolded >= EVENTS_BETWEEN_FOLDS {
            self.fold();
        }
    }

    /// Moves what the builders hold into the hour's survey.
    fn fold(&mut self) {
        for timed in [&mut self.requests, &mut self.packets] {
            let survey = timed.builder.take(FOLLOWED_CALLERS);
            self.is_saved &= survey.span.is_none();
            self.survey.merge(survey);
        }
        self.survey.keep_heaviest(KEPT_CALLERS);
        self.unfolded = 0;
    }

    fn save(&mut self, now: Timestamp) {
        self.fold();
        // Expiring first makes room on a full disk.
        let mut outcome = self
            .archive
            .expire(now, self.keep)
            .map_err(anyhow::Error::from);
        if !self.is_saved {
            outcome = self.archive.save(&self.hour, &self.survey).and(outcome);
        }
        if let (Err(error), false) = (&outcome, self.is_failing) {
            tracing::warn!("observations are not being saved: {error:#}");
        }
        (self.is_saved, self.is_failing) = (outcome.is_ok(), outcome.is_err());
        if self.hour != Hour::of(now) {
            self.hour = Hour::of(now);
            // The date may have been set back to an hour that has a file.
            self.survey = self
                .archive
                .load(&self.hour)
                .ok()
                .flatten()
                .unwrap_or_default();
            self.is_saved = true;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::net::Ipv4Addr;

    use super::*;
    use limiter_analysis::survey::Stream;
    use limiter_common::traffic::Traffic;
    use limiter_common::verdict::Reason;

    const HOUR: Duration = Duration::from_secs(3600);

    fn start() -> Timestamp {
        "2027-01-15T08:00:00Z".parse().unwrap()
    }

    fn arrival(at: Timestamp, caller: u32) -> Arrival {
        Arrival {
            utc: at.as_nanosecond() as u64,
            client: Ipv4Addr::from_bits(0x6440_0000 + caller).into(),
            weight: 1,
            static_kind: None,
            crawler: Some(format!("x{caller}bot")),
        }
    }

    fn journal(folder: &Path, now: Timestamp) -> Journal {
        Journal::open(Archive::in_state(folder), 24 * HOUR, now)
    }

    #[test]
    fn a_flood_of_callers_leaves_a_small_file_that_still_holds_the_heavy_one() {
        const CALLERS: u32 = 60_000;
        let folder = tempfile::tempdir().unwrap();
        let mut journal = journal(folder.path(), start());
        for caller in 1..=CALLERS {
            let at = start() + Duration::from_micros(100) * caller;
            let heavy = caller.is_multiple_of(1000).then(|| arrival(at, 0));
            journal.add_requests([arrival(at, caller)].into_iter().chain(heavy).collect());
        }
        journal.save(start());
        let file = folder.path().join("observations/2027-01-15T08.survey");
        assert!(fs::metadata(file).unwrap().len() < 200_000);
        let (survey, _) = journal.archive.read(start(), None).unwrap();
        let crowd = &survey.streams[&Stream::Requests];
        assert_eq!(crowd.events, u64::from(CALLERS) + 60);
        assert!(crowd.count().abs_diff(CALLERS.into()) < 6000);
        assert_eq!(
            crowd
                .callers
                .values()
                .map(|demand| demand.busiest_minute)
                .max(),
            Some(60)
        );
    }

    #[test]
    fn the_moments_before_a_flood_was_found_are_not_recorded() {
        let (sender, work) = mpsc::sync_channel(100);
        let mut recorder = Recorder {
            sender: Some(sender),
            held: VecDeque::new(),
        };
        for tick in 0..20 {
            let sample = PacketSample {
                at: start(),
                source: Ipv4Addr::UNSPECIFIED.into(),
                weight: tick,
                traffic: Traffic::Udp,
                reason: Reason::Unmatched,
                rule: None,
                raw: bytemuck::Zeroable::zeroed(),
            };
            recorder.packets(vec![sample], (10..18).contains(&tick));
        }
        recorder.save(|| ());
        let packets = work.try_iter().flat_map(|it| match it {
            Work::Packets(samples) => samples,
            _ => Vec::new(),
        });
        assert_eq!(Vec::from_iter(packets.map(|it| it.weight)), [0, 1, 18, 19]);
    }

    #[test]
    fn hours_outlive_restarts_and_then_expire() {
        let folder = tempfile::tempdir().unwrap();
        let mut now = start();
        for half_hour in 0..60 {
            now = start() + HOUR / 2 * half_hour;
            let mut journal = journal(folder.path(), now);
            journal.add_requests(vec![arrival(now, half_hour)]);
            journal.save(now);
        }
        let archive = Archive::in_state(folder.path());
        let read = |since| {
            archive
                .read(now, since)
                .map(|(survey, unusable)| (survey.requests(), unusable))
                .unwrap()
        };
        assert_eq!([read(None), read(Some(2 * HOUR))], [(50, 0), (6, 0)]);
        fs::write(
            folder.path().join("observations/2027-01-16T13.survey"),
            b"LIMOBSV1\x01",
        )
        .unwrap();
        assert_eq!(read(None), (48, 1));
    }
}
