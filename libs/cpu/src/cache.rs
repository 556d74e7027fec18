//! The paged KV cache, laid out for the float kernel.
//!
//! A head's block is one 16 × 16 square for each 16 of its dimensions. In a square of keys a vector holds one
//! dimension of 16 tokens; in a square of values it holds 16 dimensions of one token.

use std::io;

use gauntlet_engine::{BLOCK_TOKENS, BlockId, CacheLayout};
use half::f16;
use memmap2::MmapMut;

use crate::simd::{Element, LANES, Simd, dispatch};
use crate::{Cpu, Rows};

const _: () = assert!(BLOCK_TOKENS == LANES);

pub type Square<E> = [[E; LANES]; LANES];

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
        layout.layers * layout.kv_heads * 2 * Self::piece_bytes(layout)
    }

    /// The keys, or the values, of one head in one block.
    fn piece_bytes(layout: CacheLayout) -> usize {
        layout.head_dim.div_ceil(LANES)
            * if layout.narrow { size_of::<Square<f16>>() } else { size_of::<Square<f32>>() }
    }

    fn head_bytes(&self) -> usize {
        2 * self.blocks * Self::piece_bytes(self.layout)
    }

    pub(crate) fn head<E: Element>(&self, layer: usize, head: usize) -> Head<'_, E> {
        let bytes = &self.memory[(layer * self.layout.kv_heads + head) * self.head_bytes()..][..self.head_bytes()];
        let (keys, values) = bytes.split_at(bytes.len() / 2);
        Head { keys: bytemuck::cast_slice(keys), values: bytemuck::cast_slice(values) }
    }

    pub(crate) fn copy_block(&mut self, from: BlockId, to: BlockId) {
        let piece = Self::piece_bytes(self.layout);
        for plane in self.memory.chunks_mut(self.blocks * piece) {
            plane.copy_within(from as usize * piece..(from as usize + 1) * piece, to as usize * piece);
        }
    }

    pub(crate) fn store(&mut self, cpu: &Cpu, layer: usize, qkv: &Rows, slots: &[u32]) {
        let (layout, head_bytes) = (self.layout, self.head_bytes());
        let heads = &mut self.memory[layer * layout.kv_heads * head_bytes..][..layout.kv_heads * head_bytes];
        cpu.pool.each_chunk(heads, head_bytes, |head, bytes| {
            if layout.narrow {
                dispatch!(cpu.kernels, |simd| store_head::<_, f16>(simd, layout, head, qkv, slots, bytes));
            } else {
                dispatch!(cpu.kernels, |simd| store_head::<_, f32>(simd, layout, head, qkv, slots, bytes));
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
    slots: &[u32],
    bytes: &mut [u8],
) {
    let squares: &mut [Square<E>] = bytemuck::cast_slice_mut(bytes);
    let (keys, values) = squares.split_at_mut(squares.len() / 2);
    let CacheLayout { heads, kv_heads, head_dim, .. } = layout;
    for (row, &slot) in slots.iter().enumerate() {
        let (first, token) = (slot as usize / BLOCK_TOKENS * head_dim.div_ceil(LANES), slot as usize % BLOCK_TOKENS);
        let key = &qkv.row(row)[(heads + head) * head_dim..][..head_dim];
        let value = &qkv.row(row)[(heads + kv_heads + head) * head_dim..][..head_dim];
        for (square, (key, value)) in (first..).zip(key.chunks(LANES).zip(value.chunks(LANES))) {
            for (vector, element) in keys[square].iter_mut().zip(E::narrow(simd, simd.read(key))) {
                vector[token] = element;
            }
            values[square][token] = E::narrow(simd, simd.read(value));
        }
    }
}
