//! Writes one policy for each of three tools, and reads what each tool dropped.
//!
//! nftables and iptables get the earliest hook they have. Their limits go narrowest first, the only
//! order in which one source cannot use up its prefix's and its port's allowance.

use std::{
    fmt::{self, Display},
    net::UdpSocket,
    ops::RangeInclusive,
    time::Duration,
};

use anyhow::{Context, Result};
use limiter_lab::{Wire, output_of};
use limiter_tests::daemon::{Instance, Running};

use super::Memory;

pub const PORT: u16 = 53;
/// The keys that each table of nftables and iptables may hold, and for how long.
const KEYS: u32 = 1 << 18;
const IDLE_SECONDS: u32 = 10;

pub struct Limit {
    per: &'static str,
    per_second: u64,
    burst: u64,
    nftables_type: &'static str,
    nftables_key: &'static str,
    hashlimit_mode: &'static str,
}

impl Limit {
    pub const SOURCE: Self = Self {
        per: "source",
        per_second: 20,
        burst: 20,
        nftables_type: "ipv4_addr",
        nftables_key: "ip saddr",
        hashlimit_mode: "srcip",
    };
    const PREFIX: Self = Self {
        per: "prefix",
        per_second: 200,
        burst: 200,
        nftables_type: "ipv4_addr",
        nftables_key: "ip saddr & 255.255.255.0",
        hashlimit_mode: "srcip --hashlimit-srcmask 24",
    };
    pub const PORT: Self = Self {
        per: "port",
        per_second: 1000,
        burst: 1000,
        nftables_type: "inet_service",
        nftables_key: "udp dport",
        hashlimit_mode: "dstport",
    };
    const ALL: [Self; 3] = [Self::SOURCE, Self::PREFIX, Self::PORT];

    /// Returns what one flooded bucket may admit in `span`. Every tool rounds a little, in its own
    /// way.
    pub fn admits(&self, span: Duration) -> RangeInclusive<u64> {
        self.burst..=self.burst + (self.per_second as f64 * span.as_secs_f64() * 1.05) as u64
    }

    fn toml(&self) -> String {
        let Self { per, per_second, burst, .. } = self;
        format!(
            "[[limit]]\nname = '{per}'\nprotocol = 'udp'\nport = {PORT}\n\
             per = '{per}'\nrate = '{per_second}/s'\nburst = {burst}\n"
        )
    }

    fn nftables(&self) -> String {
        let Self { per, per_second, burst, nftables_type, nftables_key, .. } = self;
        format!(
            "add set netdev bench by_{per} \
             {{ type {nftables_type}; flags dynamic; size {KEYS}; timeout {IDLE_SECONDS}s; }}\n\
             add rule netdev bench ingress udp dport {PORT} update @by_{per} \
             {{ {nftables_key} limit rate over {per_second}/second burst {burst} packets }} \
             counter drop\n"
        )
    }

    fn iptables(&self) -> String {
        let Self { per, per_second, burst, hashlimit_mode, .. } = self;
        format!(
            "-p udp --dport {PORT} -m hashlimit --hashlimit-name {per} \
             --hashlimit-mode {hashlimit_mode} --hashlimit-above {per_second}/second \
             --hashlimit-burst {burst} --hashlimit-htable-size {KEYS} \
             --hashlimit-htable-max {KEYS} --hashlimit-htable-expire {IDLE_SECONDS}000 -j DROP"
        )
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tool {
    Limiter,
    Nftables,
    Iptables,
}

#[derive(Clone, Copy)]
pub enum Rules {
    Policy,
    DropAll,
}

/// A host with one tool's rules in force.
pub struct Filter {
    pub tool: Tool,
    pub rules: Rules,
    daemon: Option<Running>,
    /// This socket takes the packets that pass, which would otherwise be answered with ICMP.
    _server: UdpSocket,
    host: Instance,
}

impl Filter {
    pub fn install(tool: Tool, rules: Rules) -> Result<Self> {
        let host = Instance::on(Wire::new()?);
        // The peer's own IPv6 announcements would be counted with the flood.
        host.wire.peer.namespace.sysctl("net.ipv6.conf.all.disable_ipv6", "1")?;
        let _server = host.wire.host.namespace.run(|| UdpSocket::bind(("0.0.0.0", PORT)))?;
        let daemon = match tool {
            Tool::Limiter => Some(start_limiter(&host, rules)),
            Tool::Nftables => load_nftables(&host, rules).map(|()| None)?,
            Tool::Iptables => load_iptables(&host, rules).map(|()| None)?,
        };
        Ok(Self { tool, rules, daemon, _server, host })
    }

    pub fn wire(&self) -> &Wire {
        &self.host.wire
    }

    /// Returns the packets that passed, as the host's stack counts them.
    pub fn passed(&self) -> Result<u64> {
        self.wire().host.namespace.counter("Ip", "InDelivers")
    }

    /// Returns the packets that were dropped, as the tool counts them.
    pub fn dropped(&self) -> Result<u64> {
        match self.tool {
            Tool::Limiter => Ok(self.host.status().total("dropped")),
            Tool::Nftables => {
                sum_after("counter packets ", &run(&self.host, "nft", "--terse list ruleset")?)
            }
            // With its table full, hashlimit drops every newcomer, and no rule counts that.
            Tool::Iptables => {
                let listing = run(&self.host, "iptables", "-t raw -v -S PREROUTING")?;
                let received = self.wire().host.namespace.counter("Ip", "InReceives")?;
                Ok(received - sum_after("PREROUTING ACCEPT -c ", &listing)?)
            }
        }
    }

    pub fn memory(&self) -> Result<Memory> {
        let daemon = self.daemon.as_ref().context("only the limiter's memory is measured")?;
        Memory::of(daemon, &self.wire().host)
    }
}

fn start_limiter(host: &Instance, rules: Rules) -> Running {
    host.enforce(&match rules {
        Rules::Policy => Limit::ALL.map(|limit| limit.toml()).concat(),
        Rules::DropAll => "[[deny]]\nname = 'all'\n".into(),
    })
}

fn load_nftables(host: &Instance, rules: Rules) -> Result<()> {
    let device = &host.wire.host.name;
    let chain = format!(
        "add table netdev bench\n\
         add chain netdev bench ingress {{ type filter hook ingress device {device} priority 0; }}\n"
    );
    let rules = match rules {
        Rules::Policy => Limit::ALL.map(|limit| limit.nftables()).concat(),
        Rules::DropAll => "add rule netdev bench ingress counter drop\n".into(),
    };
    host.write("rules.nft", chain + &rules);
    run(host, "nft", "--file rules.nft").map(drop)
}

fn load_iptables(host: &Instance, rules: Rules) -> Result<()> {
    let rules = match rules {
        Rules::Policy => Limit::ALL.map(|limit| limit.iptables()).into(),
        Rules::DropAll => vec!["-j DROP".into()],
    };
    // The chain counts what it accepts only if it is given a starting count.
    run(host, "iptables", "-t raw -P PREROUTING ACCEPT -c 0 0")?;
    for rule in rules {
        run(host, "iptables", &format!("-t raw -A PREROUTING {rule}"))?;
    }
    Ok(())
}

fn run(host: &Instance, program: &str, arguments: &str) -> Result<String> {
    output_of(host.command(program).args(arguments.split_whitespace()))
}

/// Adds up the numbers that follow `marker` in `listing`.
fn sum_after(marker: &str, listing: &str) -> Result<u64> {
    let count = |rest: &str| rest.split_whitespace().next()?.parse::<u64>().ok();
    let sum: Option<u64> = listing.split(marker).skip(1).map(count).sum();
    sum.with_context(|| format!("cannot read the counters in:\n{listing}"))
}

impl Display for Tool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Limiter => "limiter",
            Self::Nftables => "nftables meter",
            Self::Iptables => "iptables hashlimit",
        })
    }
}
