//! Tests weights, minimums, reserves, new budgets, and members that misbehave.

use limiter_fleet::{Etcd, keys};
use limiter_tests::daemon::wait_until;
use serde_json::{Value, json};

use crate::scene::{FALLBACK, RATE, Scene, policy};

#[test]
fn weights_minimums_and_the_reserve_move_real_packets() {
    let scene = Scene::new(1, 1, 2);
    scene.operate("fleet weight edge0 3");
    scene.await_rates(&[900, 300]);
    scene.operate("fleet minimum edge1 dns 800/s");
    scene.await_rates(&[400, 800]);
    scene.operate("fleet minimum edge1 dns 0%");
    scene.operate("fleet reserve dns 50%");
    scene.await_rates(&[450, 150]);
    wait_until("the report shows it", || scene.operate("fleet budgets").contains("50%, held back"));
    scene.operate("fleet release dns --reason launch");
    scene.await_rates(&[900, 300]);

    let report: Value = serde_json::from_str(&scene.operate("fleet budgets --json")).unwrap();
    assert_eq!(report["budgets"][0]["fallbacks"], f64::from(2 * FALLBACK));
    assert_eq!(report["members"][0]["weight"], 3);
    assert_eq!(report["members"][0]["lease_policy_version"], 1);
    assert!(report["members"][0]["lease_epoch"].as_u64() > Some(0));
    let status: Value = serde_json::from_str(&scene.operate("fleet status --json")).unwrap();
    let host = &status["hosts"][1];
    assert!(host["lease_age"].is_f64() && host["shares"][0]["share"].is_f64(), "{host}");
    assert!(scene.operate("fleet history").contains("launch"));
}

#[test]
fn a_command_that_makes_no_sense_says_why_and_changes_nothing() {
    let mut scene = Scene::bare(1, &policy("closed"));
    scene.bounded = false;
    scene.operate("fleet minimum edge0 dns 60%");
    let history = scene.operate("fleet history");
    for (command, why) in [
        ("minimum edge1 dns 50%", "more than its budget"),
        ("minimum edge1 dnss 5%", "write \"dns\""),
        ("minimum edge1 dns 0%", "has no minimum"),
        ("reserve dns 1Mbit/s", "not in the unit"),
        ("reserve dns 2k/s", "more than the whole budget"),
        ("reserve dns 101%", "up to 100%"),
        ("release dns", "has no reserve"),
        ("weight edge0 0", "invalid value"),
        ("forget nobody", "no member named nobody"),
    ] {
        let refusal = scene.refusal(&format!("fleet {command}"));
        assert!(refusal.contains(why), "{refusal}");
    }
    assert_eq!(scene.operate("fleet history"), history);
    assert!(scene.refusal("control --lease 1s").contains("from 2s"));
    assert!(scene.operate("fleet budgets").contains("No allocator leads"));
}

#[test]
fn a_new_budget_holds_once_its_version_is_out_to_all_hosts() {
    let scene = Scene::new(1, 1, 2);
    let smaller = policy(&format!("{FALLBACK}/s")).replace("1200/s", "800/s");
    scene.fleet.push(&smaller, "--cohort edge1").unwrap();
    scene.move_flood_to(0);
    scene.fleet.push(&smaller, "").unwrap();
    scene.await_rates(&[800 - FALLBACK, 0]);
}

#[test]
fn a_false_report_gains_a_fair_share_at_most_and_garbage_gains_nothing() {
    let mut scene = Scene::new(1, 1, 2);
    let store = &scene.fleet.store;
    let report = |name: &str, value: &[u8]| {
        let put = async |etcd: Etcd| etcd.put(&format!("{}{name}", keys::REPORTS), value).await;
        store.session(&store.access(None), put).unwrap();
    };
    report("noise", &[0xff; 100]);
    report("huge", &[b'['; 1 << 20]);
    report("deep", &[b'['; 1 << 16]);
    report("\x1b[2J/lease", b"{}");
    let mut number = 0;
    wait_until("the liar has a third", || {
        number += 1;
        let most = json!({"rate": u64::MAX, "burst": u64::MAX});
        let lie = json!({
            "version": 1,
            "ask": {"session": 1, "number": number},
            "demand": {"packets:dns": u64::MAX, "packets:none": u64::MAX},
            "enforced": {"epoch": u64::MAX, "number": u64::MAX},
            "keeps": {"packets:dns": most},
        });
        report("liar", lie.to_string().as_bytes());
        let members = scene.fleet.survey().unwrap().members;
        let liar = members.iter().find(|member| member.name == "liar").unwrap();
        let share = liar.holdings.shares.first().map_or(0.0, |holding| holding.share);
        let honest = members.iter().filter(|member| member.name.starts_with("edge"));
        let hungry = honest.flat_map(|it| &it.holdings.shares).all(|it| it.share >= 399.0);
        hungry && (399.0..=400.0).contains(&share)
    });
    assert!(!scene.operate("fleet budgets").contains('\x1b'));
    scene.operate("fleet forget liar --force");
    scene.await_rates(&[RATE / 2; 2]);
    scene.fleet.allocators[0].await_log("ignoring the report of huge").unwrap();
}
