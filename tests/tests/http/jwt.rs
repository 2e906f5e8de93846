//! The keys of `[jwt]` in the daemon.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use limiter_tests::address::Family::V4;
use limiter_tests::http::{App, Connection, Daemon};
use limiter_tests::{Lab, Outcome, eventually, examples, installed, jwt};
use serde_json::json;

const POLICY: &str = "jwt.key_file = 'secret'
decide.listen = 'unix:/run/limiter/decide.sock'
proxy = { listen = '127.0.0.1:8080', upstream = '127.0.0.1:3000' }
http = [{ name = 'r', per = 'jwt:sub', without_key = 'refuse', rate = '1/d', burst = 1 }]";

#[test]
fn a_key_that_only_root_can_read_is_used_and_followed() {
    let Some(lab) = Lab::new() else { return };
    let _app = App::serve(lab.host.listen(([127, 0, 0, 1], 3000)));
    lab.write("limiter.toml", POLICY);
    lab.write("secret", "first\n");
    fs::set_permissions(lab.path("secret"), Permissions::from_mode(0o600)).unwrap();
    let log = lab.path("refusals");
    let _daemon = Daemon::start(lab.command("run --refusal-log").arg(&log));
    let status = |secret, user| {
        let header = format!(
            "Authorization: Bearer {}",
            jwt(secret, &json!({ "sub": user }))
        );
        let mut connection = lab.host.run(|| Connection::to(([127, 0, 0, 1], 8080)));
        connection.ask("GET /", &[&header]).status()
    };
    assert_eq!(
        [status("first", "ann"), status("second", "ann")],
        [200, 401]
    );
    eventually("the refusal log says why", || {
        (fs::read_to_string(&log).unwrap())
            .contains(r#""cause":"no key of [jwt] verifies its token""#)
    });

    lab.write("secret", "-----BEGIN PUBLIC KEY-----\n");
    eventually("status says so", || {
        lab.limiter("status").contains("cut short")
    });
    assert_eq!(status("first", "bob"), 200);

    lab.write("secret", "second\n");
    eventually("the new key finds the same bucket", || {
        status("second", "ann") == 429
    });
    assert_eq!(status("first", "cy"), 401);
}

#[test]
fn nginx_passes_on_the_demand_for_a_token() {
    let Some(lab) = Lab::new().filter(|_| installed("nginx")) else {
        return;
    };
    let _app = App::serve(lab.host.listen(([127, 0, 0, 1], 3000)));
    lab.write("limiter.toml", POLICY);
    lab.write("secret", "first");
    let _daemon = Daemon::start(&mut lab.command("run"));
    let _nginx = examples::nginx(&lab).background();
    // nginx gives up on a slow limiter, and serves the request.
    eventually("a request without a token gets a 401", || {
        let stream = lab.client.connect(V4.caller(1), V4.host_port(80));
        stream.is_ok_and(|stream| {
            let answer = Connection::over(stream).ask("GET /", &[]);
            (answer.status(), &*answer.header("www-authenticate")) == (401, "Bearer")
        })
    });
}
