//! Checks the names of hosts, cohorts and credentials.

use std::{fmt, str::FromStr};

use anyhow::{Error, Result, ensure};
use serde::{Deserialize, Serialize};

/// A name that needs no escaping in a key, a file name, a certificate or a terminal.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Name(String);

impl Name {
    const LONGEST: usize = 128;

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for Name {
    type Error = Error;

    fn try_from(name: String) -> Result<Self> {
        ensure!(
            name.len() <= Self::LONGEST
                && name.starts_with(|c: char| c.is_ascii_alphanumeric())
                && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c)),
            "write at most {} letters, digits, dots, hyphens and underscores, \
             starting with a letter or a digit",
            Self::LONGEST
        );
        Ok(Self(name))
    }
}

impl FromStr for Name {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        name.to_owned().try_into()
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}
