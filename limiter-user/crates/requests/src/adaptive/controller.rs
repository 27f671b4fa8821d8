//! Additive increase and multiplicative decrease (AIMD), damped so that the rate settles.
//!
//! Plain AIMD oscillates for ever between overload and half of that. Here the rate holds still in a
//! band just under the target, and each overshoot halves the next moves, as in a bisection.

/// The rate does not move while the pressure is between this value and one.
const HOLD_ABOVE: f64 = 0.7;
/// The smallest and largest fraction that one cut takes off the rate.
const MIN_CUT: f64 = 0.02;
const MAX_CUT: f64 = 0.5;
/// The size of the first cut.
const FIRST_CUT: f64 = 0.25;
/// The number of rises that undo one cut.
const RISES_PER_CUT: f64 = 8.0;
/// The largest fraction of the rate that one rise adds.
const MAX_STEP: f64 = 0.1;
/// This many readings after a cut still reflect the earlier rate, and are ignored.
const STALE_READINGS: u32 = 2;
/// After this many moves in one direction the host's capacity must have changed, so moves grow.
const CUTS_TO_SPEED_UP: u32 = 2;
const RISES_TO_SPEED_UP: u32 = 24;

#[derive(Clone, Debug)]
pub struct Controller {
    floor: f64,
    ceiling: f64,
    rate: f64,
    /// The fraction of the rate that a cut takes, and the amount that a rise adds.
    cut: f64,
    step: f64,
    /// The number of consecutive cuts or rises. One of the two is zero.
    cuts: u32,
    rises: u32,
    /// The number of readings still to ignore.
    stale: u32,
}

impl Controller {
    pub fn new(floor: f64, ceiling: f64, rate: f64) -> Self {
        let rate = rate.clamp(floor, ceiling);
        let step = rate * FIRST_CUT / RISES_PER_CUT;
        Self { floor, ceiling, rate, cut: FIRST_CUT, step, cuts: 0, rises: 0, stale: 0 }
    }

    pub fn rate(&self) -> f64 {
        self.rate
    }

    /// Adjusts the rate for one interval's `pressure`: the signal divided by its target, or
    /// infinity for a failure.
    pub fn observe(&mut self, pressure: f64) {
        if self.stale > 0 {
            self.stale -= 1;
        } else if pressure > 1.0 {
            self.fall(pressure);
        } else if pressure < HOLD_ABOVE {
            self.rise();
        }
    }

    fn rise(&mut self) {
        (self.cuts, self.rises) = (0, self.rises.saturating_add(1));
        if self.rises > RISES_TO_SPEED_UP {
            self.step = (2.0 * self.step).min(self.rate * MAX_STEP);
            self.cut = (2.0 * self.cut).min(2.0 * FIRST_CUT);
        }
        self.rate = (self.rate + self.step).min(self.ceiling);
    }

    fn fall(&mut self, pressure: f64) {
        if self.rises > 0 {
            self.cut /= 2.0;
        } else if self.cuts >= CUTS_TO_SPEED_UP {
            self.cut = (2.0 * self.cut).min(MAX_CUT);
        }
        (self.cuts, self.rises) = (self.cuts.saturating_add(1), 0);
        // A slight overload, which may be noise, gets a slight cut.
        self.cut = self.cut.min(1.0 - 1.0 / pressure).max(MIN_CUT);
        self.rate = (self.rate * (1.0 - self.cut)).max(self.floor);
        (self.step, self.stale) = (self.rate * self.cut / RISES_PER_CUT, STALE_READINGS);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FLOOR: f64 = 100.0;
    const CEILING: f64 = 10_000.0;
    const CAPACITIES: [f64; 6] = [150.0, 400.0, 1000.0, 2500.0, 5000.0, 8000.0];

    /// Maps a load, as a fraction of the host's capacity, to its pressure.
    type Host = fn(f64) -> f64;
    const PROPORTIONAL: Host = |load| load;
    const QUEUE: Host = |load| if load < 1.0 { 0.1 / (1.0 - load) } else { f64::INFINITY };
    /// This host gives no warning before it fails.
    const CLIFF: Host = |load| if load <= 1.0 { 0.1 } else { f64::INFINITY };

    /// Returns the rate in each interval under a flood, when the signal is `lag` intervals late.
    fn run(start: f64, lag: usize, mut pressure: impl FnMut(usize, f64) -> f64) -> Vec<f64> {
        let (mut controller, mut rates) = (Controller::new(FLOOR, CEILING, start), Vec::new());
        for interval in 0..600 {
            rates.push(controller.rate());
            controller.observe(pressure(interval, rates[interval.saturating_sub(lag)]));
        }
        assert!(rates.iter().all(|rate| (FLOOR..=CEILING).contains(rate)));
        rates
    }

    fn range(rates: &[f64]) -> (f64, f64) {
        rates.iter().fold((f64::MAX, 0.0), |(low, high), &rate| (low.min(rate), high.max(rate)))
    }

    fn cases() -> impl Iterator<Item = (f64, f64, usize)> {
        let starts = CAPACITIES.into_iter().flat_map(|it| [(it, FLOOR), (it, CEILING)]);
        starts.flat_map(|(capacity, start)| (0..=2).map(move |lag| (capacity, start, lag)))
    }

    #[test]
    fn on_a_graded_signal_the_rate_comes_to_a_complete_rest_under_the_target() {
        for (host, case @ (capacity, start, lag)) in
            cases().flat_map(|case| [(PROPORTIONAL, case), (QUEUE, case)])
        {
            let rates = run(start, lag, |_, rate| host(rate / capacity));
            let (low, high) = range(&rates[120..]);
            assert_eq!(low, high, "{case:?}");
            assert!((HOLD_ABOVE..=1.0).contains(&host(low / capacity)), "{case:?}: {low}");
        }
    }

    #[test]
    fn noise_in_the_signal_does_not_set_it_swinging() {
        let mut random = fastrand::Rng::with_seed(1);
        for case @ (capacity, start, lag) in cases() {
            let mut noise = || 0.85 + 0.3 * random.f64();
            let rates = run(start, lag, |_, rate| QUEUE(rate / capacity) * noise());
            // It may still creep up through the band, but it never falls far from where it stood.
            for (interval, &rate) in rates.iter().enumerate().skip(200) {
                let lowest = range(&rates[interval..]).0;
                assert!(
                    lowest > 0.9 * rate && lowest > 0.8 * capacity,
                    "{case:?}: {rate}, {lowest}"
                );
            }
        }
    }

    #[test]
    fn with_only_errors_to_go_by_it_keeps_within_three_percent_of_the_capacity() {
        for case @ (capacity, start, lag) in cases() {
            let (low, high) = range(&run(start, lag, |_, rate| CLIFF(rate / capacity))[200..]);
            assert!(low > 0.97 * capacity && high < 1.03 * capacity, "{case:?}: {low}-{high}");
        }
    }

    #[test]
    fn a_backlog_that_takes_time_to_drain_leaves_only_a_ripple() {
        for capacity in CAPACITIES {
            let mut backlog = 0.0;
            let rates = run(CEILING, 0, |_, rate| {
                backlog = (backlog + rate / capacity - 1.0).clamp(0.0, 5.0);
                0.05 + backlog / 0.2
            });
            let (low, high) = range(&rates[300..]);
            assert!(low > 0.95 * capacity && high < 1.05 * capacity, "{capacity}: {low}-{high}");
        }
    }

    #[test]
    fn a_settled_rate_follows_the_capacity_down_and_back_up() {
        let capacity = |interval| [5000.0, 1000.0, 20_000.0][interval / 200];
        let rates = run(CEILING, 1, |interval, rate| CLIFF(rate / capacity(interval)));
        assert!(range(&rates[230..400]).1 < 1100.0, "{:?}", &rates[200..400]);
        assert_eq!(range(&rates[480..]), (CEILING, CEILING));
    }

    #[test]
    fn a_host_that_stays_unhealthy_is_held_at_the_floor() {
        assert_eq!(range(&run(CEILING, 0, |_, _| f64::INFINITY)[30..]), (FLOOR, FLOOR));
    }
}
