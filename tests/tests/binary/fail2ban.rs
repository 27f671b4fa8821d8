//! The shipped action, run by a real fail2ban that has a directory and a socket of its own.

use std::fs;

use limiter_lab::{output_of, packet::udp};
use limiter_tests::daemon::{Instance, binary, wait_until};

use crate::TEN_PER_SOURCE;

#[test]
fn fail2ban_bans_for_a_time_or_for_ever_and_unbans() {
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
    client("stop").unwrap();
    wait_until("stopping lifts the other", || bans().is_empty());
}
