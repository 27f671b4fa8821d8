//! Tests `limiter demo --fleet`.

use std::fs;

use limiter_tests::daemon::{Instance, binary};
use tempfile::TempDir;

#[test]
fn the_demo_grows_from_4_hosts_to_12_under_one_budget_and_leaves_nothing_behind() {
    let (host, scratch) = (Instance::new(), TempDir::new().unwrap());
    let mut demo = host.command(binary());
    demo.args(["demo", "--fleet", "--json"]).env("TMPDIR", scratch.path());
    // The demo itself fails if any span breaks the bound.
    let report = host.spawn_command(&mut demo).wait().json();

    let stages = report["stages"].as_array().unwrap();
    assert_eq!(Vec::from_iter(stages.iter().map(|stage| &stage["hosts"])), [4, 8, 12]);
    for stage in stages {
        let each = stage["admitted_by_host"].as_array().unwrap();
        assert_eq!(stage["hosts"], each.len());
        assert!(each.iter().all(|rate| rate.as_f64() > Some(0.0)), "{report}");
    }
    assert_eq!(fs::read_dir(scratch.path()).unwrap().count(), 0);
}
