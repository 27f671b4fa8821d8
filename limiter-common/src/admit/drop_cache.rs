//! Remembers a flow key that is over its limit, so that its next packets need no hash and no lookup.

use crate::abi::{DropCache, FlowKey, Host, Packet, Rule, RuleFlags, Scratch};

impl DropCache {
    /// Records that `rule` has no room for packets with this one's key before `until`.
    #[inline(always)]
    pub(super) fn fill(&mut self, rule: &Rule, flags: RuleFlags, packet: &Packet, until: u64) {
        (self.slot, self.flags, self.until) = (rule.slot, flags, until);
        self.length = if rule.is(RuleFlags::BYTES) { packet.length.into() } else { 0 };
        self.mask = rule.masks[packet.family()];
        self.flow_key = FlowKey::of(packet, &self.mask);
    }

    /// Returns whether `scratch.packet` has the cached key, and its bucket still cannot have room.
    #[inline(always)]
    pub(crate) fn hits(&self, host: &impl Host, scratch: &mut Scratch) -> bool {
        let (Self { mask, flow_key: key, .. }, packet) = (self, &scratch.packet);
        if packet.source[0] & mask.source[0] != key.source[0] || packet.ends & mask.ends != key.ends
        {
            return false;
        }
        if !self.flags.intersects(RuleFlags::LONG_KEY | RuleFlags::BYTES | RuleFlags::FINE_CLOCK) {
            return scratch.coarse_now(host) < self.until;
        }
        packet.source[1] & mask.source[1] == key.source[1]
            && packet.destination[0] & mask.destination[0] == key.destination[0]
            && packet.destination[1] & mask.destination[1] == key.destination[1]
            && self.length <= packet.length.into()
            // The last reading often settles the matter, and saves reading the fine clock.
            && self.until > scratch.time
            && self.until > scratch.now(host, self.flags)
    }
}
