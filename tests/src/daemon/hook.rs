//! Asks the kernel what is attached to a device's XDP hook.

use limiter_lab::End;
use serde_json::Value;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hook {
    Empty,
    Native,
    Generic,
}

impl Hook {
    pub fn of(device: &End) -> Self {
        match xdp(device)["mode"].as_u64() {
            None => Self::Empty,
            Some(1) => Self::Native,
            Some(2) => Self::Generic,
            Some(mode) => panic!("{} is in XDP mode {mode}", device.name),
        }
    }
}

/// Returns the kernel's id for the XDP program on `device`.
pub fn program_id(device: &End) -> Option<u32> {
    xdp(device)["prog"]["id"].as_u64()?.try_into().ok()
}

fn xdp(device: &End) -> Value {
    let links = device.namespace.ip(&format!("-json link show {}", device.name)).unwrap();
    serde_json::from_str::<Value>(&links).unwrap()[0]["xdp"].take()
}
