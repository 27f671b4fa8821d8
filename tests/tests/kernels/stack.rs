//! Measures a loaded program's stack as the verifier does: along its deepest chain of calls.
//!
//! The kernel reports this only in a verifier log, which aya asks for only after a failure. So it
//! is read from the instructions that the kernel kept.

use std::{
    collections::HashMap,
    fs, io,
    os::fd::{AsRawFd, BorrowedFd},
};

use aya::util::KernelVersion;
use aya_obj::generated::{bpf_cmd::BPF_OBJ_GET_INFO_BY_FD, bpf_prog_info};
use bytemuck::{Pod, Zeroable};

#[derive(Clone)]
pub struct Frame {
    pub function: String,
    pub used: u32,
    /// This is `used`, rounded up as this kernel rounds it.
    pub charged: u32,
}

pub fn deepest_chain(program: BorrowedFd) -> Vec<Frame> {
    Listing::of(program).deepest_from(0)
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Instruction {
    code: u8,
    registers: u8,
    offset: i16,
    immediate: i32,
}

impl Instruction {
    fn target(self) -> u8 {
        self.registers & 15
    }

    fn source(self) -> u8 {
        self.registers >> 4
    }

    /// Returns how far below the frame pointer this instruction loads or stores, or points together
    /// with `next`.
    fn depth(self, next: Self) -> Option<i32> {
        const FRAME_POINTER: u8 = 10;
        const MOVE: u8 = 0xbf;
        const ADD: u8 = 0x07;
        match self.code & 7 {
            1 if self.source() == FRAME_POINTER => Some(-i32::from(self.offset)),
            2 | 3 if self.target() == FRAME_POINTER => Some(-i32::from(self.offset)),
            _ => ((self.code, self.source()) == (MOVE, FRAME_POINTER)
                && (next.code, next.target()) == (ADD, self.target()))
                .then(|| next.immediate.saturating_neg()),
        }
    }

    /// Returns the number of the function that this instruction calls, or takes as a callback.
    fn callee(self, next: Self) -> Option<usize> {
        match (self.code, self.source()) {
            (0x85, 1) => Some(self.immediate as usize),
            (0x18, 4) => Some(next.immediate as usize),
            _ => None,
        }
    }
}

struct Listing {
    code: Vec<Instruction>,
    /// Each function's first instruction, and its name.
    functions: Vec<(usize, String)>,
}

impl Listing {
    #[allow(unsafe_code)]
    fn of(program: BorrowedFd) -> Self {
        const MOST_INSTRUCTIONS: usize = 1_000_000;
        const MOST_FUNCTIONS: usize = 256;
        let mut code = vec![Instruction::zeroed(); MOST_INSTRUCTIONS];
        let (mut starts, mut addresses) = ([[0_u32; 2]; MOST_FUNCTIONS], [0_u64; MOST_FUNCTIONS]);
        // SAFETY: this is a C structure of integers.
        let mut info: bpf_prog_info = unsafe { std::mem::zeroed() };
        (info.xlated_prog_insns, info.xlated_prog_len) =
            (code.as_mut_ptr() as u64, size_of_val(&*code) as u32);
        (info.func_info, info.nr_func_info, info.func_info_rec_size) =
            (starts.as_mut_ptr() as u64, MOST_FUNCTIONS as u32, 8);
        (info.jited_ksyms, info.nr_jited_ksyms) =
            (addresses.as_mut_ptr() as u64, MOST_FUNCTIONS as u32);

        #[repr(C)]
        struct Query(i32, u32, *mut bpf_prog_info);
        let mut query = Query(program.as_raw_fd(), size_of_val(&info) as u32, &raw mut info);
        // SAFETY: the query is laid out as the command expects, and each buffer is as long as stated.
        let result = unsafe {
            libc::syscall(libc::SYS_bpf, BPF_OBJ_GET_INFO_BY_FD, &raw mut query, size_of::<Query>())
        };
        assert_eq!(result, 0, "cannot read the program: {}", io::Error::last_os_error());
        assert_ne!(
            info.jited_ksyms, 0,
            "the kernel hides calls: `sysctl -w kernel.kptr_restrict=1`"
        );

        code.truncate(info.xlated_prog_len as usize / size_of::<Instruction>());
        let names = names();
        let functions = starts.iter().zip(addresses).take(info.nr_func_info as usize);
        let functions = functions.map(|(&[start, _type], address)| {
            (start as usize, names.get(&address).cloned().unwrap_or_else(|| format!("+{start}")))
        });
        Self { code, functions: functions.collect() }
    }

    fn deepest_from(&self, function: usize) -> Vec<Frame> {
        let (start, name) = &self.functions[function];
        let end = self.functions.get(function + 1).map_or(self.code.len(), |next| next.0);
        let pairs = || self.code[*start..end].array_windows();
        let used = pairs().filter_map(|&[this, next]| this.depth(next)).fold(0, i32::max) as u32;
        let below = pairs()
            .filter_map(|&[this, next]| this.callee(next))
            .map(|callee| self.deepest_from(callee))
            .max_by_key(|chain| chain.iter().map(|frame| frame.charged).sum::<u32>());
        let own = Frame { function: name.clone(), used, charged: rounded(used) };
        [vec![own], below.unwrap_or_default()].concat()
    }
}

fn rounded(depth: u32) -> u32 {
    if KernelVersion::current().unwrap() < KernelVersion::new(6, 9, 0) {
        depth.max(1).next_multiple_of(32)
    } else {
        depth.next_multiple_of(16)
    }
}

/// Returns the JIT-compiled BPF functions by address, from lines such as `ffffc0de t
/// bpf_prog_TAG_NAME [bpf]`.
fn names() -> HashMap<u64, String> {
    let symbols = fs::read_to_string("/proc/kallsyms").unwrap_or_default();
    let named = |line: &str| {
        let (address, symbol) = line.strip_suffix("\t[bpf]")?.split_once(" t bpf_prog_")?;
        Some((u64::from_str_radix(address, 16).ok()?, symbol.split_once('_')?.1.to_owned()))
    };
    symbols.lines().filter_map(named).collect()
}
