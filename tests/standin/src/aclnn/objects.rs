//! The descriptors that callers make and destroy.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::dtype::DType;
use super::tensor::{Tensor, dense_strides};
use crate::abi::In;
use crate::error::{Result, code};
use crate::handles::{Handle, Table};

export! { base:
    aclCreateTensor(dims: In<i64>, rank: usize, dtype: i32, strides: In<i64>, offset: i64, format: i32,
        storage: In<i64>, storage_rank: usize, data: usize) -> Handle = create_tensor;
    aclCreateScalar(value: In<u8>, dtype: i32) -> Handle = create_scalar;
    aclCreateIntArray(values: In<i64>, len: usize) -> Handle = |values: In<i64>, len| Ok(ARRAYS.add(values.many(len)?));
    aclCreateTensorList(items: In<Handle>, len: usize) -> Handle = |items: In<Handle>, len| Ok(LISTS.add(items.many(len)?));
    aclDestroyTensor(tensor: Handle) = |tensor| destroy(&TENSORS, tensor);
    aclDestroyScalar(scalar: Handle) = |scalar| destroy(&SCALARS, scalar);
    aclDestroyIntArray(array: Handle) = |array| destroy(&ARRAYS, array);
    aclDestroyTensorList(list: Handle) = destroy_list;
}

pub static TENSORS: Table<Arc<Descriptor>> = Table::new("aclTensor", code::NN_INVALID);
pub static LISTS: Table<Vec<Handle>> = Table::new("aclTensorList", code::NN_INVALID);
pub static SCALARS: Table<Scalar> = Table::new("aclScalar", code::NN_INVALID);
pub static ARRAYS: Table<Vec<i64>> = Table::new("aclIntArray", code::NN_INVALID);

pub struct Descriptor {
    pub tensor: Tensor,
    /// Whether an operator has been planned with the descriptor, which may alter a real descriptor.
    pub spent: AtomicBool,
}

#[derive(Clone, Copy)]
pub struct Scalar {
    pub dtype: DType,
    pub value: f64,
}

#[expect(clippy::too_many_arguments, reason = "the vendor's prototype")]
fn create_tensor(
    dims: In<i64>,
    rank: usize,
    dtype: i32,
    strides: In<i64>,
    offset: i64,
    format: i32,
    storage: In<i64>,
    storage_rank: usize,
    data: usize,
) -> Result<Handle> {
    let size = |value: i64| usize::try_from(value).map_err(|_| failure!(NN_INVALID, "{value} is negative"));
    let sizes = |values: In<i64>, len| values.many(len)?.into_iter().map(size).collect::<Result<Vec<_>>>();
    let dims = sizes(dims, rank)?;
    let strides = if strides.is_null() { dense_strides(&dims) } else { sizes(strides, rank)? };
    let dtype = DType::from_acl(dtype)?;
    let offset = size(offset)?;
    let storage = sizes(storage, storage_rank)?;
    let tensor = Tensor { name: "", dtype, dims, strides, offset, format, storage, data };
    Ok(TENSORS.add(Arc::new(Descriptor { tensor, spent: AtomicBool::new(false) })))
}

fn create_scalar(value: In<u8>, dtype: i32) -> Result<Handle> {
    let dtype = DType::from_acl(dtype)?;
    Ok(SCALARS.add(Scalar { dtype, value: dtype.decode(&value.many(dtype.size())?, |value| value)[0] }))
}

fn destroy<T: Clone>(table: &Table<T>, handle: Handle) -> Result {
    if handle == Handle::NULL { Ok(()) } else { table.remove(handle).map(drop) }
}

/// A list owns its tensors.
fn destroy_list(list: Handle) -> Result {
    let tensors = if list == Handle::NULL { Vec::new() } else { LISTS.remove(list)? };
    tensors.into_iter().try_for_each(|tensor| destroy(&TENSORS, tensor))
}
