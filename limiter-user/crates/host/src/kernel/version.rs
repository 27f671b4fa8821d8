//! Which Linux this is.

use std::fmt;

use anyhow::{Result, ensure};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub u32, pub u32);

impl Version {
    const OLDEST: Self = Self(6, 1);

    pub fn running() -> Self {
        let names = nix::sys::utsname::uname().expect("Linux has uname");
        let release = names.release().to_string_lossy();
        let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(str::parse);
        let mut next = || numbers.next().and_then(Result::ok).unwrap_or(0);
        Self(next(), next())
    }

    /// Says plainly that it is too old, before the kernel says it obscurely.
    pub fn require(self) -> Result<()> {
        ensure!(
            self >= Self::OLDEST,
            "this is Linux {self}, and limiter needs {} or later",
            Self::OLDEST
        );
        Ok(())
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}
