//! What a policy needs of its host's settings.

use std::fs;

use limiter_policy::{Action, Effect, Mode, Only, Policy, Rule, printable};

use super::{good, lacking, sysctl};
use crate::{
    kernel::Interface,
    report::{Finding, Health},
};

const SYN_COOKIES: &str = "net.ipv4.tcp_syncookies";
const LOOSE_TRACKING: &str = "net.netfilter.nf_conntrack_tcp_loose";

fn challenges(rule: &Rule) -> bool {
    rule.action.challenges()
}

/// Whether the policy sends any packet back.
pub fn answers(policy: &Policy) -> bool {
    policy.rules.iter().any(|rule| matches!(rule.action, Action::Challenge(_) | Action::Reject(_)))
}

/// With no policy at hand, this says what one would need, and finds no fault.
pub fn for_any_policy() -> Vec<Finding> {
    vec![good(
        "syn-cookies",
        match sysctl(SYN_COOKIES) {
            Some(2) => format!("{SYN_COOKIES} is 2, as action = \"challenge\" needs"),
            _ => format!(
                "only a policy with action = \"challenge\" needs `sysctl -w {SYN_COOKIES}=2`"
            ),
        },
    )]
}

pub fn for_policy(policy: &Policy) -> Vec<Finding> {
    let mut findings = Vec::new();
    if let Some(rule) = policy.rules.iter().find(|rule| challenges(rule)) {
        findings.push(match sysctl(SYN_COOKIES) {
            Some(2) => good("syn-cookies", format!("the kernel accepts the cookies of \"{}\"", rule.name)),
            _ => lacking(
                "syn-cookies",
                format!("\"{}\" will drop SYNs and not challenge them, since the kernel gives cookies only when a listen queue is full", rule.name),
                format!("run `sysctl -w {SYN_COOKIES}=2`"),
            ),
        });
    }
    let strict = sysctl(LOOSE_TRACKING) == Some(0);
    findings.extend(policy.rules.iter().find(|rule| strict && challenges(rule)).map(|rule| {
        let message = format!("connection tracking never sees the SYNs that \"{}\" answers, and will call those connections invalid", rule.name);
        lacking("conntrack", message, format!("run `sysctl -w {LOOSE_TRACKING}=1`"))
    }));
    findings.extend(policy.rules.iter().filter_map(exit));
    let in_shadow = |rule: &Rule| {
        rule.effect == Effect::Deny(Mode::Shadow)
            || rule.limit().is_some_and(|limit| limit.mode == Mode::Shadow)
    };
    let sweeping = |rule: &&Rule| {
        !in_shadow(rule)
            && (challenges(rule) || rule.matches.only == Some(Only::Unsolicited))
            && rule.matches.port.is_none()
            && rule.matches.to.is_none()
    };
    if let Some(rule) = policy.rules.iter().find(sweeping) {
        findings.push(match forwarding() {
            None => good("forwarding", "this host forwards nothing, so all its traffic is for its own sockets"),
            Some(setting) => Finding {
                health: Health::Unsafe,
                ..lacking(
                    "forwarding",
                    format!(
                        "\"{}\" on line {} would catch forwarded and container traffic, which has no local socket, and this host forwards ({setting} is on)",
                        rule.name, rule.line
                    ),
                    "name this host's own services with `port` or `to`",
                )
            },
        });
    }
    findings
}

fn exit(rule: &Rule) -> Option<Finding> {
    let (name, line) = (&rule.name, rule.line);
    Some(match Interface::find(rule.action.exit()?) {
        Ok(exit) => {
            good("redirect", format!("\"{name}\" can redirect to {}", printable(&exit.name)))
        }
        Err(why) => {
            let message =
                format!("\"{name}\" on line {line} would drop what it should redirect: {why:#}");
            let remedy = "correct its \"redirect-to\", or create the interface";
            Finding { health: Health::Unsafe, ..lacking("redirect", message, remedy) }
        }
    })
}

/// A setting by which some interface forwards.
fn forwarding() -> Option<String> {
    ["ipv4", "ipv6"].into_iter().find_map(|family| {
        let mut devices: Vec<_> =
            fs::read_dir(format!("/proc/sys/net/{family}/conf")).ok()?.flatten().collect();
        devices.sort_by_key(|device| device.file_name() != "all");
        let forwards = |device: &fs::DirEntry| {
            fs::read_to_string(device.path().join("forwarding"))
                .is_ok_and(|value| value.trim() != "0")
        };
        let device = devices.into_iter().find(forwards)?.file_name();
        Some(format!("net.{family}.conf.{}.forwarding", printable(&device.to_string_lossy())))
    })
}
