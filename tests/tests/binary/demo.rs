//! `limiter demo`, from start to end and cut short.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use limiter_tests::daemon::{Instance, binary, wait_until};
use nix::sys::signal::Signal::SIGINT;

#[test]
fn the_demo_drops_the_flood_and_serves_the_client() {
    let host = Instance::new();
    let report = host.spawn_command(demo(&host).arg("--json")).wait().json();
    let count = |scene: &str, name: &str| report[scene][name].as_u64().unwrap();

    assert_eq!(count("quiet", "flood_sent"), 0);
    assert_eq!(count("unprotected", "flood_reached_server"), count("unprotected", "flood_sent"));
    assert!(count("unprotected", "served") < count("unprotected", "requests"), "{report}");

    let reached = count("protected", "flood_reached_server");
    assert_eq!(count("protected", "dropped_in_xdp") + reached, count("protected", "flood_sent"));
    assert!(reached > 0 && count("protected", "served") > 0, "{report}");
    assert_eq!(leftovers(&host), [""; 0]);
}

#[test]
fn an_interrupted_demo_leaves_nothing_behind() {
    let host = Instance::new();
    let demo = host.spawn_command(&mut demo(&host));
    wait_until("the limiter has pinned something", || {
        leftovers(&host).iter().any(|name| scratch(&host).join(name).join("limiter").exists())
    });
    let children = format!("/proc/{0}/task/{0}/children", demo.id());
    let children = fs::read_to_string(children).unwrap_or_default();

    assert!(demo.stop(SIGINT).failure().contains("interrupted"));
    assert_eq!(leftovers(&host), [""; 0]);
    for child in children.split_whitespace() {
        assert!(!fs::exists(format!("/proc/{child}")).unwrap(), "process {child} lives on");
    }
}

#[test]
fn the_demo_names_the_package_that_has_ip() {
    let host = Instance::new();
    let outcome = host.spawn_command(demo(&host).env("PATH", host.directory())).wait();
    assert!(outcome.failure().contains("iproute2"));
}

fn demo(host: &Instance) -> Command {
    fs::create_dir(scratch(host)).unwrap();
    let mut command = host.command(binary());
    command.arg("demo").env("TMPDIR", scratch(host));
    command
}

fn scratch(host: &Instance) -> PathBuf {
    host.directory().join("scratch")
}

fn leftovers(host: &Instance) -> Vec<String> {
    let entries = fs::read_dir(scratch(host)).unwrap();
    entries.map(|entry| entry.unwrap().file_name().display().to_string()).collect()
}
