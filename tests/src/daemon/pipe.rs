//! A full pipe whose reader has stalled, as under a hung log collector.

use std::{
    fs::{self, File},
    io::{Read, Write},
    os::unix::fs::OpenOptionsExt,
};

use nix::{sys::stat::Mode, unistd::mkfifo};

use super::{Instance, Running, binary, wait_until};

pub struct StalledPipe(File);

impl StalledPipe {
    /// Starts `limiter` with both stdout and stderr on a pipe that has no room left.
    pub fn spawn(host: &Instance, arguments: &str) -> (Self, Running) {
        let path = host.directory().join("pipe");
        let _ = fs::remove_file(&path);
        mkfifo(&path, Mode::S_IRWXU).unwrap();
        let mut options = File::options();
        let mut pipe =
            options.read(true).write(true).custom_flags(libc::O_NONBLOCK).open(path).unwrap();
        while pipe.write(&[b'\n'; 4096]).is_ok() {}

        let mut shell = host.command("sh");
        shell.args(["-c", "exec \"$0\" \"$@\" > pipe 2>&1"]).arg(binary());
        (Self(pipe), host.spawn_command(shell.args(arguments.split_whitespace())))
    }

    /// Returns what the pipe holds now, which makes room in it.
    pub fn drain(&mut self) -> String {
        let mut bytes = Vec::new();
        let _ = self.0.read_to_end(&mut bytes);
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

/// Returns once a thread of the process is asleep in `write(2)`.
#[track_caller]
pub fn await_blocked_write(process: u32) {
    let write = format!("{} ", libc::SYS_write);
    wait_until("a write blocks", || {
        fs::read_dir(format!("/proc/{process}/task")).unwrap().flatten().any(|task| {
            fs::read_to_string(task.path().join("syscall")).is_ok_and(|it| it.starts_with(&write))
        })
    });
}
