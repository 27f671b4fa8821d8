//! Runs a capture through the decision, on the capture's own clock.

use std::{fs::File, path::Path};

use anyhow::{Context, Result, bail, ensure};
use limiter_common::frame::Frame;
use pcap_parser::{
    LegacyPcapReader, Linktype, PcapBlockOwned, PcapError, traits::PcapReaderIterator,
};

use crate::{
    compile::{Compiled, TableSize},
    model::Model,
    report::Tally,
};

/// A frame of which a capture may hold only the start.
struct Recorded<'a> {
    bytes: &'a [u8],
    length: usize,
}

impl Frame for Recorded<'_> {
    const RECORDED: bool = true;

    fn bytes(&self, offset: usize, length: usize) -> Option<&[u8]> {
        self.bytes.get(offset..offset + length)
    }

    fn length(&self, _expected: usize) -> usize {
        self.length
    }
}

pub fn replay(capture: &Path, compiled: &Compiled, table_size: TableSize) -> Result<Tally> {
    let name = capture.display();
    let file = File::open(capture).with_context(|| format!("cannot open {name}"))?;
    let Ok(mut reader) = LegacyPcapReader::new(1 << 20, file) else {
        bail!("{name} is not a pcap file")
    };
    let (model, mut cpu) = (Model::new(compiled, table_size, 0), Model::cpu());
    let (mut fraction_ns, mut start) = (1000, None);
    loop {
        match reader.next() {
            Ok((size, block)) => {
                match block {
                    PcapBlockOwned::LegacyHeader(header) => {
                        ensure!(
                            header.network == Linktype::ETHERNET,
                            "{name} holds {} frames, not Ethernet",
                            header.network
                        );
                        fraction_ns = if header.is_nanosecond_precision() { 1 } else { 1000 };
                    }
                    PcapBlockOwned::Legacy(packet) => {
                        let time = u64::from(packet.ts_sec) * 1_000_000_000
                            + u64::from(packet.ts_usec) * fraction_ns;
                        model.set_time(time.saturating_sub(*start.get_or_insert(time)));
                        model.decide(
                            &mut cpu,
                            &Recorded { bytes: packet.data, length: packet.origlen as usize },
                        );
                    }
                    PcapBlockOwned::NG(_) => {}
                }
                reader.consume(size);
            }
            Err(PcapError::Eof) => {
                return Ok(Tally::of(&model.manifest, &model.switches, &cpu.counters));
            }
            Err(PcapError::Incomplete(_)) => ensure!(reader.refill().is_ok(), "cannot read {name}"),
            Err(_) => bail!("{name} is damaged or cut short"),
        }
    }
}
