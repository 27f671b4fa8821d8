//! Prints reports, warnings and errors.

use std::{
    fmt::Display,
    io::{self, Write},
    process::ExitCode,
};

use anyhow::Result;
use serde::Serialize;

#[derive(Clone, Copy)]
pub struct Output {
    pub json: bool,
}

impl Output {
    pub fn print(self, report: &(impl Serialize + Display)) -> Result<()> {
        self.write(if self.json {
            serde_json::to_string(report)? + "\n"
        } else {
            report.to_string()
        })
    }

    pub fn write(self, text: String) -> Result<()> {
        let mut stdout = io::stdout().lock();
        Ok(stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()).map_err(Unheard)?)
    }
}

/// A failure to write to stdout.
#[derive(Debug)]
struct Unheard(io::Error);

impl Display for Unheard {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "cannot write the output: {}", self.0)
    }
}

impl std::error::Error for Unheard {}

pub fn warn(message: impl Display) {
    let _ = writeln!(io::stderr(), "warning: {message}");
}

pub fn exit(result: Result<()>) -> ExitCode {
    let Err(error) = result else { return ExitCode::SUCCESS };
    // A reader such as `head` has seen enough.
    if error
        .downcast_ref::<Unheard>()
        .is_some_and(|unheard| unheard.0.kind() == io::ErrorKind::BrokenPipe)
    {
        return ExitCode::SUCCESS;
    }
    let _ = writeln!(io::stderr(), "error: {}", format!("{error:#}").trim_end());
    ExitCode::FAILURE
}
