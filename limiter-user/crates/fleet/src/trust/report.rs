//! Defines what `limiter fleet setup` and `issue` print.

use std::{fmt, path::PathBuf};

use limiter_engine::report::table::Table;
use serde::Serialize;

/// The credentials that `setup` or `issue` has made, or has found already made.
#[derive(Serialize)]
pub struct Issued {
    pub credentials: Vec<Credential>,
}

#[derive(Serialize)]
pub struct Credential {
    pub role: String,
    pub name: String,
    pub directory: PathBuf,
    pub new: bool,
}

impl fmt::Display for Issued {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut table = Table::new(&["ROLE", "NAME", "CREDENTIALS", ""]);
        for Credential { role, name, directory, new } in &self.credentials {
            let age = if *new { "new" } else { "as before" };
            table.row([role, name, &directory.display().to_string(), age]);
        }
        table.fmt(f)
    }
}
