//! Where things are in the store, grouped by who may write them.
//!
//! A name that ends in a slash is a prefix.

pub const ROOT: &str = "/limiter/v1/";

// Each host writes the one key under these that bears its name.
/// Its demand.
pub const REPORTS: &str = "/limiter/v1/reports/";
/// Its policy version, and what it could not do.
pub const HOSTS: &str = "/limiter/v1/hosts/";
/// There while its daemon is in touch.
pub const PRESENT: &str = "/limiter/v1/present/";

// Allocators write these.
pub const LEASES: &str = "/limiter/v1/leases/";
pub const ELECTION: &str = "/limiter/v1/election/";

// Operators write these.
pub const CONFIG: &str = "/limiter/v1/config/";
pub const POLICY: &str = "/limiter/v1/policy/";
pub const BANS: &str = "/limiter/v1/bans/";
pub const SWITCHES: &str = "/limiter/v1/switches/";
pub const HISTORY: &str = "/limiter/v1/history/";
