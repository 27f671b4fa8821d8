//! `limiter replay`

use std::path::PathBuf;

use anyhow::Result;

use super::{Output, Sizing};
use crate::{compile::Compiled, replay::replay};

#[derive(clap::Args)]
pub struct Replay {
    /// A pcap file
    capture: PathBuf,
    /// The policy to try
    #[arg(long, value_name = "FILE")]
    policy: PathBuf,
    #[command(flatten)]
    sizing: Sizing,
}

impl Replay {
    pub fn run(self, output: Output) -> Result<()> {
        let (compiled, _) = Compiled::read(&self.policy)?;
        output.print(&replay(&self.capture, &compiled, self.sizing.table_size.unwrap_or_default())?)
    }
}
