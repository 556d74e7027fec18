//! The paged KV cache, laid out for the float kernel.
//!
//! A head's block is one 16 × 16 square for each 16 of its dimensions. In a square of keys a vector holds one
//! dimension of 16 tokens; in a square of values it holds 16 dimensions of one token.

use std::io;

use gauntlet_checkpoint::Heads;
use gauntlet_engine::{BLOCK_TOKENS, Batch, BlockCopy, CacheLayout};
use half::f16;
use memmap2::MmapMut;

use crate::float_gemm::Square;
use crate::simd::{Element, LANES, Simd, dispatch};
use crate::{Cpu, Rows};

const _: () = assert!(BLOCK_TOKENS == LANES);

pub struct Cache {
    pub(crate) layout: CacheLayout,
    blocks: usize,
    /// By layer, head, keys or values, and block. The system backs a page only once it is written.
    memory: MmapMut,
}

/// One head of one layer.
pub struct Head<'a, E> {
    pub keys: &'a [Square<E>],
    pub values: &'a [Square<E>],
}

trait Stored: Element {
    fn narrow<S: Simd>(simd: S, vector: S::Floats) -> [Self; LANES];
}

impl Stored for f32 {
    #[inline(always)]
    fn narrow<S: Simd>(simd: S, vector: S::Floats) -> [f32; LANES] {
        simd.to_array(vector)
    }
}

impl Stored for f16 {
    /// Saturates, where a plain conversion would overflow to infinity.
    #[inline(always)]
    fn narrow<S: Simd>(simd: S, vector: S::Floats) -> [f16; LANES] {
        const LARGEST: f32 = f16::MAX.to_f32_const();
        simd.to_f16(simd.min(simd.splat(LARGEST), simd.max(simd.splat(-LARGEST), vector)))
    }
}

impl Cache {
    pub(crate) fn new(layout: CacheLayout, blocks: usize) -> io::Result<Self> {
        Ok(Self { layout, blocks, memory: MmapMut::map_anon(Self::block_bytes(layout) * blocks)? })
    }

    pub(crate) fn block_bytes(layout: CacheLayout) -> usize {
        layout.layers * layout.heads.keys * 2 * Self::piece_bytes(layout)
    }

    /// The keys, or the values, of one head in one block.
    fn piece_bytes(layout: CacheLayout) -> usize {
        layout.heads.size.div_ceil(LANES)
            * if layout.narrow { size_of::<Square<f16>>() } else { size_of::<Square<f32>>() }
    }

    fn head_bytes(&self) -> usize {
        2 * self.blocks * Self::piece_bytes(self.layout)
    }

    pub(crate) fn head<E: Element>(&self, layer: usize, head: usize) -> Head<'_, E> {
        let bytes = &self.memory[(layer * self.layout.heads.keys + head) * self.head_bytes()..][..self.head_bytes()];
        let (keys, values) = bytes.split_at(bytes.len() / 2);
        Head { keys: bytemuck::cast_slice(keys), values: bytemuck::cast_slice(values) }
    }

    pub(crate) fn store(&mut self, cpu: &Cpu, layer: usize, qkv: &Rows, batch: &Batch) {
        let (layout, head_bytes) = (self.layout, self.head_bytes());
        let heads = &mut self.memory[layer * layout.heads.keys * head_bytes..][..layout.heads.keys * head_bytes];
        cpu.pool.each_chunk(heads, head_bytes, |head, bytes| {
            if layout.narrow {
                dispatch!(cpu.kernels, |simd| store_head::<_, f16>(simd, layout, head, qkv, batch, bytes));
            } else {
                dispatch!(cpu.kernels, |simd| store_head::<_, f32>(simd, layout, head, qkv, batch, bytes));
            }
        });
    }
}

#[inline(always)]
fn store_head<S: Simd, E: Stored>(
    simd: S,
    layout: CacheLayout,
    head: usize,
    qkv: &Rows,
    batch: &Batch,
    bytes: &mut [u8],
) {
    let squares: &mut [Square<E>] = bytemuck::cast_slice_mut(bytes);
    let (keys, values) = squares.split_at_mut(squares.len() / 2);
    let Heads { queries, keys: key_heads, size } = layout.heads;
    let per_block = size.div_ceil(LANES);
    for (row, &slot) in batch.slots.iter().enumerate() {
        let (first, token) = (slot as usize / BLOCK_TOKENS * per_block, slot as usize % BLOCK_TOKENS);
        let key = &qkv.row(row)[(queries + head) * size..][..size];
        let value = &qkv.row(row)[(queries + key_heads + head) * size..][..size];
        for (square, (key, value)) in (first..).zip(key.chunks(LANES).zip(value.chunks(LANES))) {
            for (vector, element) in keys[square].iter_mut().zip(E::narrow(simd, simd.read(key))) {
                vector[token] = element;
            }
            values[square][token] = E::narrow(simd, simd.read(value));
        }
    }
    for &BlockCopy { from, to, tokens } in &batch.copies {
        for (from, to) in (from as usize * per_block..).zip(to as usize * per_block..).take(per_block) {
            let (from_keys, from_values) = (keys[from], values[from]);
            for (vector, source) in keys[to].iter_mut().zip(from_keys) {
                vector[..tokens].copy_from_slice(&source[..tokens]);
            }
            values[to][..tokens].copy_from_slice(&from_values[..tokens]);
        }
    }
}
