//! The command line. Results go to stdout and everything else to stderr.

mod check;
mod detach;
mod output;
mod replay;
mod run;
mod suggest;
mod watch;

use std::{path::PathBuf, process::ExitCode};

use anyhow::Result;
use clap::{Args, Parser, Subcommand};
use output::Output;
use tracing::level_filters::LevelFilter;

use crate::{api, compile::TableSize, kernel};

/// Drops excess packets in XDP, before the kernel spends anything on them
#[derive(Parser)]
#[command(name = "limiter", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print JSON
    #[arg(long, global = true, help_heading = "Common options")]
    json: bool,
    #[command(flatten)]
    home: Home,
}

/// Where an instance keeps its things. Several can share a machine.
#[derive(Args)]
#[command(next_help_heading = "Common options")]
struct Home {
    /// The daemon's control socket
    #[arg(long, global = true, env = "LIMITER_SOCKET", value_name = "PATH", default_value = api::DEFAULT_SOCKET)]
    socket: PathBuf,
    /// Where maps and programs are pinned, in a BPF file system
    #[arg(long, global = true, env = "LIMITER_PIN_DIR", value_name = "DIR", default_value = kernel::DEFAULT_PIN_DIR)]
    pin_dir: PathBuf,
    /// Where state that outlasts a reboot is kept
    #[arg(
        long,
        global = true,
        env = "LIMITER_STATE_DIR",
        value_name = "DIR",
        default_value = "/var/lib/limiter"
    )]
    state_dir: PathBuf,
}

impl Home {
    fn pins(&self) -> kernel::Pins {
        kernel::Pins::at(&self.pin_dir)
    }
}

#[derive(Subcommand)]
enum Command {
    /// Enforce a policy on interfaces, in the foreground
    Run(run::Run),
    /// Validate a policy and say it in plain words
    Check(check::Check),
    /// Show what a policy would have done to a capture
    Replay(replay::Replay),
    /// Print a policy that fits the traffic in a capture
    Suggest(suggest::Suggest),
    /// Show the totals, rule by rule
    Status,
    /// Stream the drop counters
    Drops(watch::Drops),
    /// Stop limiting, and remove every program, bucket and counter
    Detach,
    /// Flood a server in private namespaces, without the limiter and with it
    Demo,
}

#[derive(Args)]
struct Sizing {
    /// How many sources and prefixes get a bucket entry of their own [default: 262144]
    #[arg(long, value_name = "KEYS", value_parser = table_size)]
    table_size: Option<TableSize>,
}

fn table_size(text: &str) -> Result<TableSize, String> {
    let (least, most) = TableSize::RANGE.into_inner();
    text.parse()
        .ok()
        .and_then(TableSize::new)
        .ok_or_else(|| format!("write a number from {least} to {most}"))
}

pub fn main() -> ExitCode {
    let Cli { command, json, home } = Cli::parse();
    start_logging();
    let output = Output { json };
    let result = match command {
        Command::Run(run) => run.run(&home),
        Command::Check(check) => check.run(output),
        Command::Replay(replay) => replay.run(output),
        Command::Suggest(suggest) => suggest.run(output),
        Command::Status => watch::status(&home).and_then(|status| output.print(&status)),
        Command::Drops(drops) => drops.run(&home, output),
        Command::Detach => detach::run(&home, output),
        Command::Demo => crate::demo::run(json),
    };
    output::exit(result)
}

fn start_logging() {
    let level = std::env::var("LIMITER_LOG")
        .ok()
        .and_then(|level| level.parse().ok())
        .unwrap_or(LevelFilter::INFO);
    let logs = tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_max_level(level)
        .with_target(false);
    // A full disk or a closed pipe under stderr must not stop the daemon.
    logs.log_internal_errors(false).init();
}
