//! The demo's HTTP tier: guesses at a password meet a 429, and a client that waits gets in.

use anyhow::{Result, ensure};
use limiter_tests::address::Family::V4;
use limiter_tests::http::{App, Daemon};
use limiter_tests::{Lab, Outcome};

const PORT: u16 = 8080;

pub fn run(lab: &Lab) -> Result<()> {
    let _app = App::serve(lab.host.listen(([127, 0, 0, 1], 3000)));
    let listen = V4.host_port(PORT);
    let policy = format!(
        "[[http]]\nname = \"sign-in\"\npaths = [\"/login\"]\nrate = \"12/min\"\nburst = 3\n\n\
         [proxy]\nlisten = \"{listen}\"\nupstream = \"http://127.0.0.1:3000\"\n"
    );
    println!("\nNow the HTTP tier, in front of an application, with this policy:\n\n{policy}");
    lab.write("limiter.toml", policy);
    println!("$ limiter run &");
    let _daemon = Daemon::start(&mut lab.command("run"));

    let curl = |options: &str, path: &str| {
        let arguments = format!("{options} http://{listen}{path}");
        println!("\n$ curl {arguments}");
        let mut curl = lab.client.command("curl");
        let said = curl
            .arg("--no-progress-meter")
            .args(arguments.split(' '))
            .says();
        println!("{}", said.trim_end());
        said
    };
    println!("\nFive guesses, however they spell the path, share one bucket of three.");
    let statuses = r"-o /dev/null -w %{http_code}\t%{url}\n";
    curl(statuses, "/{login,LOGIN,login/,%6cogin,login;x}");
    let refusal = curl("-i", "/login");
    ensure!(
        refusal.contains("retry-after"),
        "the sixth guess was not refused"
    );
    println!("\nA client that waits as it is told gets in on its next try.");
    // Without --fail, curl writes the first body, and then cannot truncate /dev/null.
    curl(&format!("--fail --retry 1 {statuses}"), "/login");
    crate::show(lab, "status");
    Ok(())
}
