//! Builds the programs that the benchmark compares the limiter with.

#[path = "../limiter-user/build/bpf.rs"]
mod bpf;

fn main() {
    bpf::build("yardsticks");
}
