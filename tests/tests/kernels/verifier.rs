//! The largest policy leaves the verifier room to grow stricter.

use aya::{programs::ProgramInfo, util::KernelVersion};
use limiter_tests::{everything, scene::rules::compile};
use limiter_user::{
    compile::TableSize,
    kernel::{Pins, Settings, install},
    lab::Bpffs,
};

use crate::stack;

const MAX_STEPS: u32 = 1_000_000;
const MAX_STACK: u32 = 512;

#[test]
fn the_largest_policy_leaves_a_third_of_each_limit_free() {
    let bpffs = Bpffs::mount().unwrap();
    let pins = Pins::at(bpffs.path().join("limiter"));
    let _claim = pins.claim().unwrap();
    let settings = Settings { table_size: TableSize::new(1024).unwrap(), ..Settings::default() };
    let generation =
        install(&pins, &compile(&everything::largest()), &settings).unwrap().generation;

    let info = ProgramInfo::from_pin(generation.directory().join("program")).unwrap();
    let steps = info.verified_instruction_count().unwrap();
    let chain = stack::deepest_chain(generation.program());
    let stack: u32 = chain.iter().map(|frame| frame.charged).sum();

    println!("\nLinux {}", KernelVersion::current().unwrap());
    println!(
        "verifier: {steps} of {MAX_STEPS} steps, for {} instructions",
        info.size_translated().unwrap() / 8
    );
    println!("stack: {stack} of {MAX_STACK} bytes");
    for frame in &chain {
        println!("{:>6} for the {} of {}", frame.charged, frame.used, frame.function);
    }
    assert!(steps <= MAX_STEPS * 2 / 3, "less than a third of the verifier's steps is free");
    assert!(stack <= MAX_STACK * 2 / 3, "less than a third of the stack is free");
}
