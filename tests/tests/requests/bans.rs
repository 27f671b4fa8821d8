//! Clients that ignore their refusals, banned in XDP.

use std::{
    net::{SocketAddr, TcpStream},
    time::Duration,
};

use limiter_tests::{
    daemon::{Instance, wait_until},
    requests::{Client, ENDPOINT, Proxy},
};

use crate::{CLIENT, rule};

const RULE: &str = "per = 'source'; rate = '1/day'; ban = '10m'; ban-after = 3";

fn bans(host: &Instance) -> Vec<serde_json::Value> {
    host.limiter("bans --json").json()["bans"].as_array().unwrap().clone()
}

#[test]
fn a_client_that_ignores_its_429s_can_no_longer_connect() {
    let host = Instance::new();
    let _daemon =
        host.enforce_with(&rule("api", RULE), &format!("--requests {ENDPOINT}")).serving();
    let _proxy = Proxy::start(&host.wire.host.namespace, "closed").unwrap();
    let (peer, site) = (&host.wire.peer, SocketAddr::from((host.wire.host.ipv4, 80)));
    let mut client = Client::connect(&peer.namespace, &site.to_string()).unwrap();
    client.stream().set_read_timeout(Some(Duration::from_secs(1))).unwrap();
    let mut refusals = 0;
    wait_until("the client is banned", || {
        refusals += u32::from(client.send("GET /", &[], "").is_ok_and(|it| it.status == 429));
        refusals > 3 && !bans(&host).is_empty()
    });

    let ban = &bans(&host)[0];
    assert_eq!(ban["prefix"], peer.ipv4.to_string());
    assert_eq!(ban["by"], "the request rule \"api\"");
    let before = host.status().total("banned");
    let connect = || TcpStream::connect_timeout(&site, Duration::from_millis(200));
    assert!(peer.namespace.run(connect).is_err());
    assert!(host.status().total("banned") > before);
}

#[test]
fn no_proxy_or_gateway_is_banned_and_no_ban_by_hand_is_shortened() {
    let host = Instance::new();
    let gateway = host.wire.peer.ipv4.to_string();
    host.wire.host.namespace.ip(&format!("route add default via {gateway}")).unwrap();
    let policy = format!("proxies = '198.51.100.1'\n{}", rule("api", RULE));
    let daemon = host.enforce_with(&policy, &format!("--requests {ENDPOINT}")).serving();
    host.limiter("ban 192.0.2.9 --for ever").success();
    let mut proxy = host.connect(ENDPOINT);
    wait_until("the last of them is banned", || {
        for client in ["198.51.100.1", &gateway, "192.0.2.9", CLIENT] {
            proxy.passes(client, "/", 1);
        }
        daemon.stderr().contains(&format!("Banned {CLIENT} for 10m"))
    });
    let bans = bans(&host);
    let bans =
        bans.iter().map(|ban| (ban["prefix"].as_str().unwrap(), ban["seconds_left"].is_null()));
    assert_eq!(Vec::from_iter(bans), [(CLIENT, false), ("192.0.2.9", true)]);
}
