//! Memory on a chip, and checked copies to and from it.

use std::rc::Rc;

use super::context::DeviceContext;
use super::error::{Error, Result, check, require};

/// A buffer starts with arbitrary contents.
pub struct Buffer {
    pub(super) context: Rc<DeviceContext>,
    address: *mut u8,
    bytes: usize,
}

impl Buffer {
    pub(super) fn new(context: &Rc<DeviceContext>, bytes: usize) -> Result<Self> {
        // SAFETY: the context is open.
        let address = unsafe { (context.api.device_malloc_ctx)(context.handle, bytes) };
        if address.is_null() {
            return Err(Error::OutOfMemory(bytes));
        }
        Ok(Self { context: Rc::clone(context), address, bytes })
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn address(&self) -> *mut u8 {
        self.address
    }

    pub fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        let DeviceContext { api, handle, .. } = &*self.context;
        let to = self.locate(offset, bytes.len())?;
        // SAFETY: both ranges are in bounds.
        check("copy_to_device_ctx", unsafe {
            (api.copy_to_device_ctx)(*handle, to, bytes.as_ptr(), bytes.len())
        })
    }

    pub fn read(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        let DeviceContext { api, handle, .. } = &*self.context;
        let from = self.locate(offset, out.len())?;
        // SAFETY: both ranges are in bounds.
        let code = unsafe { (api.copy_from_device_ctx)(*handle, out.as_mut_ptr(), from, out.len()) };
        check("copy_from_device_ctx", code)
    }

    fn locate(&self, offset: usize, len: usize) -> Result<*mut u8> {
        let held = self.bytes;
        require!(
            offset <= held && len <= held - offset,
            "{len} bytes at {offset} are outside a buffer of {held}"
        );
        Ok(self.address.wrapping_add(offset))
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if !self.context.is_lost.get() {
            // SAFETY: it came from this context, and no run is open.
            unsafe { (self.context.api.device_free_ctx)(self.context.handle, self.address) };
        }
    }
}
