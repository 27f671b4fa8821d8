//! Tests Ctrl-C on `tcpdump -w - | limiter replay -`.

use std::{
    fs::File,
    io::Write,
    process::{Command, Stdio},
};

use limiter_lab::{Process, packet::udp};
use limiter_tests::daemon::{binary, wait_for};
use nix::sys::signal::Signal::SIGINT;
use serde_json::Value;

use crate::{
    TEN_PER_SOURCE,
    fixtures::{Workdir, packet_train, pcap, stamped, warns},
};

#[test]
fn a_pipe_that_has_gone_quiet_ends_with_a_report_and_a_whole_file() {
    let dir = Workdir::new(TEN_PER_SOURCE);
    let mut command = Command::new(binary());
    command.args("replay - --policy policy.toml --json --write-dropped out.pcap".split(' '));
    command.current_dir(dir.path("")).stdin(Stdio::piped()).stderr(Stdio::null());
    let mut replay =
        Process::spawn(command.stdout(File::create(dir.path("json")).unwrap())).unwrap();

    // This is more than the pipe and the reader buffer, so the replay has started by the time the
    // write returns. The data ends in the middle of a packet.
    let capture = pcap(&packet_train(udp(), 10_000));
    let mut pipe = replay.stdin.take().unwrap();
    pipe.write_all(&capture[..capture.len() - 5]).unwrap();
    replay.signal(SIGINT).unwrap();
    assert_eq!(wait_for("the replay ends", || replay.try_wait().unwrap()).code(), Some(1));

    let report: Value = serde_json::from_reader(File::open(dir.path("json")).unwrap()).unwrap();
    assert_eq!(report["passed"], 10);
    assert_eq!(report["dropped"], stamped(&dir.path("out.pcap")).len());
    assert!(!warns(&report, "cut short"), "{report}");
}
