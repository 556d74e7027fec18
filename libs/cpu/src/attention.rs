//! Attention over the paged cache.
//!
//! Neighbouring tokens whose block tables begin alike form a team: a stretch of one prompt, or the candidates of
//! one request. A team reads the blocks that it shares once, for all its tokens and all the query heads of a
//! group; each token then goes on alone through its own tail. Either way a sum runs through the positions in
//! order, so the result does not depend on the team.

use std::cell::RefCell;
use std::ops::Range;

use gauntlet_engine::{BLOCK_TOKENS, BlockId, View};
use half::f16;

use crate::cache::{Head, Square};
use crate::float_gemm::accumulate;
use crate::pool::Disjoint;
use crate::rows::grown;
use crate::simd::{Element, LANES, Simd, dispatch, tile_height, with_rows};
use crate::{Cache, Cpu, Rows};

/// Query rows in a team: tokens times the heads of a group.
const TEAM_ROWS: usize = 12;
const PREFETCH_BLOCKS: usize = 2;
const CACHE_LINE: usize = 64;

type Vector = [f32; LANES];

struct Team {
    tokens: Range<usize>,
    /// Leading blocks that are the same for all.
    shared_blocks: usize,
    /// Leading positions that all of them see in those blocks.
    shared_positions: usize,
}

fn teams(views: &[View], tables: &[BlockId], size: usize) -> Vec<Team> {
    let mut teams: Vec<Team> = Vec::new();
    for (token, view) in views.iter().enumerate() {
        let blocks = view.blocks(tables);
        if let Some(team) = teams.last_mut().filter(|team| team.tokens.len() < size) {
            let theirs = &views[team.tokens.start].blocks(tables)[..team.shared_blocks];
            let common = theirs.iter().zip(blocks).take_while(|(a, b)| a == b).count();
            // A token that shares little would cost the team more than it gains.
            if common > 0 && 2 * common >= team.shared_blocks {
                team.tokens.end += 1;
                team.shared_blocks = common;
                team.shared_positions = team.shared_positions.min(view.visible).min(common * BLOCK_TOKENS);
                continue;
            }
        }
        teams.push(Team { tokens: token..token + 1, shared_blocks: blocks.len(), shared_positions: view.visible });
    }
    teams
}

pub fn apply(cpu: &Cpu, cache: &Cache, layer: usize, qkv: &Rows, views: &[View], tables: &[BlockId], out: &mut Rows) {
    thread_local!(static SCRATCH: RefCell<Vec<Vector>> = RefCell::default());
    let layout = cache.layout;
    let (group, width) = (layout.heads / layout.kv_heads, layout.heads * layout.head_dim);
    let teams = teams(views, tables, (TEAM_ROWS / group).max(1));
    let out = Disjoint::new(out.reshape(views.len(), width));
    cpu.pool.run(layout.kv_heads * teams.len(), |index| {
        let (kv_head, team) = (index / teams.len(), &teams[index % teams.len()]);
        let task =
            Task { team, views: &views[team.tokens.clone()], tables, kv_head, group, head_dim: layout.head_dim, width };
        SCRATCH.with_borrow_mut(|scratch| {
            if layout.narrow {
                dispatch!(cpu.kernels, |simd| task.run::<_, f16>(
                    simd,
                    &cache.head(layer, kv_head),
                    qkv,
                    scratch,
                    &out
                ));
            } else {
                dispatch!(cpu.kernels, |simd| task.run::<_, f32>(
                    simd,
                    &cache.head(layer, kv_head),
                    qkv,
                    scratch,
                    &out
                ));
            }
        });
    });
}

/// One team and one key-value head. Its buffers hold a vector for each row, for each square or block in turn.
struct Task<'a> {
    team: &'a Team,
    views: &'a [View],
    tables: &'a [BlockId],
    kv_head: usize,
    group: usize,
    head_dim: usize,
    width: usize,
}

/// Rows that go through the same stretch of one block table together.
struct Stretch<'a> {
    rows: Range<usize>,
    table: &'a [BlockId],
    blocks: Range<usize>,
    positions: Range<usize>,
}

impl Task<'_> {
    #[inline(always)]
    fn rows(&self) -> usize {
        self.views.len() * self.group
    }

    /// Where a row's head starts in the row of its token.
    #[inline(always)]
    fn place(&self, row: usize) -> (usize, usize) {
        (self.team.tokens.start + row / self.group, (self.kv_head * self.group + row % self.group) * self.head_dim)
    }

    /// Stretch 0 is the shared one, and the others are each token's tail.
    #[inline(always)]
    fn stretch(&self, index: usize) -> Stretch<'_> {
        let Team { shared_blocks, shared_positions, .. } = *self.team;
        let view = self.views[index.saturating_sub(1)];
        let table = view.blocks(self.tables);
        match index {
            0 => Stretch { rows: 0..self.rows(), table, blocks: 0..shared_blocks, positions: 0..shared_positions },
            _ => Stretch {
                rows: (index - 1) * self.group..index * self.group,
                table,
                blocks: shared_blocks..table.len(),
                positions: shared_positions..view.visible,
            },
        }
    }

    #[inline(always)]
    fn run<S: Simd, E: Element>(
        &self,
        simd: S,
        head: &Head<'_, E>,
        qkv: &Rows,
        scratch: &mut Vec<Vector>,
        out: &Disjoint<'_, f32>,
    ) {
        let (rows, squares) = (self.rows(), self.head_dim.div_ceil(LANES));
        let blocks = self.views.iter().map(|view| view.visible.div_ceil(BLOCK_TOKENS)).max().unwrap_or_default();
        let (queries, rest) =
            grown(scratch, (2 * squares + blocks + 1) * rows, [0.0; LANES]).split_at_mut(squares * rows);
        let (mixed, rest) = rest.split_at_mut(squares * rows);
        let (totals, scores) = rest.split_at_mut(rows);

        let scale = simd.splat(1.0 / (self.head_dim as f32).sqrt());
        for row in 0..rows {
            let (token, column) = self.place(row);
            for (square, query) in qkv.row(token)[column..][..self.head_dim].chunks(LANES).enumerate() {
                queries[square * rows + row] = simd.to_array(simd.mul(simd.read(query), scale));
            }
        }
        for index in 0..=self.views.len() {
            let stretch = self.stretch(index);
            let height = tile_height(simd, stretch.rows.len());
            for first in stretch.rows.clone().step_by(height) {
                with_rows!(S, height.min(stretch.rows.end - first), |R| {
                    score::<S, E, R>(simd, &stretch, head.keys, squares, rows, &queries[first..], &mut scores[first..]);
                });
            }
        }
        for row in 0..rows {
            totals[row] = [exponentiate(simd, &mut scores[row..], rows, self.views[row / self.group].visible); LANES];
        }
        mixed.fill([0.0; LANES]);
        for index in 0..=self.views.len() {
            let stretch = self.stretch(index);
            let height = tile_height(simd, stretch.rows.len());
            for first in stretch.rows.clone().step_by(height).filter(|_| !stretch.positions.is_empty()) {
                with_rows!(S, height.min(stretch.rows.end - first), |R| {
                    mix::<S, E, R>(simd, &stretch, head.values, squares, rows, &scores[first..], &mut mixed[first..]);
                });
            }
        }
        for row in 0..rows {
            let (token, column) = self.place(row);
            let start = token * self.width + column;
            // SAFETY: no other task has both this token and this key-value head.
            #[allow(unsafe_code)]
            let out = unsafe { out.part(start..start + self.head_dim) };
            for (square, out) in out.chunks_mut(LANES).enumerate() {
                simd.write(simd.div(simd.load(&mixed[square * rows + row]), simd.load(&totals[row])), out);
            }
        }
    }
}

#[inline(always)]
fn prefetch<S: Simd, E>(simd: S, all: &[Square<E>], table: &[BlockId], block: usize, squares: usize, square: usize) {
    if let Some(&ahead) = table.get(block + PREFETCH_BLOCKS) {
        let start = all.as_ptr().wrapping_add(ahead as usize * squares + square).cast::<u8>();
        for line in 0..size_of::<Square<E>>() / CACHE_LINE {
            simd.prefetch(start.wrapping_add(line * CACHE_LINE));
        }
    }
}

/// Queries times keys. `stride` is the number of rows in the buffers.
#[inline(always)]
fn score<S: Simd, E: Element, const R: usize>(
    simd: S,
    stretch: &Stretch<'_>,
    keys: &[Square<E>],
    squares: usize,
    stride: usize,
    queries: &[Vector],
    scores: &mut [Vector],
) {
    for block in stretch.blocks.clone() {
        let mut sums = [simd.splat(0.0); R];
        for (square, vectors) in keys[stretch.table[block] as usize * squares..][..squares].iter().enumerate() {
            prefetch(simd, keys, stretch.table, block, squares, square);
            accumulate(simd, &mut sums, &queries[square * stride..], vectors, 0..LANES);
        }
        for (score, sum) in scores[block * stride..][..R].iter_mut().zip(sums) {
            *score = simd.to_array(sum);
        }
    }
}

/// Turns one row's scores into unnormalised weights, and returns their sum.
#[inline(always)]
fn exponentiate<S: Simd>(simd: S, scores: &mut [Vector], stride: usize, visible: usize) -> f32 {
    let last = (visible - 1) / BLOCK_TOKENS;
    scores[last * stride][visible - last * BLOCK_TOKENS..].fill(f32::NEG_INFINITY);
    let mut peaks = simd.splat(f32::NEG_INFINITY);
    for block in 0..last + 1 {
        peaks = simd.max(peaks, simd.load(&scores[block * stride]));
    }
    let peak = simd.splat(simd.to_array(peaks).into_iter().fold(f32::NEG_INFINITY, f32::max));
    let mut sums = simd.splat(0.0);
    for block in 0..last + 1 {
        let weights = simd.exp(simd.sub(simd.load(&scores[block * stride]), peak));
        scores[block * stride] = simd.to_array(weights);
        sums = simd.add(sums, weights);
    }
    simd.sum(sums)
}

/// Adds weights times values. Only visible positions are read: the rest of a block may hold anything.
#[inline(always)]
fn mix<S: Simd, E: Element, const R: usize>(
    simd: S,
    stretch: &Stretch<'_>,
    values: &[Square<E>],
    squares: usize,
    stride: usize,
    weights: &[Vector],
    mixed: &mut [Vector],
) {
    let Range { start, end } = stretch.positions;
    for square in 0..squares {
        let mixed = &mut mixed[square * stride..][..R];
        let mut sums = [simd.splat(0.0); R];
        for row in 0..R {
            sums[row] = simd.load(&mixed[row]);
        }
        for block in start / BLOCK_TOKENS..end.div_ceil(BLOCK_TOKENS) {
            prefetch(simd, values, stretch.table, block, squares, square);
            let steps = start.saturating_sub(block * BLOCK_TOKENS)..end - block * BLOCK_TOKENS;
            accumulate(
                simd,
                &mut sums,
                &weights[block * stride..],
                &values[stretch.table[block] as usize * squares + square],
                steps,
            );
        }
        for row in 0..R {
            mixed[row] = simd.to_array(sums[row]);
        }
    }
}
