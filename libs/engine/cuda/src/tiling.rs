//! Cuts a step's attention into tiles. Each tile runs as one thread block for each key-value head.
//!
//! A shared-prefix group reads its prefix as one run of positions, and each of its sequences then reads its own tail.
//! Long runs are split until the GPU has enough blocks. For 8 candidates after 1,024 tokens, with four query heads to a
//! key-value head:
//!
//! ```text
//! positions     0        128      256     ...    1024   1024 + n
//! 32 rows       [ part 0 ][ part 1 ]      ...    ]
//! 4 rows, each                                    [ last part ]
//! ```

use std::ops::Range;

use gauntlet_checkpoint::Heads;
use gauntlet_engine::{AttentionMetadata, BLOCK_TOKENS, KvView};

use crate::params::{ATTENTION_THREADS, QueryTile, WARP};

const TILE_ROWS: usize = 16 * ATTENTION_THREADS / WARP;
/// The kernel reads this many positions at a time.
const STAGE_POSITIONS: usize = 64;
const LEAST_POSITIONS: usize = 2 * STAGE_POSITIONS;

pub struct Tiling {
    /// The longest tiles come first, so that the blocks finish at about the same time.
    pub tiles: Vec<QueryTile>,
    /// The index of each token's first partial result, followed by their total number.
    pub first_parts: Vec<usize>,
}

struct PositionRun {
    tokens: Range<usize>,
    positions: Range<usize>,
}

impl Tiling {
    pub fn new(metadata: AttentionMetadata<'_>, heads: Heads, blocks_wanted: usize) -> Self {
        let group = heads.queries / heads.keys;
        let position_runs = position_runs(metadata, (TILE_ROWS / group).max(1));
        let all_positions = heads.keys * position_runs.iter().map(|run| run.positions.len()).sum::<usize>();
        let longest = all_positions.div_ceil(blocks_wanted).next_multiple_of(STAGE_POSITIONS).max(LEAST_POSITIONS);

        let (mut tiles, mut parts) = (Vec::new(), vec![0; metadata.views.len()]);
        for PositionRun { tokens, positions } in position_runs {
            let views = &metadata.views[tokens.clone()];
            for start in positions.clone().step_by(longest) {
                let (end, part) = (positions.end.min(start + longest), parts[tokens.start]);
                tiles.extend((tokens.start * group..tokens.end * group).step_by(TILE_ROWS).map(|first_row| {
                    let rows = TILE_ROWS.min(tokens.end * group - first_row);
                    QueryTile { first_row, rows, table: views[0].table, start, end, part }
                }));
                parts[tokens.clone()].fill(part + 1);
            }
        }
        tiles.sort_by_key(|tile| std::cmp::Reverse(tile.end - tile.start));
        let mut first_parts = vec![0];
        parts.iter().enumerate().for_each(|(token, count)| first_parts.push(first_parts[token] + count));
        Self { tiles, first_parts }
    }
}

fn position_runs(metadata: AttentionMetadata<'_>, max_tokens: usize) -> Vec<PositionRun> {
    let most_visible = |views: &[KvView]| views.iter().map(|view| view.visible).max().unwrap_or_default();
    let least_visible = |views: &[KvView]| views.iter().map(|view| view.visible).min().unwrap_or_default();
    let mut all = Vec::new();
    for prefix_group in metadata.shared_prefix_groups(max_tokens) {
        let views = &metadata.views[prefix_group.tokens.clone()];
        let is_one_sequence = views.iter().all(|view| view.table == views[0].table);
        // A stale entry of a windowed table may name a block that another sequence has only partly filled.
        let shared = match is_one_sequence {
            true => most_visible(views),
            false => least_visible(views).min(prefix_group.shared_blocks * BLOCK_TOKENS),
        };
        let mut first = prefix_group.tokens.start;
        let start = views.iter().map(|view| view.first).min().unwrap_or_default();
        all.push(PositionRun { tokens: prefix_group.tokens, positions: start.min(shared)..shared });
        for sequence in views.chunk_by(|a, b| a.table == b.table) {
            all.push(PositionRun { tokens: first..first + sequence.len(), positions: shared..most_visible(sequence) });
            first += sequence.len();
        }
    }
    // What is before every token's window is left out, since it may hold anything.
    let window = metadata.attention.window.unwrap_or(usize::MAX);
    for PositionRun { tokens, positions } in &mut all {
        positions.start = positions.start.max(least_visible(&metadata.views[tokens.clone()]).saturating_sub(window));
    }
    all
}

#[cfg(test)]
mod tests {
    use gauntlet_checkpoint::AttentionParams;
    use gauntlet_engine::Batch;

    use super::*;

    #[test]
    fn eight_candidates_read_their_prefix_once_and_still_fill_the_gpu() {
        let (heads, mut batch) = (Heads { queries: 32, keys: 8, size: 128 }, Batch::default());
        for candidate in 0..8 {
            batch.push(&[0], 1030, &Vec::from_iter((0..64).chain([100 + candidate])));
        }
        let metadata = AttentionMetadata {
            attention: AttentionParams::plain(heads),
            views: &batch.views,
            tables: &batch.kv.tables,
        };
        let Tiling { tiles, first_parts } = Tiling::new(metadata, heads, 264);
        assert_eq!(tiles.iter().map(|tile| tile.end - tile.start).sum::<usize>(), 1024 + 8 * 7);
        assert_eq!(Vec::from_iter(tiles.iter().map(|tile| tile.rows)), [[32; 8], [4; 8]].concat());
        assert_eq!(first_parts, Vec::from_iter((0..=8).map(|token| 9 * token)));
    }
}
