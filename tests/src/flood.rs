//! Frames sent from a thread of their own, as fast as it can or at a set rate.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::address::INTERFACE;
use crate::{Namespace, PATIENCE, packet_socket};

/// It ends when stopped or dropped, and by itself after [`PATIENCE`].
pub struct Flood {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<Sent>>,
}

#[derive(Default)]
struct Shared {
    stop: AtomicBool,
    frames: AtomicU64,
}

/// What the link accepted, and when the first and last sends happened.
#[derive(Clone, Copy, Debug)]
pub struct Sent {
    pub frames: u64,
    pub start: Instant,
    pub end: Instant,
}

impl Flood {
    /// Sends what `next_frame` makes out of `eth0`, flat out. It runs on the sending thread.
    pub fn start(from: &Namespace, next_frame: impl FnMut() -> Vec<u8> + Send + 'static) -> Self {
        Self::paced(from, Duration::ZERO, next_frame)
    }

    /// Sends a frame every `gap`, and catches up after a stall.
    pub fn paced(
        from: &Namespace,
        gap: Duration,
        mut next_frame: impl FnMut() -> Vec<u8> + Send + 'static,
    ) -> Self {
        let socket = packet_socket(from, INTERFACE);
        let shared = Arc::<Shared>::default();
        let state = Arc::clone(&shared);
        let thread = thread::spawn(move || {
            let start = Instant::now();
            let (mut frames, mut due) = (0, start);
            loop {
                let now = Instant::now();
                if state.stop.load(Relaxed) || now - start > PATIENCE {
                    return Sent {
                        frames,
                        start,
                        end: now,
                    };
                }
                if now < due {
                    thread::sleep(due - now);
                    continue;
                }
                match socket.send(&next_frame()) {
                    Ok(_) => {
                        frames += 1;
                        due += gap;
                        state.frames.store(frames, Relaxed);
                    }
                    // The receiver's ring is full, and it may be waiting for this CPU.
                    Err(error) if error.raw_os_error() == Some(nix::libc::ENOBUFS) => {
                        thread::yield_now();
                    }
                    Err(error) => panic!("flooding: {error}"),
                }
            }
        });
        Self {
            shared,
            thread: Some(thread),
        }
    }

    pub fn frames_so_far(&self) -> u64 {
        self.shared.frames.load(Relaxed)
    }

    pub fn stop(mut self) -> Sent {
        self.shared.stop.store(true, Relaxed);
        let thread = self.thread.take().expect("only `stop` takes the thread");
        thread.join().expect("the flood's thread")
    }
}

impl Drop for Flood {
    fn drop(&mut self) {
        self.shared.stop.store(true, Relaxed);
        if let Some(thread) = self.thread.take() {
            // Its panic has been printed, and a second one here would abort the whole run.
            let _ = thread.join();
        }
    }
}
