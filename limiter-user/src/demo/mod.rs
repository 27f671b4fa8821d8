//! `limiter demo`: a client and a server on a private wire, left alone, flooded, and flooded with
//! the limiter on.

mod fleet;
mod limiter;
mod login;
mod report;
mod tls;

use std::{
    fmt::Display,
    io::{self, Write},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread::ScopedJoinHandle,
};

use anyhow::{Result, ensure};
use limiter_lab::{is_installed, web};
use nix::unistd::geteuid;
use serde::Serialize;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use self::report::Report;

/// Plays a scene and prints how its runs compare. Fails unless the limiter did its job.
pub fn run(fleet: bool, json: bool) -> Result<()> {
    ensure!(
        geteuid().is_root(),
        "the demo makes network namespaces and loads BPF, which takes root: run it with sudo"
    );
    // A signal only sets this, so that every guard gets to clean up.
    let interrupted = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        signal_hook::flag::register(signal, Arc::clone(&interrupted))?;
    }

    match fleet {
        true => show(fleet::play(&interrupted), &interrupted, json).map(drop),
        false => show(play(&interrupted), &interrupted, json)?.verdict(),
    }
}

fn show<T: Serialize + Display>(
    report: Result<T>,
    interrupted: &AtomicBool,
    json: bool,
) -> Result<T> {
    ensure!(!interrupted.load(Ordering::Relaxed), "interrupted");
    let report = report?;
    let text = if json { serde_json::to_string(&report)? } else { report.to_string() };
    writeln!(io::stdout(), "{text}")?;
    Ok(report)
}

fn play(interrupted: &AtomicBool) -> Result<Report> {
    let missing: Vec<_> = web::PROGRAMS.into_iter().filter(|name| !is_installed(name)).collect();
    if missing.is_empty() {
        return tls::play_all(interrupted);
    }
    eprintln!("With {} on PATH, this would show a TLS server instead.", missing.join(" and "));
    login::play_all(interrupted)
}

fn joined<T>(thread: ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|why| std::panic::resume_unwind(why))
}
