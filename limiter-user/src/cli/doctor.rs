//! `limiter doctor`

use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::Output;
use crate::{
    compile::Compiled,
    doctor,
    report::{Diagnosis, Health, figures::counted},
};

#[derive(clap::Args)]
pub struct Doctor {
    /// Check what this policy needs, too
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
}

impl Doctor {
    pub fn run(self, output: Output) -> Result<()> {
        let mut findings = doctor::for_host();
        findings.extend(match self.policy {
            Some(file) => doctor::for_policy(&Compiled::read(&file)?.0.policy),
            None => doctor::for_any_policy(),
        });
        let faults = findings.iter().filter(|finding| finding.health != Health::Good).count();
        output.print(&Diagnosis { findings })?;
        ensure!(faults == 0, "{} to mend", counted(faults as u64, "thing"));
        Ok(())
    }
}
