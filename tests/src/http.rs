//! HTTP/1.1 byte by byte, so that tests can send what no library would: a client, an application
//! to put behind the limiter, and the daemon.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, RwLock, RwLockWriteGuard};
use std::{fs, io, thread};

use crate::{Background, Outcome, PATIENCE, children, eventually};

/// A request or a response.
#[derive(Clone, Debug, Default)]
pub struct Message {
    pub first_line: String,
    /// Names are in lower case.
    pub headers: Vec<(String, String)>,
    pub body: String,
}

impl Message {
    pub fn status(&self) -> u16 {
        let status = self.first_line.split(' ').nth(1);
        status
            .and_then(|it| it.parse().ok())
            .expect(&self.first_line)
    }

    /// All of a header's lines as one; empty if there is none.
    pub fn header(&self, name: &str) -> String {
        let lines = self.headers.iter().filter(|header| header.0 == name);
        lines
            .map(|header| &*header.1)
            .collect::<Vec<_>>()
            .join(", ")
    }
}

pub struct Connection<S = TcpStream>(pub BufReader<S>);

impl Connection {
    pub fn to(address: impl Into<SocketAddr>) -> Self {
        Self::over(TcpStream::connect(address.into()).expect("connecting"))
    }

    pub fn over(stream: TcpStream) -> Self {
        stream.set_read_timeout(Some(PATIENCE)).expect("a timeout");
        stream.set_nodelay(true).expect("no delay");
        Self(BufReader::new(stream))
    }
}

impl<S: Read + Write> Connection<S> {
    /// Sends `text` as it is.
    pub fn send(&mut self, text: &str) -> &mut Self {
        self.0
            .get_mut()
            .write_all(text.as_bytes())
            .expect("sending");
        self
    }

    /// Sends a request such as `GET /`, with a `Host` unless `headers` has one, and reads the response.
    #[track_caller]
    pub fn ask(&mut self, request: &str, headers: &[&str]) -> Message {
        self.send(&head(request, headers)).response()
    }

    #[track_caller]
    pub fn response(&mut self) -> Message {
        self.read().expect("a response")
    }

    pub fn read(&mut self) -> io::Result<Message> {
        let mut message = self.read_head()?;
        if message.header("transfer-encoding") == "chunked" {
            while let size @ 1.. =
                usize::from_str_radix(&self.line()?, 16).map_err(io::Error::other)?
            {
                message.body += &self.take(size)?;
                self.line()?;
            }
            while !self.line()?.is_empty() {}
        } else if let Ok(length) = message.header("content-length").parse() {
            message.body = self.take(length)?;
        }
        Ok(message)
    }

    pub fn read_head(&mut self) -> io::Result<Message> {
        let mut message = Message {
            first_line: self.line()?,
            ..Message::default()
        };
        while let Some((name, value)) = self.line()?.split_once(':') {
            message
                .headers
                .push((name.to_lowercase(), value.trim().to_owned()));
        }
        Ok(message)
    }

    pub fn line(&mut self) -> io::Result<String> {
        let mut line = String::new();
        match self.0.read_line(&mut line)? {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            _ => Ok(line.trim_end().to_owned()),
        }
    }

    fn take(&mut self, length: usize) -> io::Result<String> {
        let mut bytes = vec![0; length];
        self.0.read_exact(&mut bytes)?;
        String::from_utf8(bytes).map_err(io::Error::other)
    }

    /// Reads until the other end closes, and says how many bytes came first.
    #[track_caller]
    pub fn until_closed(&mut self) -> u64 {
        io::copy(&mut self.0, &mut io::sink()).unwrap_or_else(|error| {
            assert_eq!(error.kind(), io::ErrorKind::ConnectionReset);
            0
        })
    }
}

/// The head of a request such as `GET /`, with a `Host` unless `headers` has one.
pub fn head(request: &str, headers: &[&str]) -> String {
    let has_host = headers.iter().any(|header| header.starts_with("Host:"));
    let host = if has_host {
        ""
    } else {
        "Host: shop.example\r\n"
    };
    let lines: String = headers
        .iter()
        .map(|header| format!("{header}\r\n"))
        .collect();
    format!("{request} HTTP/1.1\r\n{host}{lines}\r\n")
}

/// Answers each request with the status that `answer` gives, on a thread for each connection.
pub fn serve(listener: TcpListener, answer: impl Fn(Message) -> u16 + Send + Sync + 'static) {
    let converse = Arc::new(move |mut connection: Connection| -> io::Result<()> {
        loop {
            let status = answer(connection.read()?);
            let response = format!("HTTP/1.1 {status} -\r\nContent-Length: 6\r\n\r\nhello\n");
            connection.0.get_mut().write_all(response.as_bytes())?;
        }
    });
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let converse = Arc::clone(&converse);
            thread::spawn(move || converse(Connection::over(stream)));
        }
    });
}

/// An application that keeps the requests that reach it. It answers with the status in a request's
/// `X-Status`, or else 200.
#[derive(Clone, Default)]
pub struct App {
    seen: Arc<Mutex<Vec<Message>>>,
    gate: Arc<RwLock<()>>,
}

impl App {
    pub fn serve(listener: TcpListener) -> Self {
        let app = Self::default();
        let shared = app.clone();
        serve(listener, move |request| shared.answer(request));
        app
    }

    /// Keeps the request, and gives the status to answer with.
    pub fn answer(&self, request: Message) -> u16 {
        let status = request.header("x-status").parse().unwrap_or(200);
        self.seen.lock().expect("the requests").push(request);
        drop(self.gate.read());
        status
    }

    pub fn seen(&self) -> Vec<Message> {
        self.seen.lock().expect("the requests").clone()
    }

    /// No request is answered until the guard is dropped.
    pub fn hold(&self) -> RwLockWriteGuard<'_, ()> {
        self.gate.write().expect("the gate")
    }
}

/// `limiter run`, killed on drop.
pub struct Daemon {
    pub process: Background,
    log: tempfile::NamedTempFile,
}

impl Daemon {
    /// Returns once it serves.
    pub fn start(command: &mut Command) -> Self {
        let log = tempfile::NamedTempFile::new().expect("a log file");
        let output = log.as_file().try_clone().expect("the log file");
        let process = command.stdout(Stdio::null()).stderr(output).background();
        let mut daemon = Self { process, log };
        eventually("the daemon runs", || {
            let ended = daemon.process.0.try_wait().expect("the daemon's status");
            assert!(ended.is_none(), "the daemon ended:\n{}", daemon.log());
            daemon.log().contains("running")
        });
        daemon
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.log.path()).expect("the log")
    }

    /// The ids of the processes that it has started.
    pub fn children(&self) -> Vec<u32> {
        children(self.process.0.id())
    }

    /// The id of the process that parses HTTP.
    pub fn http_process(&self) -> Option<u32> {
        self.children().pop()
    }
}
