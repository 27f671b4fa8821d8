//! What this host lacks, for limiter and for a policy, and how to mend it.

use std::fs;

use aya::util::KernelVersion;

use crate::{
    kernel::require_privilege,
    policy::{Effect, Mode, Only, Policy, Rule, printable},
    report::{Finding, Health},
};

const SYN_COOKIES: &str = "net.ipv4.tcp_syncookies";
const LOOSE_TRACKING: &str = "net.netfilter.nf_conntrack_tcp_loose";

fn good(check: &'static str, message: impl Into<String>) -> Finding {
    Finding { check, health: Health::Good, message: message.into(), remedy: None }
}

fn lacking(check: &'static str, message: impl Into<String>, remedy: impl Into<String>) -> Finding {
    Finding { check, health: Health::Lacking, message: message.into(), remedy: Some(remedy.into()) }
}

fn sysctl(name: &str) -> Option<u32> {
    fs::read_to_string(format!("/proc/sys/{}", name.replace('.', "/"))).ok()?.trim().parse().ok()
}

pub fn for_host() -> Vec<Finding> {
    let kernel = match KernelVersion::current() {
        Ok(version) if version >= KernelVersion::new(6, 1, 0) => {
            good("kernel", format!("Linux {version} is new enough"))
        }
        _ => lacking("kernel", "this kernel is too old", "limiter needs Linux 6.1 or later"),
    };
    let privilege = match require_privilege() {
        Ok(()) => good("privilege", "this user may load and attach programs"),
        Err(why) => lacking("privilege", "this user may not load programs", why.to_string()),
    };
    // The setting exists only in the host's first network namespace.
    let jit = sysctl("net.core.bpf_jit_enable").map(|enabled| match enabled {
        0 => lacking(
            "jit",
            "BPF programs are interpreted, which is slow",
            "run `sysctl -w net.core.bpf_jit_enable=1`",
        ),
        _ => good("jit", "BPF programs are compiled"),
    });
    [kernel, privilege].into_iter().chain(jit).collect()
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
    let challenges = |rule: &Rule| rule.limit().is_some_and(|limit| limit.challenge.is_some());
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
