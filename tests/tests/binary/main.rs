//! The real binary, on real devices, under real traffic.

mod attach;
mod bad_input;
mod demo;
mod docs;
mod lifecycle;
mod reports;
mod traffic;

/// No token comes back while a test runs, so every count is exact.
const TEN_PER_SOURCE: &str = r#"
[[limit]]
name = "ten"
protocol = "udp"
per = "source"
rate = "1/h"
burst = 10
"#;

const DENY_ALL: &str = r#"
[[deny]]
name = "everything"
from = ["0.0.0.0/0", "::/0"]
"#;
