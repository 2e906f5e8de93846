//! Writes capture files.

use std::time::Duration;

/// A little-endian pcap file of whole packets. `link` is 1 for Ethernet.
pub fn pcap(link: u32, packets: impl IntoIterator<Item = (Duration, Vec<u8>)>) -> Vec<u8> {
    const MAGIC_AND_VERSION: [u32; 2] = [0xa1b2_c3d4, 0x0004_0002];
    let words = |words: &[u32]| {
        words
            .iter()
            .flat_map(|word| word.to_le_bytes())
            .collect::<Vec<u8>>()
    };
    let mut file = [words(&MAGIC_AND_VERSION), words(&[0, 0, 65_535, link])].concat();
    for (time, packet) in packets {
        let length = packet.len() as u32;
        file.extend(words(&[
            time.as_secs() as u32,
            time.subsec_micros(),
            length,
            length,
        ]));
        file.extend(packet);
    }
    file
}
