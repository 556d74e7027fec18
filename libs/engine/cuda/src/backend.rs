//! The engine's operations. Each one only records its launches, which start when a result is asked for.

use std::io;
use std::ops::Range;

use gauntlet_checkpoint::{AdapterWeights, StateGroup};
use gauntlet_engine::{
    AttentionMetadata, Backend, CacheLayout, DeltaNetInputs, DeltaNetWeights, DeviceSampler, ExpertLinears, Fault,
    KvTables, Linear, LoadError, LoraUpdates, NormWeights, Output, Sampler,
};

use crate::encoding::Ptr;
use crate::experts::MOST_EXPERTS;
use crate::fusion::RowOp;
use crate::params::{
    ApplyRope, Embed, Gate, Gather, GatherHeads, LARGEST_DELTA_HEAD, MeanRows, Normalize, NormalizeHeads, WARP,
};
use crate::{Adapter, Cache, Cuda, DeviceState, Experts, Matrix, Rows, States, cache, delta_net};

const GATHER_THREADS: usize = 256;

impl Cuda {
    /// Loads linear layers of one layout, end to end. The host holds only one of them at a time.
    fn matrices(&self, linears: &[Linear]) -> Result<Matrix, LoadError> {
        if self.random_weights {
            return Ok(self.now(|state| Matrix::random(&mut state.step, &linears[0], linears.len()))?);
        }
        let matrix = self.now(|state| Matrix::allocate(&state.step, &linears[0], linears.len()))?;
        for (index, linear) in linears.iter().enumerate() {
            let weights = linear.weights()?;
            self.now(|state| matrix.upload(&mut state.step, index, &weights))?;
        }
        Ok(matrix)
    }
}

impl Backend for Cuda {
    type Matrix = Matrix;
    type Rows = Rows;
    type Cache = Cache;
    type States = States;
    type Experts = Experts;
    type Adapter = Adapter;

    fn matrix(&self, linear: Linear) -> Result<Matrix, LoadError> {
        self.matrices(&[linear])
    }

    fn upload(&self, values: &[f32], width: usize, out: &mut Rows) {
        self.record(|state| out.upload(&mut state.step, values, width));
    }

    fn download<'a>(&self, rows: &'a mut Rows) -> Result<&'a [f32], Fault> {
        self.now(|state| rows.download(&mut state.step))?;
        Ok(rows.copy())
    }

    fn gather(&self, input: &Rows, rows: &[u32], out: &mut Rows) {
        self.record(|DeviceState { step, .. }| {
            let (input, values) = (input.values(), out.reshape(step, rows.len(), input.values().width)?);
            let gather = Gather { input, rows: step.list(rows, out.padded(), 0)?, out: values };
            let threads = (values.stride / 4).next_multiple_of(WARP).min(GATHER_THREADS);
            step.kernel("gather", [out.padded(), 1, 1], threads, &gather);
            Ok(())
        });
    }

    fn mean_rows(&self, input: &Rows, bounds: &[u32], out: &mut Rows) {
        self.record(|DeviceState { step, .. }| {
            let (input, values) = (input.values(), out.reshape(step, bounds.len() - 1, input.values().width)?);
            let mean = MeanRows { input, bounds: step.list(bounds, out.padded() + 1, 0)?, out: values };
            // A batch has few passages, so each row's columns are spread over many small blocks.
            step.kernel("mean_rows", [out.padded(), (values.stride / 4).div_ceil(WARP), 1], WARP, &mean);
            Ok(())
        });
    }

    fn embed(&self, table: &Matrix, ids: &[u32], scale: f32, mode: Output, out: &mut Rows) {
        self.record(|DeviceState { step, sampler, .. }| {
            let (values, add) = (out.reshape(step, ids.len(), table.layout.inputs)?, mode == Output::Add);
            let ids = step.list(ids, out.padded(), 0)?;
            let embed = Embed { table: table.weights(), ids, sampled: sampler.sampled(), scale, add, out: values };
            step.row_op(out.padded(), RowOp::Embed(embed));
            Ok(())
        });
    }

    fn linear(&self, input: &Rows, matrix: &Matrix, mode: Output, out: &mut Rows) {
        self.record(|state| state.products.apply(&mut state.step, input, matrix, Ptr::default(), mode, out));
    }

    fn consuming_linear(&self, input: &mut Rows, matrix: &Matrix, mode: Output, out: &mut Rows) {
        self.record(|DeviceState { step, products, .. }| {
            step.mark_read_once(input.values());
            products.apply(step, input, matrix, Ptr::default(), mode, out)
        });
    }

    fn adapter(&self, weights: &AdapterWeights, narrow: bool) -> Result<Adapter, Fault> {
        self.now(|state| Adapter::upload(&mut state.step, weights, narrow))
    }

    fn adapted_linear(
        &self,
        input: &Rows,
        matrix: &Matrix,
        updates: LoraUpdates<'_, Adapter>,
        mode: Output,
        out: &mut Rows,
    ) {
        self.record(|DeviceState { step, products, low_rank, .. }| {
            let updates = low_rank.apply(step, input, matrix, updates)?;
            products.apply(step, input, matrix, updates, mode, out)
        });
    }

    fn normalize(&self, input: &Rows, norm: &NormWeights<Rows>, mode: Output, out: &mut Rows) {
        self.record(|DeviceState { step, .. }| {
            let normalize = Normalize {
                input: input.values(),
                weight: norm.weight.values(),
                bias: norm.bias.as_ref().map(Rows::values).unwrap_or_default(),
                epsilon: norm.epsilon,
                add: mode == Output::Add,
                out: out.reshape(step, input.count(), input.values().width)?,
            };
            step.row_op(input.padded(), RowOp::Normalize(normalize));
            Ok(())
        });
    }

    fn normalize_heads(&self, rows: &mut Rows, NormWeights { weight, epsilon, .. }: &NormWeights<Rows>) {
        let row_op =
            NormalizeHeads { weight: weight.values(), heads: weight.count(), epsilon: *epsilon, out: rows.values() };
        self.state().step.row_op(rows.padded(), RowOp::NormalizeHeads(row_op));
    }

    fn rope(&self, rows: &mut Rows, angles: &Rows, heads: Range<usize>, head_size: usize) {
        let (first_head, heads) = (heads.start, heads.len());
        let rope = ApplyRope { angles: angles.values(), first_head, heads, head_size, out: rows.values() };
        self.state().step.row_op(rows.padded(), RowOp::ApplyRope(rope));
    }

    fn gather_heads(&self, input: &Rows, heads: &[u32], size: usize, out: &mut Rows) {
        self.record(|DeviceState { step, .. }| {
            let (out, heads) =
                (out.reshape(step, input.count(), heads.len() * size)?, step.list(heads, heads.len(), 0)?);
            step.row_op(input.padded(), RowOp::GatherHeads(GatherHeads { input: input.values(), heads, size, out }));
            Ok(())
        });
    }

    fn gate(&self, rows: &mut Rows, gates: &Rows, columns: Range<usize>) {
        let (first, for_whole_row) = (columns.start, columns.len() == 1);
        let gate = Gate { gates: gates.values(), first, for_whole_row, silu: false, out: rows.values() };
        self.state().step.row_op(rows.padded(), RowOp::Gate(gate));
    }

    fn experts(&self, ExpertLinears { routing, up, down }: ExpertLinears) -> Result<Experts, LoadError> {
        assert!(up.len() <= MOST_EXPERTS, "a config with more experts is refused");
        Ok(Experts { routing, count: up.len(), up: self.matrices(&up)?, down: self.matrices(&down)? })
    }

    fn mix_experts(&self, input: &Rows, scores: &Rows, experts: &Experts, out: &mut Rows) {
        self.record(|state| state.mixtures.apply(&mut state.step, [input, scores], experts, out));
    }

    fn state_bytes(&self, group: StateGroup) -> usize {
        delta_net::slot_bytes(group)
    }

    fn states(&self, group: StateGroup, slots: usize) -> io::Result<States> {
        let size = group.shape.key_size.max(group.shape.value_size);
        assert!(size <= LARGEST_DELTA_HEAD, "a config with larger heads is refused");
        self.now(|state| States::new(&state.step, group, slots)).map_err(io::Error::other)
    }

    fn delta_net(
        &self,
        states: &mut States,
        layer: usize,
        weights: &DeltaNetWeights<Rows>,
        inputs: DeltaNetInputs<'_, Rows>,
        out: &mut Rows,
    ) {
        self.record(|state| state.delta_nets.apply(&mut state.step, (states, layer), weights, inputs, out));
    }

    fn block_bytes(&self, layout: CacheLayout) -> usize {
        cache::block_bytes(layout.layers, layout.heads)
    }

    fn cache(&self, layout: CacheLayout, blocks: usize) -> io::Result<Cache> {
        if layout.heads.size > cache::LARGEST_HEAD {
            let (size, most) = (layout.heads.size, cache::LARGEST_HEAD);
            return Err(io::Error::other(format!(
                "its heads have {size} dimensions, and the GPU's kernels support at most {most}"
            )));
        }
        self.now(|state| Cache::new(&state.step, layout, blocks)).map_err(io::Error::other)
    }

    fn store(&self, cache: &mut Cache, layer: usize, qkv: &Rows, kv: &KvTables) {
        self.record(|state| cache.store(&mut state.step, layer, qkv, kv));
    }

    fn attend(&self, cache: &Cache, layer: usize, qkv: &Rows, metadata: AttentionMetadata<'_>, out: &mut Rows) {
        self.record(|state| state.attention.apply(&mut state.step, (cache, layer), qkv, metadata, out));
    }

    fn flush(&self) -> Result<(), Fault> {
        self.now(|state| state.step.start())
    }

    fn step_tokens(&self) -> usize {
        crate::footprint::STEP_TOKENS
    }

    fn device_sampler(&self) -> Option<&dyn DeviceSampler<Rows>> {
        Some(self)
    }
}

impl DeviceSampler<Rows> for Cuda {
    fn start_sampling(&self, logits: &mut Rows, vocabulary: usize, samplers: &[Sampler]) -> Result<(), Fault> {
        self.now(|state| state.sampler.start(&mut state.step, logits, vocabulary, samplers))
    }

    fn finish_sampling(&self) -> Result<Vec<Option<u32>>, Fault> {
        self.now(|state| state.sampler.finish(&mut state.step))
    }
}
