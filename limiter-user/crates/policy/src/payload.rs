//! Reads `payload-prefix`: the first bytes of a UDP payload, written in hex.

use std::{fmt, str::FromStr};

use limiter_common::abi::PAYLOAD_SEEN;
use serde::{Deserialize, Serialize};

use super::{Mistake, text::quoted};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Payload {
    /// The bytes past `length` are zero.
    pub bytes: [u8; PAYLOAD_SEEN],
    pub length: u8,
}

impl Payload {
    /// Returns the lowest and highest payload with this prefix, as big-endian numbers.
    pub fn span(&self) -> (u128, u128) {
        let low = u128::from_be_bytes(self.bytes);
        (low, low | u128::MAX.unbounded_shr(u32::from(self.length) * 8))
    }
}

/// The spellings of hex dumps are accepted too: `0xFF54`, `ff 54`, `ff:54`, `\xff\x54`.
impl FromStr for Payload {
    type Err = Mistake;

    fn from_str(text: &str) -> Result<Self, Mistake> {
        let spaced = text.to_ascii_lowercase().replace("0x", " ").replace("\\x", " ");
        let mut bytes = Vec::new();
        for group in spaced.split([' ', ':']) {
            let digits: Option<Vec<_>> = group.chars().map(|digit| digit.to_digit(16)).collect();
            let Some(digits) = digits.filter(|digits| digits.len() % 2 == 0) else {
                let message = format!("{} is not bytes in hex", quoted(text));
                return Err(Mistake::new(
                    message,
                    "write two digits for each byte, as in \"ffffffff54\"",
                ));
            };
            bytes.extend(digits.chunks(2).map(|pair| (pair[0] * 16 + pair[1]) as u8));
        }
        if !(1..=PAYLOAD_SEEN).contains(&bytes.len()) {
            return Err(Mistake::new(
                format!("this prefix has {} bytes", bytes.len()),
                format!("write from 1 to {PAYLOAD_SEEN}"),
            ));
        }
        let mut payload = Self { bytes: [0; PAYLOAD_SEEN], length: bytes.len() as u8 };
        payload.bytes[..bytes.len()].copy_from_slice(&bytes);
        Ok(payload)
    }
}

impl fmt::Display for Payload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.bytes.iter().take(self.length.into()).try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_bytes_read_back_in_every_spelling() {
        let mut rng = fastrand::Rng::with_seed(5);
        for _ in 0..1000 {
            let bytes: Vec<_> =
                (0..rng.usize(1..=16)).map(|_| format!("{:02x}", rng.u8(..))).collect();
            let plain = bytes.concat();
            for text in [
                bytes.join(" "),
                bytes.join(":").to_uppercase(),
                format!("0x{plain}"),
                format!("\\x{}", bytes.join("\\x")),
            ] {
                assert_eq!(text.parse::<Payload>().unwrap().to_string(), plain, "{text}");
            }
        }
        for wrong in ["", "f", "f f", "gg", "é", &"00".repeat(17)] {
            assert!(wrong.parse::<Payload>().is_err(), "{wrong}");
        }
    }
}
