//! Times programs under `BPF_PROG_TEST_RUN`.

use std::{net::Ipv4Addr, time::Duration};

use anyhow::{Context, Result, ensure};
use aya::{
    Ebpf, EbpfLoader,
    maps::ProgramArray,
    programs::{TestRun, TestRunOptions, Xdp},
};
use limiter_engine::{compile::Compiled, report::Tally};
use limiter_host::kernel::{Installed, Pins, Settings, install};
use limiter_lab::{Bpffs, packet::Packet};
use limiter_policy::Policy;
use nix::time::ClockId;

static BASELINES: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/baselines"));

pub const DROP: u32 = 1;
pub const PASS: u32 = 2;

/// A baseline to compare with: one of the programs in `baselines.rs`, with its own maps.
pub struct Baseline {
    pub object: Ebpf,
    name: &'static str,
}

impl Baseline {
    pub fn load(name: &'static str) -> Result<Self> {
        let buckets = if name == "textbook" { 1 << 18 } else { 1 };
        let mut object =
            EbpfLoader::new().btf(None).map_max_entries("BUCKETS", buckets).load(BASELINES)?;
        <&mut Xdp>::try_from(object.program_mut(name).context("no such baseline")?)?.load()?;
        Ok(Self { object, name })
    }

    pub fn program(&self) -> &Xdp {
        self.object
            .program(self.name)
            .and_then(|program| program.try_into().ok())
            .expect("it was loaded")
    }
}

/// The limiter, loaded as the daemon loads it and attached to nothing.
pub struct Limiter {
    pub program: Xdp,
    pub installed: Installed,
    _bpffs: Bpffs,
}

impl Limiter {
    pub fn load(policy: Policy) -> Result<Self> {
        let bpffs = Bpffs::mount()?;
        let installed =
            install(&Pins::at(bpffs.path()), &Compiled::new(policy)?, &Settings::default())?;
        let program = Xdp::from_pin(
            installed.generation.directory().join("program"),
            aya_obj::programs::XdpAttachType::Interface,
        )?;
        Ok(Self { program, installed, _bpffs: bpffs })
    }

    pub fn tally(&self) -> Result<Tally> {
        let Installed { generation, state, .. } = &self.installed;
        Ok(Tally::new(&generation.manifest, &generation.switches()?, state.totals(), |slot| {
            state.counts(slot)
        }))
    }
}

/// One program under one kind of traffic.
pub struct Trial<'a> {
    program: &'a Xdp,
    frame: Vec<u8>,
    /// The program that rewrites the source address and then tail-calls `program`.
    forger: Option<Baseline>,
    /// The fewest nanoseconds per packet so far, including the time to forge sources.
    pub best: f64,
    pub sent: u64,
    /// The verdict on the last packet.
    pub verdict: u32,
}

impl<'a> Trial<'a> {
    pub fn new(program: &'a Xdp, packet: &Packet) -> Self {
        Self { program, frame: packet.build(), forger: None, best: f64::MAX, sent: 0, verdict: 0 }
    }

    /// Makes a trial whose packet comes from each of `sources` scattered IPv4 addresses in turn.
    /// `sources` is a power of two.
    pub fn forged(program: &'a Xdp, packet: &Packet, sources: u64) -> Result<Self> {
        let mut forger = Baseline::load("forge")?;
        ProgramArray::try_from(forger.object.map_mut("FORGED_FOR").context("no program array")?)?
            .set(0, program.fd()?, 0)?;
        let mut trial = Self { forger: Some(forger), ..Self::new(program, packet) };
        trial.frame[4..8].copy_from_slice(&((sources - 1) as u32).to_ne_bytes());
        Ok(trial.within(Ipv4Addr::UNSPECIFIED))
    }

    /// Keeps the forged sources together, in shuffled order from this address up.
    pub fn within(mut self, network: Ipv4Addr) -> Self {
        self.frame[8..12].copy_from_slice(&network.to_bits().to_ne_bytes());
        self
    }

    /// Runs the program, and returns the nanoseconds per packet by the thread's CPU time. The
    /// kernel reports only whole nanoseconds, and the wall clock would include its wait for RCU.
    pub fn run(&mut self, packets: u32) -> Result<f64> {
        self.frame[..4].copy_from_slice(&(self.sent as u32).to_ne_bytes());
        let program = self.forger.as_ref().map_or(self.program, Baseline::program);
        let clock = || ClockId::CLOCK_THREAD_CPUTIME_ID.now().map(Duration::from);
        let start = clock()?;
        let result = program.test_run(TestRunOptions {
            data_in: Some(&self.frame),
            repeat: packets,
            ..Default::default()
        })?;
        let ns = (clock()? - start).as_nanos() as f64 / f64::from(packets);
        ensure!([DROP, PASS].contains(&result.return_value), "the program was not reached");
        (self.sent, self.verdict, self.best) =
            (self.sent + u64::from(packets), result.return_value, self.best.min(ns));
        Ok(ns)
    }
}

/// Runs the trials in turn, many times over. Other work on the machine only ever adds time, so
/// each keeps its best round.
pub fn interleave(trials: &mut [&mut Trial]) -> Result<()> {
    const ROUNDS: usize = 30;
    const ROUND_NS: f64 = 15e6;
    for _ in 0..ROUNDS {
        for trial in &mut *trials {
            trial.run((ROUND_NS / trial.best).max(50_000.0) as u32)?;
        }
    }
    Ok(())
}

/// The trials of the *floor*, a bare `XDP_DROP`, without and with forged sources.
pub struct Floors<'a> {
    pub bare: Trial<'a>,
    pub forged: Trial<'a>,
}

impl<'a> Floors<'a> {
    pub fn new(floor: &'a Baseline, packet: &Packet) -> Result<Self> {
        Ok(Self {
            bare: Trial::new(floor.program(), packet),
            forged: Trial::forged(floor.program(), packet, 1)?,
        })
    }

    /// Returns what a forged trial would have cost without the forging.
    pub fn unforged(&self, trial: &Trial) -> f64 {
        trial.best - self.forged.best + self.bare.best
    }
}
