//! The packets that IPv6 needs on its link pass under every policy.

use limiter_lab::packet::{HOP_BY_HOP, icmp};
use limiter_tests::{
    on_both,
    scene::{Backend, rules::deny},
};

on_both!(only_an_mld_query_from_the_link_passes_a_deny_of_everything);

fn only_an_mld_query_from_the_link_passes_a_deny_of_everything(backend: Backend) {
    let scene = backend.scene(&deny("everything", "from = ['0.0.0.0/0', '::/0']"));
    let router_alert = [5, 2, 0, 0, 1, 0];
    let message = |icmp_type| {
        icmp(icmp_type)
            .from("fe80::1")
            .to("ff02::1")
            .hop_limit(1)
            .extension(HOP_BY_HOP, &router_alert)
    };
    let query = || message(130);
    assert_eq!(scene.send_each([query(), query().to("ff02::1:ff00:2"), query().vlan(7)]), 3);
    let others = [
        query().from("2001:db8::1"),
        query().to("2001:db8::2"),
        query().hop_limit(64),
        query().fragment(0, true),
        message(128),
    ];
    assert_eq!(scene.send_each(others), 0);
}
