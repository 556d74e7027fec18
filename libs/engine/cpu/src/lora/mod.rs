//! Low-rank updates, in two halves. Before a product, each row is multiplied by its adapter's A. The product's epilogue
//! then multiplies those few numbers by B, and adds the result to sums that are still in the cache.

mod kernels;

use std::array::from_fn;
use std::cell::RefCell;
use std::ops::Range;

use gauntlet_checkpoint::{AdapterWeights, StackUpdate};
use gauntlet_engine::LoraUpdates;

use self::kernels::{Step, add_times_b, times_a};
use crate::arena::Array;
use crate::matrix::arrange;
use crate::panels::{SET_PANELS, Sums};
use crate::pool::Disjoint;
use crate::prefetch::PrefetchQueue;
use crate::simd::{LANES, dispatch, tiles};
use crate::{Cpu, Rows};

/// The rows that one task multiplies by a panel of A.
const TASK_ROWS: usize = 16;

/// While B is applied to one run, that of the run this far ahead moves to the first-level cache.
const RUNS_AHEAD: usize = 2;

pub struct Adapter {
    vectors: Vectors,
    sites: Vec<Site>,
}

/// All of an adapter's factors, in panels of 16 rows, one to a lane. They are indexed by [`Step`].
enum Vectors {
    Narrow(Array<Step<i8>>),
    Wide(Array<Step<f32>>),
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
    /// For each panel of A, its first step and its rows' scales. A panel has one vector for each column.
    a: Vec<(usize, [f32; LANES])>,
    /// Runs of B's sets that are laid out alike, each as its first set's index and layout. A table of every set would
    /// miss the cache for each adapter of a mixed batch.
    b: Vec<(usize, SetOfB)>,
    /// The number of sets, which is that of the base's matrix.
    sets: usize,
    /// The steps of A at the next site that has any.
    next_a: Range<usize>,
}

/// One step for each of `ranks` rows of A, with a vector for each panel. A panel that spans two matrices has the ranks
/// of both.
#[derive(Clone, Copy, PartialEq)]
struct SetOfB {
    start: usize,
    ranks: u16,
    /// The row of A at which each panel starts.
    first_ranks: [u16; SET_PANELS],
}

impl SetOfB {
    #[inline(always)]
    fn steps<'a, Weight>(&self, all: &'a [Step<Weight>]) -> &'a [Step<Weight>] {
        &all[self.start..][..self.ranks.into()]
    }
}

impl Adapter {
    pub(crate) fn pack(weights: &AdapterWeights, narrow: bool) -> Self {
        let mut all = Vec::with_capacity(weights.parameters() / LANES / SET_PANELS);
        let mut pack = |update: &StackUpdate| match narrow {
            true => Site::pack(&update.in_int8(), &mut all),
            false => Site::pack(update, &mut all),
        };
        let mut sites = Vec::from_iter(weights.sites.iter().map(|it| it.as_ref().map(&mut pack).unwrap_or_default()));
        let mut next_a = 0..0;
        for site in sites.iter_mut().rev() {
            site.next_a = next_a.clone();
            next_a = site.a.first().zip(site.b.first()).map_or(next_a, |(a, b)| a.0..b.1.start);
        }
        let vectors = match narrow {
            true => Vectors::Narrow(Array::of(all.iter().map(|step| step.map(|vector| vector.map(|code| code as i8))))),
            false => Vectors::Wide(Array::of(all.into_iter())),
        };
        Self { vectors, sites }
    }
}

impl Site {
    fn pack(update: &StackUpdate, all: &mut Vec<Step<f32>>) -> Self {
        let mut site = Self::default();
        for rows in Vec::from_iter(update.a_rows()).chunks(LANES) {
            site.a.push((all.len(), from_fn(|lane| rows.get(lane).map_or(0.0, |row| row.1))));
            let weight = |column: usize, lane: usize| rows.get(lane)?.0.get(column).copied();
            all.extend((0..update.columns).step_by(SET_PANELS).map(|first| step(|at, lane| weight(first + at, lane))));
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
            let weight = |rank: usize, panel: usize, lane: usize| {
                let (own, row) = rows[panel][lane]?;
                row.get((firsts[panel] + rank).checked_sub(own)?).copied()
            };
            all.extend((0..ranks).map(|rank| step(|panel, lane| weight(rank, panel, lane))));
        }
        site
    }

    #[inline(always)]
    fn set_of_b(&self, set: usize) -> SetOfB {
        let (first, layout) = self.b.iter().rfind(|(first, _)| *first <= set).expect("the first run starts at set 0");
        SetOfB { start: layout.start + (set - first) * usize::from(layout.ranks), ..*layout }
    }
}

/// `weight` takes a vector's index in the step and a lane. It gives `None` for padding.
fn step(weight: impl Fn(usize, usize) -> Option<f32>) -> Step<f32> {
    from_fn(|vector| from_fn(|lane| weight(vector, lane).unwrap_or_default()))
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
                let vectors = &vectors[*start..][..input.width().div_ceil(SET_PANELS)];
                dispatch!(cpu.kernels, |simd| times_a(simd, vectors, (inputs, input.width()), sums));
            });
            for (at, sums) in rows.clone().map(|row| row * panels + panel).zip(sums) {
                // SAFETY: no other task has both this row and this panel.
                #[allow(unsafe_code)]
                let out = unsafe { out.part(at..at + 1) };
                out[0] = from_fn(|lane| sums[lane] * scales[lane]);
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
                with_vectors!(adapter, |vectors| add_times_b(
                    simd,
                    b.steps(vectors),
                    b.first_ranks,
                    (inputs, width),
                    ahead,
                    sums
                ));
            }
        });
    }
}
