//! `limiter doctor`

use std::path::PathBuf;

use anyhow::{Result, ensure};
use limiter_engine::{compile::Compiled, report::figures::counted};
use limiter_host::{
    doctor::{self, Device, Host, Plan},
    kernel::XdpMode,
    report::{Diagnosis, Health},
};

use super::{Home, Output};

#[derive(clap::Args)]
pub struct Doctor {
    /// The interfaces to check [default: every card and bond that is up]
    #[arg(long, short, num_args = 1.., value_delimiter = ',', value_name = "IF")]
    interface: Vec<String>,
    /// Where the program is to run
    #[arg(long, value_enum, default_value_t, value_name = "MODE")]
    xdp_mode: XdpMode,
    /// Check what this policy needs, too
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
}

impl Doctor {
    pub fn run(self, home: &Home, output: Output) -> Result<()> {
        let policy = self.policy.map(|file| Compiled::read(&file)).transpose()?;
        let policy = policy.map(|(compiled, _)| compiled.policy);
        let pins = home.pins();
        let plan = Plan {
            interfaces: self.interface,
            mode: self.xdp_mode,
            answers: policy.as_ref().is_some_and(doctor::answers),
            own_programs: pins.links().iter().flatten().map(|link| link.program).collect(),
        };
        let host = Host::read(&pins);
        let mut findings = host.findings();
        findings.extend(doctor::for_interfaces(&host, &Device::all()?, &plan));
        findings.extend(policy.as_ref().map_or_else(doctor::for_any_policy, doctor::for_policy));
        let faults = findings.iter().filter(|finding| finding.health != Health::Good).count();
        output.print(&Diagnosis { findings })?;
        ensure!(faults == 0, "{} to mend", counted(faults as u64, "thing"));
        Ok(())
    }
}
