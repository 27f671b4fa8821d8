//! Makes a client behind NAT64 count and match as the IPv4 address that it has.
//!
//! Without this, the whole IPv4 internet would be one /64, and share one bucket.

use crate::abi::{Address, Feature, Nat64Prefix, Packet, Rules};

impl Nat64Prefix {
    /// The prefix 64:ff9b::/96, which applies under every policy.
    pub const WELL_KNOWN: Self = Self { high: 0x0064_ff9b << 32, middle: 0, length: 96 };

    /// Returns the IPv4 address that an address in this prefix carries (RFC 6052, 2.2).
    #[inline(always)]
    pub fn extract(&self, &[high, low]: &Address) -> Option<u32> {
        // The IPv4 address follows the prefix, but skips bits 64 to 71.
        let host_bits = 64_u32.wrapping_sub(self.length);
        match self.length {
            96 => (high == self.high && (low >> 32) as u32 == self.middle).then_some(low as u32),
            32..=64 if (high ^ self.high) >> host_bits == 0 => {
                let joined = high << 32 | (low << 8) >> 32;
                Some((joined >> host_bits) as u32)
            }
            _ => None,
        }
    }
}

impl Packet {
    /// Replaces a source in `prefix` with the IPv4 address that it carries. Any other packet, and one
    /// that has been translated already, stays as it is.
    #[inline(always)]
    pub fn translate_nat64(&mut self, prefix: &Nat64Prefix) {
        if self.family() == 1
            && let Some(ipv4) = prefix.extract(&self.source)
        {
            self.inner.nat64_source = self.source;
            self.source = [u64::from(ipv4) << 32, 0];
            self.ends ^= Self::IPV6 | Self::NAT64;
        }
    }
}

/// Translates a packet's source if it is in the well-known prefix, or in one that the policy names.
#[inline(always)]
pub fn translate_nat64(rules: &impl Rules, packet: &mut Packet) {
    packet.translate_nat64(&Nat64Prefix::WELL_KNOWN);
    if rules.uses(Feature::Nat64Prefixes) {
        for prefix in &rules.tables().nat64_prefixes {
            crate::verifier::reload_pointer(packet).translate_nat64(prefix);
        }
    }
}

#[cfg(test)]
mod tests {
    use core::net::Ipv6Addr;

    use super::*;
    use crate::abi::address_of;

    #[test]
    fn the_examples_of_rfc_6052_all_carry_the_same_address() {
        let examples = [
            ("2001:db8::", 32, "2001:db8:c000:221::"),
            ("2001:db8:100::", 40, "2001:db8:1c0:2:21::"),
            ("2001:db8:122::", 48, "2001:db8:122:c000:2:2100::"),
            ("2001:db8:122:300::", 56, "2001:db8:122:3c0:0:221::"),
            ("2001:db8:122:344::", 64, "2001:db8:122:344:c0:2:2100:0"),
            ("2001:db8:122:344::", 96, "2001:db8:122:344::192.0.2.33"),
        ];
        let address = |text: &str| address_of(&text.parse::<Ipv6Addr>().unwrap().octets());
        for (prefix, length, client) in examples {
            let prefix = Nat64Prefix { high: address(prefix)[0], middle: 0, length };
            let [high, low] = address(client);
            assert_eq!(prefix.extract(&[high, low]), Some(0xc000_0221), "/{length}");
            let last_bit = 1_u128 << (128 - length);
            let outside = [high ^ (last_bit >> 64) as u64, low ^ last_bit as u64];
            assert_eq!(prefix.extract(&outside), None, "/{length}");
        }
        assert_eq!(Nat64Prefix::default().extract(&[0, 0]), None);
    }
}
