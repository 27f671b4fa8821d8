//! Tests the shipped action with a real fail2ban, which gets a directory and a socket of its own.

use std::{collections::BTreeSet, fs};

use limiter_lab::{output_of, packet::udp};
use limiter_tests::daemon::{Instance, binary, wait_until};

use crate::TEN_PER_SOURCE;

#[test]
fn each_jail_makes_and_lifts_only_its_own_bans() {
    let host = Instance::new();
    let _daemon = host.enforce(TEN_PER_SOURCE);
    let (directory, limiter) = (host.directory().display(), binary().display().to_string());
    fs::create_dir(host.directory().join("action.d")).unwrap();
    host.write("action.d/limiter.conf", include_str!("../../../contrib/fail2ban/limiter.conf"));
    host.write(
        "fail2ban.conf",
        format!(
            "[Definition]\nloglevel = INFO\nlogtarget = STDERR\nsyslogsocket = auto\nallowipv6 = yes\n\
             socket = {directory}/f2b.sock\npidfile = {directory}/f2b.pid\ndbfile = None\n"
        ),
    );
    host.write(
        "jail.conf",
        format!(
            "[DEFAULT]\nenabled = true\nfilter =\nbackend = polling\nusedns = no\nignoreself = false\n\
             action = limiter[limiter=\"{limiter}\"]\n[brief]\nbantime = 10m\n[lasting]\nbantime = -1\n"
        ),
    );
    let fail2ban = |program: &str, arguments: &str| {
        let mut command = host.command(program);
        command.arg("-c").arg(host.directory()).args(arguments.split_whitespace());
        command
    };
    let client = |arguments: &str| output_of(&mut fail2ban("fail2ban-client", arguments));
    let mut server = host.spawn_command(&mut fail2ban("fail2ban-server", "-f start"));
    wait_until("fail2ban is ready", || {
        assert!(server.is_alive(), "{}", server.stderr());
        server.stdout().contains("Server ready") || server.stderr().contains("'lasting' started")
    });
    let bans = || host.limiter("bans --json").json()["bans"].as_array().unwrap().clone();

    client("set brief banip 192.0.2.1").unwrap();
    client("set lasting banip 2001:db8::1").unwrap();
    wait_until("both are banned", || bans().len() == 2);
    let listed = bans();
    assert!((500.0..=600.0).contains(&listed[0]["seconds_left"].as_f64().unwrap()), "{listed:?}");
    assert_eq!(listed[0]["reason"], "fail2ban: brief");
    assert!(listed[1]["seconds_left"].is_null(), "{listed:?}");
    assert_eq!(host.send(&udp().from("192.0.2.1"), 1), 0);

    client("set brief unbanip 192.0.2.1").unwrap();
    wait_until("one ban is lifted", || bans().len() == 1);
    assert_eq!(host.send(&udp().from("192.0.2.1"), 1), 1);

    let owners = || {
        let ban = bans().into_iter().find(|ban| ban["prefix"] == "192.0.2.2").unwrap_or_default();
        let owners = ban["owners"].as_array().into_iter().flatten();
        BTreeSet::from_iter(owners.map(|ban| ban["owner"].as_str().unwrap().to_owned()))
    };
    let await_owners =
        |names: &[&str]| wait_until("the owners change", || owners().iter().eq(names));
    host.limiter("ban 192.0.2.2 --for ever").success();
    client("set lasting banip 192.0.2.2").unwrap();
    client("set brief banip 192.0.2.2").unwrap();
    await_owners(&["fail2ban:brief", "fail2ban:lasting", "operator"]);
    client("set brief unbanip 192.0.2.2").unwrap();
    await_owners(&["fail2ban:lasting", "operator"]);
    client("stop").unwrap();
    await_owners(&["operator"]);
    wait_until("stopping lifts the jails' bans", || bans().len() == 1);
    assert!(bans()[0]["seconds_left"].is_null());
    assert_eq!(host.send(&udp().from("192.0.2.2"), 1), 0);
}
