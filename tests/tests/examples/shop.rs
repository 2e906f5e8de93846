//! `examples/shop.toml`, on two boxes with `examples/nginx/limiter.conf`.

use std::io::{self, ErrorKind, Write};
use std::process::Stdio;

use limiter_tests::address::Family::V4;
use limiter_tests::examples::nginx;
use limiter_tests::http::{Connection, head};
use limiter_tests::{Lab, Namespace, Outcome, Redis, eventually, installed, is_root};

use crate::{install, start};

/// Redis on a machine of its own, with a private link to each box.
fn store(boxes: &[Lab]) -> Option<Redis> {
    let machine = Namespace::create();
    for (index, lab) in boxes.iter().enumerate() {
        let (link, address) = (format!("box{index}"), format!("203.0.113.{}", 10 + index));
        machine.veth(&link, &lab.host, "eth1");
        for (side, link, own, peer) in [
            (&machine, &*link, "203.0.113.6", &*address),
            (&lab.host, "eth1", &*address, "203.0.113.6"),
        ] {
            side.sh(&format!(
                "ip address add {own} peer {peer} dev {link}; ip link set {link} up"
            ));
        }
    }
    machine.run(|| Redis::start("port 6379\nbind 0.0.0.0\nprotected-mode no"))
}

fn status(lab: &Lab, caller: u8, request: &str) -> io::Result<u16> {
    let mut stream = lab.client.connect(V4.caller(caller), V4.host_port(80))?;
    stream.write_all(head(request, &[]).as_bytes())?;
    Ok(Connection::over(stream).read()?.status())
}

#[test]
fn a_guesser_gets_one_limit_and_one_ban_from_both_boxes_while_a_shopper_is_served() {
    const SHOPPER: u8 = 1;
    if !installed("nginx") || !is_root() {
        return;
    }
    let boxes = [(); 2].map(|()| Lab::for_replies().unwrap());
    let Some(_store) = store(&boxes) else { return };
    let _running = boxes.each_ref().map(|lab| {
        install(lab, "shop.toml");
        (start(lab), nginx(lab).stderr(Stdio::null()).background())
    });
    let is_ready = |lab: &Lab| {
        status(lab, SHOPPER, "GET /static/logo.png").ok() == Some(200) && lab.is_as_written()
    };
    let in_turn = || boxes.iter().cycle();

    // A box gives up on a slow store, so a stalled machine takes another guesser and round.
    let mut guesser = SHOPPER;
    eventually("ten guesses get in between the boxes", || {
        boxes.iter().all(is_ready) && {
            guesser += 1;
            let guess = |lab| status(lab, guesser, "POST /login").unwrap();
            let statuses: Vec<_> = in_turn().take(12).map(guess).collect();
            statuses == [&[200; 10][..], &[429; 2]].concat()
        }
    });

    let is_reset = |lab, request| {
        status(lab, guesser, request).is_err_and(|it| it.kind() == ErrorKind::ConnectionRefused)
    };
    eventually("the guesser is banned", || {
        is_reset(&boxes[0], "POST /login")
    });
    eventually("the other box has the ban", || {
        is_reset(&boxes[1], "GET /static/logo.png")
    });

    let page = [&["GET /shoes"][..], &["GET /static/shoe.jpg"; 30]].concat();
    let visit = [page.repeat(3), vec!["POST /login"]].concat();
    for (lab, request) in in_turn().zip(visit) {
        assert_eq!(status(lab, SHOPPER, request).unwrap(), 200, "{request}");
    }
}
