//! Prints results beside their targets.

use std::fmt;

use limiter_engine::report::table::Table;
use serde::Serialize;

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    AtMost(f64),
    AtLeast(f64),
    /// The result is shown only for reference.
    None,
}

#[derive(Serialize)]
pub struct Score {
    pub workload: String,
    /// The figures that `value` comes from.
    pub measured: String,
    pub value: f64,
    pub unit: &'static str,
    pub target: Target,
    pub met: bool,
}

impl Score {
    pub fn new(
        workload: impl Into<String>,
        measured: String,
        value: f64,
        unit: &'static str,
        target: Target,
    ) -> Self {
        let met = match target {
            Target::AtMost(most) => value <= most,
            Target::AtLeast(least) => value >= least,
            Target::None => true,
        };
        Self { workload: workload.into(), measured, value, unit, target, met }
    }

    /// Scores one cost per packet against another.
    pub fn ratio(workload: impl Into<String>, ns: f64, against_ns: f64, target: Target) -> Self {
        Self::new(
            workload,
            format!("{ns:.1} ns / {against_ns:.1} ns"),
            ns / against_ns,
            "×",
            target,
        )
    }
}

pub struct Scores<'a>(pub &'a [Score]);

impl fmt::Display for Scores<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut table = Table::new(&["WORKLOAD", ">MEASURED", ">RESULT", "TARGET", ""]);
        for Score { workload, measured, value, unit, target, met } in self.0 {
            let target = match target {
                Target::AtMost(most) => format!("at most {most}{unit}"),
                Target::AtLeast(least) => format!("at least {least}{unit}"),
                Target::None => String::new(),
            };
            table.row([
                workload.as_str(),
                measured,
                &format!("{value:.2}{unit}"),
                &target,
                if *met { "" } else { "MISSED" },
            ]);
        }
        table.fmt(f)
    }
}
