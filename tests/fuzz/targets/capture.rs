//! Fuzzes the capture reader: time never steps back, and what it reads survives being saved.
#![no_main]

use std::{io::Write, os::fd::AsRawFd, path::Path};

use limiter_engine::capture::{Direction, Reader, Writer};
use nix::sys::memfd::{MFdFlags, memfd_create};

type Saved = (u64, u32, Option<Direction>, Vec<u8>);

/// Returns the records before the first fault, and a pcapng file of them.
fn read(capture: &[u8]) -> (Vec<Saved>, Vec<u8>) {
    let mut file = std::fs::File::from(memfd_create("capture", MFdFlags::empty()).unwrap());
    file.write_all(capture).unwrap();
    let (mut records, mut copy) = (Vec::new(), Writer::new(Vec::new()).unwrap());
    if let Ok(mut reader) = Reader::open(Path::new(&format!("/proc/self/fd/{}", file.as_raw_fd())))
    {
        let mut time = 0;
        while let Ok(Some(record)) = reader.read() {
            assert!(record.time >= time, "time stepped back");
            time = record.time;
            copy.write(&record, "").unwrap();
            let length = record.length.max(record.bytes.len() as u32);
            records.push((record.stamp, length, record.direction, record.bytes.to_vec()));
        }
    }
    (records, copy.finish().unwrap())
}

libfuzzer_sys::fuzz_target!(|capture: &[u8]| {
    // A valid start takes the fuzzer straight to the blocks and records behind it.
    let pcapng = Writer::new(Vec::new()).and_then(Writer::finish).unwrap();
    let pcap = [0xa1b2_c3d4_u32, 0x4_0002, 0, 0, 0xffff].map(u32::to_le_bytes);
    for start in [&[], &pcapng[..], pcap.as_flattened()] {
        let (records, copy) = read(&[start, capture].concat());
        if !records.is_empty() {
            assert_eq!(read(&copy).0, records);
        }
    }
});
