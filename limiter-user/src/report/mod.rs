//! What commands report. Each is one value: its JSON through serde, its table through `Display`.

mod drops;

pub use drops::Drops;
