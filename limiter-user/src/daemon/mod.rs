//! The daemon: it loads policies and answers the control socket. No packet ever waits for it.

use std::path::PathBuf;

use anyhow::{Context, Result};
use tokio::signal::unix::{SignalKind, signal};
use tracing::{error, info, warn};

use crate::{
    api::{Request, Server},
    compile::{Compiled, TableSize, advise},
    kernel::{self, Interface, Pins, Settings, XdpMode},
    report::figures::counted,
};

pub struct Options {
    pub policy: PathBuf,
    pub interfaces: Vec<String>,
    pub mode: XdpMode,
    pub shadow: bool,
    pub table_size: TableSize,
    pub pins: Pins,
    pub socket: PathBuf,
}

#[tokio::main(flavor = "current_thread")]
pub async fn run(options: Options) -> Result<()> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut hangup = signal(SignalKind::hangup())?;

    let (compiled, _) = Compiled::read(&options.policy)?;
    kernel::require_privilege()?;
    let mut interfaces =
        options.interfaces.iter().map(|name| Interface::find(name)).collect::<Result<Vec<_>>>()?;
    interfaces.sort_by_key(|interface| interface.index);
    interfaces.dedup_by_key(|interface| interface.index);
    let server = Server::bind(&options.socket)?;
    let pins = &options.pins;
    let _claim = pins
        .claim()?
        .with_context(|| format!("another daemon is using {}", pins.root().display()))?;
    let settings = Settings {
        interfaces,
        mode: options.mode,
        shadow: options.shadow,
        table_size: options.table_size,
        scripted_now: None,
    };
    let enforce = |compiled: Compiled| {
        advise(&compiled)
            .iter()
            .for_each(|warning| warn!("{}; {}", warning.message, warning.remedy));
        kernel::install(pins, &compiled, &settings)?;
        let rules = counted(compiled.policy.rules.len() as u64, "rule");
        info!(
            "enforcing {rules} on {} in {} XDP",
            options.interfaces.join(", "),
            options.mode.name()
        );
        anyhow::Ok(())
    };
    enforce(compiled)?;

    loop {
        tokio::select! {
            _ = interrupt.recv() => return pins.remove().map(|_| info!("detached")),
            _ = terminate.recv() => {
                info!("stopping; the policy stays in force until `limiter detach`");
                return Ok(());
            }
            _ = hangup.recv() => {
                if let Err(error) = Compiled::read(&options.policy).map_err(Into::into).and_then(|(compiled, _)| enforce(compiled)) {
                    error!("the policy is unchanged: {error:#}");
                }
            }
            Some(call) = server.next() => match call.request {
                Request::Detach => {
                    call.answer(Ok(pins.remove()?.into())).await;
                    return Ok(());
                }
            },
        }
    }
}
