//! Tests what the command prints, and what it refuses.

use crate::traffic::{Traffic, run};

#[test]
fn the_policy_goes_to_stdout_and_remarks_to_stderr() {
    let traffic = Traffic::server(5.0, 1);
    let output = run(traffic.save().path(), "");
    let [policy, remarks] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    assert_eq!(traffic.suggest("").json["policy"], policy);
    assert!(policy.contains("# Headroom: 2x") && policy.contains("too short"), "{policy}");
    assert!(remarks.contains("inferred to be 192.0.2.1") && remarks.contains("too short"));
}

#[test]
fn a_minute_of_traffic_is_long_enough() {
    assert_eq!(Traffic::server(30.0, 1).suggest("").json["too_short"], true);
    assert_eq!(Traffic::server(60.0, 1).suggest("").json["too_short"], false);
}

#[test]
fn an_empty_capture_and_a_senseless_headroom_are_refused() {
    assert!(Traffic::default().refusal("").contains("no IP packets"));
    for headroom in ["0", "0.5", "NaN", "inf", "50%", "1e9"] {
        let refusal = Traffic::server(1.0, 1).refusal(&format!("--headroom {headroom}"));
        assert!(refusal.contains("from 1 to 1000"), "{refusal}");
    }
}
