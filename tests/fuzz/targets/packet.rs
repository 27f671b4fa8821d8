//! Fuzzes the packet parser: the result depends only on the headers, not on padding or VLAN tags.
#![no_main]

use limiter_common::{
    abi::Packet,
    parse::{Frame, MAX_READ, Unjudged, parse},
};

/// A frame that panics if the parser reads past `MAX_READ`.
struct BoundedFrame<'a>(&'a [u8]);

impl Frame for BoundedFrame<'_> {
    fn bytes(&self, offset: usize, length: usize) -> Option<&[u8]> {
        assert!(offset + length <= MAX_READ, "read {length} bytes at {offset}");
        self.0.bytes(offset, length)
    }

    fn length(&self, _expected: usize) -> usize {
        self.0.len()
    }
}

fn headers(frame: &[u8]) -> Result<Packet, Unjudged> {
    let mut packet = Packet::default();
    parse(&BoundedFrame(frame), &mut packet)?;
    assert_eq!(packet.length as usize, frame.len());
    let transport = packet.kind.transport().expect("a kind that the tables have a row for");
    assert!(transport.has_ports() || (packet.port(), packet.source_port()) == (0, 0));
    Ok(Packet { length: 0, ..packet })
}

libfuzzer_sys::fuzz_target!(|frame: &[u8]| {
    let found = headers(frame);
    if found.is_ok() {
        assert_eq!(headers(&[frame, &[0xc3; 32]].concat()), found, "padding changed the packet");
    }
    // A tag also takes plain IPv4 off its fast path. Near the depth limit its four bytes count.
    if frame.len() < 1000 && matches!(frame.get(12..14), Some([0x08, 0x00] | [0x86, 0xdd])) {
        let tagged = [&frame[..12], &[0x81, 0, 0, 7], &frame[12..]].concat();
        assert_eq!(headers(&tagged), found, "a VLAN tag changed the packet");
    }
});
