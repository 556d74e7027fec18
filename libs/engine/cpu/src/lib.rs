//! The engine's operations on a CPU.
//!
//! Kernels are written once over 16-lane vectors ([`simd`]). Every float sum is taken in one fixed order, so
//! results are bit-identical for any batch, thread count and instruction set.

mod algebra;
mod arena;
mod attention;
mod buffer;
mod delta_net;
mod elementwise;
mod experts;
mod float_gemm;
mod integer;
mod linear;
mod lora;
mod matrix;
mod panels;
mod peaks;
mod pool;
mod prefetch;
mod rows;
mod simd;

use std::io;
use std::num::NonZeroUsize;
use std::ops::Range;

use gauntlet_checkpoint::{AdapterWeights, StateGroup};
use gauntlet_engine::{
    AttentionMetadata, Backend, CacheLayout, DeltaNetInputs, DeltaNetWeights, ExpertLinears, Fault, KvTables, Linear,
    LinearWeights, LoadError, LoraUpdates, NormWeights, Output,
};

use procfs::{CpuInfo, Current};

pub use algebra::{Gemm, Strided};
use arena::Arena;
pub use attention::Cache;
pub use delta_net::States;
pub use experts::Experts;
use linear::Input;
pub use lora::Adapter;
pub use matrix::Matrix;
pub use peaks::CpuPeaks;
use pool::ThreadPool;
pub use rows::Rows;
use simd::dispatch;
pub use simd::{Kernels, UnavailableKernels};

pub struct Cpu {
    kernels: Kernels,
    pool: ThreadPool,
    arena: Arena,
}

impl Cpu {
    pub fn new(kernels: Kernels, threads: NonZeroUsize) -> io::Result<Self> {
        Ok(Self { kernels, pool: ThreadPool::new(threads.get())?, arena: Arena::default() })
    }

    pub fn kernels(&self) -> Kernels {
        self.kernels
    }

    pub fn threads(&self) -> usize {
        self.pool.threads()
    }

    pub fn pack(&self, weights: LinearWeights) -> Matrix {
        Matrix::pack(self, weights)
    }

    /// The fastest kernels, on every core.
    pub fn whole_machine() -> io::Result<Self> {
        Self::new(Kernels::available()[0], std::thread::available_parallelism()?)
    }

    /// The processor's model name, or its architecture if the system does not report one.
    pub fn name() -> String {
        let info = CpuInfo::current().ok();
        info.as_ref().and_then(|info| info.model_name(0)).unwrap_or(std::env::consts::ARCH).to_owned()
    }
}

impl Backend for Cpu {
    type Matrix = Matrix;
    type Rows = Rows;
    type Cache = Cache;
    type States = States;
    type Experts = Experts;
    type Adapter = Adapter;

    fn matrix(&self, linear: Linear) -> Result<Matrix, LoadError> {
        Ok(self.pack(linear.weights()?))
    }

    fn upload(&self, values: &[f32], width: usize, out: &mut Rows) {
        out.reshape(values.len() / width, width).copy_from_slice(values);
    }

    fn download<'a>(&self, rows: &'a mut Rows) -> Result<&'a [f32], Fault> {
        Ok(rows.values())
    }

    fn gather(&self, input: &Rows, rows: &[u32], out: &mut Rows) {
        out.reshape(rows.len(), input.width());
        self.each_row(out, |index, row| row.copy_from_slice(input.row(rows[index] as usize)));
    }

    fn gather_heads(&self, input: &Rows, heads: &[u32], size: usize, out: &mut Rows) {
        out.reshape(input.count(), heads.len() * size);
        self.each_row(out, |index, row| {
            for (out, &head) in row.chunks_exact_mut(size).zip(heads) {
                out.copy_from_slice(&input.row(index)[head as usize * size..][..size]);
            }
        });
    }

    fn mean_rows(&self, input: &Rows, bounds: &[u32], out: &mut Rows) {
        out.reshape(bounds.len() - 1, input.width());
        self.each_row(out, |index, row| {
            let rows = bounds[index] as usize..bounds[index + 1] as usize;
            dispatch!(self.kernels, |simd| elementwise::mean(simd, input, rows.clone(), row));
        });
    }

    fn embed(&self, table: &Matrix, ids: &[u32], scale: f32, mode: Output, out: &mut Rows) {
        out.reshape(ids.len(), table.columns);
        self.each_row(out, |index, row| table.read_row(ids[index] as usize, scale, mode, row));
    }

    fn linear(&self, input: &Rows, matrix: &Matrix, mode: Output, out: &mut Rows) {
        linear::apply(self, input.into(), matrix, mode, out);
    }

    fn normalized_linear(&self, input: &Rows, norm: &NormWeights<Rows>, matrix: &Matrix, _: &mut Rows, out: &mut Rows) {
        linear::apply(self, Input { norm: Some(norm), ..input.into() }, matrix, Output::Replace, out);
    }

    fn adapter(&self, weights: &AdapterWeights, narrow: bool) -> Result<Adapter, Fault> {
        Ok(Adapter::pack(weights, narrow))
    }

    fn adapted_linear(
        &self,
        input: &Rows,
        matrix: &Matrix,
        updates: LoraUpdates<'_, Adapter>,
        mode: Output,
        out: &mut Rows,
    ) {
        lora::reduce(self, input, updates, |reduced| {
            linear::apply(self, Input { updates: Some(reduced), ..input.into() }, matrix, mode, out);
        });
    }

    fn normalize(&self, input: &Rows, norm: &NormWeights<Rows>, mode: Output, out: &mut Rows) {
        out.reshape(input.count(), input.width());
        self.each_row(out, |index, row| {
            dispatch!(self.kernels, |simd| elementwise::normalize(simd, input.row(index), norm, mode, row));
        });
    }

    fn normalize_heads(&self, rows: &mut Rows, norm: &NormWeights<Rows>) {
        self.each_row(rows, |_, row| dispatch!(self.kernels, |simd| elementwise::normalize_heads(simd, row, norm)));
    }

    fn rope(&self, rows: &mut Rows, angles: &Rows, heads: Range<usize>, head_size: usize) {
        self.each_row(rows, |index, row| {
            dispatch!(self.kernels, |simd| elementwise::rope(simd, row, heads.clone(), head_size, angles.row(index)));
        });
    }

    fn gate(&self, rows: &mut Rows, gates: &Rows, columns: Range<usize>) {
        self.each_row(rows, |index, row| {
            dispatch!(self.kernels, |simd| elementwise::gate(simd, row, &gates.row(index)[columns.clone()]));
        });
    }

    fn experts(&self, linears: ExpertLinears) -> Result<Experts, LoadError> {
        Experts::pack(self, linears)
    }

    fn mix_experts(&self, input: &Rows, scores: &Rows, experts: &Experts, out: &mut Rows) {
        experts.mix(self, input, scores, out);
    }

    fn block_bytes(&self, layout: CacheLayout) -> usize {
        Cache::block_bytes(layout)
    }

    fn cache(&self, layout: CacheLayout, blocks: usize) -> io::Result<Cache> {
        Cache::new(layout, blocks)
    }

    fn prepare_cache(&self, cache: &mut Cache) -> bool {
        cache.back_more()
    }

    fn store(&self, cache: &mut Cache, layer: usize, qkv: &Rows, kv: &KvTables) {
        cache.store(self, layer, qkv, kv);
    }

    fn attend(&self, cache: &Cache, layer: usize, qkv: &Rows, metadata: AttentionMetadata<'_>, out: &mut Rows) {
        attention::apply(self, cache, layer, qkv, metadata, out);
    }

    fn state_bytes(&self, group: StateGroup) -> usize {
        States::slot_bytes(group)
    }

    fn states(&self, group: StateGroup, slots: usize) -> io::Result<States> {
        States::new(group, slots)
    }

    fn delta_net(
        &self,
        states: &mut States,
        layer: usize,
        weights: &DeltaNetWeights<Rows>,
        inputs: DeltaNetInputs<'_, Rows>,
        out: &mut Rows,
    ) {
        states.apply(self, layer, weights, inputs, out);
    }
}
