//! The paths that release 0.1.0 had for what is now in other crates. Nothing in the workspace uses them.

#[deprecated = "use the crate limiter-policy"]
pub mod policy {
    pub use limiter_policy::*;
}

#[deprecated = "use `limiter_engine::compile`"]
pub mod compile {
    pub use limiter_engine::compile::{
        CompileError as Overreach, DynamicRate as Varies, ExpiringMeters as Schedules,
        LeaseTerms as Terms, LoadedRule as Placed, MeterSpec as Gauge, PolicyMeters as Metering, *,
    };
}

#[deprecated = "use `limiter_engine::explain`"]
pub mod explain {
    pub use limiter_engine::explain::{PartialProbe as Sketch, with_full_buckets as afresh, *};
}

#[deprecated = "each report is now beside what it reports on"]
pub mod report {
    pub use limiter_engine::{
        compile::Check,
        explain::{
            Cause, Explanation, MatchedRule as MetRule, Probe, ProbeVerdict as Fate,
            RuleState as Standing,
        },
        replay::report as replay,
        report::*,
    };
    pub use limiter_host::report::*;
}

/// Defines modules that only moved.
macro_rules! moved {
    ($($old:ident = $($new:ident)::+;)+) => {$(
        #[deprecated = concat!("use `", stringify!($($new)::+), "`")]
        pub mod $old {
            pub use $($new)::+::*;
        }
    )+};
}

moved! {
    capture = limiter_engine::capture;
    model = limiter_engine::model;
    replay = limiter_engine::replay;
    suggest = limiter_engine::suggest;
    api = limiter_host::api;
    doctor = limiter_host::doctor;
    guard = limiter_host::guard;
    kernel = limiter_host::kernel;
    live = limiter_host::live;
    store = limiter_host::store;
    fleet = limiter_fleet;
    lease = limiter_fleet::lease;
    request = limiter_requests;
    lab = limiter_lab;
}
