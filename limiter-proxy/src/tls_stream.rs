//! A server's TLS connection as an async stream.
//!
//! Reading drives the handshake, and what rustls has to say leaves only with a write or before a
//! wait for input. So a session ticket and a first response can share a segment, where
//! tokio-rustls would send each by itself.

use std::io::{self, BufRead, ErrorKind, IoSlice, Read, Write};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, BytesMut};
use rustls::ServerConnection;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

pub struct TlsStream<S> {
    pub socket: S,
    /// What had been read from the socket before.
    early: BytesMut,
    conn: ServerConnection,
    /// Waits for its alert to leave.
    failure: Option<rustls::Error>,
}

impl<S: AsyncWrite + Unpin> TlsStream<S> {
    pub fn new(socket: S, early: BytesMut, conn: ServerConnection) -> Self {
        Self {
            socket,
            early,
            conn,
            failure: None,
        }
    }

    fn poll_send(&mut self, cx: &mut Context) -> Poll<io::Result<()>> {
        while self.conn.wants_write() {
            let mut socket = Polled(&mut self.socket, cx);
            if ready!(pending_if_blocked(self.conn.write_tls(&mut socket)))? == 0 {
                return Poll::Ready(Err(ErrorKind::WriteZero.into()));
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncRead for TlsStream<S> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        loop {
            if let Some(error) = this.failure.clone() {
                let _ = ready!(this.poll_send(cx));
                return Poll::Ready(Err(io::Error::new(ErrorKind::InvalidData, error)));
            }
            if let Poll::Ready(plain) = pending_if_blocked(this.conn.reader().into_first_chunk())? {
                let length = plain.len().min(buffer.remaining());
                buffer.put_slice(&plain[..length]);
                this.conn.reader().consume(length);
                return Poll::Ready(Ok(()));
            }
            if this.early.is_empty() {
                // A client that does not read may still write.
                let _ = this.poll_send(cx)?;
                let mut socket = Polled(&mut this.socket, cx);
                ready!(pending_if_blocked(this.conn.read_tls(&mut socket)))?;
            } else {
                this.conn.read_tls(&mut (&mut this.early).reader())?;
                if this.early.is_empty() {
                    // Frees its room.
                    this.early = BytesMut::new();
                }
            }
            this.failure = this.conn.process_new_packets().err();
        }
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for TlsStream<S> {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    /// Only fills rustls's buffer, of 64 KiB. A flush sends it, or a write that finds it full.
    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        slices: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        loop {
            match self.conn.writer().write_vectored(slices)? {
                0 if self.conn.wants_write() => ready!(self.poll_send(cx))?,
                written => return Poll::Ready(Ok(written)),
            }
        }
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        self.poll_send(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        // rustls queues it only once.
        self.conn.send_close_notify();
        ready!(self.poll_send(cx))?;
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}

/// A socket as rustls takes it, with `WouldBlock` for `Pending`.
struct Polled<'a, 'b, S>(&'a mut S, &'a mut Context<'b>);

impl<S: AsyncRead + Unpin> Read for Polled<'_, '_, S> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut buffer = ReadBuf::new(buffer);
        blocked_if_pending(Pin::new(&mut *self.0).poll_read(self.1, &mut buffer))?;
        Ok(buffer.filled().len())
    }
}

impl<S: AsyncWrite + Unpin> Write for Polled<'_, '_, S> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, slices: &[IoSlice]) -> io::Result<usize> {
        blocked_if_pending(Pin::new(&mut *self.0).poll_write_vectored(self.1, slices))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn blocked_if_pending<T>(polled: Poll<io::Result<T>>) -> io::Result<T> {
    match polled {
        Poll::Ready(result) => result,
        Poll::Pending => Err(ErrorKind::WouldBlock.into()),
    }
}

fn pending_if_blocked<T>(result: io::Result<T>) -> Poll<io::Result<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Poll::Pending,
        result => Poll::Ready(result),
    }
}
