//! Builds the XDP program, which the binary carries inside it.

mod bpf;

fn main() {
    bpf::build("limiter-xdp");
}
