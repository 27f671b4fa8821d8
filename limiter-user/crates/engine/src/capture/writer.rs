//! Writes Ethernet frames with nanosecond timestamps, as pcapng or as pcap.

use std::{
    io::{self, Write},
    time::Duration,
};

use pcap_file::{
    DataLink, Endianness,
    pcap::{PcapHeader, PcapTsResolution, PcapWriteError, PcapWriter, RawPcapPacket},
    pcapng::{
        PcapNgWriteError, PcapNgWriter,
        blocks::{
            enhanced_packet::{EnhancedPacketBlock, EnhancedPacketOption},
            interface_description::{
                InterfaceDescriptionBlock, InterfaceDescriptionOption, InterfaceTsResolution,
            },
            opt_common::CommonOption,
            section_header::{SectionHeaderBlock, SectionHeaderOption},
        },
    },
};

use super::{Direction, Record};

/// Wireshark and tcpdump refuse a file that holds more of one Ethernet frame.
const SNAP_LENGTH: u32 = 262_144;

/// Encodes a capture into `W`, in many small writes, so a file or a pipe should be buffered.
pub struct Writer<W: Write>(Format<W>);

enum Format<W: Write> {
    Pcapng(PcapNgWriter<W>),
    Pcap(PcapWriter<W>),
}

impl<W: Write> Writer<W> {
    /// Starts a pcapng file.
    pub fn new(output: W) -> io::Result<Self> {
        let application = concat!("limiter ", env!("CARGO_PKG_VERSION"));
        let section = SectionHeaderBlock {
            endianness: Endianness::Little,
            options: vec![SectionHeaderOption::UserApplication(application.into())],
            ..Default::default()
        };
        let interface = InterfaceDescriptionBlock {
            linktype: DataLink::ETHERNET,
            snaplen: SNAP_LENGTH,
            options: vec![InterfaceDescriptionOption::IfTsResol(InterfaceTsResolution::NANO)],
        };
        let mut writer =
            PcapNgWriter::with_section_header(output, section).map_err(pcapng_error)?;
        writer.write_pcapng_block(interface).map_err(pcapng_error)?;
        Ok(Self(Format::Pcapng(writer)))
    }

    /// Starts a pcap file, which has no place for comments and directions.
    pub fn pcap(output: W) -> io::Result<Self> {
        let header = PcapHeader {
            snaplen: SNAP_LENGTH,
            ts_resolution: PcapTsResolution::NanoSecond,
            endianness: Endianness::Little,
            ..Default::default()
        };
        Ok(Self(Format::Pcap(PcapWriter::with_header(output, header).map_err(pcap_error)?)))
    }

    /// Saves all of `record` but its `time`. An empty comment is left out.
    pub fn write(&mut self, record: &Record, comment: &str) -> io::Result<()> {
        let data = &record.bytes[..record.bytes.len().min(SNAP_LENGTH as usize)];
        let original_len = record.length.max(data.len() as u32);
        let timestamp = Duration::from_nanos(record.stamp);
        match &mut self.0 {
            Format::Pcap(writer) => {
                let packet = RawPcapPacket {
                    ts_sec: timestamp.as_secs() as u32,
                    ts_frac: timestamp.subsec_nanos(),
                    incl_len: data.len() as u32,
                    orig_len: original_len,
                    data: data.into(),
                };
                writer.write_raw_packet(&packet).map_err(pcap_error)?
            }
            Format::Pcapng(writer) => {
                let comment = &comment[..comment.floor_char_boundary(u16::MAX.into())];
                let comment = (!comment.is_empty())
                    .then(|| EnhancedPacketOption::Common(CommonOption::Comment(comment.into())));
                let flags = record.direction.map(|direction| match direction {
                    Direction::Received => EnhancedPacketOption::Flags(1),
                    Direction::Sent => EnhancedPacketOption::Flags(2),
                });
                let (data, options) = (data.into(), comment.into_iter().chain(flags).collect());
                let packet =
                    EnhancedPacketBlock { interface_id: 0, timestamp, original_len, data, options };
                writer.write_pcapng_block(packet).map_err(pcapng_error)?
            }
        };
        Ok(())
    }

    pub fn flush(&mut self) -> io::Result<()> {
        match &mut self.0 {
            Format::Pcap(writer) => writer.flush().map_err(pcap_error),
            Format::Pcapng(writer) => writer.get_mut().flush(),
        }
    }

    pub fn finish(mut self) -> io::Result<W> {
        self.flush()?;
        Ok(match self.0 {
            Format::Pcap(writer) => writer.into_inner(),
            Format::Pcapng(writer) => writer.into_inner(),
        })
    }
}

/// Unwraps an I/O error, so that callers can tell a closed pipe from a full disk.
fn pcapng_error(error: PcapNgWriteError) -> io::Error {
    if let PcapNgWriteError::Io(error) = error { error } else { io::Error::other(error) }
}

fn pcap_error(error: PcapWriteError) -> io::Error {
    match error {
        PcapWriteError::Io(error) | PcapWriteError::FieldWriteFailed(_, error) => error,
        invalid => io::Error::other(invalid),
    }
}
