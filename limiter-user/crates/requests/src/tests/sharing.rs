//! Rules of the fleet, with the tests answering for its store.

use super::*;

impl Court {
    fn pending(&mut self, request: &str) -> Decision {
        let Step::Pending(decision) = self.step(request) else { panic!("the store is not asked") };
        decision
    }

    fn answer(&mut self, decision: Decision, room: Room, tokens: u64) -> bool {
        let grant = Grant { room, tokens, standing: Standing::default() };
        self.judge.resume(decision, &[grant], self.at).refusal().is_none()
    }
}

const FLEET: &str = "per = 'source'; rate = '100/min'; scope = 'fleet'";

#[test]
fn room_on_this_host_is_held_while_the_store_is_asked_and_spent_only_if_it_agrees() {
    let policy = rule("fleet", &format!("{FLEET}; fallback = 'open'"))
        + &rule("host", "per = 'total'; rate = '3/day'");
    let mut court = Court::new(&policy);
    let [first, second, third] = [1, 2, 3].map(|it| court.pending(&format!("192.0.2.{it}")));
    assert!(matches!(court.step("192.0.2.4"), Step::Decided(it) if it.refusal().is_some()));
    assert!(court.reload(&policy.replace("3/day", "4/day")).is_empty());
    assert!(court.answer(first, Room::After(0), 1));
    assert!(!court.answer(second, Room::NoneFor(HOUR), 0));
    court.judge.abandon(third, court.at);
    assert_eq!(court.passes("192.0.2.5", 9), 3);
}

#[test]
fn a_refusal_by_the_store_is_repeated_for_a_second_without_asking() {
    let mut court = Court::new(&rule("r", &format!("{FLEET}; fallback = 'open'")));
    let asked = court.pending(ANYONE);
    court.answer(asked, Room::NoneFor(HOUR), 0);
    court.wait(SECOND - 1);
    assert_eq!(court.ask(ANYONE).refusal().unwrap().room, Room::NoneFor(HOUR - SECOND + 1));
    court.wait(1);
    court.pending(ANYONE);
}

#[test]
fn batches_grow_with_demand_and_never_past_their_size() {
    let mut court = Court::new(&rule("r", &format!("{FLEET}; fallback = 'open'; batch = 10")));
    let mut orders = |count: usize, gap: u64| {
        let asked = (0..count).filter_map(|_| {
            court.wait(gap);
            let Step::Pending(decision) = court.step(ANYONE) else { return None };
            let wanted = decision.claims[0].wants().unwrap();
            court.answer(decision, Room::After(0), wanted).then_some(wanted)
        });
        Vec::from_iter(asked)
    };
    assert_eq!(orders(35, MS), [1, 2, 4, 8, 10, 10]);
    assert_eq!(orders(9, 2 * SECOND), [5, 2, 1, 1]);
}

#[test]
fn without_the_store_the_fallback_decides() {
    for (fallback, passing) in [("open", 200), ("closed", 0), ("10/min", 10)] {
        let mut court = Court::new(&rule("r", &format!("{FLEET}; fallback = '{fallback}'")));
        assert_eq!(court.passes(ANYONE, 200), passing, "{fallback}");
        assert_eq!(court.judge.tally().counts.fell_back, 200);
    }
}
