//! The engine's operations. Each one only records its launches, which start when a result is asked for.

use std::io;
use std::ops::Range;

use gauntlet_checkpoint::StateGroup;
use gauntlet_engine::{
    AttentionMetadata, Backend, CacheLayout, DeltaNetInputs, DeltaNetWeights, DeviceSampler, ExpertLinears, Fault,
    KvTables, Linear, LoadError, NormWeights, Output, Sampler,
};

use crate::fusion::RowOp;
use crate::matrix::layout_of;
use crate::params::{ApplyRope, Embed, Gather, MeanRows, Normalize, NormalizeHeads, WARP};
use crate::{Cache, Cuda, DeviceState, Matrix, Rows, cache};

const GATHER_THREADS: usize = 256;

fn no_kernel() -> Fault {
    Fault::Lost("the GPU has no kernels for experts or recurrent layers".into())
}

impl Backend for Cuda {
    type Matrix = Matrix;
    type Rows = Rows;
    type Cache = Cache;
    type States = ();
    type Experts = ();

    fn matrix(&self, linear: Linear) -> Result<Matrix, LoadError> {
        let layout = layout_of(&linear);
        if self.random_weights {
            return Ok(self.now(|state| Matrix::random(&mut state.step, layout, linear.activation))?);
        }
        let weights = linear.weights()?;
        Ok(self.now(|state| Matrix::upload(&mut state.step, layout, &weights))?)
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
        self.record(|state| state.products.apply(&mut state.step, input, matrix, mode, out));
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

    fn gather_heads(&self, _: &Rows, _: &[u32], _: usize, _: &mut Rows) {
        self.record(|_| Err(no_kernel()));
    }

    fn gate(&self, _: &mut Rows, _: &Rows, _: Range<usize>) {
        self.record(|_| Err(no_kernel()));
    }

    fn experts(&self, _: ExpertLinears) -> Result<(), LoadError> {
        Err(no_kernel().into())
    }

    fn mix_experts(&self, _: &Rows, _: &Rows, _: &(), _: &mut Rows) {
        self.record(|_| Err(no_kernel()));
    }

    fn state_bytes(&self, _: StateGroup) -> usize {
        1
    }

    fn states(&self, _: StateGroup, _: usize) -> io::Result<()> {
        Err(io::Error::other(no_kernel()))
    }

    fn delta_net(&self, _: &mut (), _: usize, _: &DeltaNetWeights<Rows>, _: DeltaNetInputs<'_, Rows>, _: &mut Rows) {
        self.record(|_| Err(no_kernel()));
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
