//! With no limiter attached the lab loses nothing and adds nothing, so other tests' counts hold.

use std::io::{Read, Write};

use limiter_tests::address::Family;
use limiter_tests::{Lab, Packet};

#[test]
fn built_frames_reach_a_socket() {
    let Some(lab) = Lab::new() else { return };
    for family in Family::BOTH {
        let server = lab.host.udp(family.host_port(5000));
        let packet = Packet::udp(family.caller(1), 5000).options(2);
        let packet = packet.payload([7; 100]);
        assert_eq!(lab.deliver(&packet.times(1000)), 1000);
        assert_eq!(lab.deliver(&packet.fragments(1, 48)), 3);
        for _ in 0..1001 {
            assert_eq!(server.recv(&mut [0; 200]).unwrap(), 100);
        }
    }
}

#[test]
fn callers_can_connect() {
    let Some(lab) = Lab::new() else { return };
    for family in Family::BOTH {
        let listener = lab.host.listen(family.host_port(80));
        let caller = lab.client.connect(family.caller(9), family.host_port(80));
        caller.unwrap().write_all(b"hello").unwrap();
        let (mut stream, peer) = listener.accept().unwrap();
        let mut text = String::new();
        stream.read_to_string(&mut text).unwrap();
        assert_eq!((peer.ip(), text.as_str()), (family.caller(9), "hello"));
    }
}
