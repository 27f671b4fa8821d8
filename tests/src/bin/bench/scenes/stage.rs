//! Sets up a host with one defence in force, and floods it.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread::{self, ScopedJoinHandle},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use limiter_lab::{End, Flood, Wire, cpus, internet, output_of, packet::Packet, pin_to_cpu};
use limiter_tests::daemon::{Instance, Running};

/// The packets per second, which are also the burst, for all sources together and for each source.
pub const SHARED_RATE: u64 = 200;
pub const SOURCE_RATE: u64 = 3;

/// The time that the flood gets to spend the shared burst, which would otherwise flatter a plain
/// limit.
const HEAD_START: Duration = Duration::from_millis(200);
const LONGEST_FLOOD: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Defence {
    None,
    Nftables,
    Limiter,
}

impl Defence {
    pub const ALL: [Self; 3] = [Self::None, Self::Nftables, Self::Limiter];
}

pub struct Stage {
    pub defence: Defence,
    _daemon: Option<Running>,
    instance: Instance,
    flooded: Wire,
}

impl Stage {
    pub fn new(defence: Defence) -> Result<Self> {
        let instance = Instance::on(internet::wire()?);
        let flooded = internet::wire_for_floods(&instance.wire)?;
        // Linux by default sends cookies of its own once a listener's queue is full. The limiter
        // needs them always on, and nftables gets the same help.
        let cookies = if defence == Defence::None { "1" } else { "2" };
        instance.wire.host.namespace.sysctl("net.ipv4.tcp_syncookies", cookies)?;
        let with_rates = |rules: &str| {
            rules
                .replace("SHARED", &SHARED_RATE.to_string())
                .replace("SOURCE", &SOURCE_RATE.to_string())
        };
        let daemon = match defence {
            Defence::None => None,
            Defence::Nftables => {
                instance.write("rules.nft", with_rates(include_str!("rules.nft")));
                output_of(instance.command("nft").args(["--file", "rules.nft"]))?;
                None
            }
            Defence::Limiter => {
                let policy = with_rates(include_str!("policy.toml"));
                Some(instance.enforce_with(&policy, &format!("--interface {}", flooded.host.name)))
            }
        };
        Ok(Self { defence, _daemon: daemon, instance, flooded })
    }

    pub fn host(&self) -> &End {
        &self.instance.wire.host
    }

    pub fn peer(&self) -> &End {
        &self.instance.wire.peer
    }

    /// Does `work` while one CPU sends `packets` in turn from random sources, as fast as it can.
    /// Also returns how many of each it sent a second.
    pub fn flooded<T: Send>(
        &self,
        packets: &[Packet],
        work: impl FnOnce() -> Result<T> + Send,
    ) -> Result<(T, f64)> {
        let open = |(packet, seed)| Flood::of(packet).random_sources(seed).open(&self.flooded.peer);
        let mut senders = packets.iter().zip(1..).map(open).collect::<Result<Vec<_>>>()?;
        let over = AtomicBool::new(false);
        // A client on the flood's CPU would pause the flood just as it sent.
        let cpus = cpus()?;
        let (&first, &last) = cpus.first().zip(cpus.last()).context("there is no CPU")?;
        thread::scope(|scope| {
            let flood = scope.spawn(|| {
                pin_to_cpu(last)?;
                let (start, mut sent) = (Instant::now(), 0);
                while !over.load(Ordering::Relaxed) && start.elapsed() < LONGEST_FLOOD {
                    for sender in &mut senders {
                        sent += sender.send(64)?.packets;
                    }
                }
                anyhow::Ok(sent as f64 / packets.len() as f64 / start.elapsed().as_secs_f64())
            });
            thread::sleep(HEAD_START);
            let clients = scope.spawn(|| {
                pin_to_cpu(first)?;
                work()
            });
            let outcome = joined(clients);
            over.store(true, Ordering::Relaxed);
            Ok((outcome?, joined(flood)?))
        })
    }
}

fn joined<T>(thread: ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|why| std::panic::resume_unwind(why))
}
