//! A loaded policy's tables, read in user space by the code that reads them in the kernel.

use std::ops::Deref;

use limiter_common::{
    classify::{classify, draw},
    host::Rules,
    layout::{Field, Plan, RuleSet, Standing, Tables},
    packet::Packet,
    trie::Node,
};

pub struct Classifier {
    pub fields: u32,
    pub tables: Box<Tables>,
    pub nodes: Vec<Node>,
}

impl Classifier {
    /// What the rules say about a packet.
    pub fn plan(&self, packet: &Packet, standing: Standing, muted: &RuleSet) -> Plan {
        let mut plan = Plan::default();
        if let Some(class) = classify(self, packet, |_| standing) {
            plan.class = class;
            draw(self, muted, &mut plan);
        }
        plan
    }
}

impl Rules for Classifier {
    #[inline]
    fn uses(&self, field: Field) -> bool {
        self.fields & field as u32 != 0
    }

    #[inline]
    fn tables(&self) -> &Tables {
        &self.tables
    }

    #[inline]
    fn node(&self, index: u32) -> Option<impl Deref<Target = Node>> {
        self.nodes.get(index as usize)
    }
}
