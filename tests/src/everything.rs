//! Builds the policy that is hardest for the verifier.

use limiter_common::abi::MAX_RULES;
use limiter_engine::compile::Compiled;

use crate::scene::rules::{deny, parse};

/// A policy that uses every feature.
pub const POLICY: &str = include_str!("everything.toml");

/// Returns [`POLICY`], filled to the most rules with denies on UDP ports from 1000 up.
pub fn largest() -> String {
    let filler = |n: usize| {
        let from = format!("['198.18.0.0/15', '2001:db8:{n:x}::/48']");
        deny(
            &format!("filler {n}"),
            &format!("protocol = 'udp'; port = {}; from = {from}", 1000 + n),
        )
    };
    let filled = |count| POLICY.to_owned() + &(0..count).map(filler).collect::<String>();
    let parse = |text: &str| parse(text).unwrap_or_else(|error| panic!("{error}"));
    // A rule with parts counts as several.
    let fits = |text: &String| match Compiled::new(parse(text)) {
        Ok(_) => true,
        Err(error) if error.message.contains(&format!("more than {MAX_RULES} rules")) => false,
        Err(error) => panic!("{error}"),
    };
    let room = MAX_RULES - parse(POLICY).rules.len();
    (0..=room).rev().map(filled).find(fits).expect("the features alone fit")
}
