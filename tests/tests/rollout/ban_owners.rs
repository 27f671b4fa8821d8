//! Tests how the fleet's bans meet a host's own bans and the policy's allows.

use limiter_tests::daemon::wait_until;

use crate::site::Site;

#[test]
fn the_fleet_neither_shortens_nor_lifts_a_local_ban_and_outlasts_a_shorter_one() {
    let site = Site::new();
    let host = site.host("a");
    let owners = || {
        let list = host.limiter("bans --json").json();
        let owners = list["bans"][0]["owners"].as_array().into_iter().flatten();
        Vec::from_iter(owners.map(|ban| ban["owner"].as_str().unwrap().to_owned()))
    };
    host.limiter("ban 192.0.2.1 --for 1h").success();
    site.spawn("ban 192.0.2.1 --for ever").wait().success();
    wait_until("both bans run", || owners() == ["fleet", "operator"]);

    host.limiter("ban 192.0.2.1 --for 1m --owner ssh").success();
    host.limiter("unban 192.0.2.1 --owner ssh").success();
    assert_eq!(owners(), ["fleet", "operator"]);

    site.spawn("unban 192.0.2.1").wait().success();
    wait_until("the fleet's ban is lifted", || owners() == ["operator"]);
    assert!(!host.admits("192.0.2.1"));
}

#[test]
fn the_operator_and_each_host_are_told_of_an_allow_that_wins_over_a_fleets_ban() {
    let site = Site::new();
    let host = site.host("a");
    site.push("[[allow]]\nname = 'office'\nfrom = '192.0.2.0/28'", "");
    let warning = "the allow \"office\" wins over the ban on 192.0.2.1";
    let ban = site.spawn("ban 192.0.2.1 192.0.2.99").wait();
    assert!(ban.status.success() && ban.stderr.contains(warning), "{ban:?}");
    host.daemon().await_log(warning);
}
