//! systemd's notify protocol: status, readiness and the watchdog. Each message is one datagram.
//!
//! The `sd-notify` crate does not fit. Version 0.5 sends on a blocking socket, so a busy systemd would stall an async
//! thread, and it cannot reach an abstract socket (`NOTIFY_SOCKET=@name`).

use std::env;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Duration;

use anyhow::Result;

use super::health::{Health, HealthWatch, Phase, Wakefulness};

const RETRY: Duration = Duration::from_millis(200);
/// While the model loads, systemd's start timeout is kept this far away. A load that stops advancing is
/// ended by the supervisor, which can say where it stopped.
const START_EXTENSION: Duration = Duration::from_secs(60);

/// The variables that systemd sets for the router alone, and that workers must not inherit.
pub const VARIABLES: [&str; 3] = ["NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID"];

/// Reports the server's health to systemd until the task is dropped. The watchdog is notified only after `alive` has
/// returned.
pub async fn notify<F: Future>(health: HealthWatch, alive: impl Fn() -> F) -> Result<()> {
    let Some(name) = env::var_os("NOTIFY_SOCKET").filter(|name| !name.is_empty()) else { return Ok(()) };
    let address = match name.as_bytes() {
        [b'@', name @ ..] => SocketAddr::from_abstract_name(name)?,
        _ => SocketAddr::from_pathname(&name)?,
    };
    let socket = UnixDatagram::unbound()?;
    socket.set_nonblocking(true)?;
    // systemd may be busy or re-executing, so a status that could not be sent is sent again later.
    let send = |text: &str| socket.send_to_addr(text.as_bytes(), &address).is_ok();

    let number = |variable| env::var(variable).ok().and_then(|text| text.parse::<u64>().ok());
    let ours = number("WATCHDOG_PID").is_none_or(|pid| pid == u64::from(std::process::id()));
    let limit = number("WATCHDOG_USEC").filter(|&limit| ours && limit > 0).map(Duration::from_micros);
    let mut ticks = tokio::time::interval(limit.unwrap_or(Duration::from_secs(3600)) / 3);
    let mut extensions = tokio::time::interval(START_EXTENSION / 6);
    let mut health = health.subscribe();
    let mut sent = String::new();
    loop {
        let text = message(&health.borrow_and_update());
        let is_loading = health.borrow().phase == Phase::Loading;
        let behind = text != sent && !send(&text);
        if !behind {
            sent = text;
        }
        tokio::select! {
            changed = health.changed() => changed?,
            _ = ticks.tick(), if limit.is_some() => {
                alive().await;
                send("WATCHDOG=1");
            }
            _ = extensions.tick(), if is_loading => {
                send(&format!("EXTEND_TIMEOUT_USEC={}", START_EXTENSION.as_micros()));
            }
            () = tokio::time::sleep(RETRY), if behind => {}
        }
    }
}

fn message(health: &Health) -> String {
    match (&health.phase, health.loaded()) {
        (Phase::Loading, Some((done, total))) => format!("STATUS=Loading weights: {}%", 100 * done / total),
        (Phase::Loading, None) => "STATUS=Loading".into(),
        (Phase::Open, _) if health.wakefulness == Wakefulness::Asleep => "READY=1\nSTATUS=Asleep".into(),
        (Phase::Open, _) => {
            format!("READY=1\nSTATUS=Serving on {} of {} ranks", health.serving_ranks(), health.ranks.len())
        }
        (Phase::Stopping, _) => "STOPPING=1\nSTATUS=Stopping".into(),
        (Phase::Failed(cause), _) => format!("STATUS=Failed: {}", cause.replace('\n', " ")),
    }
}
