//! The paged KV cache, in bf16.

use gauntlet_checkpoint::Heads;
use gauntlet_engine::{BLOCK_TOKENS, CacheLayout, Fault, KvTables};
use half::bf16;

use crate::Rows;
use crate::driver::DeviceBuffer;
use crate::fusion::RowOp;
use crate::params::{ATTENTION_THREADS, BlockCopy, CacheLayer, CopyBlocks, NO_SLOT, Store};
use crate::step::Step;

pub const LARGEST_HEAD: usize = 256;

pub struct Cache {
    pub(crate) heads: Heads,
    blocks: usize,
    numbers: DeviceBuffer,
}

/// Rounds the head size up to 64, 128 or 256, the sizes that attention has kernels for.
pub fn padded_size(heads: Heads) -> usize {
    heads.size.next_power_of_two().max(64)
}

fn block_numbers(heads: Heads) -> usize {
    heads.keys * 2 * BLOCK_TOKENS * padded_size(heads)
}

pub fn block_bytes(layers: usize, heads: Heads) -> usize {
    layers * block_numbers(heads) * size_of::<bf16>()
}

impl Cache {
    pub(crate) fn new(
        step: &Step,
        CacheLayout { layers, heads, .. }: CacheLayout,
        blocks: usize,
    ) -> Result<Self, Fault> {
        let mut numbers = DeviceBuffer::default();
        numbers.take::<u8>(&step.context, blocks * block_bytes(layers, heads))?;
        Ok(Self { heads, blocks, numbers })
    }

    pub(crate) fn layer(&self, layer: usize) -> CacheLayer {
        CacheLayer {
            numbers: self.numbers.start().plus(layer * self.blocks * block_numbers(self.heads)),
            query_heads: self.heads.queries,
            key_heads: self.heads.keys,
            head_size: self.heads.size,
            padded_size: padded_size(self.heads),
        }
    }

    pub(crate) fn store(&mut self, step: &mut Step, layer: usize, qkv: &Rows, kv: &KvTables) -> Result<(), Fault> {
        let (cache, slots) = (self.layer(layer), step.list(&kv.slots, qkv.padded(), NO_SLOT)?);
        step.row_op(qkv.padded(), RowOp::Store(Store { input: qkv.values(), slots, cache }));
        if !kv.copies.is_empty() {
            let copies = kv.copies.iter().map(|copy| BlockCopy { from: copy.from, to: copy.to, tokens: copy.tokens });
            let count = kv.copies.len();
            let copies = step.list(&Vec::from_iter(copies), count, BlockCopy::default())?;
            step.kernel(
                "copy_blocks",
                [self.heads.keys, 2, 1],
                ATTENTION_THREADS,
                &CopyBlocks { cache, copies, count },
            );
        }
        Ok(())
    }
}
