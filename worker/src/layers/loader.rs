//! What layers need while they load.

pub struct Loader<'a, D> {
    pub device: &'a mut D,
    /// Work on the host may use this many threads.
    pub threads: usize,
    /// This is told the size of each part of the weights, once that is on the device.
    pub loaded: &'a mut dyn FnMut(u64),
}
