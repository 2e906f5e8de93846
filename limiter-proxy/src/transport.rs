//! The one stream type of client and upstream connections.

use std::cell::RefCell;
use std::io::{self, IoSlice};
use std::os::fd::OwnedFd;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use limiter_policy::http::Upstream;
use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpStream, UnixStream};

use crate::socket::set_tcp_options;
use crate::tls_stream::TlsStream;

/// The most that is buffered for each direction of each connection.
pub const MAX_BUFFER: usize = 256 * 1024;
/// Up to here, copying the pieces together costs less than `writev`'s path through the file layer.
const MAX_COALESCED: usize = 8 * 1024;
const CONNECT_RETRY: Duration = Duration::from_millis(10);

pub enum Transport {
    Tcp(TcpStream),
    Unix(UnixStream),
    Tls(Box<TlsStream<Self>>),
}

/// Calls a method of the pinned stream inside.
macro_rules! delegate {
    ($transport:ident.$method:ident($($argument:expr),*)) => {
        match &mut *$transport {
            Transport::Tcp(stream) => Pin::new(stream).$method($($argument),*),
            Transport::Unix(stream) => Pin::new(stream).$method($($argument),*),
            Transport::Tls(stream) => Pin::new(stream).$method($($argument),*),
        }
    };
}

impl Transport {
    /// Registers a socket that has been accepted.
    pub fn accepted(socket: OwnedFd, is_unix: bool) -> io::Result<Self> {
        match is_unix {
            true => UnixStream::from_std(socket.into()).map(Self::Unix),
            false => TcpStream::from_std(socket.into()).map(Self::Tcp),
        }
    }

    /// Holds back what does not fill a TCP segment, until the connection is closed.
    pub fn cork(&self) -> io::Result<()> {
        match self {
            Self::Tcp(stream) => SockRef::from(stream).set_tcp_cork(true),
            Self::Unix(_) => Ok(()),
            Self::Tls(stream) => stream.socket.cork(),
        }
    }

    pub async fn connect(upstream: &Upstream) -> io::Result<Self> {
        match upstream {
            Upstream::Tcp(authority) => {
                let stream = TcpStream::connect(authority).await?;
                set_tcp_options((&stream).into())?;
                Ok(Self::Tcp(stream))
            }
            Upstream::Unix(path) => loop {
                match UnixStream::connect(path).await {
                    // Its backlog is full. TCP would retry by itself.
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                        tokio::time::sleep(CONNECT_RETRY).await;
                    }
                    connected => return connected.map(Self::Unix),
                }
            },
        }
    }
}

impl AsyncRead for Transport {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        delegate!(self.poll_read(cx, buffer))
    }
}

impl AsyncWrite for Transport {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        delegate!(self.poll_write(cx, bytes))
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        slices: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        thread_local!(static JOINED: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) });
        match slices {
            [only] => self.poll_write(cx, only),
            // rustls joins the pieces as it encrypts them.
            _ if matches!(*self, Self::Tls(_))
                || slices.iter().map(|slice| slice.len()).sum::<usize>() > MAX_COALESCED =>
            {
                delegate!(self.poll_write_vectored(cx, slices))
            }
            _ => JOINED.with_borrow_mut(|joined| {
                joined.clear();
                slices
                    .iter()
                    .for_each(|slice| joined.extend_from_slice(slice));
                self.poll_write(cx, joined)
            }),
        }
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        delegate!(self.poll_flush(cx))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        delegate!(self.poll_shutdown(cx))
    }
}
