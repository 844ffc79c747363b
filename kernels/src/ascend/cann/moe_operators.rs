//! The stock operators that MoE layers and DeepSeek V4 use. A CANN without them can still run dense models.

use super::foreign::Function;
use super::launch::{Integer, Scalar, operators};
use super::tensor::{Dtype, Tensor};

type Maybe<'a> = Option<&'a Tensor>;
type List<'a> = &'a [&'a Tensor];
type MaybeList<'a> = Option<List<'a>>;

operators! {
    Operators, optional: true {
        /// Computes `x + alpha * other`.
        fn adds = Adds(x: &Tensor, other: Scalar, alpha: Scalar, out: &Tensor);
        fn div = Div(x: &Tensor, other: &Tensor, out: &Tensor);
        fn sqrt = Sqrt(x: &Tensor, out: &Tensor);
        fn softplus = Softplus(x: &Tensor, beta: Scalar, threshold: Scalar, out: &Tensor);
        fn sum = ReduceSum(x: &Tensor, axes: &[i64], keep_axes: bool, dtype: Dtype, out: &Tensor);
        fn masked_fill = InplaceMaskedFillScalar(x: &Tensor, mask: &Tensor, value: Integer);
        fn rotary = RotaryPositionEmbedding(x: &Tensor, cos: &Tensor, sin: &Tensor, mode: i64, out: &Tensor);
        fn clamped_swiglu = ClippedSwiglu(
            x: &Tensor, counts: Maybe, axis: i64, alpha: f64, limit: f64, bias: f64, interleaved: bool, out: &Tensor,
        );
        /// Copies each row once for each of its experts in `range`. `places` says where each copy went.
        fn moe_permute = MoeInitRoutingV3(
            x: &Tensor, experts: &Tensor, scale: Maybe, offset: Maybe, routes: i64, capacity: i64, expert_count: i64,
            drop_mode: i64, count_mode: i64, wants_counts: bool, quant_mode: i64, range: &[i64], place_mode: i64,
            sorted: &Tensor, places: &Tensor, counts: &Tensor, scales: &Tensor,
        );
        fn grouped_matmul = GroupedMatmulV5(
            x: List, weights: List, bias: MaybeList, scales: MaybeList, offsets: MaybeList,
            antiquant_scales: MaybeList, antiquant_offsets: MaybeList, row_scales: MaybeList, counts: &Tensor,
            activation_input: MaybeList, activation_scale: MaybeList, activation_offset: MaybeList,
            split_mode: i64, group_axis: i64, count_mode: i64, activation: i64, tuning: Option<&[i64]>,
            out: List, activation_out: MaybeList, scale_out: MaybeList,
        );
        fn grouped_matmul_nz = GroupedMatmulWeightNz(
            x: List, weights: List, bias: MaybeList, scales: MaybeList, offsets: MaybeList,
            antiquant_scales: MaybeList, antiquant_offsets: MaybeList, row_scales: MaybeList, counts: &Tensor,
            activation_input: MaybeList, activation_scale: MaybeList, activation_offset: MaybeList,
            split_mode: i64, group_axis: i64, count_mode: i64, activation: i64, tuning: Option<&[i64]>,
            quant_group: i64, out: List, activation_out: MaybeList, scale_out: MaybeList,
        );
        /// Computes `out[t] = Σ weights[t, j] * rows[places[t, j]]`.
        fn moe_unpermute = MoeTokenUnpermute(
            rows: &Tensor, places: &Tensor, weights: Maybe, padded: bool, shape: Option<&[i64]>, out: &Tensor,
        );
    }
}

pub fn all() -> impl Iterator<Item = &'static Function> {
    FUNCTIONS.iter().copied()
}
