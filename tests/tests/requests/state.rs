//! What keys have spent, as it is saved in the state directory and restored from there.

use std::{fs, path::PathBuf};

use limiter_tests::{
    daemon::{Instance, wait_until},
    requests::ENDPOINT,
};
use nix::sys::signal::Signal;

use crate::{CLIENT, rule};

/// Written by release 0.1.0 for [`DAILY`], after [`CLIENT`] had made eight requests.
const RELEASED: &str = include_str!("released-requests.json");
const DAILY: &str = "per = 'source'; rate = '1/day'; burst = 10";

fn path(host: &Instance, name: &str) -> PathBuf {
    host.directory().join("state").join(name)
}

fn read(host: &Instance, name: &str) -> String {
    fs::read_to_string(path(host, name)).unwrap_or_default()
}

/// Returns a host whose state directory has the released file, dated now so that nothing refills.
fn upgraded() -> Instance {
    let (host, now) = (Instance::new(), std::time::UNIX_EPOCH.elapsed().unwrap().as_nanos() as u64);
    let mut released: serde_json::Value = serde_json::from_str(RELEASED).unwrap();
    released["spent"]["buckets"][0][1]["unix_ns"] = now.into();
    fs::create_dir_all(path(&host, "")).unwrap();
    fs::write(path(&host, "requests.json"), released.to_string()).unwrap();
    host
}

/// Makes one request, and returns once the journal has one more line.
fn spend_and_await_save(host: &Instance, client: &str) {
    let lines = || read(host, "requests.journal").matches('\n').count();
    let before = lines();
    assert_eq!(host.connect(ENDPOINT).passes(client, "/", 1), 1);
    wait_until("the journal grows", || lines() > before);
}

#[test]
fn changes_go_to_the_journal_and_a_torn_line_loses_only_itself() {
    let (host, policy) = (upgraded(), rule("api", DAILY));
    let snapshot = read(&host, "requests.json");
    let daemon = host.serve(&policy, "");
    spend_and_await_save(&host, CLIENT);
    spend_and_await_save(&host, "192.0.2.2");
    daemon.stop(Signal::SIGKILL);
    assert_eq!(read(&host, "requests.json"), snapshot);

    let journal = read(&host, "requests.journal");
    fs::write(path(&host, "requests.journal"), &journal[..journal.len() - 9]).unwrap();
    let daemon = host.serve(&policy, "");
    daemon.await_log("cannot read 1 of the saves in requests.journal");
    let mut proxy = host.connect(ENDPOINT);
    assert_eq!([CLIENT, "192.0.2.2"].map(|client| proxy.passes(client, "/", 20)), [1, 10]);
    wait_until("a snapshot replaces the journal", || read(&host, "requests.journal").is_empty());
    assert_ne!(read(&host, "requests.json"), snapshot);
}

#[test]
fn a_journal_that_follows_another_snapshot_is_ignored() {
    let (host, policy) = (upgraded(), rule("api", DAILY));
    let daemon = host.serve(&policy, "");
    spend_and_await_save(&host, CLIENT);
    let stale = read(&host, "requests.journal");
    assert_eq!(host.connect(ENDPOINT).passes(CLIENT, "/", 9), 1);
    daemon.stop(Signal::SIGTERM).success();

    fs::write(path(&host, "requests.journal"), stale).unwrap();
    let _daemon = host.serve(&policy, "");
    assert_eq!(host.connect(ENDPOINT).passes(CLIENT, "/", 9), 0);
}
