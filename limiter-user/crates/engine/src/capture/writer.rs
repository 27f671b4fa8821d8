//! Writes Ethernet frames as pcapng, with nanosecond times and a comment on any packet; or as pcap.

use std::io::{self, Write};

use limiter_policy::SECOND;
use pcap_parser::{BOM_MAGIC, EPB_MAGIC, IDB_MAGIC, SHB_MAGIC};

use super::{Direction, Record, container::FLAGS_OPTION};

const NANOSECOND_PCAP: u32 = 0xa1b2_3c4d;
const ETHERNET: u32 = 1;
const COMMENT_OPTION: u16 = 1;
const APPLICATION_OPTION: u16 = 4;
const RESOLUTION_OPTION: u16 = 9;
/// Wireshark and tcpdump refuse a file that holds more of one Ethernet frame.
const SNAP_LENGTH: usize = 262_144;

/// Each block goes out in one write, so a reader at the end of a pipe never waits on half of one.
pub struct Writer<W: Write> {
    output: W,
    block: Vec<u8>,
    pcap: bool,
}

impl<W: Write> Writer<W> {
    pub fn new(output: W) -> io::Result<Self> {
        let mut writer = Self { output, block: Vec::new(), pcap: false };
        let application = concat!("limiter ", env!("CARGO_PKG_VERSION")).as_bytes();
        let (version, unknown_length) = (1, u32::MAX);
        let section = [BOM_MAGIC, version, unknown_length, unknown_length];
        writer.block(SHB_MAGIC, &section, &[], &[(APPLICATION_OPTION, application)])?;
        let interface = [ETHERNET, SNAP_LENGTH as u32];
        writer.block(IDB_MAGIC, &interface, &[], &[(RESOLUTION_OPTION, &[9])])?;
        Ok(writer)
    }

    /// The older format, which has no place for comments and directions.
    pub fn pcap(mut output: W) -> io::Result<Self> {
        let version = 2 | 4 << 16;
        let header = [NANOSECOND_PCAP, version, 0, 0, SNAP_LENGTH as u32, ETHERNET];
        output.write_all(header.map(u32::to_le_bytes).as_flattened())?;
        Ok(Self { output, block: Vec::new(), pcap: true })
    }

    /// Saves all of `record` but its `time`. An empty comment is left out.
    pub fn write(&mut self, record: &Record, comment: &str) -> io::Result<()> {
        let bytes = &record.bytes[..record.bytes.len().min(SNAP_LENGTH)];
        let (kept, length) = (bytes.len() as u32, record.length.max(bytes.len() as u32));
        if self.pcap {
            let (seconds, fraction) = (record.stamp / SECOND, record.stamp % SECOND);
            let header = [seconds as u32, fraction as u32, kept, length].map(u32::to_le_bytes);
            self.block.clear();
            self.block.extend(header.as_flattened());
            self.block.extend(bytes);
            return self.output.write_all(&self.block);
        }
        let (high, low) = ((record.stamp >> 32) as u32, record.stamp as u32);
        let flags: &[u8] = match record.direction {
            None => &[],
            Some(Direction::Received) => &[1, 0, 0, 0],
            Some(Direction::Sent) => &[2, 0, 0, 0],
        };
        let comment = &comment[..comment.floor_char_boundary(u16::MAX.into())];
        let options = [(COMMENT_OPTION, comment.as_bytes()), (FLAGS_OPTION, flags)];
        self.block(EPB_MAGIC, &[0, high, low, kept, length], bytes, &options)
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.output.flush()
    }

    pub fn finish(mut self) -> io::Result<W> {
        self.flush().map(|()| self.output)
    }

    fn block(
        &mut self,
        kind: u32,
        fields: &[u32],
        data: &[u8],
        options: &[(u16, &[u8])],
    ) -> io::Result<()> {
        let block = &mut self.block;
        block.clear();
        block.extend([kind, 0].iter().chain(fields).flat_map(|word| word.to_le_bytes()));
        pad(block, data);
        let bare = block.len();
        for (code, value) in options.iter().filter(|(_, value)| !value.is_empty()) {
            block.extend([*code, value.len() as u16].map(u16::to_le_bytes).as_flattened());
            pad(block, value);
        }
        if block.len() > bare {
            let end_of_options = [0; 4];
            block.extend(end_of_options);
        }
        let length = (block.len() as u32 + 4).to_le_bytes();
        block[4..8].copy_from_slice(&length);
        block.extend(length);
        self.output.write_all(block)
    }
}

fn pad(block: &mut Vec<u8>, bytes: &[u8]) {
    block.extend(bytes);
    block.resize(block.len().next_multiple_of(4), 0);
}
