//! Runs a capture through the decision, on the capture's own clock.

mod batch;
mod caveats;
mod difference;
mod hearing;
mod ranking;
mod saving;
mod timeline;
mod trial;

use std::{
    panic,
    sync::mpsc::{self, Receiver, Sender},
    thread,
};

use anyhow::Result;
use batch::Batch;
use caveats::Caveats;
use hearing::Hearing;
pub use saving::Saving;

use crate::{
    capture::{Hosts, Reader},
    compile::{Compiled, TableSize},
    report::replay::Replay,
};

/// How many batches go round between the two threads.
const BATCHES: usize = 6;
/// Packets between two calls to the observer.
const STRIDE: u64 = 1024;

pub struct Options<'a> {
    pub hosts: Hosts,
    pub table_size: TableSize,
    /// How many sources each list names.
    pub top: usize,
    /// A second policy, and what to call it.
    pub compare: Option<(&'a Compiled, String)>,
    pub dropped: Option<Saving>,
    pub passed: Option<Saving>,
}

impl Default for Options<'_> {
    fn default() -> Self {
        Self {
            hosts: Hosts::default(),
            table_size: TableSize::default(),
            top: 5,
            compare: None,
            dropped: None,
            passed: None,
        }
    }
}

/// Is told now and then how many packets have been read.
pub type Observer<'a> = dyn FnMut(&Reader, u64) + 'a;

/// This thread reads and parses while another judges, which is about as much work.
pub fn replay(
    reader: &mut Reader,
    compiled: &Compiled,
    options: Options,
    observer: &mut Observer,
) -> Result<Replay> {
    let fields = compiled.fields | options.compare.as_ref().map_or(0, |(other, _)| other.fields);
    let hosts = options.hosts.clone();
    let ((filled, to_hear), (heard, to_fill)) = (mpsc::channel::<Batch>(), mpsc::channel());
    (0..BATCHES).try_for_each(|_| heard.send(Batch::default()))?;
    thread::scope(|scope| {
        let judge = scope.spawn(move || {
            let mut hearing = Hearing::new(compiled, options);
            for batch in to_hear {
                hearing.hear(&batch)?;
                // The reader may have ended.
                let _ = heard.send(batch);
            }
            anyhow::Ok(hearing)
        });
        let caveats = read(reader, &hosts, fields, to_fill, filled, observer)?;
        judge.join().unwrap_or_else(|why| panic::resume_unwind(why))?.finish(reader, &caveats)
    })
}

/// Fills batches until the capture ends, or the judge has failed.
fn read(
    reader: &mut Reader,
    hosts: &Hosts,
    fields: u32,
    to_fill: Receiver<Batch>,
    filled: Sender<Batch>,
    observer: &mut Observer,
) -> Result<Caveats> {
    let (mut packets, mut caveats) = (0, Caveats::default());
    for mut batch in to_fill {
        batch.clear();
        let mut goes_on = true;
        while !batch.is_full() {
            let Some(record) = reader.received(hosts)? else {
                goes_on = false;
                break;
            };
            caveats.note(&record, batch.push(&record, fields));
            packets += 1;
            if packets % STRIDE == 0 {
                observer(reader, packets);
            }
        }
        if filled.send(batch).is_err() || !goes_on {
            break;
        }
    }
    Ok(caveats)
}
