//! Tells the XDP program the ports of sockets that are bound to a device above a guarded interface.
//!
//! XDP looks a socket up with the index of the interface that received the frame, so it misses one
//! that `SO_BINDTODEVICE` ties to a bridge, VLAN, bond or VRF. The program treats the ports listed
//! here as open. The kernel announces no binds, so the list is polled.

use std::{collections::BTreeSet, io, thread, time::Duration};

use anyhow::{Context, Result};
use netlink_bindings::inet_diag::{BytecodeOp, BytecodeOpCode, ReqV2, Request, TcpState};
use nix::time::ClockId;
use tracing::warn;

use super::{InterfaceEvents, Pins, State, netlink};

const INTERVAL: Duration = Duration::from_millis(100);
/// The interval while there is nothing to scan for, or after a failure.
const IDLE_INTERVAL: Duration = Duration::from_millis(500);
/// A scan is followed by a pause of at least this many times its CPU time.
const PAUSE_PER_SCAN: u32 = 20;
/// Each port in a kernel-side filter costs one comparison for each socket.
const MAX_FILTERED_PORTS: usize = 32;

/// Records the ports once, so that they are known before the program is attached.
pub(super) fn record(state: &State, guarded: impl IntoIterator<Item = u32>) -> Result<()> {
    let ports = netlink::upper_devices(&Vec::from_iter(guarded)).and_then(|it| Ports::scan(&it));
    // A kernel without sock_diag can still enforce the policy. The tracker logs the failure.
    ports.unwrap_or_default().store(state)
}

/// Starts a thread that keeps the ports up to date for as long as the process lives.
pub fn track_bound_ports(pins: Pins) -> Result<()> {
    let events = InterfaceEvents::subscribe()?;
    let mut tracker =
        Tracker { pins, events, links: Vec::new(), devices: BTreeSet::new(), stored: None };
    let cpu_time = || ClockId::CLOCK_THREAD_CPUTIME_ID.now().map_or(Duration::ZERO, Duration::from);
    thread::Builder::new().name("bound-ports".into()).spawn(move || {
        let mut failures = 0;
        loop {
            let start = cpu_time();
            let result = tracker.update();
            failures = if result.is_ok() { 0 } else { failures + 1_u64 };
            // A single failure may be a reload or a detach that removed a pin at that moment.
            if let (Err(error), 3) = (result, failures) {
                warn!(
                    "sockets bound to a bridge, VLAN or bond may count as unsolicited: {error:#}"
                );
            }
            let idle = failures > 0 || tracker.devices.is_empty();
            let interval = if idle { IDLE_INTERVAL } else { INTERVAL };
            thread::sleep(interval.max((cpu_time() - start) * PAUSE_PER_SCAN));
        }
    })?;
    Ok(())
}

struct Tracker {
    pins: Pins,
    events: InterfaceEvents,
    /// The interface and the program of each link. A reload changes the program.
    links: Vec<(u32, u32)>,
    /// The devices to scan for. This is empty if the policy does not look sockets up.
    devices: BTreeSet<u32>,
    /// The ports that the program has, or `None` if they and `devices` may be out of date.
    stored: Option<Ports>,
}

impl Tracker {
    fn update(&mut self) -> Result<()> {
        let links = self.pins.links()?.into_iter();
        let links = Vec::from_iter(links.filter_map(|link| Some((link.index?, link.program))));
        let stored = self.stored.take().filter(|_| links == self.links);
        let devices_changed = self.events.drain();
        self.links = links;
        if self.links.is_empty() {
            self.devices.clear();
            return Ok(());
        }
        if devices_changed || stored.is_none() {
            let (generation, _) = self.pins.live()?;
            let guarded = Vec::from_iter(self.links.iter().map(|&(interface, _)| interface));
            self.devices = match generation.manifest.rules.iter().any(|rule| rule.asks_socket) {
                true => netlink::upper_devices(&guarded)?,
                false => BTreeSet::new(),
            };
        }
        let ports = Ports::scan(&self.devices).context("cannot list the sockets with sock_diag")?;
        if stored.as_ref() != Some(&ports) {
            ports.store(&self.pins.live()?.1)?;
        }
        self.stored = Some(ports);
        Ok(())
    }
}

#[derive(Default, PartialEq)]
struct Ports {
    tcp: Vec<u16>,
    udp: Vec<u16>,
}

impl Ports {
    fn scan(devices: &BTreeSet<u32>) -> io::Result<Self> {
        const LISTENING: u32 = 1 << TcpState::Listen as u32;
        // TCP_BOUND_INACTIVE and later states are left out, because such sockets receive nothing.
        const ALL: u32 = (1 << 13) - 1;
        if devices.is_empty() {
            return Ok(Self::default());
        }
        let (mut tcp, mut udp) = (BTreeSet::new(), BTreeSet::new());
        // Listeners go first, so that the kernel can filter out the connections that they accepted.
        add_ports(&mut tcp, devices, libc::IPPROTO_TCP, LISTENING)?;
        add_ports(&mut tcp, devices, libc::IPPROTO_TCP, ALL & !LISTENING)?;
        add_ports(&mut udp, devices, libc::IPPROTO_UDP, ALL)?;
        Ok(Self { tcp: Vec::from_iter(tcp), udp: Vec::from_iter(udp) })
    }

    fn store(&self, state: &State) -> Result<()> {
        state.set_device_bound_ports(&self.tcp, &self.udp)
    }
}

/// Adds the local port of each socket that is in one of `states`, and bound to one of `devices`.
fn add_ports(
    ports: &mut BTreeSet<u16>,
    devices: &BTreeSet<u32>,
    protocol: i32,
    states: u32,
) -> io::Result<()> {
    for family in [libc::AF_INET, libc::AF_INET6] {
        let header =
            ReqV2 { family: family as u8, protocol: protocol as u8, states, ..ReqV2::new() };
        // The request is the same for UDP: the header selects the protocol.
        let mut request = Request::new().op_tcp_diag_dump(&header);
        request.encode().push_bytecode(&filter(ports));
        netlink::for_each(&request, |(socket, _)| {
            if devices.contains(&socket.sockid.r#if) {
                ports.insert(socket.sockid.sport());
            }
        })?;
    }
    Ok(())
}

/// Returns inet_diag bytecode that rejects sockets bound to no device, and those on `known` ports.
fn filter(known: &BTreeSet<u16>) -> Vec<u8> {
    // A clause is a test, its operand, and a jump that is reached if the test holds.
    const CLAUSE: u16 = 12;
    let op = |code: BytecodeOpCode, yes, no| BytecodeOp { code: code as u8, yes, no };
    let on_known_port = known.iter().map(|&port| (BytecodeOpCode::SportEq, port));
    let tests =
        [(BytecodeOpCode::DevCond, 0)].into_iter().chain(on_known_port.take(MAX_FILTERED_PORTS));
    let tests = Vec::from_iter(tests);
    let mut bytecode = Vec::new();
    for (clauses_after, (test, operand)) in (0..tests.len() as u16).rev().zip(tests) {
        bytecode.extend(op(test, 8, CLAUSE).as_slice());
        bytecode.extend(op(BytecodeOpCode::Nop, 0, operand).as_slice());
        // Reaching the end accepts a socket. Jumping four bytes beyond it rejects the socket.
        bytecode.extend(op(BytecodeOpCode::Jmp, 4, 4 + clauses_after * CLAUSE + 4).as_slice());
    }
    bytecode
}
