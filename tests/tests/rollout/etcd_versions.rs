//! Checks that watches behave the same on Debian 12's etcd and on a newer one.

use std::{path::Path, time::Duration};

use anyhow::Result;
use limiter_fleet::{Etcd, Mirror};
use limiter_lab::{etcd::Cluster, output_of};
use limiter_tests::{daemon::PATIENCE, versions::newer_etcd};
use tokio::time::{sleep, timeout};

use crate::site::{Network, STORE};

#[test]
fn an_idle_watch_stays_connected_to_debians_etcd() {
    an_idle_watch_stays_connected(Path::new("etcd"));
}

#[test]
fn an_idle_watch_stays_connected_to_a_newer_etcd() {
    an_idle_watch_stays_connected(&newer_etcd());
}

fn an_idle_watch_stays_connected(program: &Path) {
    let network = Network::new();
    let store = Cluster::with(&network.0, program, Cluster::plain_settings(STORE, 1)).unwrap();
    let watch = async |etcd: Etcd| {
        etcd.put("/key", b"old").await?;
        // The watch then starts at the oldest revision that the store still has.
        store.compact()?;
        let mut mirror = etcd.mirror("/");
        assert_eq!(next_value(&mut mirror).await, b"old");

        // A stream's first two responses are its creation and the old key. A third progress report
        // after those comes later than the mirror would have waited for the first.
        let stayed_connected = async {
            while watch_count(&store, &network, "msg_sent")?
                < 5 * watch_count(&store, &network, "started")?.max(1)
            {
                sleep(Duration::from_millis(250)).await;
            }
            anyhow::Ok(())
        };
        timeout(PATIENCE, stayed_connected).await.expect("the watch keeps reconnecting")?;

        etcd.put("/key", b"new").await?;
        while next_value(&mut mirror).await != b"new" {}
        Ok(())
    };
    store.session(&store.access(None), watch).unwrap();
}

async fn next_value(mirror: &mut Mirror) -> Vec<u8> {
    timeout(PATIENCE, mirror.changed()).await.expect("the mirror follows the store");
    mirror.entries()["key"].value.clone()
}

/// Reads one of etcd's own counters of the Watch call.
fn watch_count(store: &Cluster, network: &Network, counter: &str) -> Result<u64> {
    let mut curl = network.0.command("curl");
    curl.args(["--silent", "--noproxy", "*", &format!("{}/metrics", store.url(0))]);
    let (page, name) = (output_of(&mut curl)?, format!("grpc_server_{counter}_total"));
    let is_watch = |line: &&str| line.starts_with(&name) && line.contains("method=\"Watch\"");
    let line = page.lines().find(is_watch).expect("etcd counts its calls");
    Ok(line.rsplit(' ').next().unwrap().parse()?)
}
