//! Kills a process just before its Nth step, a step being any call that changes what is pinned,
//! attached or stored. The binary needs no hooks for this, so the test runs the real one.
#![allow(unsafe_code)]

use std::{fs, thread};

use libc::{c_int, c_long, pid_t};

/// The `bpf` commands that write: update, delete, pin, and a link's creation, update and detach.
const BPF_WRITES: [u64; 6] = [2, 3, 6, 28, 29, 34];

const FILE_WRITES: &[c_long] = &[
    libc::SYS_renameat2,
    libc::SYS_unlinkat,
    libc::SYS_mkdirat,
    libc::SYS_fsync,
    libc::SYS_renameat,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_rename,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_unlink,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_mkdir,
];

/// Calls `begin` once the process is traced. Returns false if `finished` became true before `step`.
pub fn kill_at_step(
    process: u32,
    step: u32,
    begin: impl FnOnce() + Send,
    finished: impl Fn() -> bool + Send,
) -> bool {
    // Tracing runs on its own thread, because the kernel detaches the tracees when that thread ends.
    let trace = move || {
        for task in fs::read_dir(format!("/proc/{process}/task")).unwrap() {
            let task = task.unwrap().file_name().to_str().unwrap().parse().unwrap();
            ptrace(
                libc::PTRACE_SEIZE,
                task,
                0,
                (libc::PTRACE_O_TRACESYSGOOD | libc::PTRACE_O_TRACECLONE) as usize,
            );
            ptrace(libc::PTRACE_INTERRUPT, task, 0, 0);
        }
        begin();
        let mut steps = 0;
        loop {
            let mut status = 0;
            // SAFETY: `status` is valid for a write.
            let task = unsafe { libc::waitpid(-1, &mut status, libc::__WALL | libc::__WNOTHREAD) };
            assert!(task > 0, "the process ended by itself, or cannot be traced");
            if !libc::WIFSTOPPED(status) {
                continue;
            }
            let at_call = libc::WSTOPSIG(status) == libc::SIGTRAP | 0x80;
            steps += u32::from(at_call && is_step(task));
            if steps == step {
                // SAFETY: the call takes no pointer.
                return unsafe { libc::kill(process as pid_t, libc::SIGKILL) } == 0;
            }
            let signal: c_int =
                if at_call || status >> 16 != 0 { 0 } else { libc::WSTOPSIG(status) };
            ptrace(libc::PTRACE_SYSCALL, task, 0, signal as usize);
            if finished() {
                return false;
            }
        }
    };
    thread::scope(|scope| scope.spawn(trace).join().unwrap())
}

fn is_step(task: pid_t) -> bool {
    const ENTRY: u8 = 1;
    // A `ptrace_syscall_info`: its kind, two pointers, the call's number and its arguments.
    let mut info = [0_u64; 10];
    ptrace(libc::PTRACE_GET_SYSCALL_INFO, task, size_of_val(&info), info.as_mut_ptr() as usize);
    let [kind, _, _, call, command, ..] = info;
    let call = call as c_long;
    kind.to_ne_bytes()[0] == ENTRY
        && (FILE_WRITES.contains(&call) || call == libc::SYS_bpf && BPF_WRITES.contains(&command))
}

/// Errors are ignored: they only mean that the thread has just ended.
fn ptrace(request: libc::c_uint, task: pid_t, address: usize, data: usize) {
    // SAFETY: only one request above writes, and it is given the size of its buffer.
    unsafe { libc::ptrace(request, task, address, data) };
}
