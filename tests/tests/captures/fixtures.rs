//! Provides a working directory with a policy in it, and builds captures byte by byte.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Result;
use limiter_engine::capture::{Reader, Record};
use limiter_lab::packet::Packet;
use limiter_tests::daemon::{Outcome, binary};
use serde_json::Value;
use tempfile::TempDir;

use crate::{EPOCH, SECOND};

pub type Stamped = (u64, Vec<u8>);

pub struct Workdir(TempDir);

impl Workdir {
    pub fn new(policy: &str) -> Self {
        let dir = Self(TempDir::new().unwrap());
        dir.write("policy.toml", policy);
        dir
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        fs::write(self.path(name), contents).unwrap();
        self.path(name)
    }

    /// Runs a shell script in which `$0` is the binary, and `replay` is
    /// `limiter replay` with the directory's policy.
    pub fn shell(&self, script: &str) -> Outcome {
        let output = Command::new("sh")
            .arg("-ec")
            .arg(format!("replay() {{ \"$0\" replay --policy policy.toml \"$@\"; }}; {script}"))
            .arg(binary())
            .current_dir(&self.0)
            .output()
            .unwrap();
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
        Outcome { status: output.status, stdout, stderr }
    }

    /// Saves `capture` as `in`, and replays it.
    pub fn replay(&self, capture: impl AsRef<[u8]>, arguments: &str) -> Value {
        self.write("in", capture);
        self.shell(&format!("replay in --json {arguments}")).json()
    }
}

pub fn map_records<T>(path: &Path, mut view: impl FnMut(Record) -> T) -> Result<Vec<T>> {
    let (mut reader, mut all) = (Reader::open(path)?, Vec::new());
    while let Some(record) = reader.read()? {
        all.push(view(record));
    }
    Ok(all)
}

pub fn stamped(path: &Path) -> Vec<Stamped> {
    map_records(path, |record| (record.stamp, record.bytes.to_vec())).unwrap()
}

/// Returns `count` copies of a packet, a millisecond apart.
pub fn packet_train(packet: Packet, count: u64) -> Vec<Stamped> {
    (0..count).map(|index| (EPOCH + index * 1_000_000, packet.build())).collect()
}

pub fn warns(report: &Value, words: &str) -> bool {
    report["warnings"].to_string().contains(words)
}

#[derive(Clone, Copy)]
pub enum ByteOrder {
    Little,
    Big,
}

impl ByteOrder {
    /// Encodes numbers, each with its width in bytes.
    pub fn pack(self, fields: &[(u64, usize)]) -> Vec<u8> {
        let field = |&(number, width): &(u64, usize)| match self {
            Self::Little => number.to_le_bytes()[..width].to_vec(),
            Self::Big => number.to_be_bytes()[8 - width..].to_vec(),
        };
        fields.iter().flat_map(field).collect()
    }

    /// `unit` is 1 for nanoseconds and 1000 for microseconds.
    pub fn pcap(self, link: u64, unit: u64, packets: &[Stamped]) -> Vec<u8> {
        let magic = if unit == 1 { 0xa1b2_3c4d } else { 0xa1b2_c3d4 };
        let mut file = self.pack(&[(magic, 4), (2, 2), (4, 2), (0, 8), (262_144, 4), (link, 4)]);
        for (stamp, bytes) in packets {
            let length = bytes.len() as u64;
            let header = [stamp / SECOND, stamp % SECOND / unit, length, length];
            file.extend(self.pack(&header.map(|word| (word, 4))));
            file.extend(bytes);
        }
        file
    }

    pub fn block(
        self,
        kind: u64,
        fields: &[(u64, usize)],
        data: &[u8],
        options: &[(u64, u64, usize)],
    ) -> Vec<u8> {
        let mut body = [self.pack(fields), data.to_vec()].concat();
        for &(code, value, width) in options {
            body.resize(body.len().next_multiple_of(4), 0);
            body.extend(self.pack(&[(code, 2), (width as u64, 2), (value, width)]));
        }
        body.resize(body.len().next_multiple_of(4), 0);
        let length = self.pack(&[(body.len() as u64 + 12, 4)]);
        [self.pack(&[(kind, 4)]), length.clone(), body, length].concat()
    }

    pub fn section(self) -> Vec<u8> {
        self.block(0x0a0d_0d0a, &[(0x1a2b_3c4d, 4), (1, 2), (0, 2), (u64::MAX, 8)], &[], &[])
    }

    pub fn interface(self, link: u64, options: &[(u64, u64, usize)]) -> Vec<u8> {
        self.block(1, &[(link, 2), (0, 2), (0, 4)], &[], options)
    }

    pub fn packet(self, interface: u64, ticks: u64, flags: u64, bytes: &[u8]) -> Vec<u8> {
        let fields = [interface, ticks >> 32, ticks, bytes.len() as u64, bytes.len() as u64];
        self.block(6, &fields.map(|word| (word, 4)), bytes, &[(2, flags, 4)])
    }
}

pub fn pcap(packets: &[Stamped]) -> Vec<u8> {
    ByteOrder::Little.pcap(1, 1, packets)
}
