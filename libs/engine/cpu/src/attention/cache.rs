//! The paged KV cache, laid out for the attention kernel.
//!
//! For each head, a block holds one 16 × 16 square for every 16 dimensions. In a square of keys each lane is a token,
//! and in a square of values each lane is a dimension. Each key and each value has its own scale.

use std::io;

use bytemuck::{cast_slice, cast_slice_mut};
use gauntlet_checkpoint::Heads;
use gauntlet_engine::{BLOCK_TOKENS, BlockCopy, CacheLayout, KvTables};
use memmap2::{Advice, MmapMut};

use super::Vector;
use super::number::Number;
use crate::elementwise::sum_of_squares;
use crate::float_gemm::Square;
use crate::simd::{LANES, Simd, dispatch};
use crate::{Cpu, Rows};

const _: () = assert!(BLOCK_TOKENS == LANES);

/// Idle time is used to pre-fault this many blocks beyond the highest one in use, a few at a time.
const SPARE_BLOCKS: usize = 128;
const BLOCKS_BACKED_AT_ONCE: usize = 8;
/// How many rows ahead a store prefetches. The rows are too far apart for the hardware prefetcher to predict.
const PREFETCH_ROWS: usize = 8;

pub struct Cache {
    pub(super) layout: CacheLayout,
    blocks: usize,
    /// Indexed by layer, head, keys or values, squares or scales, and block. A page takes memory only once it is
    /// written.
    memory: MmapMut,
    used_blocks: usize,
    backed_blocks: usize,
}

/// The keys, or the values, of one head of one layer.
pub struct Side<'a, N> {
    pub squares: &'a [Square<N>],
    pub scales: &'a [Vector],
}

impl Cache {
    pub(crate) fn new(layout: CacheLayout, blocks: usize) -> io::Result<Self> {
        let memory = MmapMut::map_anon(Self::block_bytes(layout) * blocks)?;
        Ok(Self { layout, blocks, memory, used_blocks: 0, backed_blocks: 0 })
    }

    /// Pre-faults the pages of a few unused blocks. Returns false when none are left to do.
    pub(crate) fn back_more(&mut self) -> bool {
        let first = self.backed_blocks.max(self.used_blocks);
        let end = (first + BLOCKS_BACKED_AT_ONCE).min(self.used_blocks + SPARE_BLOCKS).min(self.blocks);
        let bytes = Self::square_bytes(self.layout);
        for side in (0..self.memory.len()).step_by(self.side_bytes().max(1)).filter(|_| first < end) {
            // This is only a hint, so a failure does not matter.
            _ = self.memory.advise_range(Advice::PopulateWrite, side + first * bytes, (end - first) * bytes);
        }
        self.backed_blocks = end;
        first < end
    }

    pub(crate) fn block_bytes(layout: CacheLayout) -> usize {
        layout.layers * layout.heads.keys * 2 * (Self::square_bytes(layout) + size_of::<Vector>())
    }

    /// The bytes of one head's keys, or of its values, in one block.
    fn square_bytes(layout: CacheLayout) -> usize {
        layout.heads.size.div_ceil(LANES)
            * if layout.narrow { size_of::<Square<i16>>() } else { size_of::<Square<f32>>() }
    }

    fn side_bytes(&self) -> usize {
        self.blocks * (Self::square_bytes(self.layout) + size_of::<Vector>())
    }

    /// Returns one head's keys and values.
    pub(super) fn head<N: Number>(&self, layer: usize, head: usize) -> [Side<'_, N>; 2] {
        [0, 1].map(|side| {
            let start = (2 * (layer * self.layout.heads.keys + head) + side) * self.side_bytes();
            let (squares, scales) =
                self.memory[start..][..self.side_bytes()].split_at(self.blocks * Self::square_bytes(self.layout));
            Side { squares: cast_slice(squares), scales: cast_slice(scales) }
        })
    }

    pub(crate) fn store(&mut self, cpu: &Cpu, layer: usize, qkv: &Rows, kv: &KvTables) {
        let (CacheLayout { heads, narrow, .. }, side_bytes) = (self.layout, self.side_bytes());
        let blocks = kv.slots.iter().map(|&slot| slot as usize / BLOCK_TOKENS + 1);
        self.used_blocks = blocks.fold(self.used_blocks, usize::max);
        let all_squares = self.blocks * Self::square_bytes(self.layout);
        let sides = &mut self.memory[layer * 2 * heads.keys * side_bytes..][..2 * heads.keys * side_bytes];
        cpu.pool.each_chunk(sides, side_bytes, |index, bytes| {
            let (squares, scales) = bytes.split_at_mut(all_squares);
            let task = StoreTask { heads, head: index / 2, is_keys: index % 2 == 0, qkv, kv };
            if narrow {
                dispatch!(cpu.kernels, |simd| task.run::<_, i16>(
                    simd,
                    cast_slice_mut(squares),
                    cast_slice_mut(scales)
                ));
            } else {
                dispatch!(cpu.kernels, |simd| task.run::<_, f32>(
                    simd,
                    cast_slice_mut(squares),
                    cast_slice_mut(scales)
                ));
            }
        });
    }
}

/// Writes the keys, or the values, of one head.
struct StoreTask<'a> {
    heads: Heads,
    head: usize,
    is_keys: bool,
    qkv: &'a Rows,
    kv: &'a KvTables,
}

impl StoreTask<'_> {
    #[inline(always)]
    fn run<S: Simd, N: Number>(&self, simd: S, squares: &mut [Square<N>], scales: &mut [Vector]) {
        let Heads { queries, keys, size } = self.heads;
        let (column, per_block) =
            ((queries + self.head + if self.is_keys { 0 } else { keys }) * size, size.div_ceil(LANES));
        for &slot in self.kv.slots.iter().take(PREFETCH_ROWS) {
            self.fetch(simd, squares, slot as usize);
        }
        for (row, &slot) in self.kv.slots.iter().enumerate() {
            let (block, token) = (slot as usize / BLOCK_TOKENS, slot as usize % BLOCK_TOKENS);
            let floats = &self.qkv.row(row)[column..][..size];
            for at in (0..size).step_by(LANES) {
                simd.prefetch(floats.as_ptr().wrapping_add(PREFETCH_ROWS * self.qkv.width() + at).cast());
            }
            if let Some(&later) = self.kv.slots.get(row + PREFETCH_ROWS) {
                self.fetch(simd, squares, later as usize);
            }
            let scale = N::scale(sum_of_squares(simd, floats).sqrt());
            scales[block][token] = scale;
            for (square, floats) in squares[block * per_block..].iter_mut().zip(floats.chunks(LANES)) {
                self.put(square, token, N::from_floats(simd, simd.read(floats), 1.0 / scale));
            }
        }
        for &BlockCopy { from, to, tokens } in &self.kv.copies {
            let (from, to) = (from as usize, to as usize);
            for token in 0..tokens {
                scales[to][token] = scales[from][token];
                for square in 0..per_block {
                    let source = squares[from * per_block + square].as_flattened();
                    let numbers = std::array::from_fn(|dimension| source[self.place::<N>(token, dimension)]);
                    self.put(&mut squares[to * per_block + square], token, numbers);
                }
            }
        }
    }

    /// Prefetches the cache lines that a token will write. A key touches every line of its block, and a value one line
    /// in each square.
    #[inline(always)]
    fn fetch<S: Simd, N: Number>(&self, simd: S, squares: &[Square<N>], slot: usize) {
        let per_block = self.heads.size.div_ceil(LANES);
        for square in &squares[slot / BLOCK_TOKENS * per_block..][..per_block] {
            for dimension in (0..if self.is_keys { LANES } else { 1 }).step_by(N::PER_LANE) {
                simd.prefetch(
                    (&raw const square.as_flattened()[self.place::<N>(slot % BLOCK_TOKENS, dimension)]).cast(),
                );
            }
        }
    }

    #[inline(always)]
    fn place<N: Number>(&self, token: usize, dimension: usize) -> usize {
        if self.is_keys { N::place(dimension, token) } else { N::place(token, dimension) }
    }

    #[inline(always)]
    fn put<N: Number>(&self, square: &mut Square<N>, token: usize, numbers: [N; LANES]) {
        for (dimension, number) in numbers.into_iter().enumerate() {
            square.as_flattened_mut()[self.place::<N>(token, dimension)] = number;
        }
    }
}
