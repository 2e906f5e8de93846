//! A client's transport, with read-ahead, activity tracking and a lingering close.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::time::{Sleep, sleep};

use crate::activity::Activity;
use crate::request_line::{Rewrite, TargetScanner};
use crate::transport::Transport;

/// Most requests fit, so reading ahead costs no call of its own.
pub const READ_AHEAD: usize = 4000;
/// How long input is read and dropped before closing. Closing on unread input sends a reset,
/// which can destroy a refusal before the client has read it.
pub const LINGER: Duration = Duration::from_secs(5);

pub struct ClientIo {
    stream: Transport,
    /// What has been read ahead, and is given back first.
    pub buffered: BytesMut,
    activity: Arc<Activity>,
    /// `None` for HTTP/2, whose frames between requests begin no head.
    scanner: Option<TargetScanner>,
    must_linger: bool,
    lingering: Option<Pin<Box<Sleep>>>,
}

impl ClientIo {
    pub fn new(
        stream: Transport,
        buffered: BytesMut,
        activity: Arc<Activity>,
        http1: bool,
    ) -> Self {
        Self {
            stream,
            buffered,
            activity,
            scanner: http1.then(TargetScanner::default),
            must_linger: false,
            lingering: None,
        }
    }

    /// Writes the fast path's last response, to leave in one segment with the connection's end.
    pub async fn write_last(&mut self, response: &[u8]) -> io::Result<()> {
        self.stream.cork()?;
        self.write_all(response).await?;
        // A plain socket needs only to be dropped.
        match self.stream {
            Transport::Tls(_) => self.shutdown().await,
            _ => Ok(()),
        }
    }

    /// Reads more into `buffered`.
    pub async fn read_ahead(&mut self) -> io::Result<usize> {
        self.buffered.reserve(READ_AHEAD);
        self.stream.read_buf(&mut self.buffered).await
    }
}

impl AsyncRead for ClientIo {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let start = buffer.filled().len();
        loop {
            let room = buffer.remaining();
            if self.buffered.is_empty() {
                ready!(Pin::new(&mut self.stream).poll_read(cx, buffer))?;
            } else if self.buffered.len() <= room {
                buffer.put_slice(&std::mem::take(&mut self.buffered));
            } else {
                buffer.put_slice(&self.buffered[..room]);
                self.buffered.advance(room);
            }
            let (input, starts_head) = (&buffer.filled()[start..], !self.activity.may_have_input());
            let Some(scanner) = self.scanner.as_mut().filter(|_| !input.is_empty()) else {
                return Poll::Ready(Ok(()));
            };
            self.buffered = match scanner.scan(input, starts_head) {
                Some(Rewrite::Escaped(input)) => [&input[..], &self.buffered].concat()[..].into(),
                Some(Rewrite::TooLong(input)) => {
                    (self.scanner, self.must_linger) = (None, true);
                    input[..].into()
                }
                None => {
                    self.activity.head_begun();
                    return Poll::Ready(Ok(()));
                }
            };
            buffer.set_filled(start);
        }
    }
}

impl AsyncWrite for ClientIo {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        slices: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.stream).poll_write_vectored(cx, slices);
        self.activity.wrote(written.is_pending());
        written
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        let flushed = Pin::new(&mut self.stream).poll_flush(cx);
        self.activity.wrote(flushed.is_pending());
        flushed
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        let deadline = match &mut this.lingering {
            Some(deadline) => deadline,
            none => {
                ready!(Pin::new(&mut this.stream).poll_shutdown(cx))?;
                if !this.must_linger && !this.activity.may_have_input() {
                    return Poll::Ready(Ok(()));
                }
                none.insert(Box::pin(sleep(LINGER)))
            }
        };
        let mut discarded = [std::mem::MaybeUninit::uninit(); 16_384];
        while deadline.as_mut().poll(cx).is_pending() {
            let mut discarded = ReadBuf::uninit(&mut discarded);
            ready!(Pin::new(&mut this.stream).poll_read(cx, &mut discarded))?;
            if discarded.filled().is_empty() {
                break;
            }
        }
        Poll::Ready(Ok(()))
    }
}
