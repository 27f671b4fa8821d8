//! The live screen: it owns the terminal, and redraws on every report, key and resize.

mod draw;
mod screen;

use std::{
    mem::ManuallyDrop,
    sync::mpsc::{self, Receiver},
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use limiter_host::report::{Traffic, View};
use ratatui::{
    DefaultTerminal,
    crossterm::event::{self, Event, KeyCode, KeyModifiers},
};
use screen::Screen;
use signal_hook::{
    consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM},
    iterator::Signals,
};

const RETRY: Duration = Duration::from_millis(500);

enum News {
    Report(Box<Result<Traffic>>),
    Input(Event),
    Quit,
}

/// `next` waits for the next report. The screen outlasts its failures, and shows them.
pub fn run(view: View, next: impl Fn() -> Result<Traffic> + Send + 'static) -> Result<()> {
    let (post, news) = mpsc::sync_channel(16);
    let (reports, input) = (post.clone(), post.clone());
    let mut signals = Signals::new([SIGHUP, SIGINT, SIGQUIT, SIGTERM])?;
    thread::spawn(move || signals.forever().try_for_each(|_| post.send(News::Quit).map_err(drop)));
    thread::spawn(move || {
        loop {
            let report = next().inspect_err(|_| thread::sleep(RETRY));
            if reports.send(News::Report(report.into())).is_err() {
                break;
            }
        }
    });

    let shown = ratatui::try_init().context("cannot use this terminal").and_then(|terminal| {
        // Its destructor panics on a terminal that has hung up.
        let mut terminal = ManuallyDrop::new(terminal);
        thread::spawn(
            move || while input.send(event::read().map_or(News::Quit, News::Input)).is_ok() {},
        );
        let shown = show(&mut terminal, Screen::new(view), news);
        let _ = terminal.show_cursor();
        shown
    });
    let _ = ratatui::try_restore();
    shown
}

fn show(terminal: &mut DefaultTerminal, mut screen: Screen, news: Receiver<News>) -> Result<()> {
    loop {
        terminal.draw(|frame| draw::screen(frame, &screen))?;
        match news.recv()? {
            News::Report(report) => screen.take(*report),
            News::Input(Event::Key(key)) => match key.code {
                KeyCode::Char('q') | KeyCode::Esc => return Ok(()),
                KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => return Ok(()),
                KeyCode::Tab | KeyCode::Char('v') => screen.next_view(),
                KeyCode::Char(' ' | 'p') => screen.paused ^= true,
                KeyCode::Char('b') => screen.bits ^= true,
                _ => {}
            },
            News::Input(_) => {}
            News::Quit => return Ok(()),
        }
    }
}
