//! The image, built from the tarball and run as the manual describes.

use std::process::Command;

use limiter_lab::packet::udp;
use limiter_tests::{
    daemon::{Hook, Instance, Outcome, Running},
    scene::rules::limit,
};

use crate::unpack_tarball;

/// Podman, with a store of its own. Its "host" network is the instance's namespace.
struct Podman<'a>(&'a Instance);

impl Podman<'_> {
    fn command(&self, arguments: &str) -> Command {
        let mut podman = self.0.command("podman");
        for place in ["root", "runroot", "tmpdir"] {
            podman.arg(format!("--{place}")).arg(self.0.directory().join(place));
        }
        // These options need the least support from the host.
        podman.args(["--runtime=runc", "--storage-driver=vfs", "--cgroup-manager=cgroupfs"]);
        podman.arg("--events-backend=none").args(arguments.split_whitespace());
        podman
    }

    fn run(&self, arguments: &str) -> Outcome {
        self.0.spawn_command(&mut self.command(arguments)).wait()
    }

    fn start_limiter(&self) -> Running {
        let (pins, files) = (self.0.pin_dir().with_file_name(""), self.0.directory().display());
        let pins = pins.display();
        let mut run = self.command(&format!(
            "run --name limiter --replace --pull never --ulimit nofile=1024 --ulimit nproc=1024 \
             --network host --cap-drop ALL --cap-add BPF,PERFMON,NET_ADMIN --read-only --tmpfs /run \
             --security-opt seccomp=unconfined \
             --volume {pins}:/pins --env LIMITER_PIN_DIR=/pins/limiter \
             --volume {files}/policy.toml:/etc/limiter/policy.toml:ro \
             --volume limiter:/var/lib/limiter \
             limiter run --interface host0 --policy /etc/limiter/policy.toml"
        ));
        self.0.spawn_command(&mut run).enforcing()
    }
}

impl Drop for Podman<'_> {
    fn drop(&mut self) {
        // A container outlives the command that started it.
        let _ = self.command("rm --force --time 0 --all").output();
    }
}

#[test]
#[ignore = "needs `cargo xtask test --install`"]
fn one_container_takes_over_from_another_without_a_gap() {
    let (host, context) = (Instance::new(), unpack_tarball());
    let (podman, context) = (Podman(&host), context.path().display());
    let file = format!("{context}/share/doc/limiter/container/Containerfile");
    podman.run(&format!("build --network none --tag limiter --file {file} {context}")).success();
    host.write("policy.toml", limit("udp", "protocol = 'udp'; per = 'source'; rate = '10/day'"));

    let first = podman.start_limiter();
    assert_eq!(host.send(&udp(), 100), 10);
    podman.run("stop limiter").success();
    first.wait().success();
    assert_eq!(host.send(&udp(), 100), 0);

    let second = podman.start_limiter();
    assert_eq!(host.send(&udp(), 100), 0);
    assert_eq!(podman.run("exec limiter limiter status --json").json()["dropped"], 290);
    podman.run("kill --signal INT limiter").success();
    second.wait().success();
    assert_eq!(Hook::of(&host.wire.host), Hook::Empty);
}
