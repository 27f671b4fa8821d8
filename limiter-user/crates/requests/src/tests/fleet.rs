//! Fleet rules, with the tests answering in place of Redis.

use super::*;

impl Fixture {
    fn pending(&mut self, request: &str) -> Decision {
        let Step::Pending(decision) = self.step(request) else { panic!("Redis is not asked") };
        decision
    }

    fn answer(&mut self, decision: Decision, verdict: Verdict, tokens: u64) -> bool {
        let grant = Grant { verdict, tokens, balance: Balance::default() };
        self.limiter.resume(decision, &[grant], self.at).refusal().is_none()
    }
}

const FLEET: &str = "per = 'source'; rate = '100/min'; scope = 'fleet'";

#[test]
fn local_tokens_are_reserved_while_redis_is_asked_and_spent_only_if_it_agrees() {
    let policy = rule("fleet", &format!("{FLEET}; fallback = 'open'"))
        + &rule("host", "per = 'total'; rate = '3/day'");
    let mut fixture = Fixture::new(&policy);
    let [first, second, third] = [1, 2, 3].map(|it| fixture.pending(&format!("192.0.2.{it}")));
    assert!(matches!(fixture.step("192.0.2.4"), Step::Decided(it) if it.refusal().is_some()));
    assert!(fixture.reload(&policy.replace("3/day", "4/day")).is_empty());
    assert!(fixture.answer(first, Verdict::AllowAfter(0), 1));
    assert!(!fixture.answer(second, Verdict::RetryAfter(HOUR), 0));
    fixture.limiter.abandon(third, fixture.at);
    assert_eq!(fixture.passes("192.0.2.5", 9), 3);
}

#[test]
fn a_refusal_by_redis_is_repeated_for_a_second_without_asking() {
    let mut fixture = Fixture::new(&rule("r", &format!("{FLEET}; fallback = 'open'")));
    let asked = fixture.pending(ANYONE);
    fixture.answer(asked, Verdict::RetryAfter(HOUR), 0);
    fixture.wait(SECOND - 1);
    assert_eq!(
        fixture.ask(ANYONE).refusal().unwrap().verdict,
        Verdict::RetryAfter(HOUR - SECOND + 1)
    );
    fixture.wait(1);
    fixture.pending(ANYONE);
}

#[test]
fn batches_grow_with_demand_and_never_past_their_size() {
    let mut fixture = Fixture::new(&rule("r", &format!("{FLEET}; fallback = 'open'; batch = 10")));
    let mut sizes = |count: usize, gap: u64| {
        let asked = (0..count).filter_map(|_| {
            fixture.wait(gap);
            let Step::Pending(decision) = fixture.step(ANYONE) else { return None };
            let wanted = decision.checks[0].wanted_from_redis().unwrap();
            fixture.answer(decision, Verdict::AllowAfter(0), wanted).then_some(wanted)
        });
        Vec::from_iter(asked)
    };
    assert_eq!(sizes(35, MS), [1, 2, 4, 8, 10, 10]);
    assert_eq!(sizes(9, 2 * SECOND), [5, 2, 1, 1]);
}

#[test]
fn without_redis_the_fallback_decides() {
    for (fallback, passing) in [("open", 200), ("closed", 0), ("10/min", 10)] {
        let mut fixture = Fixture::new(&rule("r", &format!("{FLEET}; fallback = '{fallback}'")));
        assert_eq!(fixture.passes(ANYONE, 200), passing, "{fallback}");
        assert_eq!(fixture.tally().counts.fell_back, 200);
    }
}
