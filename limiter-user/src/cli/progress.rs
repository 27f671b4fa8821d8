//! Draws a progress bar on stderr while a capture is read, if stderr is a terminal.

use std::{
    io::{self, IsTerminal, Write},
    time::{Duration, Instant},
};

use limiter_engine::{capture::Reader, report::figures::scaled};

const REDRAW: Duration = Duration::from_millis(100);
const WIDTH: usize = 30;
const ERASE_LINE: &str = "\r\x1b[K";

/// The bar is erased when this is dropped.
pub struct Progress {
    /// When to draw next. `None` means that there is no terminal to draw on.
    due: Option<Instant>,
}

impl Progress {
    pub fn start() -> Self {
        let dumb = std::env::var_os("TERM").is_some_and(|terminal| terminal == "dumb");
        Self { due: (io::stderr().is_terminal() && !dumb).then(Instant::now) }
    }

    pub fn show(&mut self, reader: &Reader, packets: u64) {
        let Some(due) = self.due.as_mut().filter(|due| **due <= Instant::now()) else { return };
        *due = Instant::now() + REDRAW;
        let bar = reader.progress().map_or(String::new(), |part| {
            let done = "█".repeat((part * WIDTH as f64) as usize);
            format!("{done:░<WIDTH$} {:3.0}%  ", part * 100.0)
        });
        draw(&format!("{bar}{} packets", scaled(packets as f64)));
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.due.is_some() {
            draw("");
        }
    }
}

fn draw(line: &str) {
    let _ = io::stderr().write_all(format!("{ERASE_LINE}{line}").as_bytes());
}
