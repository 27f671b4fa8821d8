//! `limiter fleet`

use anyhow::Result;
use clap::Subcommand;

use super::Output;

#[derive(Subcommand)]
pub enum Fleet {}

impl Fleet {
    pub fn run(self, _output: Output) -> Result<()> {
        match self {}
    }
}
