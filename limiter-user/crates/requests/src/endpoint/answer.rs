//! A decision as an HTTP response: the `RateLimit` fields, and Problem Details (RFC 9457).

use std::fmt::Write;

use bytes::Bytes;
use hyper::{
    HeaderMap, Response, StatusCode,
    header::{CACHE_CONTROL, CONTENT_TYPE, HeaderName, HeaderValue, RETRY_AFTER},
};
use limiter_policy::{Limit, SECOND};
use serde::Serialize;

use super::journal::DecisionId;
use crate::{Claim, Decision, Room, Standing};

const RATELIMIT: HeaderName = HeaderName::from_static("ratelimit");
const RATELIMIT_POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");
const LIMIT: HeaderName = HeaderName::from_static("x-ratelimit-limit");
const REMAINING: HeaderName = HeaderName::from_static("x-ratelimit-remaining");
const RESET: HeaderName = HeaderName::from_static("x-ratelimit-reset");
const DECISION: HeaderName = HeaderName::from_static("x-decision-id");
const TRUE_STATUS: HeaderName = HeaderName::from_static("x-limiter-status");
const PROBLEM: HeaderName = HeaderName::from_static("x-limiter-problem");

const QUOTA_EXCEEDED: &str = "https://iana.org/assignments/http-problem-types#quota-exceeded";
/// A proxy fails on a response whose head is too large, and might fail open.
const MOST_LISTED: usize = 4;

/// How a refusal reaches the client.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Dialect {
    /// The proxy passes the response on.
    Plain,
    /// `auth_request` takes only 403 for a refusal, and drops the body.
    Nginx,
}

#[derive(Serialize)]
struct Problem<'a> {
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    kind: Option<&'static str>,
    title: &'static str,
    status: u16,
    detail: String,
    #[serde(rename = "violated-policies", skip_serializing_if = "Vec::is_empty")]
    violated: Vec<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    retry_after: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    decision: Option<String>,
}

impl Problem<'_> {
    fn new(status: StatusCode, detail: String) -> Self {
        Self {
            kind: None,
            title: status.canonical_reason().unwrap_or_default(),
            status: status.as_u16(),
            detail,
            violated: Vec::new(),
            retry_after: None,
            decision: None,
        }
    }

    fn respond(self, dialect: Dialect) -> Response<Bytes> {
        let json = serde_json::to_string(&self).expect("a problem is JSON");
        let mut response = Response::new(Bytes::new());
        if dialect == Dialect::Nginx {
            *response.status_mut() = StatusCode::FORBIDDEN;
            response.headers_mut().insert(TRUE_STATUS, self.status.into());
            response.headers_mut().insert(PROBLEM, value(json));
        } else {
            *response.status_mut() = StatusCode::from_u16(self.status).expect("it came from one");
            *response.body_mut() = (json + "\n").into();
            let headers = response.headers_mut();
            headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/problem+json"));
            headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
        }
        response.headers_mut().extend(self.retry_after.map(|it| (RETRY_AFTER, it.into())));
        response.headers_mut().extend(self.decision.map(|id| (DECISION, value(id))));
        response
    }
}

/// What is wrong with the question itself.
pub fn fault(status: StatusCode, detail: &str) -> Response<Bytes> {
    Problem::new(status, detail.into()).respond(Dialect::Plain)
}

pub fn passed(decision: &Decision, unix: u64) -> Response<Bytes> {
    let mut response = Response::new(Bytes::new());
    *response.status_mut() = StatusCode::NO_CONTENT;
    add_limits(response.headers_mut(), &tightest(decision), unix);
    response
}

/// `blamed` is the decision's refusal.
pub fn refused(
    decision: &Decision,
    blamed: &Claim,
    id: DecisionId,
    dialect: Dialect,
    unix: u64,
) -> Response<Bytes> {
    let (listed, label) = (tightest(decision), &blamed.allowance.label);
    let seconds = retry_after(blamed);
    let problem = match blamed.room {
        Room::Unreadable => Problem::new(
            StatusCode::BAD_REQUEST,
            format!("The key for '{label}' is too long, or there is more than one."),
        ),
        Room::Closed => Problem {
            retry_after: seconds,
            ..Problem::new(
                StatusCode::SERVICE_UNAVAILABLE,
                format!("The limit '{label}' cannot be checked just now."),
            )
        },
        _ => Problem {
            kind: Some(QUOTA_EXCEEDED),
            violated: (listed.iter().filter(|(claim, _)| claim.refuses()))
                .map(|(claim, _)| claim.allowance.label.as_str())
                .collect(),
            retry_after: seconds,
            ..Problem::new(
                StatusCode::TOO_MANY_REQUESTS,
                format!("The limit '{label}' has room again in {} s.", seconds.unwrap_or(1)),
            )
        },
    };
    let mut response = Problem { decision: Some(id.to_string()), ..problem }.respond(dialect);
    add_limits(response.headers_mut(), &listed, unix);
    response
}

/// Whole seconds, rounded up: a client that waits this long finds room.
pub fn retry_after(claim: &Claim) -> Option<u64> {
    claim.shortfall().map(|time| time.div_ceil(SECOND))
}

/// The rules that a client is told of, the nearest to refusing first.
fn tightest(decision: &Decision) -> Vec<(&Claim, Standing)> {
    let enforced = decision.claims.iter().filter(|claim| !claim.muted);
    let mut listed = Vec::from_iter(enforced.filter_map(|claim| Some((claim, claim.standing?))));
    listed.sort_by_key(|(claim, standing)| {
        (std::cmp::Reverse(claim.shortfall()), standing.remaining / claim.bid.cost)
    });
    listed.truncate(MOST_LISTED);
    listed
}

fn add_limits(headers: &mut HeaderMap, listed: &[(&Claim, Standing)], unix: u64) {
    let Some(&(first, standing)) = listed.first() else { return };
    let (mut policies, mut limits) = (String::with_capacity(64), String::with_capacity(64));
    for &(claim, standing) in listed {
        let comma = if policies.is_empty() { "" } else { ", " };
        let (label, (quota, window)) = (&claim.allowance.label, terms(&claim.allowance.limit));
        let reset = retry_after(claim).unwrap_or(standing.whole_in);
        let _ = write!(policies, "{comma}\"{label}\";q={quota};w={window}");
        let _ = write!(limits, "{comma}\"{label}\";r={};t={reset}", standing.remaining);
    }
    let reset = retry_after(first).unwrap_or(standing.whole_in);
    headers.reserve(5);
    headers.insert(RATELIMIT_POLICY, value(policies));
    headers.insert(RATELIMIT, value(limits));
    headers.insert(LIMIT, terms(&first.allowance.limit).0.into());
    headers.insert(REMAINING, standing.remaining.into());
    headers.insert(RESET, (unix.div_ceil(SECOND) + reset).into());
}

/// The rate as an amount in a whole number of seconds.
fn terms(Limit { rate, .. }: &Limit) -> (u64, u64) {
    let window = rate.period_ns.div_ceil(SECOND);
    let quota = u128::from(rate.amount) * u128::from(window * SECOND) / u128::from(rate.period_ns);
    (quota as u64, window)
}

fn value(text: String) -> HeaderValue {
    HeaderValue::try_from(text).expect("labels are printable ASCII")
}
