//! Quotas across restarts and reboots.

use std::fs;

use limiter_lab::packet::udp;
use limiter_tests::{
    daemon::{Instance, wait_until},
    scene::rules::limit,
};
use nix::sys::signal::Signal::{SIGINT, SIGKILL};

fn plan(amount: u32) -> String {
    limit("plan", &format!("protocol = 'udp'; per = 'source'; quota = '{amount}/month'"))
}

fn passing(host: &Instance, source: &str, count: u64) -> u64 {
    host.send(&udp().from(source), count)
}

#[test]
fn use_outlasts_a_reboot_to_any_table_size() {
    let host = Instance::new();
    let mut left = 100;
    for size in [262_144, 4096, 524_288] {
        let daemon = host.enforce_with(&plan(100), &format!("--table-size {size}"));
        let explained = host.limiter("explain --from 192.0.2.1 --protocol udp --port 9").success();
        assert!(explained.contains(&format!("{left} of 100 packets")), "{explained}");
        left -= passing(&host, "192.0.2.1", 30);
        // Like a reboot, this leaves nothing but the state directory.
        daemon.stop(SIGINT).success();
    }
    let _daemon = host.enforce(&plan(120));
    assert_eq!([passing(&host, "192.0.2.1", 200), passing(&host, "192.0.2.2", 200)], [30, 120]);
}

#[test]
fn a_power_cut_forgets_only_what_came_after_the_last_save_and_a_past_period_is_discarded() {
    let host = Instance::new();
    let daemon = host.enforce(&plan(100));
    passing(&host, "192.0.2.1", 70);
    let file = host.directory().join("state/quotas.json");
    wait_until("a save", || fs::read_to_string(&file).is_ok_and(|text| text.contains(",70]")));
    daemon.stop(SIGKILL);
    host.limiter("detach").success();
    let daemon = host.enforce(&plan(100));
    assert_eq!(passing(&host, "192.0.2.1", 200), 30);
    daemon.stop(SIGINT).success();

    let mut saved: serde_json::Value = serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();
    saved["quotas"]["plan"]["resets"] = 1_000_000_000.into();
    fs::write(&file, saved.to_string()).unwrap();
    let _daemon = host.enforce(&plan(100));
    assert_eq!(passing(&host, "192.0.2.1", 200), 100);
}

#[test]
fn a_warning_comes_once_at_four_fifths() {
    let host = Instance::new();
    let daemon = host.enforce(&plan(100));
    passing(&host, "192.0.2.1", 79);
    passing(&host, "192.0.2.2", 80);
    daemon.await_log("80% of the quota \"plan\" is used (192.0.2.2); its 100 packets start again");
    passing(&host, "192.0.2.2", 10);
    passing(&host, "192.0.2.3", 90);
    daemon.await_log("is used (192.0.2.3)");
    assert_eq!(daemon.stderr().matches("80% of").count(), 2);
}

#[test]
fn buckets_lists_a_key_once_though_its_log_has_several_slots() {
    let host = Instance::new();
    let log = "protocol = 'udp'; per = 'source'; algorithm = 'sliding-log'; rate = '5/10min'";
    let _daemon = host.enforce(&limit("ssh", log));
    passing(&host, "192.0.2.1", 3);
    let listed = host.limiter("buckets --json").json();
    assert_eq!(listed["buckets"].as_array().unwrap().len(), 1);
    assert_eq!([&listed["buckets"][0]["balance"], &listed["buckets"][0]["burst"]], [2, 5]);
    assert_eq!(passing(&host, "192.0.2.1", 9), 2);
    let explained = host.limiter("explain --from 192.0.2.1 --protocol udp --port 9 --json").json();
    assert_eq!(explained["verdict"], "drop");
    assert!(
        (500.0..600.0).contains(&explained["rules"][0]["seconds_until_room"].as_f64().unwrap())
    );
}
