//! Which bucket of a limit a packet pays, and how much.

use crate::{
    algorithm::MAX_LANES,
    bucket::Meter,
    host::Host,
    layout::{Field, Rule, Table, Who},
    packet::Packet,
};

impl Who {
    #[inline(always)]
    pub fn of(packet: &Packet, mask: &Self) -> Self {
        Self {
            source: [packet.source[0] & mask.source[0], packet.source[1] & mask.source[1]],
            destination: [
                packet.destination[0] & mask.destination[0],
                packet.destination[1] & mask.destination[1],
            ],
            ends: packet.ends & mask.ends,
        }
    }
}

impl Rule {
    #[inline(always)]
    pub fn who(&self, packet: &Packet) -> Who {
        Who::of(packet, &self.masks[packet.family()])
    }

    /// The bucket's key. Its upper bits are the well-mixed ones.
    #[inline(always)]
    pub fn key(&self, packet: &Packet) -> u64 {
        let mix =
            |hash: u64, part: u64| (hash ^ hash >> 32).wrapping_add(part).wrapping_mul(self.salt);
        let mask = &self.masks[packet.family()];
        let mut hash = (packet.source[0] & mask.source[0] ^ self.salt).wrapping_mul(self.salt);
        if self.is(Self::WIDE) {
            let who = self.who(packet);
            hash = mix(mix(mix(hash, who.source[1]), who.destination[0]), who.destination[1]);
        }
        mix(hash, packet.ends & mask.ends)
    }

    #[inline(always)]
    pub fn cell(&self, key: u64, packet: &Packet) -> u32 {
        let index = match self.is(Self::OWN_CELLS) {
            true => {
                let ports = packet.ends & self.masks[0].ends;
                ports | ports >> 16
            }
            false => key >> 38,
        };
        index as u32 & self.cell_mask
    }

    #[inline(always)]
    pub fn lane_key(key: u64, lane: u32) -> u64 {
        key ^ u64::from(lane)
    }

    #[inline(always)]
    pub fn lane_cell(&self, meter: &Meter, cell: u32, lane: u32) -> u32 {
        cell.wrapping_add(lane.wrapping_mul(meter.stride)) & self.cell_mask
    }

    /// The same for all the lanes of a key.
    #[inline(always)]
    pub fn ban_key(key: u64) -> u64 {
        key | u64::from(MAX_LANES - 1)
    }

    #[inline(always)]
    pub fn table(&self) -> Table {
        if self.is(Self::BY_SOURCE) { Table::Sources } else { Table::Services }
    }

    #[inline(always)]
    pub fn bans(&self, host: &impl Host) -> bool {
        host.uses(Field::Ban) && self.ban != 0
    }

    #[inline(always)]
    pub fn is_staked(&self, host: &impl Host) -> bool {
        host.uses(Field::Stake) && self.is(Self::STAKED)
    }

    /// What a packet costs, in the rule's unit.
    #[inline(always)]
    pub fn tokens(&self, packet: &Packet) -> u64 {
        if self.is(Self::BYTES) { u64::from(packet.length) } else { 1 }
    }
}
