//! Tests the fleet bound while the fleet grows and its parts fail.

use limiter_fleet::Etcd;
use limiter_host::report::LeaseState;
use limiter_tests::daemon::{wait_for, wait_until};
use nix::sys::signal::Signal;

use crate::scene::{
    FALLBACK, FLOOD, RATE, SHORT_LEASE, Scene, await_state, flood_once_leased, policy,
};

#[test]
fn the_fleet_bound_holds_from_4_hosts_to_12() {
    let mut scene = Scene::new(3, 2, 4);
    scene.grow(8);
    // Twelve whole floods are more than one sender keeps up on a busy machine.
    scene.traffic.offer(&[RATE / 4; 12]);
    scene.await_rates(&[RATE / 12; 12]);
}

#[test]
fn the_fleet_bound_holds_when_the_allocator_is_paused_returns_and_is_killed() {
    let mut scene = Scene::new(3, 2, 2);
    let first = scene.await_leader(None);
    scene.fleet.allocators[first].process.signal(Signal::SIGSTOP).unwrap();
    let second = scene.await_leader(Some(first));
    scene.move_flood_to(0);

    // The old leader wakes with a ledger in which half of host 0's share is still host 1's.
    scene.fleet.allocators[first].process.signal(Signal::SIGCONT).unwrap();
    scene.fleet.allocators[first].await_log("no longer leading").unwrap();
    scene.move_flood_to(1);

    scene.fleet.allocators[second].process.kill().unwrap();
    assert_eq!(scene.await_leader(Some(second)), first);
    scene.move_flood_to(0);
}

#[test]
fn a_deposed_allocator_is_fenced_off_even_while_the_store_answers_it() {
    let mut scene = Scene::new(1, 1, 1);
    let store = &scene.fleet.store;
    let depose = async |etcd: Etcd| etcd.put("/limiter/v1/election/epoch", b"").await;
    store.session(&store.access(None), depose).unwrap();
    scene.fleet.allocators[0].await_log("fenced us off").unwrap();
    scene.await_rates(&[RATE]);
}

#[test]
fn the_fleet_bound_holds_when_the_stores_leader_is_paused_and_killed_and_quorum_is_lost() {
    let mut scene = Scene::new(3, 2, 2);
    let leader = |scene: &Scene| wait_for("etcd has a leader", || scene.fleet.store.leader().ok());
    let paused = leader(&scene);
    scene.fleet.store.pause(paused).unwrap();
    scene.move_flood_to(0);
    scene.fleet.store.resume(paused).unwrap();

    let killed = leader(&scene);
    scene.fleet.store.kill(killed);
    scene.move_flood_to(1);

    scene.fleet.store.kill((killed + 1) % 3);
    scene.traffic.offer(&[FLOOD; 2]);
    scene.await_rates(&[FALLBACK; 2]);
    scene.fleet.store.restart_all().unwrap();
    scene.await_rates(&[RATE / 2; 2]);
}

#[test]
fn the_fleet_bound_holds_when_history_is_compacted_under_a_watch() {
    let mut scene = Scene::new(3, 1, 2);
    // The paused host's watch falls behind, and the revisions that it missed are gone when it
    // resumes.
    let signal = |scene: &mut Scene, signal| {
        scene.fleet.hosts[1].daemon.as_mut().unwrap().process.signal(signal).unwrap();
    };
    signal(&mut scene, Signal::SIGSTOP);
    wait_until("history is compacted", || scene.fleet.store.compact().is_ok());
    scene.await_rates(&[RATE - FALLBACK, FALLBACK]);
    (0..3).for_each(|member| scene.fleet.store.kill(member));
    scene.fleet.store.restart_all().unwrap();
    wait_until("history is compacted", || scene.fleet.store.compact().is_ok());
    signal(&mut scene, Signal::SIGCONT);
    scene.move_flood_to(1);
}

#[test]
fn a_host_that_is_cut_off_falls_back_and_its_fallback_is_set_aside_until_it_is_forgotten() {
    let mut scene = Scene::bare(3, &policy("400/s"));
    scene.fleet.add_allocator(SHORT_LEASE).unwrap();
    scene.grow(2);
    scene.await_rates(&[600, 600]);
    assert!(scene.refusal("fleet forget edge1").contains("--force"));

    scene.fleet.hosts[1].cut_off().unwrap();
    scene.await_rates(&[800, 400]);
    scene.fleet.hosts[1].connect().unwrap();
    scene.await_rates(&[600, 600]);

    scene.fleet.hosts[1].daemon = None;
    await_state(&scene.fleet.hosts[1], LeaseState::Fallback);
    scene.await_rates(&[800, 400]);
    scene.traffic.offer(&[FLOOD, 0]);
    wait_until("it is forgotten", || scene.fleet.operate("fleet forget edge1").is_ok());
    scene.await_rates(&[RATE, 0]);
    assert!(!scene.operate("fleet budgets").contains("edge1"));
    assert!(scene.operate("fleet history").contains("Forgot edge1"));
}

#[test]
fn a_region_divides_its_share_and_goes_on_doing_so_when_it_is_cut_off() {
    let mut scene = Scene::new(1, 1, 1);
    let mut region = scene.fleet.beside(1).unwrap();
    region.push(&policy(&format!("{FALLBACK}/s")), "").unwrap();
    scene.operate("fleet region west");
    scene.operate("fleet weight west 2");
    let control = format!("{SHORT_LEASE} --region west --upstream {}", scene.fleet.store.urls());
    region.add_allocator(&control).unwrap();
    flood_once_leased(&scene.traffic, region.add_hosts(2, "").unwrap());
    scene.await_rates(&[400, 400, 400]);

    // The region's new allocator can learn the share only from the region's own store.
    scene.fleet.store.kill(0);
    region.allocators[0].process.signal(Signal::SIGTERM).unwrap();
    region.add_allocator(&control).unwrap();
    scene.traffic.offer(&[FLOOD, 0, FLOOD]);
    scene.await_rates(&[FALLBACK, 0, 800 - FALLBACK]);
}
