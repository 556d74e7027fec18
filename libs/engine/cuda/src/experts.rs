//! A mixture of experts. The host never learns which experts were chosen, so every launch's shape follows from the
//! padded number of rows alone, and a graph replays whatever the routing is.
//!
//! ```text
//! route + round inputs  →  sort by expert  →  up and activation  →  down  →  weighted sum
//! (row operations)         (one block)        (grouped products)             (a row operation)
//! ```

use gauntlet_checkpoint::Routing;
use gauntlet_engine::Fault;
use half::bf16;

use crate::driver::DeviceBuffer;
use crate::encoding::Ptr;
use crate::fusion::RowOp;
use crate::layout::MatrixLayout;
use crate::linear::{PRODUCT_WARPS, activation_number};
use crate::params::{
    Combine, Encode, ExpertProduct, MOST_THREADS, PRODUCT_ROWS, PRODUCT_THREADS, Route, SortChoices, Values, WARP,
};
use crate::step::Step;
use crate::{FastPath, Matrix, Rows};

/// The sort has a thread for each expert.
pub const MOST_EXPERTS: usize = MOST_THREADS;
/// The kernels' names, by format and then for tiles of 8, 16 and 32 choices.
const PRODUCTS: [[&str; 3]; 4] = [
    ["experts_bf16_8", "experts_bf16_16", "experts_bf16_32"],
    ["experts_fp8_8", "experts_fp8_16", "experts_fp8_32"],
    ["experts_int8_8", "experts_int8_16", "experts_int8_32"],
    ["experts_int4_8", "experts_int4_16", "experts_int4_32"],
];
/// Warps split a band's columns until there are this many for each multiprocessor, or each has only two steps.
const WARPS_WANTED: usize = 32;

pub struct Experts {
    pub(crate) routing: Routing,
    pub(crate) count: usize,
    /// Each of these holds every expert's matrix, end to end.
    pub(crate) up: Matrix,
    pub(crate) down: Matrix,
}

/// Scratch buffers that all mixtures share.
#[derive(Default)]
pub struct Mixtures {
    chosen: DeviceBuffer,
    weights: DeviceBuffer,
    sorted: DeviceBuffer,
    tiles: DeviceBuffer,
    inputs: DeviceBuffer,
    activated: DeviceBuffer,
    results: DeviceBuffer,
}

/// The scratch space that one token takes. A choice has three numbers and at most one tile of four.
pub fn scratch_bytes(top_k: usize, up: MatrixLayout, down: MatrixLayout) -> usize {
    size_of::<bf16>() * (up.columns() + top_k * down.columns()) + size_of::<f32>() * top_k * (down.rows() + 7)
}

impl Mixtures {
    pub fn apply(
        &mut self,
        step: &mut Step,
        [input, scores]: [&Rows; 2],
        Experts { routing, count, up, down }: &Experts,
        out: &Rows,
    ) -> Result<(), Fault> {
        assert_eq!(
            [input, scores, out].map(|rows| rows.values().width),
            [up.layout.inputs, *count, down.layout.outputs]
        );
        let (Routing { top_k, renormalised }, tokens) = (*routing, input.padded());
        let (choices, columns, width) = (tokens * top_k, up.layout.columns(), down.layout.columns());
        // The kernels find their inputs by 32-bit offsets.
        i32::try_from(choices * width).map_err(|_| Fault::OutOfMemory)?;

        let (experts, weights) =
            (self.chosen.take(&step.context, choices)?, self.weights.take(&step.context, choices)?);
        let route = Route { scores: scores.values(), top_k, renormalised, experts, weights };
        step.row_op(tokens, RowOp::Route(route, input.values()));
        let inputs = self.inputs.take::<bf16>(&step.context, tokens * columns)?;
        let encode = Encode { input: input.values(), columns, out: inputs.cast(), scales: Ptr::default() };
        step.row_op(tokens, RowOp::Encode(encode));

        let (tile_size, tile_count) = tiles_for(tokens, top_k, *count);
        let sort = SortChoices {
            experts,
            tokens: step.list(&[input.count()], 1, 0)?,
            top_k,
            tile_size,
            tile_count,
            sorted: self.sorted.take(&step.context, choices)?,
            tiles: self.tiles.take(&step.context, tile_count)?,
        };
        let threads = (*count).max(choices / 4).next_multiple_of(WARP).min(MOST_THREADS);
        step.kernel("sort_choices", [1, 1, 1], threads, &sort);

        let (activated, stride) = (self.activated.take(&step.context, choices * width)?, down.layout.rows());
        let results = self.results.take(&step.context, choices * stride)?;
        let unset = ExpertProduct::default();
        let first = ExpertProduct { inputs, choices_per_input: top_k, narrow_out: activated, stride: width, ..unset };
        multiply(step, up, sort, first);
        let second = ExpertProduct { inputs: activated, choices_per_input: 1, out: results, stride, ..unset };
        multiply(step, down, sort, second);

        let results = Values { values: results, width: down.layout.outputs, stride };
        step.row_op(tokens, RowOp::Combine(Combine { results, weights, top_k, out: out.values() }));
        Ok(())
    }
}

/// Returns the choices in a tile, and the most tiles that any routing can need.
fn tiles_for(tokens: usize, top_k: usize, experts: usize) -> (usize, usize) {
    let choices = tokens * top_k;
    // Routing is uneven, so a tile has room for twice an expert's share.
    let size = (2 * choices).div_ceil(experts).min(tokens).next_power_of_two().clamp(8, 32);
    let in_use = experts.min(choices);
    (size, (in_use + (choices - in_use) / size).min(experts * tokens.div_ceil(size)))
}

/// `buffers` has only the inputs and the outputs filled in.
fn multiply(step: &mut Step, matrix: &Matrix, sort: SortChoices, buffers: ExpertProduct) {
    let (layout, weights) = (matrix.layout, matrix.weights());
    let bands = buffers.stride * layout.sides / PRODUCT_ROWS;
    let wanted = (WARPS_WANTED * step.multiprocessors).div_ceil(sort.tile_count * bands);
    let splits = 1 << wanted.min(layout.steps() / 2).clamp(1, PRODUCT_WARPS).ilog2();
    let (name, warps) = match step.paths.contains(&FastPath::TensorProducts) {
        true => (PRODUCTS[weights.format][(sort.tile_size / 8).ilog2() as usize], bands * splits),
        false => ("experts_plain", buffers.stride),
    };
    let (activation, cap) = matrix.activation.map_or((0, 0.0), activation_number);
    let product = ExpertProduct {
        weights,
        expert_words: layout.words() as u64,
        expert_group_scales: layout.group_scales() as u64,
        tiles: sort.tiles,
        sorted: sort.sorted,
        splits,
        activation,
        cap,
        gated: layout.sides == 2,
        outputs: layout.outputs,
        ..buffers
    };
    step.kernel(name, [sort.tile_count, warps.div_ceil(PRODUCT_WARPS), 1], PRODUCT_THREADS, &product);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn there_are_enough_tiles_for_every_way_to_share_the_choices_between_three_experts() {
        for (tokens, top_k) in [1, 8, 24, 72].into_iter().flat_map(|tokens| [1, 2, 3].map(|top_k| (tokens, top_k))) {
            let (size, count) = tiles_for(tokens, top_k, 3);
            let needed = |(first, second): (usize, usize)| {
                let third = (tokens * top_k).checked_sub(first + second).filter(|&third| third <= tokens)?;
                Some([first, second, third].map(|choices| choices.div_ceil(size)).iter().sum::<usize>())
            };
            let shares = (0..=tokens).flat_map(|first| (0..=tokens).map(move |second| (first, second)));
            assert_eq!(shares.filter_map(needed).max(), Some(count), "{tokens} tokens, top {top_k}");
        }
    }
}
