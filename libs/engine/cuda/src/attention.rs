//! Attention is one launch that writes partial results, and a row operation that merges them.

use gauntlet_checkpoint::Heads;
use gauntlet_engine::{AttentionMetadata, BlockId, Fault, KvView};

use crate::driver::DeviceBuffer;
use crate::fusion::RowOp;
use crate::params::{ATTENTION_THREADS, Attend, AttentionPartials, Merge, QueryTile};
use crate::step::Step;
use crate::tiling::Tiling;
use crate::{Cache, FastPath, Rows};

/// The number of thread blocks to aim for on each multiprocessor.
const BLOCKS_WANTED: usize = 2;

#[derive(Default)]
pub struct PagedAttention {
    sums: DeviceBuffer,
    peaks: DeviceBuffer,
    totals: DeviceBuffer,
    /// A step has few distinct tables and windows, so each one's tiling is computed once.
    tilings: Vec<Tiled>,
}

struct Tiled {
    step: u64,
    key: (Heads, Option<usize>),
    views: Vec<KvView>,
    tables: Vec<BlockId>,
    tile_count: usize,
    /// The kernel's parameters, with only the lists and the partial results filled in.
    params: Attend,
}

impl PagedAttention {
    pub fn apply(
        &mut self,
        step: &mut Step,
        (cache, layer): (&Cache, usize),
        qkv: &Rows,
        metadata: AttentionMetadata<'_>,
        out: &mut Rows,
    ) -> Result<(), Fault> {
        self.tilings.retain(|tiled| tiled.step == step.number);
        let key = (cache.heads, metadata.attention.window);
        let fits = |tiled: &Tiled| tiled.key == key && tiled.tables == metadata.tables && tiled.views == metadata.views;
        let index = self.tilings.iter().position(fits).unwrap_or(self.tilings.len());
        if index == self.tilings.len() {
            let tiled = self.tile(step, key, cache, qkv.padded(), metadata)?;
            self.tilings.push(tiled);
        }
        let Tiled { tile_count, params, .. } = self.tilings[index];

        let (cache, attention) = (cache.layer(layer), metadata.attention);
        let (cap, window) = (attention.cap.unwrap_or_default(), attention.window.unwrap_or(usize::MAX));
        let name = match cache.padded_size {
            _ if !step.paths.contains(&FastPath::TensorAttention) => "attend_plain",
            64 => "attend_64",
            128 => "attend_128",
            _ => "attend_256",
        };
        let params = Attend { qkv: qkv.values(), cache, scale: attention.scale, cap, window, ..params };
        step.kernel(name, [tile_count, cache.key_heads, 1], ATTENTION_THREADS, &params);

        let (heads, head_size, padded_size) = (cache.query_heads, cache.head_size, cache.padded_size);
        let out = out.reshape(step, qkv.count(), heads * head_size)?;
        step.row_op(qkv.padded(), RowOp::Merge(Merge { parts: params.parts, heads, head_size, padded_size, out }));
        Ok(())
    }

    fn tile(
        &mut self,
        step: &mut Step,
        key: (Heads, Option<usize>),
        cache: &Cache,
        rows: usize,
        metadata: AttentionMetadata<'_>,
    ) -> Result<Tiled, Fault> {
        let Tiling { tiles, first_parts } = Tiling::new(metadata, cache.heads, BLOCKS_WANTED * step.multiprocessors);
        let (tile_count, part_count) = (tiles.len().next_power_of_two(), first_parts[metadata.views.len()]);
        let of_heads = part_count.next_power_of_two() * cache.heads.queries;
        let parts = AttentionPartials {
            first: step.list(&first_parts, rows + 1, part_count)?,
            sums: self.sums.take(&step.context, of_heads * cache.layer(0).padded_size)?,
            peaks: self.peaks.take(&step.context, of_heads)?,
            totals: self.totals.take(&step.context, of_heads)?,
        };
        let params = Attend {
            tiles: step.list(&tiles, tile_count, QueryTile::default())?,
            tables: step.list(metadata.tables, metadata.tables.len(), 0)?,
            first_visible: step.list(&Vec::from_iter(metadata.views.iter().map(|view| view.first)), rows, 0)?,
            visible: step.list(&Vec::from_iter(metadata.views.iter().map(|view| view.visible)), rows, 0)?,
            parts,
            ..Attend::default()
        };
        Ok(Tiled {
            step: step.number,
            key,
            views: metadata.views.into(),
            tables: metadata.tables.into(),
            tile_count,
            params,
        })
    }
}
