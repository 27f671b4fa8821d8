//! Builds the programs that the benchmark compares the limiter with.

#[path = "../limiter-user/crates/host/build/bpf.rs"]
mod bpf;

fn main() {
    bpf::build("yardsticks");
}
