//! `run --before`, in front of Debian's `xdp-filter`.

use std::path::PathBuf;

use limiter_lab::{Bpffs, Wire, packet::udp};
use limiter_tests::{
    daemon::{Hook, Instance, Outcome, program_id},
    scene::rules::limit,
};
use nix::sys::signal::Signal;

/// `xdp-filter`, with its pins in a file system of its own.
struct Filter<'a> {
    host: &'a Instance,
    pins: Bpffs,
}

impl<'a> Filter<'a> {
    /// Loads the filter on `device`, set to drop UDP to port 7.
    fn load(host: &'a Instance, device: &str) -> Self {
        let filter = Self { host, pins: Bpffs::mount().unwrap() };
        filter.run(&format!("load {device} --features udp")).success();
        filter.run("port 7").success();
        filter
    }

    /// Loads the filter on a spare device, as the manual describes.
    fn on_spare_device(host: &'a Instance) -> Self {
        host.wire.host.namespace.ip("link add name spare type veth").unwrap();
        Self::load(host, "spare")
    }

    fn run(&self, arguments: &str) -> Outcome {
        // Its pins and its lock file have fixed places, so it gets mounts that only it can see.
        let script =
            r#"mount --bind "$0" /sys/fs/bpf && mount -t tmpfs run /run && exec xdp-filter "$@""#;
        let mut command = self.host.command("unshare");
        command.args(["--mount", "sh", "-c", script]).arg(self.pins.path());
        command.env("LIBXDP_SKIP_DISPATCHER", "1");
        self.host.spawn_command(command.args(arguments.split_whitespace())).wait()
    }

    fn pin(&self, name: &str) -> PathBuf {
        self.pins.path().join("xdp-filter").join(name)
    }

    fn flag(&self) -> String {
        format!("--before {}", self.pin("programs/spare/xdpfilt_alw_udp").display())
    }

    fn hits(&self, port: u16) -> u64 {
        // The exit status is ignored: `xdp-filter` also complains of features that were not loaded.
        let status = self.run("status").stdout;
        let line = status.lines().find(|line| line.trim_start().starts_with(&format!("{port} ")));
        line.and_then(|line| line.split_whitespace().last()?.parse().ok()).expect(&status)
    }
}

fn five_a_port() -> String {
    limit("udp", "protocol = 'udp'; per = 'port'; rate = '5/day'")
}

#[test]
fn xdp_filter_gets_what_the_limiter_passes_and_nothing_else() {
    let host = Instance::new();
    let filter = Filter::on_spare_device(&host);
    let daemon = host.enforce_with(&five_a_port(), &filter.flag());
    assert_eq!([host.send(&udp().port(7), 20), host.send(&udp().port(8), 20)], [0, 5]);
    assert_eq!((filter.hits(7), host.status().total("dropped")), (5, 30));
    assert_eq!(host.status().0["before"]["name"], "xdpfilt_alw_udp");

    // Its own commands go on working, and it outlasts a reload, the kill switch and the daemon.
    filter.run("port 9").success();
    host.reload(&five_a_port().replace("5/day", "6/day"), "").success();
    assert_eq!((host.send(&udp().port(9), 20), filter.hits(9)), (0, 6));
    host.limiter("disable").success();
    daemon.stop(Signal::SIGKILL);
    assert_eq!([host.send(&udp().port(7), 20), host.send(&udp().port(8), 20)], [0, 20]);

    let daemon = host.enforce(&five_a_port());
    daemon.await_log("no longer handed to xdpfilt_alw_udp");
    assert_eq!(host.send(&udp().port(7), 20), 20);
}

#[test]
fn xdp_filter_on_the_interface_itself_is_not_displaced() {
    let host = Instance::new();
    let filter = Filter::load(&host, &host.wire.host.name);
    let attached = program_id(&host.wire.host);
    let pin = filter.pin("programs/host0/xdpfilt_alw_udp");
    for flag in [String::new(), format!("--before {}", pin.display())] {
        let complaint = host.spawn_daemon(&five_a_port(), &flag).wait().failure();
        assert!(
            complaint.contains("never displaces") && complaint.contains("--before"),
            "{complaint}"
        );
    }
    assert_eq!((program_id(&host.wire.host), host.send(&udp().port(7), 1)), (attached, 0));
}

/// The other limiter's program takes frames in several buffers, which `xdp-filter`'s does not.
#[test]
fn a_program_for_jumbo_frames_can_follow_too() {
    let (first, second) = (Instance::new(), Instance::on(Wire::new().unwrap()));
    let _second = second.enforce(&limit("two", "protocol = 'udp'; per = 'total'; rate = '2/day'"));
    let pin = second.pin_dir().join("layout-2/policy-1/program");
    let _first = first.enforce_with(&five_a_port(), &format!("--before {}", pin.display()));
    assert_eq!(first.send(&udp(), 20), 2);
    assert_eq!(second.status().rule("two", "matched"), 5);
}

#[test]
fn a_pin_that_is_no_program_is_refused_and_nothing_is_attached() {
    let host = Instance::new();
    let filter = Filter::on_spare_device(&host);
    for (name, words) in [("missing", "cannot open"), ("filter_ports", "is a map")] {
        let flag = format!("--before {}", filter.pin(name).display());
        let complaint = host.spawn_daemon(&five_a_port(), &flag).wait().failure();
        assert!(complaint.contains(words) && complaint.contains(name), "{complaint}");
    }
    assert_eq!((Hook::of(&host.wire.host), host.pinned()), (Hook::Empty, vec![]));
}
