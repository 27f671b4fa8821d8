//! How a policy relates to the one in the kernel.

#[derive(Clone, Copy, PartialEq)]
pub enum Standing {
    New,
    OnTrial(u64),
    Confirmed,
}
