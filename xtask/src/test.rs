//! Runs the tests, on this machine's kernel or on another.

use std::env;
use std::process::Command;

use anyhow::Result;

use crate::guest::{self, Kernel};
use crate::package::{Arch, Package};
use crate::shell::{Run, cargo};
use crate::{install, root, setup, suites, versions};

/// Selects every test that loads the XDP program, except the one of multi-buffer frames, which
/// `BPF_PROG_TEST_RUN` can build only since Linux 6.18.
const KERNEL_TESTS: &str = "--no-fail-fast --test kernels --test decision -- --include-ignored \
    --show-output --skip core:: --skip headers_outside_the_first_buffer";
const QUICK_TESTS: &str = "--test kernels -- --nocapture";
/// Selects the test that loads the largest policy and checks the verifier's steps.
pub const VERIFIER_TEST: &str = "verifier::the_largest";
const INSTALL_TESTS: &str = "--test install -- --ignored --skip systemd::";
const SYSTEMD_TESTS: &str = "--test install -- --ignored --nocapture systemd::";

#[derive(clap::Args)]
pub struct Test {
    /// Run the kernel tests in QEMU, on Debian's kernel of this series, such as 6.1 or 6.12
    #[arg(long, value_name = "VERSION", value_parser = guest::series)]
    kernel: Option<String>,
    /// Only load the largest policy there, and print the verifier's steps and stack use
    #[arg(long, requires = "kernel", conflicts_with = "arguments")]
    quick: bool,
    /// Install the packages, and the last commit with cargo, in clean directories; with --kernel,
    /// install, run and remove the .deb under systemd
    #[arg(long, conflicts_with_all = ["quick", "arguments"])]
    install: bool,
    /// Build the arm64 package, and have it limit traffic on Debian's arm64 kernel in QEMU
    #[arg(long, exclusive = true)]
    arm64: bool,
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<String>,
}

impl Test {
    pub fn run(self) -> Result<()> {
        if self.arm64 {
            return guest::arm64::try_package();
        }
        setup::install(setup::TEST)?;
        if self.kernel.is_none() && !self.install && self.arguments.is_empty() {
            return suites::test();
        }
        if self.install {
            setup::install(setup::INSTALL)?;
            Package { arch: vec![Arch::OWN], debug: true }.run()?;
            if self.kernel.is_none() {
                install::from_git()?;
            }
        }
        // The tests that run the binary are in another package, so cargo would not build it for them.
        cargo("build --bin limiter").run()?;
        let chosen = match (&self.kernel, self.install) {
            (None, true) => INSTALL_TESTS,
            (Some(_), true) => SYSTEMD_TESTS,
            (Some(_), false) if self.quick => QUICK_TESTS,
            (Some(_), false) if self.arguments.is_empty() => KERNEL_TESTS,
            _ => "",
        };
        let mut tests = self.cargo()?;
        tests.envs(versions::variables()?).args(chosen.split_whitespace());
        tests.args(self.quick.then_some(VERIFIER_TEST)).args(self.arguments).finish()
    }

    fn cargo(&self) -> Result<Command> {
        let Some(series) = &self.kernel else { return root::cargo("test", "the tests") };
        setup::packages(setup::GUEST)?;
        Kernel::fetch(series)?;
        let xtask = env::current_exe()?.display().to_string();
        let mut runner = vec![&*xtask, "guest"];
        runner.extend(self.install.then_some("--systemd").into_iter().chain([&**series]));
        let mut cargo = cargo("test --config");
        cargo.arg(format!("target.'cfg(all())'.runner = {runner:?}"));
        Ok(cargo)
    }
}
