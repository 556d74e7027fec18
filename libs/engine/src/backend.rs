//! The operations that a device provides.
//!
//! Each output row must depend on its own inputs alone, never on the other rows of the batch. That is what
//! gives a seeded request the same tokens under any load.

use std::io;

use gauntlet_checkpoint::Tensor;
use gauntlet_quant::Int8Matrix;

use crate::{BlockId, View};

/// Matrices with the same columns, to be stacked into one so that their input is prepared once.
pub enum Weights {
    Float(Vec<Tensor>),
    Int8(Vec<Int8Matrix>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Output {
    Replace,
    Add,
}

#[derive(Clone, Copy, Debug)]
pub enum Activation {
    Gelu,
    Tanh,
    /// silu(first half of a row) × second half.
    SwiGlu,
}

#[derive(Clone, Copy, Debug)]
pub struct CacheLayout {
    pub layers: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// Whether keys and values may be kept in 16 bits.
    pub narrow: bool,
}

pub trait Backend: Send + Sync + 'static {
    type Matrix: Send;
    /// Activations, one row for each token. An operation sizes its output, and reuses the memory.
    type Rows: Default + Send;
    /// Keys and values, in blocks of [`crate::BLOCK_TOKENS`].
    type Cache: Send;

    fn matrix(&self, weights: Weights) -> Self::Matrix;
    fn upload(&self, values: &[f32], width: usize, out: &mut Self::Rows);
    fn download<'a>(&self, rows: &'a mut Self::Rows) -> &'a [f32];
    fn gather(&self, input: &Self::Rows, rows: &[u32], out: &mut Self::Rows);

    /// Looks up rows of `table`.
    fn embed(&self, table: &Self::Matrix, ids: &[u32], mode: Output, out: &mut Self::Rows);
    /// input × matrixᵀ + bias
    fn linear(
        &self,
        input: &Self::Rows,
        matrix: &Self::Matrix,
        bias: Option<&Self::Rows>,
        mode: Output,
        out: &mut Self::Rows,
    );
    fn rms_norm(&self, input: &Self::Rows, weight: &Self::Rows, epsilon: f32, out: &mut Self::Rows);
    fn layer_norm(&self, rows: &mut Self::Rows, weight: &Self::Rows, bias: &Self::Rows, epsilon: f32);
    fn activate(&self, activation: Activation, input: &Self::Rows, out: &mut Self::Rows);
    /// Rotates the first `heads` heads of each row. A row of `angles` has half a head of cosines, then the sines.
    fn rope(&self, rows: &mut Self::Rows, angles: &Self::Rows, heads: usize);

    fn block_bytes(&self, layout: CacheLayout) -> usize;
    fn cache(&self, layout: CacheLayout, blocks: usize) -> io::Result<Self::Cache>;
    fn copy_block(&self, cache: &mut Self::Cache, from: BlockId, to: BlockId);
    /// Stores the keys and values of `qkv`, whose rows hold every query head, then the keys, then the values.
    fn store(&self, cache: &mut Self::Cache, layer: usize, qkv: &Self::Rows, slots: &[u32]);
    /// Scaled dot-product attention of each row's queries over what its view shows.
    fn attend(
        &self,
        cache: &Self::Cache,
        layer: usize,
        qkv: &Self::Rows,
        views: &[View],
        tables: &[BlockId],
        out: &mut Self::Rows,
    );
}
