//! What the tests and benchmarks share.

pub mod daemon;
pub mod killer;
pub mod scene;
pub mod scraper;
