//! Writes a suggestion out as a commented policy.

use std::fmt::{self, Display, Formatter};

use limiter_common::abi::kind::TCP;

use super::{
    Basis, Limit, Suggestion,
    class::{Class, Scope},
    size::FLOOD_SECONDS,
};

const WIDTH: usize = 100;

impl Display for Suggestion {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self { packets, seconds, headroom, .. } = self;
        let services = if self.services.is_empty() { "none".into() } else { list(&self.services) };
        let opening = [
            format!(
                "Suggested from {packets} packets received in {seconds:.1} s. {}",
                self.whose()
            ),
            format!("Services found: {services}."),
            format!(
                "Headroom: {0}x. Each rate and burst is at least {0} times what the capture needed.",
                headroom.0
            ),
            "Every limit is in shadow mode and drops nothing. Watch `would_drop` in `limiter \
             status` through a busy day, add an [[allow]] for the addresses that you manage the \
             host from, then delete the `mode` lines."
                .into(),
        ];
        let warnings = self.warnings.iter().map(|it| format!("Warning: {}.", it.message));
        for paragraph in opening.into_iter().chain(warnings) {
            comment(f, &paragraph)?;
            writeln!(f, "#")?;
        }
        writeln!(f, "version = 1")?;
        for limits in self.limits.chunk_by(|a, b| a.class == b.class) {
            writeln!(f, "\n# {}", "-".repeat(WIDTH - 2))?;
            comment(f, &heading(limits[0].class))?;
            limits.iter().try_for_each(|limit| self.limit(f, limit))?;
        }
        Ok(())
    }
}

impl Suggestion {
    /// Returns a sentence that says which host was measured, and how it was identified.
    pub fn whose(&self) -> String {
        let addresses = list(&self.host.addresses);
        match self.host.basis {
            Basis::Given => format!("The host is {addresses}."),
            Basis::Direction => "The capture marks which packets the host sent.".into(),
            Basis::Inferred => {
                format!("The host is inferred to be {addresses}; if it is not, pass --host.")
            }
        }
    }

    fn limit(&self, f: &mut Formatter<'_>, limit: &Limit) -> fmt::Result {
        let Limit { name, class, per, rate, peak, burst, .. } = limit;
        let seen = match per {
            _ if *peak == 0 => "The capture has none".into(),
            Scope::Total => {
                let mean = limit.packets as f64 / self.seconds.max(1.0);
                format!("Peak {peak}/s in total, mean {mean:.1}/s")
            }
            _ => format!("Peak {peak}/s from one {}", per.word()),
        };
        let basis = match limit.span {
            Some(span) => format!("the rate follows the busiest {span} s"),
            None => "the rate is a floor".into(),
        };
        writeln!(f, "\n# {seen}; {basis}.")?;
        if *per == Scope::Total {
            let stops = limit.stops();
            writeln!(f, "# Drops 95% of a {FLOOD_SECONDS} s flood of {stops}/s or more.")?;
        }
        write!(f, "[[limit]]\nname = \"{name}\"\n{}", class.keys(&self.services))?;
        // `check` wants later fragments limited wherever they are going.
        if self.names_host && *class != Class::Fragments {
            let addresses = self.host.addresses.iter().map(|address| format!("\"{address}\""));
            writeln!(f, "to = [{}]", list(addresses))?;
        }
        let per = per.word();
        writeln!(f, "per = \"{per}\"\nrate = \"{rate}/s\"\nburst = {burst}\nmode = \"shadow\"")
    }
}

fn heading(class: Class) -> String {
    match class {
        Class::Connections(Some(port)) => format!("New connections to TCP port {port}."),
        Class::Packets(TCP, Some(port)) => {
            format!("All packets to TCP port {port}, against floods that open no connection.")
        }
        Class::Packets(_, Some(port)) => format!("Packets to UDP port {port}."),
        Class::Connections(None) => {
            "New connections to other TCP ports: scans, and services that were idle.".into()
        }
        Class::Packets(protocol, None) => format!(
            "Packets to other {} ports. Replies to the host's own requests are among them, so a \
             download faster than any in the capture is slowed: allow the servers that it uses.",
            if protocol == TCP { "TCP" } else { "UDP" }
        ),
        Class::Pings => "Pings.".into(),
        Class::IcmpErrors => {
            "ICMP errors, limited separately so that pings cannot starve path-MTU discovery.".into()
        }
        Class::Fragments => {
            "Fragments. Later ones have no ports, so no limit above sees them.".into()
        }
    }
}

pub(super) fn list(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

fn comment(f: &mut Formatter<'_>, paragraph: &str) -> fmt::Result {
    let mut line = String::from("#");
    for word in paragraph.split_whitespace() {
        if line.len() + 1 + word.len() > WIDTH {
            writeln!(f, "{line}")?;
            line.truncate(1);
        }
        line.extend([" ", word]);
    }
    writeln!(f, "{line}")
}
