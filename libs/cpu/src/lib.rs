//! The engine's operations on a CPU.
//!
//! Kernels are written once over 16-lane vectors ([`simd`]). Every sum is taken in one fixed order, so results
//! are bit-identical for any batch, thread count and instruction set.

mod attention;
mod cache;
mod elementwise;
mod float_gemm;
mod int8_gemm;
mod linear;
mod pool;
mod rows;
mod simd;

use std::io;
use std::num::NonZeroUsize;

use gauntlet_engine::{Activation, Backend, BlockId, CacheLayout, Output, View, Weights};

pub use cache::Cache;
pub use linear::Matrix;
use pool::Pool;
pub use rows::Rows;
pub use simd::{Kernels, UnavailableKernels};

pub struct Cpu {
    kernels: Kernels,
    pool: Pool,
}

impl Cpu {
    pub fn new(kernels: Kernels, threads: NonZeroUsize) -> io::Result<Self> {
        Ok(Self { kernels, pool: Pool::new(threads.get())? })
    }

    /// The processor's name, where the system tells it.
    pub fn name() -> String {
        let info = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let name = info.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
        name.map_or(std::env::consts::ARCH, |(_, name)| name.trim()).to_owned()
    }
}

impl Backend for Cpu {
    type Matrix = Matrix;
    type Rows = Rows;
    type Cache = Cache;

    fn matrix(&self, weights: Weights) -> Matrix {
        Matrix::pack(&self.pool, &weights)
    }

    fn upload(&self, values: &[f32], width: usize, out: &mut Rows) {
        out.reshape(values.len() / width, width).copy_from_slice(values);
    }

    fn download<'a>(&self, rows: &'a mut Rows) -> &'a [f32] {
        rows.values()
    }

    fn gather(&self, input: &Rows, rows: &[u32], out: &mut Rows) {
        out.reshape(rows.len(), input.width());
        self.each_row(out, |index, row| row.copy_from_slice(input.row(rows[index] as usize)));
    }

    fn embed(&self, table: &Matrix, ids: &[u32], mode: Output, out: &mut Rows) {
        out.reshape(ids.len(), table.columns());
        self.each_row(out, |index, row| table.read_row(ids[index] as usize, mode, row));
    }

    fn linear(&self, input: &Rows, matrix: &Matrix, bias: Option<&Rows>, mode: Output, out: &mut Rows) {
        linear::apply(self, input, matrix, bias.map(Rows::values), mode, out);
    }

    fn rms_norm(&self, input: &Rows, weight: &Rows, epsilon: f32, out: &mut Rows) {
        out.reshape(input.count(), input.width());
        self.each_row(out, |index, row| {
            simd::dispatch!(self.kernels, |simd| elementwise::rms_norm(
                simd,
                input.row(index),
                weight.values(),
                epsilon,
                row
            ));
        });
    }

    fn layer_norm(&self, rows: &mut Rows, weight: &Rows, bias: &Rows, epsilon: f32) {
        self.each_row(rows, |_, row| {
            simd::dispatch!(self.kernels, |simd| elementwise::layer_norm(
                simd,
                row,
                weight.values(),
                bias.values(),
                epsilon
            ));
        });
    }

    fn activate(&self, activation: Activation, input: &Rows, out: &mut Rows) {
        out.reshape(input.count(), input.width() / if matches!(activation, Activation::SwiGlu) { 2 } else { 1 });
        self.each_row(out, |index, row| {
            simd::dispatch!(self.kernels, |simd| elementwise::activate(simd, activation, input.row(index), row));
        });
    }

    fn rope(&self, rows: &mut Rows, angles: &Rows, heads: usize) {
        self.each_row(rows, |index, row| {
            simd::dispatch!(self.kernels, |simd| elementwise::rope(
                simd,
                &mut row[..heads * angles.width()],
                angles.row(index)
            ));
        });
    }

    fn block_bytes(&self, layout: CacheLayout) -> usize {
        Cache::block_bytes(layout)
    }

    fn cache(&self, layout: CacheLayout, blocks: usize) -> io::Result<Cache> {
        Cache::new(layout, blocks)
    }

    fn copy_block(&self, cache: &mut Cache, from: BlockId, to: BlockId) {
        cache.copy_block(from, to);
    }

    fn store(&self, cache: &mut Cache, layer: usize, qkv: &Rows, slots: &[u32]) {
        cache.store(self, layer, qkv, slots);
    }

    fn attend(&self, cache: &Cache, layer: usize, qkv: &Rows, views: &[View], tables: &[BlockId], out: &mut Rows) {
        attention::apply(self, cache, layer, qkv, views, tables, out);
    }
}

#[cfg(test)]
mod tests;
