//! The live screen of `top`, which redraws on every report, key press and resize.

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
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};

use crate::signals;

const RETRY_DELAY: Duration = Duration::from_millis(500);

enum Message {
    Report(Box<Result<Traffic>>),
    Input(Event),
    Quit,
}

/// Runs until the user quits. `next` blocks until the next report; its errors are shown on screen.
pub(crate) fn run(view: View, next: impl Fn() -> Result<Traffic> + Send + 'static) -> Result<()> {
    let (sender, messages) = mpsc::sync_channel(16);
    let (reports, input) = (sender.clone(), sender.clone());
    signals::on_first(&[SIGHUP, SIGINT, SIGQUIT, SIGTERM], move || {
        drop(sender.try_send(Message::Quit))
    })?;
    thread::spawn(move || {
        loop {
            let report = next().inspect_err(|_| thread::sleep(RETRY_DELAY));
            if reports.send(Message::Report(report.into())).is_err() {
                break;
            }
        }
    });

    let shown = ratatui::try_init().context("cannot use this terminal").and_then(|terminal| {
        // The terminal's destructor panics on a terminal that has hung up.
        let mut terminal = ManuallyDrop::new(terminal);
        thread::spawn(move || {
            while input.send(event::read().map_or(Message::Quit, Message::Input)).is_ok() {}
        });
        let shown = show(&mut terminal, Screen::new(view), messages);
        let _ = terminal.show_cursor();
        shown
    });
    let _ = ratatui::try_restore();
    shown
}

fn show(
    terminal: &mut DefaultTerminal,
    mut screen: Screen,
    messages: Receiver<Message>,
) -> Result<()> {
    loop {
        terminal.draw(|frame| draw::screen(frame, &screen))?;
        match messages.recv()? {
            Message::Report(report) => screen.update(*report),
            Message::Input(Event::Key(key)) => match key.code {
                KeyCode::Char('q') | KeyCode::Esc => return Ok(()),
                KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => return Ok(()),
                KeyCode::Tab | KeyCode::Char('v') => screen.next_view(),
                KeyCode::Char(' ' | 'p') => screen.paused ^= true,
                KeyCode::Char('b') => screen.bits ^= true,
                _ => {}
            },
            Message::Input(_) => {}
            Message::Quit => return Ok(()),
        }
    }
}
