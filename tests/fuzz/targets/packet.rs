//! The packet parser: a frame's facts depend on its headers alone, however it is carried.
#![no_main]

use limiter_common::{
    frame::Frame,
    packet::{MAX_READ, Packet, Unjudged, parse},
};

/// A frame that gives up no byte past the parser's stated reach.
struct Fenced<'a>(&'a [u8]);

impl Frame for Fenced<'_> {
    fn bytes(&self, offset: usize, length: usize) -> Option<&[u8]> {
        assert!(offset + length <= MAX_READ, "read {length} bytes at {offset}");
        self.0.bytes(offset, length)
    }

    fn length(&self, _expected: usize) -> usize {
        self.0.len()
    }
}

fn facts(frame: &[u8]) -> Result<Packet, Unjudged> {
    let mut packet = Packet::default();
    parse(&Fenced(frame), &mut packet)?;
    assert_eq!(packet.length as usize, frame.len());
    let transport = packet.kind.transport().expect("a kind that the tables have a row for");
    assert!(transport.has_ports() || (packet.port(), packet.source_port()) == (0, 0));
    Ok(Packet { length: 0, ..packet })
}

libfuzzer_sys::fuzz_target!(|frame: &[u8]| {
    let found = facts(frame);
    if found.is_ok() {
        assert_eq!(facts(&[frame, &[0xc3; 32]].concat()), found, "padding changed the packet");
    }
    // A tag also takes plain IPv4 off its fast path. Near the depth limit its four bytes count.
    if frame.len() < 1000 && matches!(frame.get(12..14), Some([0x08, 0x00] | [0x86, 0xdd])) {
        let tagged = [&frame[..12], &[0x81, 0, 0, 7], &frame[12..]].concat();
        assert_eq!(facts(&tagged), found, "a VLAN tag changed the packet");
    }
});
