//! Low-rank updates, in two halves. Before a product, each row is multiplied by its adapter's A. The product's epilogue
//! then multiplies those few numbers by B, and adds the result to sums that are still in the cache.

use std::cell::RefCell;
use std::ops::Range;

use gauntlet_checkpoint::{AdapterWeights, StackUpdate};
use gauntlet_engine::LoraUpdates;
use half::bf16;

use crate::arena::Array;
use crate::matrix::arrange;
use crate::panels::{SET_PANELS, Sums};
use crate::pool::Disjoint;
use crate::simd::{Element, LANES, Simd, dispatch, tiles, with_rows};
use crate::{Cpu, Rows};

/// The rows that one task multiplies by a panel of A.
const TASK_ROWS: usize = 16;
/// A set's part of B is about this long at rank 16, so the next set's arrives while this one is in use.
const PREFETCH_BYTES: usize = 2048;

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
    /// One for each panel of the base's matrix.
    b: Vec<PanelOfB>,
}

/// One vector for each of `ranks`, which are rows of A. A panel that spans two matrices has the ranks of both.
struct PanelOfB {
    start: u32,
    ranks: Range<u16>,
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
            site.a.push((all.len(), std::array::from_fn(|lane| rows.get(lane).map_or(0.0, |row| row.1))));
            append_panel(all, update.columns, rows.iter().map(|(row, _)| (0, *row)));
        }
        for rows in arrange(&update.b_rows(), update.gated).chunks(LANES) {
            let changed = || rows.iter().flatten().filter(|(_, row)| !row.is_empty());
            let first = changed().map(|(first, _)| *first).min().unwrap_or(0);
            let end = changed().map(|(first, row)| first + row.len()).max().unwrap_or(0);
            site.b.push(PanelOfB { start: all.len() as u32, ranks: first as u16..end as u16 });
            let rows = rows.iter().map(|row| row.unwrap_or_default());
            append_panel(all, end - first, rows.map(|(own, row)| (own.saturating_sub(first), row)));
        }
        site
    }
}

/// Appends `length` vectors. Each of `rows` fills one lane, from the given vector on.
fn append_panel<'a>(all: &mut Vec<[f32; LANES]>, length: usize, rows: impl Iterator<Item = (usize, &'a [f32])>) {
    let start = all.len();
    all.resize(start + length, [0.0; LANES]);
    for (lane, (first, row)) in rows.enumerate() {
        all[start + first..].iter_mut().zip(row).for_each(|(vector, &weight)| vector[lane] = weight);
    }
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
                dispatch!(cpu.kernels, |simd| add_products(simd, vectors, (inputs, input.width()), (&mut *sums, 1)));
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
        for (run, adapter) in later.iter().take_while(|(run, _)| run.start < end) {
            let rows = run.start.max(first_row)..run.end.min(end);
            let sums = sums[rows.start - first_row..rows.end - first_row].as_flattened_mut();
            let inputs = &self.rows.values()[rows.start * width..];
            let panels = &adapter.sites[*site].b[set * SET_PANELS..][..SET_PANELS];
            with_vectors!(adapter, |vectors| dispatch!(cpu.kernels, |simd| {
                for (panel, PanelOfB { start, ranks }) in panels.iter().enumerate() {
                    let (vectors, inputs) = (&vectors[*start as usize..][..ranks.len()], &inputs[ranks.start.into()..]);
                    add_products(simd, vectors, (inputs, width), (&mut sums[panel..], SET_PANELS));
                }
            }));
        }
    }
}

/// sums\[r\] += Σₖ inputs\[r\]\[k\] × vectors\[k\]. `inputs` and `sums` each come with the distance between their rows.
///
/// Even and odd terms have separate sums, so that a single row does not wait for each multiply-add in turn.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant indexes keep the sums in registers")]
fn add_products<S: Simd, E: Element>(
    simd: S,
    vectors: &[[E; LANES]],
    (inputs, input_stride): (&[f32], usize),
    (sums, sum_stride): (&mut [[f32; LANES]], usize),
) {
    let (pairs, odd) = vectors.as_chunks::<2>();
    for rows in tiles(sums.len().div_ceil(sum_stride), tile_rows::<S>()) {
        with_rows!(tile_rows::<S>(), rows.len(), |R| {
            let row = |row: usize| &inputs[(rows.start + row) * input_stride..][..vectors.len()];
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
                    sum = simd.mul_add(simd.splat(row(index)[vectors.len() - 1]), E::load(simd, last), sum);
                }
                let out = &mut sums[(rows.start + index) * sum_stride];
                *out = simd.to_array(simd.add(simd.load(out), sum));
            }
        });
    }
}

/// A row takes two vectors of sums, and the other registers are left for the operands.
const fn tile_rows<S: Simd>() -> usize {
    (S::FLOAT_TILE.rows * S::FLOAT_TILE.panels).div_ceil(3)
}
