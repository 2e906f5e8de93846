//! Callers stay known for their hour, wherever in it the hints turn over.

use limiter_common::address::{Address, Family};
use limiter_common::machine::Shared;
use limiter_common::memory::{Flow, Seconds, is_known, make_known};

const KNOWN_FOR: u32 = 3400;
const A_SECOND: u32 = 10;

#[test]
fn a_caller_is_known_for_exactly_its_time() {
    let shared: Box<Shared> = bytemuck::zeroed_box();
    shared.secret.set([0x9e6c_63d0_676a_9a99; 5]);
    let address = |number: u32| Address::v4(0x6440_0000 + number);
    let mut forgotten = 0;
    for number in 0..15_000 * A_SECOND {
        let now = Seconds(number / A_SECOND);
        let flow = Flow {
            family: Family::V4,
            protocol: 6,
            remote: address(number),
            remote_port: 1,
            local: address(0),
            local_port: 80,
        };
        make_known(&shared, &flow, now);
        let is_known = |number| is_known(&shared, Family::V4, address(number), now);
        assert!(is_known(number) && !is_known(number + 1));
        if let Some(expired) = number.checked_sub(KNOWN_FOR * A_SECOND) {
            assert!(!is_known(expired));
            forgotten += u32::from(!is_known(expired + A_SECOND));
        }
    }
    // A set of records holds four, so a few give way early.
    assert!(forgotten < 50, "{forgotten}");
}
