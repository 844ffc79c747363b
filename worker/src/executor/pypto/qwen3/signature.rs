//! The three programs, and the type and shape of each tensor that they take.

use pypto_kernels::simpler::{Argument, Data, Dtype};

pub const PREFILL: &str = "prefill_fwd";
pub const DECODE: &str = "decode_fwd";
pub const TOP_K: &str = "topk_select_fwd";

/// What the programs were compiled for.
#[derive(Clone, Copy, Debug)]
pub struct Dimensions {
    pub layers: usize,
    pub hidden: usize,
    pub inner: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub vocab: usize,
    pub padded_vocab: usize,
    pub page_tokens: usize,
    pub rows: usize,
    pub positions: usize,
    /// A token id has a row of this many numbers.
    pub id_width: usize,
    pub top_k: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    /// The tensor is loaded from the checkpoint, or computed from its config.
    Weight,
    /// The tensor stays on the card, and the programs write it.
    State,
    Input,
    Output,
}

pub struct Spec {
    pub name: &'static str,
    pub programs: &'static [&'static str],
    pub place: Place,
    pub dtype: Dtype,
    /// Only the first extent can vary.
    pub shape: Vec<Option<usize>>,
}

impl Spec {
    /// Returns the tensor's size, with one row if the number of rows varies.
    pub fn bytes(&self) -> usize {
        self.shape.iter().flatten().product::<usize>() * self.dtype.bytes()
    }

    /// `bytes` is how much of `data` is meant, which settles a first extent that varies.
    pub fn argument<'a>(&self, data: Data<'a>, bytes: usize) -> Argument<'a> {
        let shape = self.shape.iter().map(|extent| extent.unwrap_or(bytes / self.bytes())).collect();
        Argument { name: self.name, dtype: self.dtype, shape, data }
    }
}

pub struct Signature(pub Vec<Spec>);

impl Signature {
    pub fn new(dimensions: &Dimensions) -> Self {
        use Dtype::{Bf16, F32, I32};
        use Place::{Input, Output, State, Weight};
        const VARIES: usize = 0;
        let Dimensions { layers, hidden, inner, head_dim, padded_vocab, rows, positions, .. } = *dimensions;
        let queries = dimensions.heads * head_dim;
        let keys = dimensions.kv_heads * head_dim;

        let mut specs = Vec::new();
        let mut add =
            |programs: &'static [&'static str], place, dtype, shape: &[usize], names: &[&'static str]| {
                let shape = Vec::from_iter(shape.iter().map(|&extent| (extent != VARIES).then_some(extent)));
                specs.extend(names.iter().map(|name| Spec {
                    name,
                    programs,
                    place,
                    dtype,
                    shape: shape.clone(),
                }));
            };
        let both = &[PREFILL, DECODE];
        add(both, Weight, F32, &[layers, hidden], &["input_rms_weight", "post_rms_weight"]);
        add(both, Weight, F32, &[layers, head_dim], &["q_norm_weight", "k_norm_weight"]);
        add(both, Weight, F32, &[1, hidden], &["final_norm_weight"]);
        add(both, Weight, F32, &[positions, head_dim], &["rope_cos", "rope_sin"]);
        add(both, Weight, Bf16, &[layers * hidden, queries], &["wq"]);
        add(both, Weight, Bf16, &[layers * hidden, keys], &["wk", "wv"]);
        add(both, Weight, Bf16, &[layers * queries, hidden], &["wo"]);
        add(both, Weight, Bf16, &[layers * hidden, inner], &["w_gate", "w_up"]);
        add(both, Weight, Bf16, &[layers * inner, hidden], &["w_down"]);
        add(both, Weight, Bf16, &[padded_vocab, hidden], &["embed_weight", "lm_head_weight"]);
        add(both, State, Bf16, &[VARIES, head_dim], &["k_cache", "v_cache"]);
        add(both, State, F32, &[VARIES, padded_vocab], &["out"]);
        add(both, Input, I32, &[VARIES], &["seq_lens", "block_table", "slot_mapping"]);
        add(&[PREFILL], Input, I32, &[VARIES], &["input_ids", "chunk_lens", "chunk_offsets"]);
        add(&[DECODE], Input, I32, &[VARIES, dimensions.id_width], &["sampled_ids_in"]);
        add(&[DECODE], Output, I32, &[VARIES, dimensions.id_width], &["sampled_ids_out"]);
        add(&[DECODE], State, Bf16, &[VARIES, hidden], &["next_hidden"]);
        add(&[TOP_K], State, F32, &[rows, padded_vocab], &["logits"]);
        add(&[TOP_K], Input, I32, &[2], &["sampling_control"]);
        add(&[TOP_K], Output, F32, &[rows, dimensions.top_k], &["topk_values"]);
        add(&[TOP_K], Output, I32, &[rows, dimensions.top_k], &["topk_indices"]);
        Self(specs)
    }

    pub fn spec(&self, name: &str) -> &Spec {
        self.0.iter().find(|spec| spec.name == name).expect("the name is in the table")
    }

    pub fn weights(&self) -> impl Iterator<Item = &Spec> {
        self.0.iter().filter(|spec| spec.place == Place::Weight)
    }
}

impl Dimensions {
    /// Returns the number of elements in one page of keys, or of values.
    pub fn page_elements(&self) -> usize {
        self.layers * self.page_tokens * self.kv_heads * self.head_dim
    }
}
