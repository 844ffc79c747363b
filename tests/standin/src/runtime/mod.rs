//! The runtime library: devices, memory, streams, events and graphs.

pub mod capture;
pub mod context;
mod copy;
pub mod event;
pub mod graph;
pub mod mapping;
pub mod memory;
mod pages;
pub mod pinned;
pub mod stream;
pub mod work;

use std::ffi::c_char;

use crate::abi::{Address, In, Out};
use crate::handles::Handle;
use crate::journal;
use mapping::Properties;

export! { rt:
    aclInit(config: In<c_char>) = context::init;
    aclFinalize() = context::finalize;
    aclGetRecentErrMsg() -> *const c_char = journal::recent_message;
    aclrtGetSocName() -> *const c_char = context::soc_name;
    aclsysGetVersionStr(package: In<c_char>, version: Out<[u8; 128]>) = context::version;
    aclrtGetDeviceCount(count: Out<u32>) = context::device_count;
    aclrtSetDevice(device: i32) = context::set_device;
    aclrtResetDevice(device: i32) = context::reset_device;
    aclrtGetCurrentContext(context: Out<Handle>) = context::get_current;
    aclrtSetCurrentContext(context: Handle) = context::set_current;
    aclrtCreateContext(context: Out<Handle>, device: i32) = context::create;
    aclrtDestroyContext(context: Handle) = context::destroy;
    aclrtCtxSetSysParamOpt(option: u32, value: i64) = context::set_option;

    aclrtCreateStream(stream: Out<Handle>) = stream::create;
    aclrtDestroyStream(stream: Handle) = stream::destroy;
    aclrtDestroyStreamForce(stream: Handle) = stream::discard;
    aclrtSetStreamFailureMode(stream: Handle, mode: u64) = stream::set_failure_mode;
    aclrtSynchronizeStream(stream: Handle) = |stream| stream::synchronize(stream, -1);
    aclrtSynchronizeStreamWithTimeout(stream: Handle, ms: i32) = stream::synchronize;

    aclrtCreateEventWithFlag(event: Out<Handle>, flags: u32) = event::create_resettable;
    aclrtCreateEventExWithFlag(event: Out<Handle>, flags: u32) = event::create_reusable;
    aclrtDestroyEvent(event: Handle) = event::destroy;
    aclrtRecordEvent(event: Handle, stream: Handle) = event::record;
    aclrtResetEvent(event: Handle, stream: Handle) = event::reset;
    aclrtStreamWaitEvent(stream: Handle, event: Handle) = event::wait;
    aclrtSynchronizeEventWithTimeout(event: Handle, ms: i32) = event::synchronize;
    aclrtQueryEventStatus(event: Handle, status: Out<u32>) = event::query;
    aclrtEventElapsedTime(ms: Out<f32>, start: Handle, end: Handle) = event::elapsed;

    aclrtMalloc(address: Out<usize>, len: usize, policy: u32) = memory::allocate;
    aclrtFree(address: Handle) = memory::free;
    aclrtGetMemInfo(attribute: u32, free: Out<usize>, total: Out<usize>) = memory::info;
    aclrtMallocHost(address: Out<usize>, len: usize) = pinned::allocate;
    aclrtFreeHost(address: Handle) = pinned::free;
    aclrtMemcpy(to: Address, room: usize, from: Address, len: usize, kind: u32) = copy::blocking;
    aclrtMemcpyAsync(to: Address, room: usize, from: Address, len: usize, kind: u32, stream: Handle) = copy::queued;
    aclrtMemsetAsync(to: usize, room: usize, value: i32, len: usize, stream: Handle) = copy::fill;

    aclrtMemGetAllocationGranularity(properties: In<Properties>, option: u32, len: Out<usize>) = mapping::granularity;
    aclrtReserveMemAddress(address: Out<usize>, len: usize, align: usize, expect: usize, flags: u64) = mapping::reserve;
    aclrtReleaseMemAddress(address: Handle) = mapping::release;
    aclrtMallocPhysical(memory: Out<Handle>, len: usize, properties: In<Properties>, flags: u64) = mapping::allocate;
    aclrtFreePhysical(memory: Handle) = mapping::free;
    aclrtMapMem(address: usize, len: usize, offset: usize, memory: Handle, flags: u64) = mapping::map;
    aclrtUnmapMem(address: usize) = mapping::unmap;
}

export! { mdl:
    aclmdlRICaptureBegin(stream: Handle, mode: u32) = capture::begin;
    aclmdlRICaptureEnd(stream: Handle, graph: Out<Handle>) = capture::end;
    aclmdlRICaptureTaskGrpBegin(stream: Handle) = capture::begin_group;
    aclmdlRICaptureTaskGrpEnd(stream: Handle, group: Out<Handle>) = capture::end_group;
    aclmdlRICaptureTaskUpdateBegin(stream: Handle, group: Handle) = graph::begin_update;
    aclmdlRICaptureTaskUpdateEnd(stream: Handle) = graph::end_update;
    aclmdlRIExecuteAsync(graph: Handle, stream: Handle) = graph::replay;
    aclmdlRIDestroy(graph: Handle) = graph::destroy;
}
