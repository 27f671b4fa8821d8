//! Tests quotas that follow a calendar.

use std::time::Duration;

use limiter_lab::packet::udp;
use limiter_tests::{
    on_both,
    scene::{Backend, Scene},
};

on_both!(
    a_day_is_as_long_as_daylight_saving_makes_it,
    a_month_ends_when_the_calendar_says,
    with_no_daemon_two_periods_end_exactly_and_later_ones_still_end,
    a_reload_keeps_what_is_used,
    a_large_quota_keeps_what_is_used_when_its_period_shrinks,
);

const NANOSECOND: Duration = Duration::from_nanos(1);
const HOUR: Duration = Duration::from_secs(3600);
const DAY: Duration = Duration::from_secs(86_400);
/// 2026-03-27T23:00Z: a Saturday begins in Berlin, and the Sunday after has 23 hours.
const SATURDAY: Duration = Duration::from_secs(1_774_652_400);
/// 2028-01-01T00:00Z
const LEAP_YEAR: Duration = Duration::from_secs(1_830_297_600);

fn quota(quota: &str, timezone: &str) -> String {
    format!("[[limit]]\nname = 'plan'\nper = 'source'\nquota = '{quota}'\ntimezone = '{timezone}'")
}

fn loaded_at(backend: Backend, time: Duration, policy: &str) -> Scene {
    let mut scene = backend.scene("version = 1");
    scene.advance(time - scene.now());
    scene.reload(policy);
    scene
}

/// Checks that each period, starting now, admits one quota and ends at the right nanosecond.
fn lasts(scene: &mut Scene, periods: &[Duration], daemon: bool) {
    for &period in periods {
        assert_eq!(scene.drain(&udp()), 5, "{period:?}");
        scene.advance(period / 2);
        if daemon {
            scene.renew_quotas();
        }
        scene.advance(period / 2 - NANOSECOND);
        assert_eq!(scene.drain(&udp()), 0, "{period:?}");
        scene.advance(NANOSECOND);
    }
    assert_eq!(scene.drain(&udp()), 5);
}

fn a_day_is_as_long_as_daylight_saving_makes_it(backend: Backend) {
    let mut scene = loaded_at(backend, SATURDAY - DAY, &quota("5/day", "Europe/Berlin"));
    lasts(&mut scene, &[DAY, DAY, 23 * HOUR, DAY, DAY], true);
}

fn a_month_ends_when_the_calendar_says(backend: Backend) {
    let mut scene = loaded_at(backend, LEAP_YEAR, &quota("5/month", "UTC"));
    lasts(
        &mut scene,
        &[31, 29, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31].map(|days| days * DAY),
        true,
    );
}

fn with_no_daemon_two_periods_end_exactly_and_later_ones_still_end(backend: Backend) {
    let mut scene = loaded_at(backend, LEAP_YEAR, &quota("5/month", "UTC"));
    lasts(&mut scene, &[31 * DAY, 29 * DAY, 29 * DAY], false);
    // It is 30 March, and April's quota has come early. It does not come again.
    scene.renew_quotas();
    scene.advance(32 * DAY - NANOSECOND);
    assert_eq!(scene.drain(&udp()), 0);
    scene.advance(NANOSECOND);
    assert_eq!(scene.drain(&udp()), 5);
}

fn a_reload_keeps_what_is_used(backend: Backend) {
    let mut scene = loaded_at(backend, SATURDAY, &quota("10kB/day", "Europe/Berlin"));
    let kilobyte = udp().length(1000);
    assert_eq!(scene.send(&kilobyte, 6), 6);
    scene.advance(3 * HOUR);
    scene.reload(&quota("20kB/day", "Europe/Berlin"));
    assert_eq!(scene.drain(&kilobyte), 14);
    scene.reload(&quota("25kB/week", "Asia/Tokyo"));
    assert_eq!(scene.drain(&kilobyte), 5);
}

fn a_large_quota_keeps_what_is_used_when_its_period_shrinks(backend: Backend) {
    let mut scene = loaded_at(backend, SATURDAY, &quota("2TB/month", "UTC"));
    let kilobyte = udp().length(1000);
    assert_eq!(scene.send(&kilobyte, 6), 6);
    scene.reload(&quota("10kB/day", "UTC"));
    assert_eq!(scene.drain(&kilobyte), 4);
}
