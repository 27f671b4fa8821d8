//! Additive increase and multiplicative decrease, damped so that it comes to rest.
//!
//! Plain AIMD saws for ever between overload and half of that. Here the rate holds still in a band
//! just under the target, and each overshoot halves the moves that follow, as a bisection does.

/// Between this strain and one, the rate stays where it is.
const CALM: f64 = 0.7;
/// The least and the most that one cut takes off the rate.
const GENTLEST: f64 = 0.02;
const DEEPEST: f64 = 0.5;
/// The first cut, and any that follows a quiet time.
const FIRST_CUT: f64 = 0.25;
/// The rises that win back one cut.
const RISES_PER_CUT: f64 = 8.0;
/// The fastest rise adds this part of the rate.
const LONGEST_STEP: f64 = 0.1;
/// Readings that still show the time before a cut, and so do not call for another.
const STALE: u32 = 2;
/// So many moves one way show that the host's capacity has changed.
const CUTS_TO_HASTEN: u32 = 2;
const RISES_TO_HASTEN: u32 = 24;

#[derive(Clone, Debug)]
pub struct Controller {
    floor: f64,
    ceiling: f64,
    rate: f64,
    /// The part of the rate that a cut takes, and the amount that a rise adds.
    cut: f64,
    step: f64,
    /// The moves made since the last one the other way. One of the two is zero.
    cuts: u32,
    rises: u32,
    /// The readings that are still [`STALE`].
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

    /// Takes one interval's `strain`: the signal over its target, and infinite for a failure.
    pub fn observe(&mut self, strain: f64) {
        if self.stale > 0 {
            self.stale -= 1;
        } else if strain > 1.0 {
            self.fall(strain);
        } else if strain < CALM {
            self.rise();
        }
    }

    fn rise(&mut self) {
        (self.cuts, self.rises) = (0, self.rises.saturating_add(1));
        if self.rises > RISES_TO_HASTEN {
            self.step = (2.0 * self.step).min(self.rate * LONGEST_STEP);
            self.cut = (2.0 * self.cut).min(2.0 * FIRST_CUT);
        }
        self.rate = (self.rate + self.step).min(self.ceiling);
    }

    fn fall(&mut self, strain: f64) {
        if self.rises > 0 {
            self.cut /= 2.0;
        } else if self.cuts >= CUTS_TO_HASTEN {
            self.cut = (2.0 * self.cut).min(DEEPEST);
        }
        (self.cuts, self.rises) = (self.cuts.saturating_add(1), 0);
        // A slight overload, which may be noise, gets a slight cut.
        self.cut = self.cut.min(1.0 - 1.0 / strain).max(GENTLEST);
        self.rate = (self.rate * (1.0 - self.cut)).max(self.floor);
        (self.step, self.stale) = (self.rate * self.cut / RISES_PER_CUT, STALE);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FLOOR: f64 = 100.0;
    const CEILING: f64 = 10_000.0;
    const CAPACITIES: [f64; 6] = [150.0, 400.0, 1000.0, 2500.0, 5000.0, 8000.0];

    /// A host's strain at each load, as a part of its capacity.
    type Host = fn(f64) -> f64;
    const PROPORTIONAL: Host = |load| load;
    const QUEUE: Host = |load| if load < 1.0 { 0.1 / (1.0 - load) } else { f64::INFINITY };
    /// Gives no warning before it fails.
    const CLIFF: Host = |load| if load <= 1.0 { 0.1 } else { f64::INFINITY };

    /// The rate in each interval under a flood, when the signal is `lag` intervals late.
    fn run(start: f64, lag: usize, mut strain: impl FnMut(usize, f64) -> f64) -> Vec<f64> {
        let (mut controller, mut rates) = (Controller::new(FLOOR, CEILING, start), Vec::new());
        for interval in 0..600 {
            rates.push(controller.rate());
            controller.observe(strain(interval, rates[interval.saturating_sub(lag)]));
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
            assert!((CALM..=1.0).contains(&host(low / capacity)), "{case:?}: {low}");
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
    fn a_host_that_stays_ill_is_held_at_the_floor() {
        assert_eq!(range(&run(CEILING, 0, |_, _| f64::INFINITY)[30..]), (FLOOR, FLOOR));
    }
}
