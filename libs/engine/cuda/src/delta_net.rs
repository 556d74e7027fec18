//! Gated DeltaNet, and its states. Slots and row ranges are in lists on the device, so decoding steps share a graph.

use gauntlet_checkpoint::{DeltaNetShape, StateGroup};
use gauntlet_engine::{DeltaNetInputs, DeltaNetWeights, Fault, StateRun};

use crate::Rows;
use crate::driver::DeviceBuffer;
use crate::fusion::RowOp;
use crate::params::{
    self, ChainStart, DELTA_THREADS, DeltaLayout, DeltaNet, Gate, NO_SLOT, NormalizeHeads, STRIP_COLUMNS, Values, WARP,
};
use crate::rows::bucket;
use crate::step::Step;

/// Indexed by slot and layer. It is f32, because a rounding error would stay in a state for all later tokens.
pub struct States {
    group: StateGroup,
    numbers: DeviceBuffer,
}

impl States {
    pub(crate) fn new(step: &Step, group: StateGroup, slots: usize) -> Result<Self, Fault> {
        let mut numbers = DeviceBuffer::default();
        numbers.take::<u8>(&step.context, slots * slot_bytes(group))?;
        Ok(Self { group, numbers })
    }
}

impl DeltaLayout {
    fn of(shape: DeltaNetShape) -> Self {
        let DeltaNetShape { key_heads, value_heads, key_size, value_size, taps } = shape;
        let (key_stride, value_stride) =
            (key_size.next_power_of_two().max(64), value_size.next_multiple_of(STRIP_COLUMNS));
        let values_at = 2 * key_heads * key_stride;
        Self {
            key_heads,
            value_heads,
            key_size,
            value_size,
            taps,
            key_stride,
            value_stride,
            values_at,
            rates_at: values_at + value_heads * value_stride,
            // The matrices start on a cache line.
            matrices_at: ((taps - 1) * shape.channels()).next_multiple_of(WARP),
        }
    }

    fn state_floats(self) -> usize {
        self.matrices_at + self.value_heads * self.value_stride * self.key_stride
    }
}

pub fn slot_bytes(StateGroup { shape, layers }: StateGroup) -> usize {
    layers * DeltaLayout::of(shape).state_floats() * size_of::<f32>()
}

/// The scratch floats that one token takes.
pub fn convolved_width(shape: DeltaNetShape) -> usize {
    DeltaLayout::of(shape).rates_at + 4 * shape.value_heads
}

/// Scratch space that all recurrent layers share.
#[derive(Default)]
pub struct DeltaNets {
    convolved: Rows,
}

impl DeltaNets {
    pub fn apply(
        &mut self,
        step: &mut Step,
        (states, layer): (&States, usize),
        weights: &DeltaNetWeights<Rows>,
        DeltaNetInputs { projected, rates, runs }: DeltaNetInputs<'_, Rows>,
        out: &mut Rows,
    ) -> Result<(), Fault> {
        let (shape, rows) = (states.group.shape, projected.padded());
        let (layout, out) = (DeltaLayout::of(shape), out.reshape(step, projected.count(), shape.value_width())?);
        let (chains, lists) = upload_runs(step, runs, projected)?;
        let params = DeltaNet {
            layout,
            projected: projected.values(),
            rates: rates.values(),
            convolution: weights.convolution.values(),
            decay: weights.decay.values(),
            states: states.numbers.start().plus(layer * layout.state_floats()),
            slot_floats: (states.group.layers * layout.state_floats()) as u64,
            convolved: self.convolved.reshape(step, projected.count(), convolved_width(shape))?,
            out,
            ..lists
        };
        let groups = (2 * shape.key_heads + shape.value_heads).div_ceil(DELTA_THREADS / WARP);
        step.kernel("convolve", [rows, groups, 1], DELTA_THREADS, &params);
        let name = match layout.key_stride {
            64 => "delta_rule_64",
            128 => "delta_rule_128",
            _ => "delta_rule_256",
        };
        step.kernel(name, [chains, shape.value_heads, layout.value_stride / STRIP_COLUMNS], DELTA_THREADS, &params);

        // A stride of zero gives every head the same weights.
        let (weight, epsilon) = (Values { stride: 0, ..weights.norm.weight.values() }, weights.norm.epsilon);
        step.row_op(rows, RowOp::NormalizeHeads(NormalizeHeads { weight, heads: shape.value_heads, epsilon, out }));
        let gate = Gate { gates: params.projected, first: shape.channels(), for_whole_row: false, silu: true, out };
        step.row_op(rows, RowOp::Gate(gate));
        Ok(())
    }
}

/// Returns the padded number of chains, and the kernels' parameters with only the lists filled in.
fn upload_runs(step: &mut Step, runs: &[StateRun], rows: &Rows) -> Result<(usize, DeltaNet), Fault> {
    let (mut starts, mut chains, mut listed) = (Vec::new(), vec![0], Vec::new());
    for chain in StateRun::chains(runs) {
        let start = ChainStart { row: chain[0].rows.start, slot: chain[0].from.unwrap_or(NO_SLOT) };
        for StateRun { rows, from, to } in chain {
            assert_eq!(rows.start, starts.len(), "runs must cover the rows in order");
            starts.resize(rows.end, start);
            listed.push(params::StateRun { start: rows.start, end: rows.end, from: from.unwrap_or(NO_SLOT), to: *to });
        }
        chains.push(listed.len());
    }
    assert_eq!(starts.len(), rows.count(), "runs must cover every row");
    let count = bucket(chains.len() - 1);
    let lists = DeltaNet {
        // A padding row starts after every row, with no state, so it reads nothing.
        starts: step.list(&starts, rows.padded(), ChainStart { row: rows.padded(), slot: NO_SLOT })?,
        chains: step.list(&chains, count + 1, listed.len())?,
        runs: step.list(&listed, listed.len(), params::StateRun::default())?,
        ..DeltaNet::default()
    };
    Ok((count, lists))
}
