//! Reads the caller's structs.

use std::collections::HashMap;
use std::slice;

/// Memory that the caller vouches for.
#[derive(Clone, Copy)]
pub struct Foreign(*const u8);

impl Foreign {
    /// # Safety
    /// `address` points at the struct that will be read, for as long as it is read.
    pub unsafe fn new(address: *const u8, alignment: usize) -> Self {
        assert!(!address.is_null() && address.addr().is_multiple_of(alignment), "a struct is misaligned");
        Self(address)
    }

    pub fn at<T: Copy>(self, offset: usize) -> T {
        // SAFETY: see `new`.
        unsafe { self.0.add(offset).cast::<T>().read_unaligned() }
    }

    pub fn bytes(&self, offset: usize, len: usize) -> &[u8] {
        // SAFETY: see `new`.
        unsafe { slice::from_raw_parts(self.0.add(offset), len) }
    }

    fn assert_zero(self, offset: usize, len: usize, what: &str) {
        assert!(self.bytes(offset, len).iter().all(|&byte| byte == 0), "{what} is not zero");
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rings {
    pub task_window: [u64; 4],
    pub heap: [u64; 4],
    pub dep_pool: [u64; 4],
}

impl Rings {
    /// Reads the rings of a `CallConfig`. Returns `None` if a size breaks its rule.
    pub fn read(config: Foreign) -> Option<Self> {
        config.assert_zero(4, 20, "a diagnostic");
        let sizes = |offset, default| {
            config.at::<[u64; 4]>(offset).map(|size| if size == 0 { default } else { size })
        };
        let rings =
            Self { task_window: sizes(24, 16384), heap: sizes(56, 256 << 20), dep_pool: sizes(88, 16384) };
        let is_valid = |ring: usize| {
            let window = rings.task_window[ring];
            window >= 4 && window.is_power_of_two() && rings.heap[ring] >= 1024 && rings.dep_pool[ring] >= 4
        };
        ((0..4).all(is_valid) && matches!(config.at::<i32>(0), 0 | 2..=4)).then_some(rings)
    }
}

/// In place of orchestration code, a stand-in's `ChipCallable` has text: the program's name, a line of its
/// parameters' names, and a line for each constant.
pub struct Program {
    pub name: String,
    /// Each parameter's name and direction.
    pub parameters: Vec<(String, i32)>,
    pub constants: HashMap<String, f64>,
}

impl Program {
    pub fn read(callable: Foreign) -> Option<Self> {
        let text = str::from_utf8(callable.bytes(9376, callable.at::<u32>(1028) as usize)).ok()?;
        let mut lines = text.lines();
        let name = lines.next()?.into();
        let names = lines.next()?.split(' ');
        let parameters: Vec<_> =
            names.enumerate().map(|(i, name)| (name.into(), callable.at(4 * i))).collect();
        assert_eq!(callable.at::<i32>(1024) as usize, parameters.len());
        let constant = |line: &str| line.split_once(' ').and_then(|(k, v)| Some((k.into(), v.parse().ok()?)));
        Some(Self { name, parameters, constants: lines.map(constant).collect::<Option<_>>()? })
    }

    pub fn size(&self, constant: &str) -> usize {
        self.constants[constant] as usize
    }
}

pub struct Tensor {
    pub address: *mut u8,
    pub bytes: usize,
    pub dtype: u8,
    pub shape: Vec<usize>,
    pub on_device: bool,
}

/// Reads the tensors of a `TaskArgs`.
pub fn read_tensors(arguments: Foreign) -> Vec<Tensor> {
    assert_eq!(arguments.at::<i32>(33796), 0, "these programs take no scalars");
    let count = arguments.at::<i32>(33792) as usize;
    assert!(count <= 256);
    (0..count).map(|index| read_tensor(Foreign(arguments.0.wrapping_add(128 * index)))).collect()
}

fn read_tensor(raw: Foreign) -> Tensor {
    let dims = raw.at::<u32>(36) as usize;
    let dtype = raw.at::<u8>(40);
    let space = raw.at::<u8>(43);
    assert!((1..=5).contains(&dims) && space <= 1);
    assert_eq!(raw.at::<u64>(16), u64::MAX, "a tensor claims an owner");
    assert_eq!(raw.at::<[u8; 2]>(41), [0, 1], "a tensor is not plain and contiguous");
    raw.assert_zero(24, 12, "a start offset or version");
    raw.assert_zero(92, 36, "padding");

    let shape: Vec<_> = (0..dims).map(|axis| raw.at::<u32>(44 + 4 * axis) as usize).collect();
    for axis in 0..dims {
        assert_eq!(raw.at::<u32>(72 + 4 * axis) as usize, shape[axis + 1..].iter().product(), "a stride");
    }
    let elements: usize = shape.iter().product();
    let bytes = elements * [4, 2, 4, 2, 1, 1, 2, 8][usize::from(dtype)];
    assert!(elements > 0, "a tensor is empty");
    assert_eq!((raw.at::<usize>(8), raw.at::<usize>(64)), (bytes, elements), "a tensor's sizes");
    Tensor { address: raw.at(0), bytes, dtype, shape, on_device: space == 1 }
}
