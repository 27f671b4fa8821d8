//! A program written against the released crates still builds, and gets the same verdicts.
#![allow(deprecated)]

use std::io::ErrorKind;

use limiter_common::{
    decide::{Action, Reason, Verdict, decide},
    frame::Frame,
    host::{Host, Rules},
    kind::{Transport, UDP},
    layout::{Cpu, Field, Plan, Standing, Table},
    packet::{Packet, Unjudged, parse, parse_for},
};
use limiter_user::{
    compile::{Compiled, Overreach, Placed, TableSize},
    lab::packet::{arp, udp},
    model::Model,
    policy,
    report::Tally,
};

const POLICY: &str = "
[[deny]]
name = 'bad'
from = '198.51.100.0/24'

[[limit]]
name = 'two'
per = 'source'
rate = '1/s'
burst = 2
";

fn judge(host: &impl Host, cpu: &mut Cpu, frame: &(impl Frame + ?Sized)) -> Verdict {
    let parsed = parse_for(&|field| host.uses(field), frame, &mut cpu.desk.packet);
    decide(host, cpu, frame, parsed)
}

#[test]
fn the_released_paths_read_compile_parse_and_judge() -> Result<(), Overreach> {
    let policy =
        policy::parse("old.toml", POLICY, &mut |_| Err(ErrorKind::NotFound.into())).unwrap();
    let compiled = Compiled::new(policy)?;
    let (mut model, mut cpu) = (Model::new(&compiled, TableSize::default(), 0), Model::cpu());
    model.stand_alone(0);
    assert!(model.uses(Field::From) && !model.uses(Field::Size));
    let slots: Vec<_> = model.manifest.written().map(|rule: &Placed| rule.entry().slot).collect();

    let (good, bad) = (udp().from("192.0.2.1").build(), udp().from("198.51.100.1").build());
    let mut packet = Packet::default();
    assert_eq!(parse(&arp().build()[..], &mut packet), Err(Unjudged::Exempt));
    parse(&bad[..], &mut packet).unwrap();
    assert_eq!(packet.kind.transport(), Some(Transport::Ports(UDP)));
    let classifier = compiled.classifier(&model.manifest);
    assert_eq!(classifier.plan(&packet, Standing::default(), &[0; 16]).filter, Plan::DENIED);

    cpu.desk.packet = packet;
    assert_eq!(model.decide_parsed(&mut cpu, &bad[..], Ok(())).reason, Reason::Denied(slots[0]));
    assert_eq!(model.decide(&mut cpu, &good[..]).action, Action::Pass);
    assert_eq!(judge(&model, &mut cpu, &good[..]).action, Action::Pass);
    assert_eq!(judge(&model, &mut cpu, &good[..]).reason, Reason::Limited(slots[1]));
    model.set_time(model.now() + policy::SECOND);
    assert_eq!(judge(&model, &mut cpu, &good[..]).action, Action::Pass);
    assert_eq!(model.entries(Table::Sources), 1);
    assert_eq!(Tally::of(&model.manifest, &model.switches, &cpu.counters).dropped, 2);
    Ok(())
}
