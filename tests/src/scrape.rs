//! A distributed scrape of `examples/scraped-shop.toml`, with Chromium as the customers.
//!
//! Each customer is a host name, and so has its own cookies. The application's page sends the one
//! browser on to the next.

use std::io::{self, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use crate::browser::browse;
use crate::http::{Connection, head};
use crate::{Lab, PATIENCE};

const ADDRESSES: u32 = 50_000;
const PROXY: (Ipv4Addr, u16) = (Ipv4Addr::LOCALHOST, 8080);
/// The scrape sends this many requests at a time.
const BATCH: u32 = 20;

pub struct Scraped {
    /// For each new customer, the time from leaving the last page to reaching the application.
    pub new: Vec<Duration>,
    /// How many of them solved a challenge.
    pub solved: usize,
    pub returning_challenged: usize,
    pub sent: u32,
    pub admitted: u32,
    pub lasted: Duration,
}

/// `returning` customers shop before the scrape and again during it, and then `new` ones arrive,
/// or more until one is challenged. The proxy must be running on the lab's host.
pub fn scrape(lab: &Lab, per_second: u32, returning: usize, new: usize) -> Scraped {
    let (arrivals, resume) = shop(lab.host.listen(([127, 0, 0, 1], 3000)));
    let url = |name: &str| format!("http://{name}.shop.example:{}/search", PROXY.1);
    let _browser = browse(
        lab.host.command("chromium"),
        &lab.path("chromium"),
        &url("first"),
    );
    let arrival = || {
        arrivals
            .recv_timeout(PATIENCE)
            .expect("the customer gets a page")
    };
    let visit = |name: String| {
        let left = Instant::now();
        resume.send(url(&name)).expect("the shop");
        (arrival(), left.elapsed())
    };
    arrival();
    (0..returning).for_each(|number| drop(visit(format!("old{number}"))));

    let (is_over, proxy) = (
        Arc::new(AtomicBool::new(false)),
        lab.host.run(|| Connection::to(PROXY)),
    );
    let (start, (pressing, pressed)) = (Instant::now(), mpsc::channel());
    let stop = is_over.clone();
    let scraper = thread::spawn(move || send(proxy, per_second, &pressing, &stop));
    pressed
        .recv_timeout(PATIENCE)
        .expect("the scrape uses up the rule");
    let is_free_pass = |cookie: &str| cookie.starts_with("limiter-pass=00");
    let returned = (0..returning).map(|number| visit(format!("old{number}")).0);
    let returning_challenged = returned.filter(|cookie| !is_free_pass(cookie)).count();
    let is_solved = |visit: &(String, Duration)| visit.0.contains('.');
    let (mut visits, began) = (Vec::new(), Instant::now());
    // While the scraper stalls, the rule earns tokens, and a customer meets no challenge.
    while visits.len() < new || !visits.iter().any(is_solved) && began.elapsed() < PATIENCE {
        visits.push(visit(format!("new{}", visits.len())));
    }
    is_over.store(true, Relaxed);
    let (sent, admitted) = scraper.join().expect("the scraper");
    Scraped {
        solved: visits.iter().filter(|it| is_solved(it)).count(),
        new: visits.into_iter().map(|it| it.1).collect(),
        returning_challenged,
        sent,
        admitted,
        lasted: start.elapsed(),
    }
}

/// Reports each customer's cookie, and holds their page until it is told where to send them.
fn shop(listener: TcpListener) -> (mpsc::Receiver<String>, mpsc::Sender<String>) {
    let ((arrived, arrivals), (resume, next)) = (mpsc::channel(), mpsc::channel::<String>());
    let next = Mutex::new(next);
    let converse = Arc::new(move |mut connection: Connection| -> io::Result<()> {
        loop {
            let (request, mut page) = (connection.read()?, String::new());
            if request.first_line.starts_with("GET /search ") {
                arrived
                    .send(request.header("cookie"))
                    .map_err(io::Error::other)?;
                let url = next
                    .lock()
                    .expect("the URLs")
                    .recv()
                    .map_err(io::Error::other)?;
                page = format!("<script>location.replace('{url}')</script>");
            }
            let head = "HTTP/1.1 200 OK\r\nContent-Type: text/html\r\nContent-Length";
            let response = format!("{head}: {}\r\n\r\n{page}", page.len());
            connection.0.get_mut().write_all(response.as_bytes())?;
        }
    });
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let converse = Arc::clone(&converse);
            thread::spawn(move || converse(Connection::over(stream)));
        }
    });
    (arrivals, resume)
}

/// Every other batch comes from the addresses of the last, with the cookies that they were given.
/// Gives how many requests were sent, and how many admitted.
fn send(
    mut proxy: Connection,
    per_second: u32,
    pressing: &mpsc::Sender<()>,
    is_over: &AtomicBool,
) -> (u32, u32) {
    let (start, mut sent, mut admitted) = (Instant::now(), 0, 0);
    let mut cookies = vec![String::new(); BATCH as usize];
    while !is_over.load(Relaxed) {
        let due = Duration::from_secs(sent.into()) / per_second;
        thread::sleep(due.saturating_sub(start.elapsed()));
        let request = |(place, cookie): (u32, &String)| {
            let number = (sent / (2 * BATCH) * BATCH + place) % ADDRESSES;
            let from = format!(
                "X-Forwarded-For: {}",
                Ipv4Addr::from_bits(0xc612_0000 + 2 * number)
            );
            let cookie = format!("Cookie: theme=dark; {cookie}");
            head("GET /search?q=1", &[&from, "Accept: text/html", &cookie])
        };
        proxy.send(&(0..).zip(&cookies).map(request).collect::<String>());
        sent += BATCH;
        for cookie in &mut cookies {
            let response = proxy.response();
            admitted += u32::from(response.status() == 200);
            let line = response.header("set-cookie");
            let kept = line.split(';').next().filter(|_| sent % (2 * BATCH) != 0);
            kept.unwrap_or_default().clone_into(cookie);
        }
        // By now the difficulty has followed the pressure.
        if sent - admitted > 2 * per_second {
            let _ = pressing.send(());
        }
    }
    (sent, admitted)
}
