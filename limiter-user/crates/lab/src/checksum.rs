//! Computes the Internet checksum (RFC 1071), and updates it incrementally (RFC 1624).

/// Returns the checksum of `parts` laid end to end. Only the last may have an odd length.
pub(crate) fn of(parts: &[&[u8]]) -> u16 {
    !fold(parts.iter().map(|part| sum(part)).sum())
}

/// Returns what `checksum` becomes when the bytes `old` that it covers change to `new`.
pub(crate) fn updated(checksum: u16, old: &[u8], new: &[u8]) -> u16 {
    !fold(u64::from(!checksum) + u64::from(!fold(sum(old))) + sum(new))
}

/// Replaces zero, which UDP reads as "no checksum", with its other ones' complement form.
pub(crate) fn nonzero(checksum: u16) -> u16 {
    if checksum == 0 { u16::MAX } else { checksum }
}

fn sum(bytes: &[u8]) -> u64 {
    let word = |pair: &[u8]| u16::from_be_bytes([pair[0], pair.get(1).copied().unwrap_or(0)]);
    bytes.chunks(2).map(word).map(u64::from).sum()
}

fn fold(mut sum: u64) -> u16 {
    while sum > 0xffff {
        sum = (sum & 0xffff) + (sum >> 16);
    }
    sum as u16
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_example_of_rfc_1071() {
        assert_eq!(super::of(&[&[0x00, 0x01, 0xf2, 0x03], &[0xf4, 0xf5, 0xf6, 0xf7]]), !0xddf2);
    }
}
