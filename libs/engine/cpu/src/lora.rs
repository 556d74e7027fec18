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
use crate::simd::{Element, LANES, Simd, dispatch, tiles, with_rows};
use crate::{Cpu, Rows};

/// The rows that one task multiplies by a panel of A.
const TASK_ROWS: usize = 16;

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
    /// One for each set of the base's matrix.
    b: Vec<SetOfB>,
}

/// For each of `ranks` rows of A, one vector for each panel. A panel that spans two matrices has the ranks of both.
struct SetOfB {
    start: u32,
    ranks: u16,
    /// The row of A at which each panel starts.
    first_ranks: [u16; SET_PANELS],
}

impl Adapter {
    pub(crate) fn pack(weights: &AdapterWeights, narrow: bool) -> Self {
        let mut all = Vec::with_capacity(weights.parameters() / LANES);
        let sites = weights.sites.iter().map(|update| update.as_ref().map(|update| Site::pack(update, &mut all)));
        let sites = sites.map(Option::unwrap_or_default).collect();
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
            site.b.push(SetOfB { start: all.len() as u32, ranks: ranks as u16, first_ranks });
            for (step, (panel, first)) in (0..ranks).flat_map(|step| repeat(step).zip(rows.iter().zip(firsts))) {
                let weight = |(own, row): (usize, &[f32])| row.get((first + step).checked_sub(own)?).copied();
                all.push(vector(|lane| panel[lane].and_then(weight)));
            }
        }
        site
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
    /// Adds the updates to one set's sums for the rows from `first_row` on.
    pub fn add_to(&self, cpu: &Cpu, set: usize, first_row: usize, sums: &mut [Sums]) {
        let (LoraUpdates { site, runs }, end, width) = (&self.updates, first_row + sums.len(), self.rows.width());
        let later = &runs[runs.partition_point(|(run, _)| run.end <= first_row)..];
        dispatch!(cpu.kernels, |simd| {
            for (run, adapter) in later.iter().take_while(|(run, _)| run.start < end) {
                let rows = run.start.max(first_row)..run.end.min(end);
                let sums = &mut sums[rows.start - first_row..rows.end - first_row];
                let (inputs, b) = (&self.rows.values()[rows.start * width..], &adapter.sites[*site].b[set]);
                with_vectors!(adapter, |vectors| add_times_b(simd, b, vectors, (inputs, width), sums));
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

/// Adds reduced rows, which are `width` apart, times one set of B. It prefetches the next set, which then arrives during
/// the base's product.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant indexes keep the sums in registers")]
fn add_times_b<S: Simd, E: Element>(
    simd: S,
    &SetOfB { start, ranks, first_ranks }: &SetOfB,
    vectors: &[[E; LANES]],
    (inputs, width): (&[f32], usize),
    sums: &mut [Sums],
) {
    let steps = &vectors[start as usize..].as_chunks::<SET_PANELS>().0[..ranks.into()];
    for rows in tiles(sums.len(), tile_rows::<S>(SET_PANELS + 2)) {
        with_rows!(tile_rows::<S>(SET_PANELS + 2), rows.len(), |R| {
            let sums: &mut [Sums; R] = sums[rows.start..].first_chunk_mut().expect("a tile has R rows");
            let (mut tile, mut scalars) = ([[simd.splat(0.0); SET_PANELS]; R], [[inputs; SET_PANELS]; R]);
            for row in 0..R {
                for panel in 0..SET_PANELS {
                    tile[row][panel] = simd.load(&sums[row][panel]);
                    let first = (rows.start + row) * width + usize::from(first_ranks[panel]);
                    scalars[row][panel] = &inputs[first..][..steps.len()];
                }
            }
            for step in 0..steps.len() {
                let ahead = steps.as_ptr().wrapping_add(step + steps.len()).cast::<u8>();
                (0..size_of_val(&steps[step]))
                    .step_by(CACHE_LINE)
                    .for_each(|at| simd.prefetch_far(ahead.wrapping_add(at)));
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
