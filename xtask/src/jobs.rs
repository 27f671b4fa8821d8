//! Runs several commands at once, and prints each one's output when it ends.

use std::fs::{self, File};
use std::io::{self, Write};
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use crate::shell::target_dir;

/// How many jobs of each queue run at once. Every job has several threads of its own.
const WORKERS: usize = 2;

pub struct Job {
    name: String,
    command: Command,
}

impl Job {
    pub fn new(name: impl Into<String>, command: Command) -> Self {
        Self { name: name.into(), command }
    }

    /// Returns whether the command succeeded.
    fn run(&mut self) -> Result<bool> {
        let logs = target_dir().join("logs");
        fs::create_dir_all(&logs)?;
        let path = logs.join(self.name.replace(' ', "-"));
        let (log, start) = (File::create(&path)?, Instant::now());
        eprintln!("xtask: starting {}, with its output in {}", self.name, path.display());
        self.command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
        let status = self.command.status().context("cannot start it")?;

        let mut stdout = io::stdout().lock();
        let outcome = if status.success() { "passed" } else { "FAILED" };
        writeln!(stdout, "\n=== {} {outcome} in {:.0?}", self.name, start.elapsed())?;
        stdout.write_all(&fs::read(path)?)?;
        Ok(status.success())
    }
}

/// Runs all queues side by side, each in its order. A failure does not stop the other jobs.
pub fn run(queues: [Vec<Job>; 2]) -> Result<()> {
    let (queues, failed) = (queues.map(|jobs| Mutex::new(jobs.into_iter())), Mutex::new(vec![]));
    thread::scope(|scope| {
        for queue in queues.iter().flat_map(|queue| [queue; WORKERS]) {
            let next = || queue.lock().unwrap().next();
            let failed = &failed;
            scope.spawn(move || {
                while let Some(mut job) = next() {
                    match job.run() {
                        Ok(true) => {}
                        Ok(false) => failed.lock().unwrap().push(job.name),
                        Err(why) => failed.lock().unwrap().push(format!("{} ({why:#})", job.name)),
                    }
                }
            });
        }
    });
    let failed = failed.into_inner()?;
    ensure!(failed.is_empty(), "these failed: {}", failed.join(", "));
    Ok(())
}
