//! Measures a fleet: how well a budget is used, how fast commands and credit travel, and what they
//! cost.

mod crowd;

use std::{
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use limiter_engine::compile::{LeaseTerms, Share};
use limiter_fleet::{Endpoint, policy::StoreAddresses};
use limiter_host::{kernel, live};
use limiter_lab::fleet::{Fleet, Host, Traffic};
use limiter_policy::Bundle;
use limiter_tests::daemon::{PATIENCE, binary};

use crate::{
    packets::{dropped_by, query},
    rig::{Limiter, Trial, interleave},
    score::{
        Score,
        Target::{self, AtLeast, AtMost},
    },
};

const RATE: u32 = 20_000;
const BURST: u32 = 2_000;
/// The packets per second to each host. They add up to twice the budget, and four hosts get less
/// than an equal share.
const UNEVEN: [u32; 6] = [0, 300, 1_200, 2_500, 11_000, 25_000];
const FLOOD: u32 = 30_000;
const TRIES: usize = 5;

fn local(rate: u32, burst: u32) -> String {
    format!(
        "[[limit]]\nname = 'dns'\nprotocol = 'udp'\nport = 53\nper = 'total'\n\
         rate = '{rate}/s'\nburst = {burst}\n"
    )
}

fn shared(rate: u32, burst: u32) -> String {
    local(rate, burst) + "scope = 'fleet'\nfallback = '100/s'\n"
}

pub fn measure() -> Result<Vec<Score>> {
    let mut scores = Vec::from(packet_costs()?);
    scores.extend(real_hosts()?);
    scores.extend(crowd::measure()?);
    Ok(scores)
}

fn packet_costs() -> Result<[Score; 4]> {
    let member: Endpoint = "http://198.19.0.1:2379".parse().expect("it is a URL");
    let (near, far) = (StoreAddresses::default(), StoreAddresses::written(&[member]));
    let compare = |workload: &str, store: &StoreAddresses, rate: u32, passes: bool| {
        let alone = Limiter::load(local(rate, rate).parse()?)?;
        let on_a_host = store.compile(shared(rate, rate).parse()?, &Bundle::default())?;
        let (leased, now) = (Limiter::load(on_a_host.policy)?, kernel::now());
        let share = Share { rate: u64::from(rate) * 1_000_000, burst: rate.into() };
        let terms =
            LeaseTerms { share, asked: now, expiry: now + (1 << 40), fallback: Some(Share::NONE) };
        leased.installed.generation.lease("dns", &terms, now)?;
        // A new share starts empty, so it needs time to fill.
        thread::sleep(Duration::from_millis(100));

        let mut against = Trial::new(&alone.program, &query());
        let mut trial = Trial::new(&leased.program, &query());
        interleave(&mut [&mut against, &mut trial])?;
        for (tally, trial) in [(alone.tally()?, &against), (leased.tally()?, &trial)] {
            ensure!(tally.passed > 0, "the limit had no credit: {tally}");
            match passes {
                true => ensure!(tally.passed == trial.sent, "some were dropped: {tally}"),
                false => dropped_by(&tally, "dns", trial)?,
            }
        }
        Ok(Score::ratio(workload, trial.best, against.best, AtMost(1.2)))
    };
    Ok([
        compare("a fleet limit / a local one, dropping", &near, 1_000, false)?,
        compare("a fleet limit / a local one, passing", &near, 1_000_000_000, true)?,
        compare("  with the allow for a remote store, dropping", &far, 1_000, false)?,
        compare("  with the allow for a remote store, passing", &far, 1_000_000_000, true)?,
    ])
}

fn real_hosts() -> Result<Vec<Score>> {
    let mut fleet = Fleet::start(&binary(), 3)?;
    fleet.push(&shared(RATE, BURST), "")?;
    (0..2).try_for_each(|_| fleet.add_allocator(""))?;
    let traffic = Traffic::start();
    traffic.add(fleet.add_hosts(UNEVEN.len(), "")?, 0)?;

    traffic.offer(&UNEVEN);
    thread::sleep(Duration::from_secs(5));
    let admitted: f64 = traffic.watch(Duration::from_secs(10))?.iter().sum();
    let (measured, part) = (format!("{admitted:.0}/s of {RATE}/s"), admitted / f64::from(RATE));
    let used =
        Score::new("budget used under uneven overload", measured, 100.0 * part, "%", AtLeast(97.0));

    // Each move starts from a flood on another host that has all the credit that it can get.
    move_flood(&traffic, TRIES)?;
    let moves = (0..TRIES).map(|host| move_flood(&traffic, host));
    let regained = slowest("90% regained after the flood moves", moves, AtMost(3.0))?;
    traffic.check_bound(RATE, BURST)?;
    drop(traffic);

    let hosts = fleet.hosts.len();
    let pushes = (0..TRIES).map(|port| {
        let name = format!("deny-{port}");
        let rule = format!("[[deny]]\nname = '{name}'\nprotocol = 'tcp'\nport = {}", port + 1);
        let has = |host: &Host| Ok(live::status(&host.pins(), true)?.tally.rule(&name).is_some());
        time_to_all_hosts(&fleet, || fleet.push(&(shared(RATE, BURST) + &rule), ""), has)
    });
    let pushed = slowest(&format!("a push is in force on {hosts} hosts"), pushes, AtMost(1.0))?;
    let bans = (0..TRIES).map(|count| {
        let has = |host: &Host| Ok(live::bans(&host.pins())?.bans.len() > count);
        time_to_all_hosts(
            &fleet,
            || fleet.operate(&format!("ban 203.0.113.{count} --for 1h")).map(drop),
            has,
        )
    });
    let banned = slowest(&format!("a ban is in force on {hosts} hosts"), bans, AtMost(1.0))?;
    Ok(vec![used, regained, pushed, banned])
}

/// Moves the flood to `host`, and returns how long it took until 90% of the budget passed there.
fn move_flood(traffic: &Traffic, host: usize) -> Result<Duration> {
    let (mut rates, start) = ([0; UNEVEN.len()], Instant::now());
    rates[host] = FLOOD;
    traffic.offer(&rates);
    // This needs two full spans in a row, since a burst could fill one.
    let mut full_spans = 0;
    while full_spans < 2 {
        let rate = traffic.watch(Duration::from_millis(100))?[host];
        full_spans = if rate >= 0.9 * f64::from(RATE) { full_spans + 1 } else { 0 };
        ensure!(start.elapsed() < PATIENCE, "the credit did not follow the flood");
    }
    let time = start.elapsed();
    thread::sleep(Duration::from_secs(2));
    Ok(time)
}

/// Returns the time from the start of a command until every host's kernel `has` its effect.
fn time_to_all_hosts(
    fleet: &Fleet,
    command: impl FnOnce() -> Result<()>,
    has: impl Fn(&Host) -> Result<bool>,
) -> Result<Duration> {
    ensure!(!has(&fleet.hosts[0])?, "the command was in force before it was given");
    let start = Instant::now();
    command()?;
    for host in &fleet.hosts {
        while !has(host).unwrap_or(false) {
            ensure!(start.elapsed() < PATIENCE, "the command did not reach every host");
            thread::sleep(Duration::from_millis(10));
        }
    }
    let time = start.elapsed();
    thread::sleep(Duration::from_millis(500));
    Ok(time)
}

fn slowest(
    workload: &str,
    tries: impl Iterator<Item = Result<Duration>>,
    target: Target,
) -> Result<Score> {
    let mut times = tries.collect::<Result<Vec<_>>>()?;
    times.sort();
    let (least, most) = (times[0].as_secs_f64(), times[times.len() - 1].as_secs_f64());
    let measured = format!("{least:.2} to {most:.2} s in {} tries", times.len());
    Ok(Score::new(workload, measured, most, " s", target))
}
