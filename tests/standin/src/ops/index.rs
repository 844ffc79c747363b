//! Gathering and scattering. An index out of range is a kernel fault.

use std::collections::HashSet;

use super::prelude::*;

/// Returns the entries of a table's first axis, one after another.
fn select(table: &Tensor, indices: &Tensor) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    for index in indices.ints()? {
        bytes.extend(table.lookup(index)?.bytes()?);
    }
    Ok(bytes)
}

operator!(nn Embedding { weight: Tensor, indices: Tensor, out: Tensor });

impl Operator for Embedding {
    fn check(&self) -> Result {
        let Self { weight, indices, out } = self;
        let [_, width] = weight.sizes()?;
        out.is(weight.dtype, &[&indices.typed(INDICES)?.dims[..], &[width]].concat())?
            .apart_from(weight)
            .map(drop)
    }

    fn run(&self) -> Result {
        self.out.put_bytes(&select(&self.weight, &self.indices)?)
    }
}

operator!(nn IndexSelect { x: Tensor, dim: i64, index: Tensor, out: Tensor });

impl Operator for IndexSelect {
    fn check(&self) -> Result {
        let Self { x, dim, index, out } = self;
        let [count] = index.typed(INDICES)?.sizes()?;
        out.is(x.dtype, &x.dims_with(x.axis(*dim)?, count))?.dense()?.apart_from(x).map(drop)
    }

    fn run(&self) -> Result {
        let axis = self.x.axis(self.dim)?;
        self.out.swap(0, axis).put_bytes(&select(&self.x.swap(0, axis), &self.index)?)
    }
}

operator!(nn Gather { x: Tensor, dim: i64, index: Tensor, out: Tensor });

impl Operator for Gather {
    fn check(&self) -> Result {
        let Self { x, dim, index, out } = self;
        let axis = x.axis(*dim)?;
        let fits = |other: usize| other == axis || index.dims[other] <= x.dims[other];
        require!(index.dims.len() == x.dims.len() && (0..x.dims.len()).all(fits), "{index} does not fit {x}");
        out.is(x.dtype, &index.typed(INDICES)?.dims)?.apart_from(x).map(drop)
    }

    fn run(&self) -> Result {
        let axis = self.x.axis(self.dim)?;
        let others = (0..self.x.dims.len()).filter(|&other| other != axis);
        let x = others.fold(self.x.clone(), |x, other| x.narrow(other, 0, self.index.dims[other]));
        let len = x.dims[axis];
        let size = x.dtype.size();
        let rows = x.along(axis).bytes()?;
        let indices = self.index.along(axis).ints()?;
        let mut bytes = Vec::new();
        for (row, indices) in rows.chunks(len * size).zip(indices.chunks(self.index.dims[axis])) {
            for &index in indices {
                let index = x.index_on(axis, if index < 0 { index + len as i64 } else { index })?;
                bytes.extend(&row[index * size..][..size]);
            }
        }
        self.out.along(axis).put_bytes(&bytes)
    }
}

operator!(nn ScatterNdUpdate { var: Tensor, indices: Tensor, updates: Tensor });

impl Operator for ScatterNdUpdate {
    fn check(&self) -> Result {
        let Self { var, indices, updates } = self;
        var.typed(&[F32, F16, Bf16, I8, I32, I64, Bool])?;
        let rank = indices.typed(INDICES)?.dims.len();
        let depth = indices.width();
        require!(rank >= 2 && depth <= var.dims.len(), "{indices} must be a list of positions in {var}");
        updates
            .is(var.dtype, &[&indices.dims[..rank - 1], &var.dims[depth..]].concat())?
            .apart_from(var)
            .map(drop)
    }

    /// Where several updates with different values name one place, the result is undefined.
    fn run(&self) -> Result {
        let indices = self.indices.ints()?;
        let updates = self.updates.bytes()?;
        let depth = self.indices.width();
        let mut written = HashSet::new();
        for (position, update) in
            indices.chunks(depth).zip(updates.chunks(updates.len() * depth / indices.len()))
        {
            let place = position.iter().try_fold(self.var.clone(), |view, &index| view.lookup(index))?;
            if written.insert(position) {
                place.put_bytes(update)?;
            } else if place.bytes()? != update {
                place.poison()?;
            }
        }
        Ok(())
    }
}

operator!(transformer ScatterPaKvCache {
    key: Tensor, key_cache: Tensor, slots: Tensor, value: Tensor, value_cache: Tensor, compress_lens: Null,
    compress_seq_offset: Null, seq_lens: Null, cache_mode: String, scatter_mode: String, strides: Vec<i64>,
    offsets: Vec<i64>,
});

impl Operator for ScatterPaKvCache {
    fn check(&self) -> Result {
        let Self { key, key_cache, slots, value, value_cache, .. } = self;
        require!(self.cache_mode == "Norm" && self.scatter_mode == "None", "the modes must be Norm and None");
        require!(self.strides == [1, 1] && self.offsets == [0, 0], "the strides must be 1 and the offsets 0");
        let [tokens, heads, width] = key.sizes()?;
        let [blocks, block_size, _, _] = key_cache.sizes()?;
        value.like(key.typed(&[F32, F16, Bf16, I8])?.dense()?)?.dense()?;
        key_cache.is(key.dtype, &[blocks, block_size, heads, width])?.dense()?;
        value_cache.like(key_cache)?.dense()?.apart_from(key_cache)?;
        slots.typed(INDICES)?.shaped(&[tokens]).map(drop)
    }

    fn run(&self) -> Result {
        let block_size = self.key_cache.dims[1] as i64;
        let mut written = HashSet::new();
        for (token, slot) in self.slots.ints()?.into_iter().enumerate() {
            ensure!(written.insert(slot), CORE_EXCEPTION, "slot {slot} is written twice");
            for (rows, cache) in [(&self.key, &self.key_cache), (&self.value, &self.value_cache)] {
                let block = cache.lookup(slot.div_euclid(block_size))?;
                block.lookup(slot % block_size)?.put_bytes(&rows.at(token).bytes()?)?;
            }
        }
        Ok(())
    }
}
