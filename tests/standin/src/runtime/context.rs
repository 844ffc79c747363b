//! Start-up, devices, and the context that each thread is bound to.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::c_char;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use super::stream::Stream;
use crate::abi::{In, Out};
use crate::error::Result;
use crate::handles::{Handle, lock};
use crate::settings::SETTINGS;
use crate::{journal, leaks};

#[derive(Clone)]
pub struct Context {
    pub handle: Handle,
    /// The physical card, whatever id the caller knows it by.
    pub card: usize,
    pub default_stream: Arc<Stream>,
}

static INITIALIZED: AtomicBool = AtomicBool::new(false);
/// Each open card's default context, and how often the card has been set and not reset.
static DEFAULTS: Mutex<BTreeMap<usize, (Context, usize)>> = Mutex::new(BTreeMap::new());

thread_local! {
    static BOUND: Cell<Option<(Handle, usize)>> = const { Cell::new(None) };
}

impl Context {
    fn new(card: usize) -> Self {
        let handle = Handle::fresh();
        Self { handle, card, default_stream: Stream::new(handle, card) }
    }

    fn find(handle: Handle) -> Result<Self> {
        let default = lock(&DEFAULTS).values().find(|open| open.0.handle == handle).cloned();
        default
            .map(|(context, _)| context)
            .ok_or_else(|| failure!(NO_CONTEXT, "this thread's device has been reset"))
    }

    fn bind(&self) {
        BOUND.set(Some((self.handle, self.card)));
    }
}

pub fn current() -> Result<Context> {
    let unbound = || failure!(NO_CONTEXT, "this thread has no context: bind it with aclrtSetDevice first");
    Context::find(BOUND.get().ok_or_else(unbound)?.0)
}

/// Returns the card that this thread was last bound to.
pub fn thread_card() -> Option<usize> {
    BOUND.get().map(|(_, card)| card)
}

pub fn card_of(device: i32) -> Result<usize> {
    ensure!(INITIALIZED.load(Ordering::Relaxed), UNINITIALIZED, "aclInit has not been called");
    let card = usize::try_from(device).ok().and_then(|device| SETTINGS.visible.get(device));
    card.copied().ok_or_else(|| failure!(DEVICE_ID, "no device {device}: {} visible", SETTINGS.visible.len()))
}

pub fn init(_config: In<c_char>) -> Result {
    ensure!(!INITIALIZED.swap(true, Ordering::Relaxed), REPEATED_INIT, "aclInit was already called");
    journal::log("INFO", "this is a stand-in for CANN; no card is in use");
    leaks::sweep_at_exit();
    Ok(())
}

pub fn finalize() -> Result {
    ensure!(INITIALIZED.swap(false, Ordering::Relaxed), UNINITIALIZED, "aclInit has not been called");
    leaks::sweep(None);
    lock(&DEFAULTS).clear();
    Ok(())
}

pub fn soc_name() -> Result<*const c_char> {
    Ok(SETTINGS.soc.as_ptr())
}

pub fn version(package: In<c_char>, version: Out<[u8; 128]>) -> Result {
    ensure!(!package.is_null(), INVALID_PARAM, "the package name is null");
    let mut text = [0; 128];
    text[..5].copy_from_slice(b"9.1.0");
    version.set(text)
}

pub fn device_count(count: Out<u32>) -> Result {
    ensure!(!SETTINGS.visible.is_empty(), NO_DEVICE, "no device is visible");
    count.set(SETTINGS.visible.len() as u32)
}

pub fn set_device(device: i32) -> Result {
    let card = card_of(device)?;
    let mut defaults = lock(&DEFAULTS);
    let (context, users) = defaults.entry(card).or_insert_with(|| (Context::new(card), 0));
    *users += 1;
    context.bind();
    Ok(())
}

pub fn reset_device(device: i32) -> Result {
    let card = card_of(device)?;
    let mut defaults = lock(&DEFAULTS);
    let (_, users) =
        defaults.get_mut(&card).ok_or_else(|| failure!(NO_CONTEXT, "device {device} is not set"))?;
    *users -= 1;
    if *users == 0 {
        defaults.remove(&card);
        leaks::sweep(Some(card));
    }
    Ok(())
}
