//! Lets a command finish cleanly on a signal, without letting a stalled reader keep it alive.

use std::{io, thread, time::Duration};

use signal_hook::{iterator::Signals, low_level::emulate_default_handler};

/// How long a command may take to finish after the signal.
const GRACE: Duration = Duration::from_secs(3);

/// Calls `stop`, which must not block, when one of `signals` arrives. If the process is still
/// running after [`GRACE`], the signal kills it.
pub(crate) fn on_first(signals: &[i32], stop: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let mut signals = Signals::new(signals)?;
    thread::spawn(move || {
        let Some(signal) = signals.forever().next() else { return };
        stop();
        thread::sleep(GRACE);
        let _ = emulate_default_handler(signal);
    });
    Ok(())
}
