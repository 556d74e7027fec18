//! Low-rank updates, in two halves. Before a product, each row is multiplied by its adapter's A. The product's epilogue
//! then multiplies those few numbers by B, and adds the result to sums that are still in the cache.

use std::cell::RefCell;
use std::iter::repeat;
use std::ops::Range;

use gauntlet_checkpoint::{AdapterWeights, StackUpdate};
use gauntlet_engine::LoraUpdates;
use half::bf16;

use crate::arena::Array;
use crate::buffer::{CACHE_LINE, PREFETCH_BYTES};
use crate::matrix::arrange;
use crate::panels::{SET_PANELS, Sums};
use crate::pool::Disjoint;
use crate::prefetch::PrefetchQueue;
use crate::simd::{Element, LANES, Simd, dispatch, tiles, with_rows};
use crate::{Cpu, Rows};

/// The rows that one task multiplies by a panel of A.
const TASK_ROWS: usize = 16;

/// While B is applied to one run, that of the run this far ahead moves to the first-level cache.
const RUNS_AHEAD: usize = 2;

pub struct Adapter {
    vectors: Vectors,
    sites: Vec<Site>,
}

/// All of an adapter's factors, in panels of 16 rows, one to a lane.
enum Vectors {
    Narrow(Array<[bf16; LANES]>),
    Wide(Array<[f32; LANES]>),
}

macro_rules! with_vectors {
    ($adapter:expr, |$vectors:ident| $body:expr) => {
        match &$adapter.vectors {
            Vectors::Narrow($vectors) => $body,
            Vectors::Wide($vectors) => $body,
        }
    };
}

#[derive(Default)]
struct Site {
    /// For each panel of A, its first vector and its rows' scales. A panel has one vector for each column.
    a: Vec<(usize, [f32; LANES])>,
    /// Runs of B's sets that are laid out alike, each as its first set's index and layout. A table of every set would
    /// miss the cache for each adapter of a mixed batch.
    b: Vec<(usize, SetOfB)>,
    /// The number of sets, which is that of the base's matrix.
    sets: usize,
    /// The vectors of A at the next site that has any.
    next_a: Range<usize>,
}

/// For each of `ranks` rows of A, one vector for each panel. A panel that spans two matrices has the ranks of both.
#[derive(Clone, Copy, PartialEq)]
struct SetOfB {
    start: usize,
    ranks: u16,
    /// The row of A at which each panel starts.
    first_ranks: [u16; SET_PANELS],
}

impl SetOfB {
    #[inline(always)]
    fn steps<'a, Vector>(&self, vectors: &'a [Vector]) -> &'a [[Vector; SET_PANELS]] {
        &vectors[self.start..].as_chunks().0[..self.ranks.into()]
    }
}

impl Adapter {
    pub(crate) fn pack(weights: &AdapterWeights, narrow: bool) -> Self {
        let mut all = Vec::with_capacity(weights.parameters() / LANES);
        let sites = weights.sites.iter().map(|update| update.as_ref().map(|update| Site::pack(update, &mut all)));
        let mut sites = Vec::from_iter(sites.map(Option::unwrap_or_default));
        let mut next_a = 0..0;
        for site in sites.iter_mut().rev() {
            site.next_a = next_a.clone();
            next_a = site.a.first().zip(site.b.first()).map_or(next_a, |(a, b)| a.0..b.1.start);
        }
        let vectors = match narrow {
            true => Vectors::Narrow(Array::of(all.iter().map(|vector| vector.map(bf16::from_f32)))),
            false => Vectors::Wide(Array::of(all.into_iter())),
        };
        Self { vectors, sites }
    }
}

impl Site {
    fn pack(update: &StackUpdate, all: &mut Vec<[f32; LANES]>) -> Self {
        let mut site = Self::default();
        for rows in Vec::from_iter(update.a_rows()).chunks(LANES) {
            site.a.push((all.len(), vector(|lane| rows.get(lane).map(|row| row.1))));
            all.extend((0..update.columns).map(|column| vector(|lane| rows.get(lane).map(|row| row.0[column]))));
        }
        for rows in arrange(&update.b_rows(), update.gated).as_chunks::<LANES>().0.as_chunks::<SET_PANELS>().0 {
            let used = rows.map(|panel| {
                let changed = panel.into_iter().flatten().filter(|(_, row)| !row.is_empty());
                let each = changed.map(|(first, row)| first..first + row.len());
                each.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or_default()
            });
            let ranks = used.iter().map(Range::len).max().unwrap_or_default();
            let firsts = used.map(|used| used.end.saturating_sub(ranks));
            let first_ranks = firsts.map(|first| first as u16);
            let layout = SetOfB { start: all.len(), ranks: ranks as u16, first_ranks };
            if site.b.is_empty() || site.set_of_b(site.sets) != layout {
                site.b.push((site.sets, layout));
            }
            site.sets += 1;
            for (step, (panel, first)) in (0..ranks).flat_map(|step| repeat(step).zip(rows.iter().zip(firsts))) {
                let weight = |(own, row): (usize, &[f32])| row.get((first + step).checked_sub(own)?).copied();
                all.push(vector(|lane| panel[lane].and_then(weight)));
            }
        }
        site
    }

    #[inline(always)]
    fn set_of_b(&self, set: usize) -> SetOfB {
        let (first, layout) = self.b.iter().rfind(|(first, _)| *first <= set).expect("the first run starts at set 0");
        SetOfB { start: layout.start + (set - first) * usize::from(layout.ranks) * SET_PANELS, ..*layout }
    }
}

fn vector(weight: impl Fn(usize) -> Option<f32>) -> [f32; LANES] {
    std::array::from_fn(|lane| weight(lane).unwrap_or_default())
}

/// One product's updates, once the inputs have been multiplied by A.
pub struct Reduced<'a> {
    updates: LoraUpdates<'a, Adapter>,
    rows: &'a Rows,
}

/// Multiplies each run of `input` by its adapter's A, and passes the result to `product`.
pub fn reduce(cpu: &Cpu, input: &Rows, updates: LoraUpdates<'_, Adapter>, product: impl FnOnce(&Reduced<'_>)) {
    thread_local!(static REDUCED: RefCell<Rows> = RefCell::default());
    let (mut tasks, mut panels) = (Vec::new(), 0);
    for (run, adapter) in updates.runs {
        let a = &adapter.sites[updates.site].a;
        panels = panels.max(a.len());
        for rows in tiles(run.len(), TASK_ROWS).map(|rows| run.start + rows.start..run.start + rows.end) {
            tasks.extend(a.iter().enumerate().map(|panel| (rows.clone(), *adapter, panel)));
        }
    }
    REDUCED.with_borrow_mut(|reduced| {
        let out = Disjoint::new(reduced.reshape(input.count(), panels * LANES).as_chunks_mut::<LANES>().0);
        cpu.pool.run(tasks.len(), |task| {
            let (rows, adapter, (panel, (start, scales))) = &tasks[task];
            let mut sums = [[0.0; LANES]; TASK_ROWS];
            let (sums, inputs) = (&mut sums[..rows.len()], &input.values()[rows.start * input.width()..]);
            with_vectors!(adapter, |vectors| {
                let vectors = &vectors[*start..][..input.width()];
                dispatch!(cpu.kernels, |simd| times_a(simd, vectors, inputs, sums));
            });
            for (at, sums) in rows.clone().map(|row| row * panels + panel).zip(sums) {
                // SAFETY: no other task has both this row and this panel.
                #[allow(unsafe_code)]
                let out = unsafe { out.part(at..at + 1) };
                out[0] = std::array::from_fn(|lane| sums[lane] * scales[lane]);
            }
        });
        product(&Reduced { updates, rows: reduced });
    });
}

impl Reduced<'_> {
    /// Queues what the product with one set of the base should fetch: that set of B for each of its rows' adapters, and
    /// the set's share of the next site's A. Threads share out sets and A's panels in the same order, so each mostly
    /// fetches the A that it will multiply by.
    pub fn want(&self, set: usize, rows: &Range<usize>, wanted: &mut PrefetchQueue) {
        let (site, runs) = (self.updates.site, self.runs_among(rows));
        for (_, adapter) in runs {
            with_vectors!(adapter, |vectors| wanted.push(adapter.sites[site].set_of_b(set).steps(vectors)));
        }
        let Some(sets) = runs.first().map(|(_, adapter)| adapter.sites[site].sets) else { return };
        // Each adapter's A is cut into `sets` parts, and a set takes as many consecutive parts as there are adapters.
        let (first, end) = (set * runs.len(), (set + 1) * runs.len());
        for (index, (_, adapter)) in runs.iter().enumerate().take(end.div_ceil(sets)).skip(first / sets) {
            let a = &adapter.sites[site].next_a;
            let edge = |part: usize| a.start + part.saturating_sub(index * sets).min(sets) * a.len() / sets;
            with_vectors!(adapter, |vectors| wanted.push(&vectors[edge(first)..edge(end)]));
        }
    }

    fn runs_among(&self, rows: &Range<usize>) -> &[(Range<usize>, &Adapter)] {
        let runs = self.updates.runs;
        &runs[runs.partition_point(|(run, _)| run.end <= rows.start)
            ..runs.partition_point(|(run, _)| run.start < rows.end)]
    }

    /// Adds the updates to one set's sums for the rows from `first_row` on.
    pub fn add_to(&self, cpu: &Cpu, set: usize, first_row: usize, sums: &mut [Sums]) {
        let (site, end, width) = (self.updates.site, first_row + sums.len(), self.rows.width());
        dispatch!(cpu.kernels, |simd| {
            let runs = self.runs_among(&(first_row..end));
            for (index, (run, adapter)) in runs.iter().enumerate() {
                let later = runs.get(index + RUNS_AHEAD).map_or(*adapter, |(_, later)| later);
                let ahead =
                    with_vectors!(later, |vectors| later.sites[site].set_of_b(set).steps(vectors).as_ptr().cast());
                let rows = run.start.max(first_row)..run.end.min(end);
                let sums = &mut sums[rows.start - first_row..rows.end - first_row];
                let (inputs, b) = (&self.rows.values()[rows.start * width..], &adapter.sites[site].set_of_b(set));
                with_vectors!(adapter, |vectors| add_times_b(simd, b, vectors, (inputs, width), ahead, sums));
            }
        });
    }
}

/// sums\[r\] = Σₖ inputs\[r\]\[k\] × panel\[k\]. Even and odd terms have separate sums, so that a single row does not
/// wait for each multiply-add in turn.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant indexes keep the sums in registers")]
fn times_a<S: Simd, E: Element>(simd: S, panel: &[[E; LANES]], inputs: &[f32], sums: &mut [[f32; LANES]]) {
    let (pairs, odd) = panel.as_chunks::<2>();
    for rows in tiles(sums.len(), tile_rows::<S>(3)) {
        with_rows!(tile_rows::<S>(3), rows.len(), |R| {
            let row = |row: usize| &inputs[(rows.start + row) * panel.len()..][..panel.len()];
            let scalars: [&[[f32; 2]]; R] = std::array::from_fn(|index| &row(index).as_chunks().0[..pairs.len()]);
            let mut tile = [[simd.splat(0.0); 2]; R];
            for (step, pair) in pairs.iter().enumerate() {
                simd.prefetch(pair.as_ptr().cast::<u8>().wrapping_add(PREFETCH_BYTES));
                for half in 0..2 {
                    let vector = E::load(simd, &pair[half]);
                    for index in 0..R {
                        let scalar = simd.splat(scalars[index][step][half]);
                        tile[index][half] = simd.mul_add(scalar, vector, tile[index][half]);
                    }
                }
            }
            for index in 0..R {
                let mut sum = simd.add(tile[index][0], tile[index][1]);
                if let [last] = odd {
                    sum = simd.mul_add(simd.splat(row(index)[panel.len() - 1]), E::load(simd, last), sum);
                }
                sums[rows.start + index] = simd.to_array(sum);
            }
        });
    }
}

/// Adds reduced rows, which are `width` apart, times one set of B. It prefetches as much from `ahead`.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant indexes keep the sums in registers")]
fn add_times_b<S: Simd, E: Element>(
    simd: S,
    set: &SetOfB,
    vectors: &[[E; LANES]],
    (inputs, width): (&[f32], usize),
    ahead: *const u8,
    sums: &mut [Sums],
) {
    let (steps, step_bytes) = (set.steps(vectors), size_of::<[[E; LANES]; SET_PANELS]>());
    for rows in tiles(sums.len(), tile_rows::<S>(SET_PANELS + 2)) {
        with_rows!(tile_rows::<S>(SET_PANELS + 2), rows.len(), |R| {
            let sums: &mut [Sums; R] = sums[rows.start..].first_chunk_mut().expect("a tile has R rows");
            let (mut tile, mut scalars) = ([[simd.splat(0.0); SET_PANELS]; R], [[inputs; SET_PANELS]; R]);
            for row in 0..R {
                for panel in 0..SET_PANELS {
                    tile[row][panel] = simd.load(&sums[row][panel]);
                    let first = (rows.start + row) * width + usize::from(set.first_ranks[panel]);
                    scalars[row][panel] = &inputs[first..][..steps.len()];
                }
            }
            for step in 0..steps.len() {
                let ahead = ahead.wrapping_add(step * step_bytes);
                (0..step_bytes).step_by(CACHE_LINE).for_each(|at| simd.prefetch(ahead.wrapping_add(at)));
                for panel in 0..SET_PANELS {
                    let vector = E::load(simd, &steps[step][panel]);
                    for row in 0..R {
                        tile[row][panel] =
                            simd.mul_add(simd.splat(scalars[row][panel][step]), vector, tile[row][panel]);
                    }
                }
            }
            for row in 0..R {
                for panel in 0..SET_PANELS {
                    sums[row][panel] = simd.to_array(tile[row][panel]);
                }
            }
        });
    }
}

/// How many rows fit the registers, if each takes this many with its share of the operands.
const fn tile_rows<S: Simd>(vectors_per_row: usize) -> usize {
    (S::FLOAT_TILE.rows * S::FLOAT_TILE.panels).div_ceil(vectors_per_row)
}
