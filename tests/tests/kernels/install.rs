//! Whichever step of an install fails, its result says what the kernel runs.

use std::collections::BTreeSet;

use limiter_engine::compile::TableSize;
use limiter_host::kernel::{Interface, Pins, Settings, install};
use limiter_lab::{Wire, packet::udp};
use limiter_tests::{
    daemon::{Instance, program_id},
    scene::rules::{compile, deny, limit},
};

/// Two interfaces stay guarded, the third is given up, and the fourth is added.
struct Host {
    instance: Instance,
    wires: [Wire; 4],
    pins: Pins,
}

impl Host {
    fn new() -> Self {
        let instance = Instance::new();
        let wires = std::array::from_fn(|_| instance.add_wire());
        Self { pins: Pins::at(instance.pin_dir()), instance, wires }
    }

    /// Installs a policy that denies one port. Returns its generation, and the steps that were tried.
    fn install(
        &self,
        port: u16,
        wires: [usize; 3],
        failing_steps: Vec<usize>,
    ) -> Option<(u32, usize)> {
        let policy = deny("port", &format!("protocol = 'udp'; port = {port}"))
            + &limit(&format!("limit {port}"), "protocol = 'tcp'; per = 'total'; rate = '1/s'");
        self.instance.wire.host.namespace.run(|| {
            let _lock = self.pins.lock().unwrap();
            let interfaces =
                wires.map(|wire| Interface::find(&self.wires[wire].host.name).unwrap());
            let table_size = TableSize::new(1024).unwrap();
            let settings = Settings {
                interfaces: interfaces.into(),
                table_size,
                failing_steps,
                ..Settings::default()
            };
            let installed = install(&self.pins, &compile(&policy), &settings).ok()?;
            Some((installed.generation.manifest.generation, installed.steps))
        })
    }

    /// Returns, for each wire, whether it runs the generation that the pins call live.
    fn runs_live(&self) -> [bool; 4] {
        let live = self.pins.live().unwrap().0.program_id;
        self.wires.each_ref().map(|wire| program_id(&wire.host) == Some(live))
    }

    fn live_generation(&self) -> u32 {
        self.pins.live().unwrap().0.manifest.generation
    }
}

#[test]
fn an_error_means_that_nothing_changed_and_success_that_the_new_policy_runs() {
    let host = Host::new();
    let (mut old, _) = host.install(1, [0, 1, 2], Vec::new()).unwrap();
    let mut outcomes = BTreeSet::new();
    for step in 0.. {
        let Some((new, steps)) = host.install(2, [0, 1, 3], vec![step]) else {
            assert_eq!(
                (host.live_generation(), host.runs_live()),
                (old, [true, true, true, false]),
                "{step}"
            );
            assert_eq!(program_id(&host.wires[3].host), None, "{step}");
            outcomes.insert("undone");
            continue;
        };
        assert_eq!(
            (host.live_generation(), host.runs_live()),
            (new, [true, true, false, true]),
            "{step}"
        );
        if step >= steps {
            break;
        }
        outcomes.insert("in force");
        // The next install clears up whatever this one left.
        (old, _) = host.install(1, [0, 1, 2], Vec::new()).unwrap();
        assert_eq!(host.pins.generations().unwrap().len(), 1, "{step}");
    }
    assert_eq!(outcomes.len(), 2);
    let passes =
        |port| host.instance.send_on(&host.wires[3], &limiter_lab::Flood::of(&udp().port(port)), 1);
    assert_eq!([passes(1), passes(2)], [1, 0]);
}

/// The steps before it load, prepare, reserve, pin, attach one interface and update the first link.
const SECOND_LINK_UPDATE: usize = 6;

#[test]
fn a_generation_that_ran_for_a_moment_keeps_its_number() {
    let host = Host::new();
    host.install(1, [0, 1, 2], Vec::new()).unwrap();
    assert_eq!(host.install(2, [0, 1, 3], vec![SECOND_LINK_UPDATE]), None);
    assert_eq!(host.install(3, [0, 1, 2], Vec::new()).unwrap().0, 3);
}

#[test]
fn a_policy_that_cannot_be_taken_back_is_reported_as_in_force() {
    let host = Host::new();
    host.install(1, [0, 1, 2], Vec::new()).unwrap();
    let failing = vec![SECOND_LINK_UPDATE, SECOND_LINK_UPDATE + 1];
    assert_eq!(host.install(2, [0, 1, 3], failing).unwrap().0, host.live_generation());
    assert_eq!(host.runs_live()[..2], [true, false]);
    host.install(2, [0, 1, 3], Vec::new()).unwrap();
    assert_eq!(
        (host.runs_live(), host.pins.generations().unwrap().len()),
        ([true, true, false, true], 1)
    );
}
