//! Compares the limiter with nftables and iptables, each flooded through its own veth pair.
//!
//! One CPU both sends and receives, so a packet's time is mostly the sender's and the driver's, and
//! a filter's share is small beside the machine's drift. Each filter therefore runs twice, with the
//! policy and with a rule that drops everything, in many short rounds side by side. Its cost is the
//! median difference within a round.

mod filter;

use std::{
    fmt::{self, Display},
    thread,
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use limiter_lab::{Flood, Sender, cpus, packet::udp, pin_to_cpu};
use limiter_tests::memory::Memory;

pub use self::filter::Tool;
use self::filter::{Filter, Limit, PORT, Rules};
use crate::score::{Score, Target};

const ROUNDS: usize = 2000;
const PACKETS_PER_ROUND: u64 = 512;
/// This many forged sources fill every table before the clock starts.
const WARM_UP: u64 = 400_000;

pub struct Report {
    pub rows: Vec<Row>,
    /// The limiter's memory before and after the spoofed flood.
    pub memory_before: Memory,
    pub memory_after: Memory,
}

pub struct Row {
    pub workload: Workload,
    pub tool: Tool,
    pub packets_per_second: f64,
    pub drop_all_packets_per_second: f64,
    /// What the policy costs above the same tool's drop-all rule, per packet.
    pub cost_ns: f64,
    /// Half the width of the 95% confidence interval around `cost_ns`.
    pub margin_ns: f64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Workload {
    OneSource,
    Spoofed,
}

pub fn measure() -> Result<Report> {
    // This runs on its own thread, so that the caller is not left pinned.
    let measurement = thread::spawn(|| {
        pin_to_cpu(*cpus()?.last().context("there is no CPU")?)?;
        let (mut rows, _) = race(Workload::OneSource)?;
        let (spoofed, [memory_before, memory_after]) = race(Workload::Spoofed)?;
        rows.extend(spoofed);
        Ok(Report { rows, memory_before, memory_after })
    });
    measurement.join().unwrap_or_else(|why| std::panic::resume_unwind(why))
}

fn race(workload: Workload) -> Result<(Vec<Row>, [Memory; 2])> {
    let mut pairs = Vec::new();
    for tool in [Tool::Limiter, Tool::Nftables, Tool::Iptables] {
        let contender = |rules| Contender::new(tool, rules, workload);
        pairs.push([contender(Rules::Policy)?, contender(Rules::DropAll)?]);
    }

    let before = pairs[0][0].filter.memory()?;
    for contender in pairs.iter_mut().flatten() {
        contender.sent += contender.sender.send(WARM_UP)?.packets;
    }
    // The filter that goes first finds the caches cold, so the order is random.
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..ROUNDS {
        for pair in &mut pairs {
            let first = random.usize(..2);
            pair[first].round()?;
            pair[1 - first].round()?;
        }
    }
    let after = pairs[0][0].filter.memory()?;

    let rows = pairs.iter().map(|[policy, drop_all]| Row::new(policy, drop_all));
    Ok((rows.collect::<Result<_>>()?, [before, after]))
}

/// One filter, the flood against it, and what each round took.
struct Contender {
    filter: Filter,
    workload: Workload,
    sender: Sender<'static>,
    opened: Instant,
    sent: u64,
    ns_per_packet: Vec<f64>,
}

impl Contender {
    fn new(tool: Tool, rules: Rules, workload: Workload) -> Result<Self> {
        let filter = Filter::install(tool, rules)?;
        let flood = Flood::of(&udp().from("192.0.2.1").port(PORT).length(60));
        let flood = match workload {
            Workload::OneSource => flood,
            Workload::Spoofed => flood.random_sources(1),
        };
        let sender = flood.open(&filter.wire().peer)?;
        let (opened, ns_per_packet) = (Instant::now(), Vec::new());
        Ok(Self { filter, workload, sender, opened, sent: 0, ns_per_packet })
    }

    fn round(&mut self) -> Result<()> {
        let sent = self.sender.send(PACKETS_PER_ROUND)?;
        self.sent += sent.packets;
        self.ns_per_packet.push(sent.elapsed.as_nanos() as f64 / sent.packets as f64);
        Ok(())
    }

    /// Checks that the filter judged every packet, and passed the right number.
    fn check_verdicts(&self) -> Result<()> {
        let Filter { tool, rules, .. } = self.filter;
        let (sent, passed, dropped) = (self.sent, self.filter.passed()?, self.filter.dropped()?);
        ensure!(
            passed + dropped == sent,
            "{tool} passed {passed} and dropped {dropped}, but was sent {sent}"
        );
        let expected = match (rules, self.workload) {
            (Rules::DropAll, _) => 0..=0,
            (Rules::Policy, Workload::OneSource) => Limit::SOURCE.admits(self.opened.elapsed()),
            (Rules::Policy, Workload::Spoofed) => Limit::PORT.admits(self.opened.elapsed()),
        };
        ensure!(expected.contains(&passed), "{tool} passed {passed} packets, not {expected:?}");
        Ok(())
    }
}

impl Row {
    fn new(policy: &Contender, drop_all: &Contender) -> Result<Self> {
        drop_all.check_verdicts()?;
        policy.check_verdicts()?;
        let rounds = policy.ns_per_packet.iter().zip(&drop_all.ns_per_packet);
        let (cost_ns, margin_ns) = median(rounds.map(|(with, without)| with - without).collect());
        let per_second = |contender: &Contender| 1e9 / median(contender.ns_per_packet.clone()).0;
        Ok(Self {
            workload: policy.workload,
            tool: policy.filter.tool,
            packets_per_second: per_second(policy),
            drop_all_packets_per_second: per_second(drop_all),
            cost_ns,
            margin_ns,
        })
    }
}

/// Returns the median and its margin. 95 times in 100, the true median is within √n ranks of the
/// middle.
fn median(mut samples: Vec<f64>) -> (f64, f64) {
    samples.sort_by(f64::total_cmp);
    let (middle, reach) = (samples.len() / 2, samples.len().isqrt());
    (samples[middle], (samples[middle + reach] - samples[middle - reach]) / 2.0)
}

impl Report {
    pub fn scores(&self) -> Vec<Score> {
        let mut scores = Vec::new();
        for Row {
            workload,
            tool,
            packets_per_second,
            drop_all_packets_per_second,
            cost_ns,
            margin_ns,
        } in &self.rows
        {
            let (policy, drop_all) = (packets_per_second / 1e6, drop_all_packets_per_second / 1e6);
            let measured = format!(
                "{policy:.2} Mpps, drop-all {drop_all:.2} ({cost_ns:.0} ± {margin_ns:.0} ns)"
            );
            let ours = self
                .rows
                .iter()
                .find(|row| row.tool == Tool::Limiter && row.workload == *workload)
                .expect("every tool ran everything");
            scores.push(match tool {
                Tool::Limiter => Score::new(
                    format!("{workload}: limiter above drop-all"),
                    measured,
                    *cost_ns,
                    " ns",
                    Target::None,
                ),
                // A cost too small to tell from zero counts as its margin, so that noise cannot flatter it.
                _ => Score::new(
                    format!("{workload}: {tool} / limiter"),
                    measured,
                    cost_ns / ours.cost_ns.max(ours.margin_ns),
                    "×",
                    Target::AtLeast(5.0),
                ),
            });
        }
        let (before, after) = (self.memory_before, self.memory_after);
        let memory = |what: &str, before: u64, after: u64, most| {
            let [before, after] = [before, after].map(|bytes| bytes as f64 / f64::from(1 << 20));
            Score::new(
                what,
                format!("{before:.2} MiB before the flood"),
                after,
                " MiB",
                Target::AtMost(most),
            )
        };
        let growth = after.kernel_bytes as f64 / before.kernel_bytes as f64;
        scores.extend([
            memory(
                "kernel maps after a spoofed flood",
                before.kernel_bytes,
                after.kernel_bytes,
                64.0,
            ),
            Score::new("the same / before it", String::new(), growth, "×", Target::AtMost(1.0)),
            memory("the daemon after it", before.daemon_bytes, after.daemon_bytes, 20.0),
        ]);
        scores
    }
}

impl Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::OneSource => "one source",
            Self::Spoofed => "spoofed",
        })
    }
}
