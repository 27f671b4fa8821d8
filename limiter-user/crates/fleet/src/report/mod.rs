//! What commands report. Each is one value: its JSON through serde, its table through `Display`.

pub mod budgets;
pub mod fleet;
