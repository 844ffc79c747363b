//! From what a foreign function returns to an error with its code, meaning and the driver's message.

use std::ffi::CStr;
use std::fmt;

use super::acl::{self, Char, HCCL_SUCCESS, HcclResult, Status};
use super::foreign::Outcome;
use crate::{Error, Result};

/// A call that CANN or HCCL refused. A kernel's fault shows at the next synchronise.
#[derive(Debug, thiserror::Error)]
pub struct Failure {
    pub call: &'static str,
    pub code: i32,
    /// The driver's own words, and for an operator its arguments.
    pub detail: String,
}

impl Failure {
    /// A failure must be described right after the call, since the next one may replace the driver's message.
    fn of(call: &'static str, code: i32) -> Self {
        // SAFETY: it takes no arguments.
        let message = unsafe { acl::aclGetRecentErrMsg() }.ok().flatten().unwrap_or_default();
        Self { call, code, detail: message.split_whitespace().collect::<Vec<_>>().join(" ") }
    }

    /// Returns the failure behind an error, if CANN or HCCL caused it.
    pub fn behind(error: &mut Error) -> Option<&mut Self> {
        match error {
            Error::OutOfDeviceMemory(cause) | Error::Fault(cause) => cause.downcast_mut(),
            _ => None,
        }
    }

    fn is_out_of_memory(&self) -> bool {
        matches!(self.code, 3 | 24 | 207001 | 207018)
    }

    /// HCCL's codes are the small ones.
    fn meaning(&self) -> &'static str {
        match self.code {
            _ if self.is_out_of_memory() => "out of device memory",
            -1 => "it returned nothing",
            1 | 2 | 100000 | 107000 => "a bad argument",
            4 | 561000 | 561103 => "an internal error",
            5 | 207000 => "not supported; the driver may be too old",
            7 | 11 => {
                "a port is taken or a rank cannot be reached; HCCL_IF_BASE_PORT (60000) and \
                 HCCL_NPU_SOCKET_PORT_RANGE (16666) move the ports"
            }
            9 => "timed out waiting for another rank",
            15 | 361001 => "a runtime call failed",
            21 | 507057 => "another rank has failed",
            107001 | 207004 | 507033 => "no such card, or it cannot be set up",
            107002 | 107003 => "the thread has no context, or another one",
            107024..=107038 | 507903 => "graph capture failed",
            161001 | 161002 => "the operator refused its arguments",
            207005 | 207007 | 207008 => "out of streams, events or other resources",
            507011 => "a graph failed",
            507014 => "AI Core timeout",
            507015 => "AI Core exception",
            507017 => "AI CPU timeout",
            507018 => "AI CPU exception",
            507034 => "vector core timeout",
            507035 => "vector core exception",
            507046 | 507047 => {
                "timed out on a hung kernel or a missing rank; --step-timeout raises the limit"
            }
            507053 => "device memory fault",
            507054 => "uncorrectable memory error",
            507899 => "driver error",
            561001 | 561002 => "the operator cannot handle these shapes",
            561003 | 561107 | 561112 => "no kernel found; the ops package is missing or for another card",
            _ => "see CANN's log",
        }
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        if failure.is_out_of_memory() {
            Self::OutOfDeviceMemory(failure.into())
        } else {
            Self::Fault(failure.into())
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{} failed with code {} ({})", self.call, self.code, self.meaning())?;
        if self.detail.is_empty() { Ok(()) } else { write!(formatter, ": {}", self.detail) }
    }
}

impl Outcome for Status {
    type Value = ();

    fn check(self, call: &'static str) -> Result<()> {
        if self.0 == 0 { Ok(()) } else { Err(Failure::of(call, self.0).into()) }
    }
}

impl Outcome for HcclResult {
    type Value = ();

    fn check(self, call: &'static str) -> Result<()> {
        if self.0 == HCCL_SUCCESS.0 { Ok(()) } else { Err(Failure::of(call, self.0).into()) }
    }
}

impl<T> Outcome for *mut T {
    type Value = Self;

    fn check(self, call: &'static str) -> Result<Self> {
        if self.is_null() { Err(Failure::of(call, -1).into()) } else { Ok(self) }
    }
}

impl Outcome for *const Char {
    type Value = Option<String>;

    fn check(self, _: &'static str) -> Result<Option<String>> {
        // SAFETY: CANN returns null, or a string that lasts until the next such call on this thread.
        Ok((!self.is_null()).then(|| unsafe { CStr::from_ptr(self.cast()) }.to_string_lossy().into_owned()))
    }
}
