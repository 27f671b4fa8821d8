//! `limiter suggest`, on made-up traffic and on public captures.

mod floods;
mod hosts;
mod public;
mod tape;
mod usage;
