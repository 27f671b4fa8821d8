//! The listing of `limiter buckets`, its filters and its bounds.

use std::{sync::atomic::AtomicBool, thread};

use limiter_lab::{
    Flood,
    packet::{syn, udp},
};
use limiter_tests::daemon::{Instance, PATIENCE, Stop, wait_until};
use serde_json::json;

use crate::TEN_PER_SOURCE;

const BYTES_PER_PORT: &str = r#"
[[limit]]
name = "bytes"
protocol = "tcp"
per = ["destination", "port"]
rate = "1B/s"
burst = "10kB"
"#;

fn rows(host: &Instance, arguments: &str) -> Vec<String> {
    let table = host.limiter(&format!("buckets {arguments}")).success();
    table.lines().skip(1).map(|row| Vec::from_iter(row.split_whitespace()).join(" ")).collect()
}

#[test]
fn buckets_are_listed_emptiest_first_and_filtered() {
    let host = Instance::new();
    let _daemon = host.enforce(&format!("{TEN_PER_SOURCE}{BYTES_PER_PORT}"));
    host.send(&udp().from("192.0.2.1"), 3);
    host.send(&udp().from("192.0.2.2"), 30);
    host.send(&udp().from("2001:db8::7"), 8);
    let [empty, low, high] = [
        "ten 192.0.2.2 0 of 10 packets",
        "ten 2001:db8::/64 2 of 10 packets",
        "ten 192.0.2.1 7 of 10 packets",
    ];
    assert_eq!(rows(&host, ""), [empty, low, high]);
    assert_eq!(rows(&host, "--limit 1"), [empty, "and 2 more; use --rule, --address or --limit"]);

    host.send(&syn().port(443).length(1000), 5);
    assert_eq!(rows(&host, "--rule ten"), [empty, low, high]);
    assert_eq!(rows(&host, "--address 192.0.2.0/24"), [empty, high]);
    assert_eq!(rows(&host, "--address 2001:db8::99"), [low]);
    let bytes = &host.limiter("buckets --json").json()["buckets"][2];
    assert_eq!(
        [&bytes["key"]["destination"], &bytes["key"]["port"], &bytes["unit"]],
        [&json!("198.18.0.1"), &json!(443), &json!("bytes")]
    );
    assert!((5000..5200).contains(&bytes["balance"].as_u64().unwrap()), "{bytes}");
    assert!(host.limiter("buckets --rule tan").failure().contains("no rule named \"tan\""));

    host.write("policy.toml", TEN_PER_SOURCE.replace("\"source\"", "\"prefix\""));
    host.limiter("reload").success();
    assert_eq!(host.limiter("buckets").success(), "No buckets\n");
}

#[test]
fn the_list_ends_while_a_spoofed_flood_churns_the_table() {
    let host = Instance::new();
    let _daemon = host.enforce_with(&TEN_PER_SOURCE.replace("1/h", "1k/s"), "--table-size 8192");
    let (stop, peer) = (AtomicBool::new(false), &host.wire.peer);
    thread::scope(|scope| {
        let _stop = Stop(&stop);
        let flood = Flood::of(&udp()).random_sources(1).until(&stop);
        let flood = scope.spawn(move || flood.send_for(peer, PATIENCE).unwrap());
        wait_until("the table has overflowed", || host.delivered() > 50_000);
        for _ in 0..5 {
            let list = host.limiter("buckets --limit 7 --json").json();
            assert_eq!(list["buckets"].as_array().unwrap().len(), 7);
            assert!(list["more"].as_u64().unwrap() > 1000, "{list}");
        }
        assert!(!flood.is_finished());
    });
}

#[test]
fn the_reading_group_gets_answers_of_bounded_length() {
    let host = Instance::new();
    let _daemon = host.enforce_with(TEN_PER_SOURCE, "--group 4242");
    host.send(&udp(), 10);
    let as_reader = |arguments: &str| host.spawn_as_member(4242, arguments).wait();
    assert!(as_reader("buckets").success().contains("0 of 10 packets"));
    assert!(as_reader("buckets --limit 1001").failure().contains("more than 1000"));
    let said = as_reader("explain --json --from 198.18.0.2 --protocol udp").json();
    assert_eq!(said["verdict"], "drop");
}
