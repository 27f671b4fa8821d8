//! Runs the tests, on this machine's kernel or on another.

use std::env;

use anyhow::Result;

use crate::guest::{self, Kernel};
use crate::shell::{Run, cargo};
use crate::{root, setup};

/// All that loads the program, but for split frames, which a test can feed it only since Linux 6.18.
const KERNEL_TESTS: &str = "--no-fail-fast --test kernels --test decision -- --include-ignored \
    --show-output --skip core:: --skip headers_outside_the_first_buffer";
const QUICK_TESTS: &str = "--test kernels -- --nocapture verifier::";

#[derive(clap::Args)]
pub struct Test {
    /// Run the kernel tests in QEMU, on Debian's kernel of this series, such as 6.1 or 6.12
    #[arg(long, value_name = "VERSION", value_parser = guest::series)]
    kernel: Option<String>,
    /// Only load the largest policy there, and say what it takes of the verifier
    #[arg(long, requires = "kernel", conflicts_with = "arguments")]
    quick: bool,
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<String>,
}

impl Test {
    pub fn run(self) -> Result<()> {
        setup::install(setup::TEST)?;
        // The tests that run the binary are in another package, so cargo would not build it for them.
        cargo("build --bin limiter").run()?;
        let Some(series) = self.kernel else {
            return root::cargo("test", "the tests")?.args(self.arguments).finish();
        };
        setup::packages(setup::GUEST)?;
        Kernel::fetch(&series)?;
        let runner = format!(
            "target.'cfg(all())'.runner = [{:?}, 'guest', '{series}']",
            env::current_exe()?
        );
        let chosen = match (self.quick, self.arguments.is_empty()) {
            (true, _) => QUICK_TESTS,
            (false, true) => KERNEL_TESTS,
            (false, false) => "",
        };
        cargo("test")
            .args(["--config", &runner])
            .args(chosen.split_whitespace())
            .args(self.arguments)
            .finish()
    }
}
