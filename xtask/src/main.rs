//! `cargo xtask`: each task installs what it lacks, builds, and runs.

mod fuzz;
mod root;
mod setup;
mod shell;

use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Parser};

use crate::shell::{Run, cargo};

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about = "Set up, try, test and measure the limiter")]
enum Task {
    /// Install what every other task needs
    Setup,
    /// Flood a private network, without the limiter and with it
    Demo(Passed),
    /// Run the tests; arguments go to `cargo test`
    Test(Passed),
    /// Check formatting and lints, the XDP program's too
    Lint,
    /// Measure a release build; arguments go to the benchmark
    Bench(Passed),
    /// Fuzz the readers of packets, rates, lists and captures
    Fuzz(fuzz::Fuzz),
}

#[derive(Args)]
struct Passed {
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<String>,
}

fn main() -> ExitCode {
    let outcome = match Task::parse_from(keeping_separator(std::env::args().collect())) {
        Task::Setup => {
            setup::install(&[setup::DEMO, setup::TEST, setup::BENCH, setup::FUZZ].concat())
        }
        Task::Demo(passed) => demo(&passed.arguments),
        Task::Test(passed) => test(&passed.arguments),
        Task::Lint => lint(),
        Task::Bench(passed) => bench(&passed.arguments),
        Task::Fuzz(fuzz) => fuzz.run(),
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    eprintln!("xtask: {error:#}");
    ExitCode::FAILURE
}

/// clap swallows a leading `--`, which `cargo test -- --nocapture` needs to see.
fn keeping_separator(mut words: Vec<String>) -> Vec<String> {
    if matches!(&words[..], [_, task, separator, ..] if task == "test" && separator == "--") {
        words.insert(2, "--".into());
    }
    words
}

fn demo(arguments: &[String]) -> Result<()> {
    setup::install(setup::DEMO)?;
    root::cargo("run", "the demo")?
        .args(["--bin", "limiter", "--", "demo"])
        .args(arguments)
        .finish()
}

fn test(arguments: &[String]) -> Result<()> {
    setup::install(setup::TEST)?;
    // The tests that run the binary are in another package, so cargo would not build it for them.
    cargo("build --bin limiter").run()?;
    root::cargo("test", "the tests")?.args(arguments).finish()
}

fn lint() -> Result<()> {
    setup::install(&[])?;
    cargo("fmt --all --check").run()?;
    cargo("clippy --all-targets -- -D warnings").run()?;
    cargo("clippy --package limiter-fuzz --features targets -- -D warnings").run()?;
    cargo("clippy --package limiter-ebpf --features bpf --profile bpf")
        .args(["--target", "bpfel-unknown-none", "-Z", "build-std=core", "--", "-D", "warnings"])
        // The BPF target ships no `core`, and stable cargo builds one only with this set.
        .env("RUSTC_BOOTSTRAP", "1")
        .run()
}

fn bench(arguments: &[String]) -> Result<()> {
    setup::install(setup::BENCH)?;
    cargo("build --release --bin limiter --bin bench").run()?;
    root::cargo("run", "the benchmark")?
        .args(["--release", "--bin", "bench", "--"])
        .args(arguments)
        .finish()
}
