//! Runs the soak test from the command line.

use std::{process::ExitCode, time::Duration};

use anyhow::Result;
use clap::Parser;
use limiter_host::kernel::require_privilege;
use limiter_policy::parse_duration;

/// Floods a private veth pair while it reloads, bans and kills the daemon
#[derive(Parser)]
#[command(bin_name = "cargo xtask soak")]
struct Arguments {
    #[arg(long, value_name = "TIME", default_value = "10min", value_parser = parse_duration)]
    duration: Duration,
    /// As for `limiter run`
    #[arg(long, value_name = "KEYS")]
    table_size: Option<u32>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

fn main() -> Result<ExitCode> {
    let Arguments { duration, table_size, json } = Arguments::parse();
    require_privilege()?;
    eprintln!("soaking for {duration:?}");
    let report = limiter_tests::soak::soak(duration, table_size);
    match json {
        true => println!("{}", serde_json::to_string(&report)?),
        false => print!("{report}"),
    }
    Ok(if report.faults.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
