//! Holds the simulation's tests. Each checks the fleet bound at every step, besides what its name
//! says.

use super::*;

const FLOOD: u64 = 1_000_000;

fn settled(regions: usize, fallback: u64, demands: &[u64]) -> World {
    let mut world = World::new(1, regions, fallback);
    world.join(0, demands.iter().copied());
    world.run(6);
    world
}

#[track_caller]
fn assert_rates(world: &World, expected: &[u64]) {
    let rates = world.rates();
    let near = |(&rate, &expected): (&u64, &u64)| rate.abs_diff(expected) <= expected / 50;
    assert!(rates.iter().zip(expected).all(near), "{rates:?} is not {expected:?}");
}

/// Injects faults for a while, and then checks that the fleet recovers fully.
fn inject_faults_and_recover(mut world: World, seconds: u64, faults_a_second: usize) {
    world.network.faults = [0, 10, 50][world.network.rng.usize(..3)];
    for _ in 0..seconds {
        (0..faults_a_second).for_each(|_| world.inject_fault());
        world.run(1);
    }
    world.heal();
    world.hosts.iter_mut().for_each(|host| host.demand = FLOOD * PPS);
    let recovered = (0..60).any(|_| {
        world.run(1);
        world.used() >= 99 && world.in_force().all(|share| share.rate > 0 && share.burst > 0)
    });
    assert!(recovered, "seed {}: {:?}", world.network.seed, world.rates());
}

/// Returns the seeds to try. Set `LIMITER_SEEDS` for a longer search.
fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("LIMITER_SEEDS").map_or(30, |count| count.parse().unwrap())
}

#[test]
fn the_fleet_bound_holds_through_delay_loss_partitions_pauses_drift_and_crashes() {
    for seed in seeds() {
        // The largest fallback does not fit.
        let mut world = World::new(seed, 0, [0, 1_000, 30_000][seed as usize % 3]);
        world.join(0, (0..2 + seed % 7).map(|_| FLOOD));
        inject_faults_and_recover(world, 90, 2);
    }
}

#[test]
fn the_fleet_bound_holds_across_regions() {
    for seed in seeds() {
        let mut world = World::new(seed, 2, [0, 1_000, 30_000][seed as usize % 3]);
        (0..3).for_each(|site| world.join(site, [FLOOD, 0]));
        inject_faults_and_recover(world, 90, 2);
    }
}

#[test]
fn the_fleet_bound_holds_for_a_thousand_hosts() {
    let mut world = World::new(9, 0, 10);
    world.join(0, (0..1000).map(|host| host % 4 * 150));
    world.run(8);
    assert!(world.used() >= 97, "{}%", world.used());
    inject_faults_and_recover(world, 15, 5);
}

#[test]
fn growing_from_4_to_12_hosts_leaves_the_total_flat() {
    let mut world = settled(0, 1_000, &[FLOOD; 4]);
    assert_rates(&world, &[25_000; 4]);
    world.join(0, [FLOOD; 8]);
    world.run(5);
    assert_rates(&world, &[8_333; 12]);
}

#[test]
fn uneven_overload_uses_the_budget_and_writes_only_renewals() {
    let mut world = settled(0, 100, &[0, 2_000, 9_000, 50_000, FLOOD]);
    assert_rates(&world, &[312, 2_312, 9_312, 44_000, 44_000]);
    let before = world.stores[0].writes;
    world.run(20);
    assert!(world.used() >= 97);
    assert!(world.stores[0].writes - before <= 5 * 2 * 10);
}

#[test]
fn credit_follows_a_flood_within_a_second() {
    let mut world = settled(0, 100, &[FLOOD, 0, 0, 0]);
    (world.hosts[0].demand, world.hosts[3].demand) = (0, FLOOD * PPS);
    world.run(1);
    assert!(world.used() >= 97, "{:?}", world.rates());
}

#[test]
fn an_election_lets_no_lease_lapse() {
    let mut world = settled(0, 100, &[FLOOD; 3]);
    let leader = world.stores[0].leader.unwrap();
    world.network.paused.insert(leader, world.network.time + 20 * SECOND);
    for _ in 0..30 {
        world.run(1);
        assert_rates(&world, &[33_333; 3]);
    }
    assert_ne!(world.stores[0].leader, Some(leader));
}

#[test]
fn a_host_that_is_cut_off_keeps_its_fallback_until_it_is_forgotten() {
    let mut world = settled(0, 20_000, &[FLOOD; 2]);
    world.network.cut_off.insert(Node::Host(1), u64::MAX);
    world.run(12);
    assert_rates(&world, &[80_000, 20_000]);

    world.hosts.pop();
    world.stores[0].reports.remove(&Node::Host(1).name());
    world.controllers.iter_mut().for_each(Controller::crash);
    world.run(7);
    assert_rates(&world, &[100_000]);
    assert_eq!(world.stores[0].leases.len(), 1);
}

#[test]
fn fallbacks_that_do_not_fit_shrink_and_outlast_a_reboot() {
    let mut world = settled(0, 40_000, &[0; 4]);
    world.network.cut_off.insert(Node::Store(0), u64::MAX);
    world.hosts.iter_mut().for_each(|host| host.reboot(&mut world.network));
    world.run(12);
    assert_rates(&world, &[25_000; 4]);
}

#[test]
fn a_host_that_lies_and_admits_no_cut_ends_with_its_fair_share() {
    let mut world = settled(0, 100, &[0; 4]);
    (world.hosts[0].demand, world.hosts[0].ignores_cuts) = (u64::MAX, true);
    world.run(15);
    assert!(world.rates()[0] > 98_000);
    world.hosts[1..].iter_mut().for_each(|host| host.demand = FLOOD * PPS);
    world.run(13);
    assert_rates(&world, &[25_000; 4]);
}

#[test]
fn a_region_that_is_cut_off_goes_on_dividing_its_share() {
    let mut world = settled(1, 100, &[FLOOD]);
    world.join(1, [FLOOD, 0]);
    world.run(6);
    assert_rates(&world, &[50_000, 49_600, 390]);

    world.network.islands.push(1);
    world.run(15);
    world.controllers.iter_mut().for_each(Controller::crash);
    (world.hosts[1].demand, world.hosts[2].demand) = (0, FLOOD * PPS);
    world.run(15);
    assert_rates(&world, &[50_000, 390, 49_600]);
}

#[test]
fn a_reserve_is_held_back_until_it_is_released() {
    let mut world = World::new(1, 0, 100);
    let reserve = |released| [("dns".into(), Reserve { portion: Portion::Percent(30), released })];
    world.config.reserves = reserve(false).into();
    world.bound = Portion::Percent(70).of(&dns(), WHOLE);
    world.join(0, [FLOOD; 2]);
    world.run(6);
    assert_rates(&world, &[35_000; 2]);

    (world.config.reserves, world.bound) = (reserve(true).into(), WHOLE);
    world.run(1);
    assert_rates(&world, &[50_000; 2]);
}

#[test]
fn a_smaller_budget_holds_within_a_term_though_a_host_never_hears_of_it() {
    let mut world = settled(0, 1_000, &[FLOOD; 3]);
    let tenth = Portion::Percent(10).of(&dns(), WHOLE);
    world.network.cut_off.insert(Node::Host(2), u64::MAX);
    world.budgets.get_mut(&dns()).unwrap().whole = tenth;
    world.run(11);
    world.bound = tenth;
    world.run(3);
    assert_rates(&world, &[4_500, 4_500, 1_000]);
}

#[test]
fn a_budget_that_is_withdrawn_and_comes_back_is_not_lent_twice() {
    let mut world = settled(0, 1_000, &[0, FLOOD]);
    world.network.cut_off.insert(Node::Host(1), u64::MAX);
    world.hosts[0].demand = FLOOD * PPS;
    let budgets = std::mem::take(&mut world.budgets);
    world.run(2);
    assert_eq!(world.rates()[0], 1_000);
    world.budgets = budgets;
    world.run(12);
    assert_rates(&world, &[99_000, 1_000]);
}
