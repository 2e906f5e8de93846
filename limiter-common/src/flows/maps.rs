//! The tables of connection tracking, each a BPF map of its own.
//!
//! Each kind of record has its own table, so what a flood can create never evicts what a real
//! caller has earned. All are made of [`Word`]s, and all zeros is empty. Tables of records come
//! first in each map, so that no set straddles two cache lines.

use bytemuck::Zeroable;

use super::records::{CoarseTime, Record, RecordSet, Records};
use crate::hash::{Hash, Keys};
use crate::packet::Packet;
use crate::word::{Atomics, Word};

/// An upgrade keeps each map whose name and version it finds pinned.
pub trait Table: Zeroable {
    /// As in limiter-ebpf.
    const NAME: &str;
    const VERSION: u32;
}

macro_rules! tables {
    ($($table:ty = $name:literal, version $version:literal, $bytes:literal bytes;)*) => {
        $(
            impl Table for $table {
                const NAME: &str = $name;
                const VERSION: u32 = $version;
            }
            const _: () = assert!(size_of::<$table>() == $bytes, "a new shape needs a new version");
        )*
        /// The name, version and size of each.
        pub const TABLES: &[(&str, u32, usize)] = &[$(($name, $version, $bytes)),*];
    };
}

tables! {
    Ports = "PORTS", version 1, 788_496 bytes;
    Connections = "CONNECTIONS", version 1, 22_544_408 bytes;
    Conversations = "CONVERSATIONS", version 1, 6_291_456 bytes;
    Sessions = "SESSIONS", version 1, 8_388_608 bytes;
    Callers = "CALLERS", version 1, 8_454_144 bytes;
    Recent = "RECENT", version 2, 2_056_520 bytes;
}

#[derive(Zeroable)]
#[repr(C)]
pub struct Ports {
    /// A word for each UDP port, then one for each other IP protocol.
    pub(super) states: [Word; (1 << 16) + (1 << 8)],
    /// The latest requests. It is written unread, and is small enough to stay in cache.
    pub(super) requests: [Word; 1 << 15],
    /// The ports that this host gives to its own connections: the first, and the last << 16.
    pub(super) ephemeral: Word,
    /// Zero while the programs are being attached. Then one more than the time until which a flow
    /// that is seen for the first time may be older than that.
    pub(super) attached: Word,
}

#[derive(Zeroable)]
#[repr(C)]
pub struct Connections {
    /// SYNs and SYN-ACKs sent. The key includes the number that answers them, so a source that
    /// never saw the segment gains nothing from its record.
    pub handshakes: Records<{ 1 << 16 }>,
    pub established: Records<{ 1 << 18 }>,
    /// Connections that XDP itself answers.
    pub(super) intercepted: Records<{ 1 << 14 }>,
    /// How each local address and port answers a SYN.
    pub(super) services: Records<{ 1 << 13 }>,
    /// When the last cookie that XDP made runs out.
    pub(super) cookies_until: Word,
    /// Nonzero if netfilter would drop a connection that began with a listener's cookie from XDP.
    pub is_tracking_strict: Word,
    /// Nonzero on an IPVS director, where one address may have both local and one-way services.
    pub is_director: Word,
}

#[derive(Zeroable)]
#[repr(C)]
pub struct Conversations {
    /// Flows other than TCP that the host began.
    pub begun: Records<{ 1 << 16 }>,
    /// Callers on their way to being known. The state is the exchange's age.
    pub(super) exchanges: Records<{ 1 << 15 }>,
}

#[derive(Zeroable)]
#[repr(C)]
pub struct Sessions {
    pub established: Records<{ 1 << 16 }>,
    /// QUIC handshakes under way, by flow, and by the connection ID that the host chose. Also the
    /// indices that it chose for WireGuard.
    pub(super) handshakes: Records<{ 1 << 15 }>,
    /// A few bytes of each datagram just admitted, by which to know an echo.
    pub(super) payloads: Records<{ 1 << 15 }>,
}

#[derive(Zeroable)]
#[repr(C)]
pub struct Callers {
    pub records: Records<{ 1 << 17 }>,
    /// Every packet of a spoofed flood asks after a stranger. These stay in the cache, which the
    /// records do not, and a clear bit answers for them.
    ///
    /// ```text
    ///  63    48 47             24 23             0
    /// | period | the one before  | in that period |
    /// ```
    pub hints: [Word; 1 << 13],
}

/// What matters for seconds only.
#[derive(Zeroable)]
#[repr(C)]
pub struct Recent {
    /// Who sent control traffic while its budget was idle.
    pub(super) control_peers: Records<{ 1 << 8 }>,
    pub(super) fragments: [[Word; 2]; 1 << 16],
    pub(super) expected_fragments: [Word; 1 << 14],
    /// Evidence that builds up over several of the host's packets.
    pub(super) evidence: [Word; 1 << 15],
    /// How many callers are on their way to being known, by local address and port.
    pub(super) newcomers: [Word; 1 << 12],
    /// How fast known callers send while a shared bucket is empty.
    pub(crate) caller_rates: [Word; 1 << 16],
    /// How much verified callers have overdrawn each shared bucket.
    pub(crate) verified_debts: [Word; 1 << 12],
    pub(super) control_by_source: [Word; 1 << 10],
    pub(super) control_by_kind: [Word; 8],
    pub(crate) resets: [Word; 32],
    pub(crate) unchallenged_syns: Word,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Socket {
    None,
    Connected,
    /// The segment returns a listener's SYN cookie.
    OwedByCookie,
}

pub trait FlowMaps: Atomics + Sized {
    fn keys(&self) -> &Keys;
    fn ports(&self) -> &Ports;
    fn connections(&self) -> &Connections;
    fn conversations(&self) -> &Conversations;
    fn sessions(&self) -> &Sessions;
    fn callers(&self) -> &Callers;
    fn recent(&self) -> &Recent;

    /// What this host has for a TCP segment that is no SYN.
    fn tcp_socket(&self, _packet: &Packet) -> Socket {
        Socket::None
    }

    /// Whether a socket of this host takes datagrams from anyone on the packet's port.
    fn has_udp_listener(&self, _packet: &Packet) -> bool {
        true
    }

    /// [`RecordSet::store`]. In the kernel it is a global function, which is verified only once.
    #[inline(always)]
    fn store(&self, set: &RecordSet, record: Record) {
        set.store(record);
    }

    #[inline(always)]
    fn put<const SETS: usize>(
        &self,
        table: &Records<SETS>,
        key: Hash,
        state: u32,
        expires: CoarseTime,
    ) {
        self.store(table.set(key), Record::new(key, state, expires));
    }
}
