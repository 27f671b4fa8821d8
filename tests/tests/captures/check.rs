//! Tests the warnings of `limiter check` about sizes and NAT64 prefixes.

use limiter_tests::scene::rules::{allow, deny, limit};
use serde_json::Value;

use crate::fixtures::Workdir;

fn check(policy: &str) -> Value {
    Workdir::new(policy).shell("\"$0\" check policy.toml --json").json()
}

fn warnings<'a>(report: &'a Value, code: &str) -> Vec<&'a Value> {
    report["warnings"].as_array().unwrap().iter().filter(|it| it["code"] == code).collect()
}

#[test]
fn a_size_copied_from_nftables_keeps_its_meaning_and_is_offered_both_spellings() {
    let policy = limit("it", "per = 'total'; rate = '512 kbytes/second'");
    let outcome = Workdir::new(&policy).shell("\"$0\" check policy.toml");
    let said = &outcome.stderr;
    assert!(said.contains("\"512KiB/s\"") && said.contains("\"512kB/s\""), "{said}");
    let decimal = limit("it", "per = 'total'; rate = '512kB/s'");
    assert_eq!(check(&policy)["rules"], check(&decimal)["rules"]);

    for (keys, binary, decimal) in [
        ("rate = '2 Mbytes/minute'", "2MiB/min", "2MB/min"),
        ("rate = '1MB/s'; burst = '64Kbytes'", "64KiB", "64kB"),
        ("quota = '1.5 Gbytes/month'", "1.5GiB/month", "1.5GB/month"),
        ("rate = '1MB/s'; scope = 'fleet'; fallback = '9 kbytes/s'", "9KiB/s", "9kB/s"),
        (
            "rate = '1MB/s'; adaptive = { floor = '9 kbytes/s', cpu-pressure = '9%' }",
            "9KiB/s",
            "9kB/s",
        ),
    ] {
        let policy = limit("it", &format!("per = 'total'; {keys}"));
        let report = check(&policy);
        let [warning] = warnings(&report, "ambiguous-size")[..] else { panic!("{report}") };
        let offered = warning["remedy"].as_str().unwrap().split('"').skip(1).step_by(2);
        assert_eq!(Vec::from_iter(offered), [binary, decimal]);
        let line = policy.lines().nth(warning["line"].as_u64().unwrap() as usize - 1);
        assert!(line.unwrap().contains("bytes") && warning["rule"] == "it", "{warning}");
    }
    for rate in ["512kB/s", "512KiB/s", "512 Kibytes/s", "2000 bytes/second", "512 kbit/s"] {
        let report = check(&limit("9 kbytes", &format!("per = 'total'; rate = '{rate}'")));
        assert!(warnings(&report, "ambiguous-size").is_empty(), "{report}");
    }
}

#[test]
fn a_source_list_that_covers_a_whole_nat64_prefix_gets_a_warning() {
    let request = |keys| format!("[[request]]\nname = 'it'\nper = 'source'\nrate = '1/s'\n{keys}");
    let warned = [
        allow("it", "from = '64:ff9b::/96'"),
        allow("it", "from = ['::1', 'fc00::/7', '64:ff9b::/32']"),
        deny("it", "from = '::/0'"),
        deny("it", "except-from = '64:ff9b::/96'"),
        limit("it", "per = 'total'; rate = '9/s'; reserve = '50%'; known = '64:ff9b::/96'"),
        "nat64 = '2001:db8:64::/96'\n".to_owned() + &allow("it", "from = '2001:db8::/32'"),
        request("from = '64:ff9b::/96'"),
        request("tier = [{ name = 'a', rate = '2/s', from = '64:ff9b::/96' }]"),
    ];
    let spared = [
        allow("it", "from = '64:ff9b::c000:200/120'"),
        allow("it", "from = '2001:db8::/32'"),
        deny("it", "from = ['::/0', '0.0.0.0/0']"),
        deny("it", "from = '::/0'") + &deny("twin", "from = '0.0.0.0/0'"),
        deny("it", "from = '::/0'; except-from = '64:ff9b::/96'"),
        deny("it", "from = ['::/8', '100::/8']"),
        deny("it", "from = ['::/128', '::1', '64:ff9b::/96', '2001:db8::/32']"),
    ];
    for (policies, expected) in [(&warned[..], 1), (&spared[..], 0)] {
        for policy in policies {
            assert_eq!(warnings(&check(policy), "nat64").len(), expected, "{policy}");
        }
    }
}
