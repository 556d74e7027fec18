//! The operations that a device provides.
//!
//! Each output row must depend on its own inputs alone, never on the other rows of the batch. That is what
//! gives a seeded request the same tokens under any load.

use std::io;

use gauntlet_checkpoint::{Attention, Heads};

use crate::{Batch, BlockId, Linear, View};

/// With a bias it is a layer norm, and without one an RMS norm.
pub struct Norm<Rows> {
    pub weight: Rows,
    pub bias: Option<Rows>,
    pub epsilon: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Output {
    Replace,
    Add,
}

#[derive(Clone, Copy, Debug)]
pub struct CacheLayout {
    pub layers: usize,
    pub heads: Heads,
    /// Whether keys and values may be kept in 16 bits.
    pub narrow: bool,
}

/// Which keys each row of queries is compared with, and how.
#[derive(Clone, Copy)]
pub struct Lookup<'a> {
    pub attention: Attention,
    pub views: &'a [View],
    pub tables: &'a [BlockId],
}

pub trait Backend: Send + Sync {
    type Matrix: Send;
    /// Activations, one row for each token. An operation sizes its output, and reuses the memory.
    type Rows: Default + Send;
    /// Keys and values, in blocks of [`crate::BLOCK_TOKENS`].
    type Cache: Send;

    fn matrix(&self, linear: Linear) -> Result<Self::Matrix, gauntlet_quant::Error>;
    fn upload(&self, values: &[f32], width: usize, out: &mut Self::Rows);
    fn download<'a>(&self, rows: &'a mut Self::Rows) -> &'a [f32];
    fn gather(&self, input: &Self::Rows, rows: &[u32], out: &mut Self::Rows);

    /// Looks up rows of `table`, and multiplies them by `scale`.
    fn embed(&self, table: &Self::Matrix, ids: &[u32], scale: f32, mode: Output, out: &mut Self::Rows);
    fn linear(&self, input: &Self::Rows, matrix: &Self::Matrix, mode: Output, out: &mut Self::Rows);
    fn normalize(&self, input: &Self::Rows, norm: &Norm<Self::Rows>, mode: Output, out: &mut Self::Rows);
    /// An RMS norm of each of a row's first heads. The weight has a row for each of them.
    fn normalize_heads(&self, rows: &mut Self::Rows, norm: &Norm<Self::Rows>);
    /// Rotates the first `heads` heads of each row. A row of `angles` has half a head of cosines, then the sines.
    fn rope(&self, rows: &mut Self::Rows, angles: &Self::Rows, heads: usize);

    fn block_bytes(&self, layout: CacheLayout) -> usize;
    fn cache(&self, layout: CacheLayout, blocks: usize) -> io::Result<Self::Cache>;
    /// Stores the keys and values of `qkv` in the batch's slots, then makes its copies in order. A row of `qkv`
    /// holds every query head, then the keys, then the values.
    fn store(&self, cache: &mut Self::Cache, layer: usize, qkv: &Self::Rows, batch: &Batch);
    /// Attention of each row's queries over what its view shows.
    fn attend(&self, cache: &Self::Cache, layer: usize, qkv: &Self::Rows, lookup: Lookup<'_>, out: &mut Self::Rows);
}
