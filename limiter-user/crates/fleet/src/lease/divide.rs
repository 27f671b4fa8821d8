//! Computes each member's target share by weighted max-min fairness, whatever it holds now.

use super::Share;

/// Under overload, one part in this many is spread over all hosts on top of their demand, so that
/// new traffic finds some room while credit moves.
const HEADROOM: u64 = 64;

#[derive(Clone, Copy, Debug)]
pub(super) struct Claim {
    /// The demand is `None` if the member is silent or lacks the limit. It then gets only its
    /// fallback.
    pub demand: Option<u64>,
    pub weight: u16,
    pub minimum: u64,
    pub fallback: Share,
    /// The share that cannot be taken from the member.
    pub kept: Share,
    /// The share that the member has now.
    pub share: Share,
}

/// Divides `pool`. No share is less than its claim's `kept`, and apart from that the shares add up
/// to `pool` at most. A member gets a rate only if it also gets a burst of one `packet`, without
/// which it could not use the rate.
pub(super) fn divide(pool: Share, packet: u64, claims: &[Claim]) -> Vec<Share> {
    let mut bursts = least_bursts(pool.burst, packet, claims);
    let has_burst: Vec<_> = bursts.iter().map(|&burst| burst >= packet).collect();
    let caps = |cap: &dyn Fn(&Claim) -> u64| -> Vec<u64> {
        let members = claims.iter().zip(&has_burst);
        members.map(|(claim, &has_burst)| if has_burst { cap(claim) } else { 0 }).collect()
    };
    let requesting = claims.iter().filter(|claim| claim.demand.is_some()).count() as u64;
    let headroom = pool.rate / HEADROOM / requesting.max(1);
    let want = |claim: &Claim| claim.demand.map_or(0, |demand| demand.saturating_add(headroom));
    let all = caps(&|claim| claim.demand.map_or(0, |_| u64::MAX));
    let weights = |weight: fn(&Claim) -> u64| claims.iter().map(weight).collect::<Vec<_>>();
    let (equal, weighted) = (weights(|_| 1), weights(|claim| claim.weight.into()));

    // Each step divides what the steps before it have left.
    let mut rates: Vec<_> = claims.iter().map(|claim| claim.kept.rate).collect();
    let mut raise = |caps: &[u64], weights: &[u64]| fill(&mut rates, caps, weights, pool.rate);
    raise(&caps(&|claim| claim.fallback.rate), &equal);
    raise(&caps(&|claim| claim.minimum.min(want(claim))), &weights(|claim| claim.minimum));
    raise(&caps(&want), &weighted);
    raise(&caps(&|claim| want(claim).saturating_mul(2)), &weighted);
    raise(&all, &weighted);

    fill(&mut bursts, &caps(&|claim| claim.fallback.burst), &equal, pool.burst);
    fill(&mut bursts, &all, &rates, pool.burst);
    rates.into_iter().zip(bursts).map(|(rate, burst)| Share { rate, burst }).collect()
}

/// Gives a burst of one packet to as many members as possible. Busy members come first, and among
/// them those that have such a burst already, since a bucket that changes hands starts empty.
fn least_bursts(pool: u64, packet: u64, claims: &[Claim]) -> Vec<u64> {
    let mut bursts: Vec<_> = claims.iter().map(|claim| claim.kept.burst).collect();
    let mut left = bursts.iter().fold(pool, |left, &burst| left.saturating_sub(burst));
    let mut queue: Vec<_> = (claims.iter().zip(&mut bursts))
        .filter(|(claim, _)| claim.demand.is_some() || claim.fallback.rate > 0)
        .collect();
    queue.sort_by_key(|(claim, _)| (claim.demand.unwrap_or(0) == 0, claim.share.burst < packet));
    for (_, burst) in queue {
        let lacking = packet.saturating_sub(*burst);
        if lacking <= left {
            left -= lacking;
            *burst += lacking;
        }
    }
    bursts
}

/// Raises the amounts towards their caps, the lowest for its weight first, until they sum to `total`.
fn fill(amounts: &mut [u64], caps: &[u64], weights: &[u64], total: u64) {
    // Floats only steer the search. Each sum is exact, and so is the bound.
    let at = |level: u64| {
        let level = f64::from_bits(level);
        (amounts.iter().zip(caps).zip(weights)).map(move |((&amount, &cap), &weight)| {
            ((level * weight as f64) as u64).min(cap).max(amount)
        })
    };
    let spare = |level| at(level).try_fold(total, u64::checked_sub);
    // Positive floats are in the same order as their bits.
    let (mut fits, mut too_high) = (0, f64::MAX.to_bits());
    if spare(fits).unwrap_or(0) == 0 {
        return;
    }
    if spare(too_high).is_some() {
        fits = too_high;
    }
    while too_high - fits > 1 {
        let level = fits.midpoint(too_high);
        *(if spare(level).is_some() { &mut fits } else { &mut too_high }) = level;
    }
    // Equal members step up together, and there may be room for only some of them.
    let mut left = spare(fits).unwrap_or(0);
    let raised = at(fits).zip(at(too_high)).map(|(low, high)| {
        let step = (high - low).min(left);
        left -= step;
        low + step
    });
    let raised: Vec<_> = raised.collect();
    amounts.copy_from_slice(&raised);
}

#[cfg(test)]
mod tests {
    use super::*;

    const POOL: Share = Share { rate: 64_000, burst: 640 };

    fn wanting(demand: u64) -> Claim {
        let none = Share::NONE;
        Claim {
            demand: Some(demand),
            weight: 1,
            minimum: 0,
            fallback: none,
            kept: none,
            share: none,
        }
    }

    fn rates<const N: usize>(claims: [Claim; N]) -> [u64; N] {
        let shares = divide(POOL, 1, &claims);
        assert_eq!(shares.iter().copied().sum::<Share>(), POOL);
        std::array::from_fn(|index| shares[index].rate)
    }

    #[test]
    fn the_modest_get_what_they_ask_and_the_greedy_split_the_rest() {
        let claims = [0, 3_500, 40_000, u64::MAX].map(wanting);
        assert_eq!(rates(claims), [250, 3_750, 30_000, 30_000]);
    }

    #[test]
    fn weights_divide_what_is_contested() {
        let heavy = Claim { weight: 3, ..wanting(u64::MAX) };
        assert_eq!(rates([heavy, wanting(u64::MAX)]), [48_000, 16_000]);
    }

    #[test]
    fn a_minimum_beats_weights_and_is_lent_while_it_is_unused() {
        let heavy = Claim { weight: 1000, ..wanting(u64::MAX) };
        let guaranteed = |demand| Claim { minimum: 20_000, ..wanting(demand) };
        assert_eq!(rates([heavy, guaranteed(u64::MAX)]), [44_000, 20_000]);
        assert_eq!(rates([heavy, guaranteed(0)]), [63_500, 500]);
    }

    #[test]
    fn minimums_that_do_not_fit_shrink_in_proportion() {
        let guaranteed = |minimum| Claim { minimum, ..wanting(u64::MAX) };
        assert_eq!(rates([guaranteed(60_000), guaranteed(20_000)]), [48_000, 16_000]);
    }

    #[test]
    fn in_calm_the_shares_do_not_follow_demand() {
        assert_eq!(rates([0, 900, 5_000, 7_000].map(wanting)), [16_000; 4]);
    }

    #[test]
    fn a_silent_member_keeps_its_fallback_and_gets_no_more() {
        let fallback = Share { rate: 4_000, burst: 40 };
        let silent = Claim { demand: None, fallback, ..wanting(0) };
        assert_eq!(rates([silent, wanting(0)]), [4_000, 60_000]);
    }

    #[test]
    fn a_burst_too_small_for_all_goes_to_the_busy_and_the_rate_with_it() {
        let shares = divide(POOL, 300, &[0, 90_000, 0, 90_000].map(wanting));
        let half = Share { rate: 32_000, burst: 320 };
        assert_eq!(shares, [Share::NONE, half, Share::NONE, half]);
    }

    #[test]
    fn no_claims_overdraw_the_pool_and_no_lie_beats_the_fair_share() {
        let mut rng = fastrand::Rng::with_seed(6);
        for _ in 0..500 {
            let mut number = || rng.u64(..) >> rng.u32(..64);
            let pool = Share { rate: number() >> 7, burst: 100 + (number() >> 20) };
            let mut claims: Vec<_> = (0..2 + number() % 20)
                .map(|_| Claim { weight: (number() as u16).max(1), ..wanting(number()) })
                .collect();
            claims[0].demand = Some(u64::MAX);
            let shares = divide(pool, 1, &claims);
            assert!(pool.covers(shares.iter().copied().sum()));

            let weights: u64 = claims.iter().map(|claim| u64::from(claim.weight)).sum();
            for (claim, share) in claims.iter().zip(shares) {
                let fair = u128::from(pool.rate) * u128::from(claim.weight) / u128::from(weights);
                let due = claim.demand.unwrap().min(fair as u64);
                assert!(share.rate + 1 + (due >> 40) >= due, "{claim:?} got {share:?} of {pool:?}");
            }
        }
    }
}
