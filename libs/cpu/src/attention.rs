//! Attention over the paged cache.
//!
//! Neighbouring tokens whose block tables begin alike form a team: a stretch of one prompt, or the candidates of
//! one request. A team reads the blocks that it shares once, for all its tokens and all the query heads of a
//! group; each token then goes on alone through its own tail. Either way a sum runs through the positions in
//! order, so the result does not depend on the team.

use std::cell::RefCell;
use std::ops::Range;

use gauntlet_checkpoint::Attention;
use gauntlet_engine::{BLOCK_TOKENS, BlockId, Lookup, View};
use half::f16;

use crate::buffer::{Buffer, CACHE_LINE};
use crate::cache::Head;
use crate::elementwise::soft_cap;
use crate::float_gemm::{Square, accumulate, pair};
use crate::pool::Disjoint;
use crate::simd::{Element, LANES, Simd, dispatch, tiles, with_rows};
use crate::{Cache, Cpu, Rows};

/// Query rows in a team: tokens times the heads of a group.
const TEAM_ROWS: usize = 12;
const PREFETCH_BLOCKS: usize = 4;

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
            let leader = views[team.tokens.start];
            let theirs = leader.blocks(tables)[..team.shared_blocks].iter().zip(blocks);
            let common =
                if leader.table == view.table { theirs.len() } else { theirs.take_while(|(a, b)| a == b).count() };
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

pub fn apply(cpu: &Cpu, cache: &Cache, layer: usize, qkv: &Rows, lookup: Lookup<'_>, out: &mut Rows) {
    thread_local!(static SCRATCH: RefCell<Buffer<Vector>> = RefCell::default());
    let (Lookup { attention, views, tables }, heads) = (lookup, cache.layout.heads);
    let (group, width) = (heads.queries / heads.keys, heads.queries * heads.size);
    let teams = teams(views, tables, (TEAM_ROWS / group).max(1));
    let out = Disjoint::new(out.reshape(views.len(), width));
    cpu.pool.run(heads.keys * teams.len(), |index| {
        let (kv_head, team) = (index / teams.len(), &teams[index % teams.len()]);
        let views = &views[team.tokens.clone()];
        let first_block = views.iter().map(|view| seen(attention, view).start).min().unwrap_or_default() / BLOCK_TOKENS;
        let task = Task { team, attention, views, tables, first_block, kv_head, group, head_dim: heads.size, width };
        SCRATCH.with_borrow_mut(|scratch| {
            if cache.layout.narrow {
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

/// The positions that a token attends to.
#[inline(always)]
fn seen(attention: Attention, view: &View) -> Range<usize> {
    attention.window.map_or(0, |window| view.visible.saturating_sub(window))..view.visible
}

/// One team and one key-value head. Its buffers hold a vector for each row, for each square or block in turn.
struct Task<'a> {
    team: &'a Team,
    attention: Attention,
    views: &'a [View],
    tables: &'a [BlockId],
    /// Earlier blocks are outside every token's window.
    first_block: usize,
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
        let (rows, blocks, positions) = match index {
            0 => (0..self.rows(), 0..shared_blocks, 0..shared_positions),
            _ => (
                (index - 1) * self.group..index * self.group,
                shared_blocks..table.len(),
                shared_positions..view.visible,
            ),
        };
        Stretch {
            rows,
            table,
            blocks: blocks.start.max(self.first_block)..blocks.end,
            positions: positions.start.max(self.first_block * BLOCK_TOKENS)..positions.end,
        }
    }

    #[inline(always)]
    fn run<S: Simd, E: Element>(
        &self,
        simd: S,
        head: &Head<'_, E>,
        qkv: &Rows,
        scratch: &mut Buffer<Vector>,
        out: &Disjoint<'_, f32>,
    ) {
        let (rows, squares) = (self.rows(), self.head_dim.div_ceil(LANES));
        let blocks = self.views.iter().map(|view| view.visible.div_ceil(BLOCK_TOKENS)).max().unwrap_or_default();
        let (queries, rest) = scratch.take((2 * squares + blocks + 1) * rows).split_at_mut(squares * rows);
        let (mixed, rest) = rest.split_at_mut(squares * rows);
        let (totals, scores) = rest.split_at_mut(rows);

        let scale = simd.splat(self.attention.scale);
        for row in 0..rows {
            let (token, column) = self.place(row);
            for (square, query) in qkv.row(token)[column..][..self.head_dim].chunks(LANES).enumerate() {
                queries[square * rows + row] = simd.to_array(simd.mul(simd.read(query), scale));
            }
        }
        for index in 0..=self.views.len() {
            let stretch = self.stretch(index);
            for tile in tiles(stretch.rows.len(), S::FLOAT_TILE.rows) {
                let first = stretch.rows.start + tile.start;
                with_rows!(S::FLOAT_TILE.rows, tile.len(), |R| {
                    score::<S, E, R>(simd, &stretch, head.keys, squares, rows, &queries[first..], &mut scores[first..]);
                });
            }
        }
        for row in 0..rows {
            let seen = seen(self.attention, &self.views[row / self.group]);
            for block in self.first_block..seen.start / BLOCK_TOKENS {
                scores[block * rows + row] = [0.0; LANES];
            }
            totals[row] = [exponentiate(simd, &mut scores[row..], rows, seen, self.attention.cap); LANES];
        }
        mixed.fill([0.0; LANES]);
        for index in 0..=self.views.len() {
            let stretch = self.stretch(index);
            for tile in tiles(stretch.rows.len(), S::FLOAT_TILE.rows).filter(|_| !stretch.positions.is_empty()) {
                let first = stretch.rows.start + tile.start;
                with_rows!(S::FLOAT_TILE.rows, tile.len(), |R| {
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
    for first in stretch.blocks.clone().step_by(S::FLOAT_TILE.panels) {
        let blocks = pair::<S>(first, stretch.blocks.end);
        let [left, right] = blocks.map(|block| &keys[stretch.table[block] as usize * squares..][..squares]);
        let mut tile = [[simd.splat(0.0); 2]; R];
        for square in 0..squares {
            for &block in &blocks[..S::FLOAT_TILE.panels] {
                prefetch(simd, keys, stretch.table, block, squares, square);
            }
            accumulate(simd, &mut tile, &queries[square * stride..], [&left[square], &right[square]], 0..LANES);
        }
        for panel in 0..S::FLOAT_TILE.panels {
            for (score, sums) in scores[blocks[panel] * stride..][..R].iter_mut().zip(&tile) {
                *score = simd.to_array(sums[panel]);
            }
        }
    }
}

/// Turns one row's scores into unnormalised weights, and returns their sum.
#[inline(always)]
fn exponentiate<S: Simd>(simd: S, scores: &mut [Vector], stride: usize, seen: Range<usize>, cap: Option<f32>) -> f32 {
    let (first, last) = (seen.start / BLOCK_TOKENS, (seen.end - 1) / BLOCK_TOKENS);
    if let Some(cap) = cap {
        for block in first..last + 1 {
            scores[block * stride] = simd.to_array(soft_cap(simd, simd.load(&scores[block * stride]), cap));
        }
    }
    scores[first * stride][..seen.start % BLOCK_TOKENS].fill(f32::NEG_INFINITY);
    scores[last * stride][seen.end - last * BLOCK_TOKENS..].fill(f32::NEG_INFINITY);
    let mut peaks = simd.splat(f32::NEG_INFINITY);
    for block in first..last + 1 {
        peaks = simd.max(peaks, simd.load(&scores[block * stride]));
    }
    let peak = simd.splat(simd.highest(peaks));
    let mut sums = simd.splat(0.0);
    for block in first..last + 1 {
        let weights = simd.exp(simd.sub(simd.load(&scores[block * stride]), peak));
        scores[block * stride] = simd.to_array(weights);
        sums = simd.add(sums, weights);
    }
    scores[first * stride][..seen.start % BLOCK_TOKENS].fill(0.0);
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
    for first in (0..squares).step_by(S::FLOAT_TILE.panels) {
        let (own, mut tile) = (pair::<S>(first, squares), [[simd.splat(0.0); 2]; R]);
        for panel in 0..S::FLOAT_TILE.panels {
            for (sums, mixed) in tile.iter_mut().zip(&mixed[own[panel] * stride..][..R]) {
                sums[panel] = simd.load(mixed);
            }
        }
        for block in start / BLOCK_TOKENS..end.div_ceil(BLOCK_TOKENS) {
            for &square in &own[..S::FLOAT_TILE.panels] {
                prefetch(simd, values, stretch.table, block, squares, square);
            }
            let of_block = &values[stretch.table[block] as usize * squares..];
            let steps = start.saturating_sub(block * BLOCK_TOKENS)..end - block * BLOCK_TOKENS;
            accumulate(simd, &mut tile, &weights[block * stride..], [&of_block[own[0]], &of_block[own[1]]], steps);
        }
        for panel in 0..S::FLOAT_TILE.panels {
            for (sums, mixed) in tile.iter().zip(&mut mixed[own[panel] * stride..][..R]) {
                *mixed = simd.to_array(sums[panel]);
            }
        }
    }
}
