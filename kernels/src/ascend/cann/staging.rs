//! Copies between the host's values and the card, through pinned memory.

use std::rc::Rc;

use bytemuck::Pod;

use super::acl;
use super::memory::Pinned;
use super::stream::Stream;
use super::tensor::Tensor;
use crate::Result;

/// A pinned buffer that only one stream can use. The host touches the buffer only while that stream is idle, and
/// while [`Self::receive`] has lent it out, nothing can queue a copy on it.
pub struct Staging {
    stream: Rc<Stream>,
    pinned: Pinned,
}

impl Staging {
    pub fn new(stream: &Rc<Stream>) -> Result<Self> {
        Ok(Self { stream: Rc::clone(stream), pinned: Pinned::new(&stream.card, 0)? })
    }

    /// Makes room for copies of `bytes`, so that they need not allocate.
    pub fn reserve(&mut self, bytes: usize) -> Result<()> {
        if self.pinned.bytes < bytes {
            self.pinned = Pinned::new(&self.stream.card, bytes.next_power_of_two())?;
        }
        Ok(())
    }

    /// Waits for the stream, and then queues a copy of `values` to a dense tensor.
    pub fn send<T: Pod>(&mut self, values: &[T], to: &Tensor) -> Result<()> {
        let bytes = to.bytes();
        assert_eq!(size_of_val(values), bytes, "{to:?}");
        self.reserve(bytes)?;
        self.stream.synchronize()?;
        // SAFETY: all three have that many bytes, and the only stream that uses the pinned ones is idle.
        unsafe {
            self.pinned.address.cast::<u8>().copy_from_nonoverlapping(values.as_ptr().cast(), bytes);
            self.stream.transfer(self.pinned.address, to.address(), bytes, acl::ACL_MEMCPY_HOST_TO_DEVICE)
        }
    }

    /// Waits for the stream, and returns the bytes of a dense tensor.
    pub fn receive(&mut self, from: &Tensor) -> Result<&[u8]> {
        self.reserve(from.bytes())?;
        self.stream.copy_to_host(from, &self.pinned, 0)?;
        self.stream.synchronize()?;
        // SAFETY: the buffer has that many bytes, the copy has ended, and another one would need `&mut self`.
        Ok(unsafe { std::slice::from_raw_parts(self.pinned.address.cast(), from.bytes()) })
    }
}

impl Stream {
    /// Does what [`Staging::receive`] does, for start-up and checks, where allocating does not matter.
    pub fn read<T: Pod>(self: &Rc<Self>, from: &Tensor) -> Result<Vec<T>> {
        let mut staging = Staging { stream: Rc::clone(self), pinned: Pinned::new(&self.card, from.bytes())? };
        Ok(bytemuck::cast_slice(staging.receive(from)?).to_vec())
    }
}
