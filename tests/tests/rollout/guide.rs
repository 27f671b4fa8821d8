//! Tests that the fleet guide's everyday commands work, in the order in which it gives them.

use limiter_tests::daemon::binary;

use crate::{deny, site::Site};

#[test]
fn a_day_can_be_walked_through() {
    let (_, section) = include_str!("../../../docs/fleet.md").split_once("## Day to day").unwrap();
    let script = section.split("```").nth(1).unwrap().strip_prefix("sh").unwrap();
    let site = Site::new();
    let host = site.host("edge1 --cohort canary");
    site.operator.write("edge.toml", deny(1));
    site.operator.write("next.toml", deny(2));

    let mut shell = site.operator.command("sh");
    shell.args(["-ec", &script.replace("limiter ", "\"$0\" ")]).arg(binary());
    let said = site.operator.spawn_command(shell.env("STORE", &site.access)).wait().success();
    for words in [
        "Version 4 (next.toml) is out to 25% of hosts",
        "Version 5 (next.toml) goes to all hosts at",
        "Rolled back to version 1, and cancelled version 5",
        "after the sale",
    ] {
        assert!(said.contains(words), "no {words:?} in:\n{said}");
    }
    host.await_closed(&[1]);
}
