//! One output shard. Its header fixes every tensor's place, so threads write pieces of it in any order,
//! and none holds more than a piece.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;

use half::bf16;
use pypto_kernels::{Storage, int8};
use rayon::prelude::*;
use safetensors::Dtype;
use serde_json::{Map, json};

use crate::checkpoint::{Stored, Weight};

/// A piece has this many values, or copied bytes.
const PIECE: usize = 1 << 18;

pub enum Recipe {
    Copy(Stored),
    Bfloat16(Weight),
    /// This also makes a tensor of scales.
    Int8(Weight),
}

struct Entry {
    name: String,
    dtype: Dtype,
    shape: Vec<usize>,
    /// The entry's bytes lie between these offsets, counted from the end of the header.
    start: u64,
    end: u64,
}

pub struct OutputShard {
    pub name: OsString,
    /// The header, with its length in front.
    header: Vec<u8>,
    entries: Vec<Entry>,
    /// Each recipe comes with the index of the entry that it fills, and of the entry of its scales.
    recipes: Vec<(Recipe, usize, Option<usize>)>,
}

impl OutputShard {
    pub fn new(name: OsString, tensors: Vec<(String, Recipe)>) -> Self {
        let mut entries = Vec::new();
        let mut add = |name, dtype, shape: &[usize]| {
            entries.push(Entry { name, dtype, shape: shape.into(), start: 0, end: 0 });
            entries.len() - 1
        };
        let recipes = tensors.into_iter().map(|(name, recipe)| {
            let (entry, scales) = match &recipe {
                Recipe::Copy(stored) => (add(name, stored.dtype, &stored.shape), None),
                Recipe::Bfloat16(source) => (add(name, Dtype::BF16, &source.shape), None),
                Recipe::Int8(source) => {
                    let scales = format!("{}.scale", name.trim_end_matches(".weight"));
                    (add(name, Dtype::I8, &source.shape), Some(add(scales, Dtype::F32, &source.shape[..1])))
                }
            };
            (recipe, entry, scales)
        });
        let recipes = recipes.collect();
        Self { name, header: lay_out(&mut entries), entries, recipes }
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.entries.iter().map(|entry| &*entry.name)
    }

    pub fn recipes(&self) -> impl Iterator<Item = &Recipe> {
        self.recipes.iter().map(|(recipe, ..)| recipe)
    }

    pub fn data_bytes(&self) -> u64 {
        self.entries.iter().map(|entry| entry.end - entry.start).sum()
    }

    pub fn bytes(&self) -> u64 {
        self.header.len() as u64 + self.data_bytes()
    }

    /// Tells whether an earlier run has left the shard in `folder`, and since then nothing has cut it or replaced its source.
    pub fn is_in(&self, folder: &Path, input: &Path) -> bool {
        let check = || -> io::Result<bool> {
            let mut file = File::open(folder.join(&self.name))?;
            let mut header = vec![0; self.header.len()];
            file.read_exact(&mut header)?;
            let made = file.metadata()?;
            let source = input.join(&self.name).metadata()?;
            Ok(header == self.header
                && made.len() == self.bytes()
                && made.modified()? >= source.modified()?)
        };
        check().unwrap_or(false)
    }

    /// `wrote` is told the size of each piece.
    pub fn write(&self, file: &File, wrote: &(dyn Fn(u64) + Sync)) -> io::Result<()> {
        let put =
            |offset: u64, bytes: &[u8]| file.write_all_at(bytes, offset).map(|()| wrote(bytes.len() as u64));
        put(0, &self.header)?;
        let put = |entry: usize, offset: usize, bytes: &[u8]| {
            put(self.header.len() as u64 + self.entries[entry].start + offset as u64, bytes)
        };
        self.recipes.par_iter().try_for_each(|&(ref recipe, entry, scales_entry)| match recipe {
            Recipe::Copy(stored) => in_pieces(stored.bytes(), PIECE, |range| {
                let mut bytes = vec![0; range.len()];
                stored.read(range.start, &mut bytes)?;
                put(entry, range.start, &bytes)
            }),
            Recipe::Bfloat16(source) | Recipe::Int8(source) => {
                let [rows, columns] = source.shape;
                in_pieces(rows, PIECE.div_ceil(columns), |rows| {
                    let values = source.decode(rows.clone())?;
                    let Some(scales_entry) = scales_entry else {
                        let rounded: Vec<_> = values.into_iter().map(bf16::from_f32).collect();
                        return put(entry, rows.start * columns * 2, bytemuck::cast_slice(&rounded));
                    };
                    let scales: Vec<_> = values.chunks_exact(columns).map(int8::scale).collect();
                    let mut bytes = vec![0; values.len()];
                    for ((row, out), &scale) in
                        values.chunks_exact(columns).zip(bytes.chunks_mut(columns)).zip(&scales)
                    {
                        int8::quantize(row, scale, out);
                    }
                    put(entry, rows.start * columns, &bytes)?;
                    put(scales_entry, rows.start * 4, bytemuck::cast_slice(&scales))
                })
            }
        })
    }
}

/// Places the entries, widest type first so that each is aligned, and returns the header.
fn lay_out(entries: &mut [Entry]) -> Vec<u8> {
    let mut order: Vec<_> = entries.iter_mut().collect();
    order.sort_by_key(|entry| std::cmp::Reverse(entry.dtype.bitsize()));
    let mut header = Map::from_iter([("__metadata__".into(), json!({"format": "pt"}))]);
    let mut end = 0;
    for entry in order {
        entry.start = end;
        end += (entry.shape.iter().product::<usize>() * entry.dtype.bitsize() / 8) as u64;
        entry.end = end;
        let description =
            json!({"dtype": entry.dtype, "shape": entry.shape, "data_offsets": [entry.start, end]});
        header.insert(entry.name.clone(), description);
    }
    let mut text = json!(header).to_string().into_bytes();
    text.resize(text.len().next_multiple_of(8), b' ');
    [(text.len() as u64).to_le_bytes().into(), text].concat()
}

fn in_pieces(
    len: usize,
    piece: usize,
    work: impl Fn(std::ops::Range<usize>) -> io::Result<()> + Sync,
) -> io::Result<()> {
    (0..len.div_ceil(piece))
        .into_par_iter()
        .try_for_each(|index| work(index * piece..len.min((index + 1) * piece)))
}
