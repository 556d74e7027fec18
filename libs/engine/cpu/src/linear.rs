//! Linear layers. A task multiplies a band of input rows by a set of four panels at a time. It applies the epilogue
//! (bias, activation, gate and residual) while those outputs are still in the cache.

use std::cell::RefCell;
use std::ops::Range;

use gauntlet_engine::{NormWeights, Output};

use crate::buffer::AlignedBuffer;
use crate::elementwise::{activate, normalize};
use crate::lora::Reduced;
use crate::matrix::{Matrix, PackedPanels, with_panels};
use crate::panels::{Band, Panels, RowTerms, SET_PANELS, SET_ROWS, Sums};
use crate::pool::Disjoint;
use crate::prefetch::PrefetchQueue;
use crate::rows::rows_per_task;
use crate::simd::{LANES, Simd, dispatch, dispatch_integers};
use crate::{Cpu, Rows};

const GATED_ROWS: usize = SET_ROWS / 2;
/// The most input rows in a band: enough to repay unpacking a set, and few enough to stay in the L2 cache.
const BAND_ROWS: usize = 132;
/// This is enough tasks for threads to finish together, and few enough that each reads long runs of weights.
const TASKS_PER_THREAD: usize = 12;

/// Dispatches a kernel of the weight format `$panels`.
macro_rules! dispatch_for {
    ($panels:ty, $kernels:expr, |$simd:ident| $body:expr) => {
        if const { <$panels>::IN_INTEGERS } {
            dispatch_integers!($kernels, |$simd| $body)
        } else {
            dispatch!($kernels, |$simd| $body)
        }
    };
}

thread_local! {
    static INPUTS: RefCell<(AlignedBuffer<u8>, Vec<RowTerms>)> = RefCell::default();
    static NORMALIZED: RefCell<AlignedBuffer<f32>> = RefCell::default();
    static TASK: RefCell<(AlignedBuffer<u8>, PrefetchQueue)> = RefCell::default();
}

/// Rows to multiply, and the norm that they go through first.
#[derive(Clone, Copy)]
pub struct Input<'a> {
    pub rows: &'a Rows,
    pub norm: Option<&'a NormWeights<Rows>>,
    /// If set, output row i is the product of input row `sources[i]`.
    pub sources: Option<&'a [u32]>,
    /// Adapters' updates to some of the rows.
    pub updates: Option<&'a Reduced<'a>>,
}

impl<'a> From<&'a Rows> for Input<'a> {
    fn from(rows: &'a Rows) -> Self {
        Self { rows, norm: None, sources: None, updates: None }
    }
}

impl Input<'_> {
    #[inline(always)]
    fn row(&self, output: usize) -> &[f32] {
        self.rows.row(self.sources.map_or(output, |sources| sources[output] as usize))
    }
}

/// Consecutive output rows that one matrix gives.
struct Product<'a> {
    matrix: &'a Matrix,
    rows: Range<usize>,
    /// Where its prepared inputs are.
    bytes: Range<usize>,
}

pub fn apply(cpu: &Cpu, input: Input<'_>, matrix: &Matrix, mode: Output, out: &mut Rows) {
    apply_grouped(cpu, input, [(matrix, 0..input.rows.count())], mode, out);
}

/// Multiplies each group of rows by a matrix of its own, with all their tasks in one parallel loop. The groups follow
/// each other with no gaps, and the matrices have one shape.
pub fn apply_grouped<'a>(
    cpu: &Cpu,
    input: Input<'_>,
    groups: impl IntoIterator<Item = (&'a Matrix, Range<usize>)>,
    mode: Output,
    out: &mut Rows,
) {
    let mut end = 0;
    let products = Vec::from_iter(groups.into_iter().map(|(matrix, rows)| {
        assert_eq!(input.rows.width(), matrix.columns);
        let start = end;
        end += rows.len() * with_panels!(matrix, |panels| prepared_bytes(panels, matrix.columns));
        Product { matrix, rows, bytes: start..end }
    }));
    let last = products.last().expect("there is a group");
    let out = Disjoint::new(out.reshape(last.rows.end, last.matrix.outputs));
    INPUTS.with_borrow_mut(|(bytes, terms)| {
        terms.resize(last.rows.end, RowTerms::default());
        prepare_all(cpu, input, &products, bytes.take(end), terms);
        multiply_all(cpu, &products, bytes.get(end), terms, input.updates, mode, &out);
    });
}

fn prepared_bytes<P: Panels>(_: &P, columns: usize) -> usize {
    columns.div_ceil(P::SEGMENT) * size_of::<P::Segment>()
}

fn prepare_all(cpu: &Cpu, input: Input<'_>, products: &[Product<'_>], bytes: &mut [u8], terms: &mut [RowTerms]) {
    let (places, per_task) = (Disjoint::new(bytes), rows_per_task(input.rows.width()));
    cpu.pool.each_chunk(terms, per_task, |task, terms| {
        let (start, end) = (task * per_task, task * per_task + terms.len());
        let first = products.partition_point(|product| product.rows.end <= start);
        for product in products[first..].iter().take_while(|product| product.rows.start < end) {
            let rows = product.rows.start.max(start)..product.rows.end.min(end);
            let terms = &mut terms[rows.start - start..rows.end - start];
            let task = PrepareTask { input, product, first_row: rows.start, places: &places };
            with_panels!(product.matrix, |panels| task.run(cpu, panels, terms));
        }
    });
}

struct PrepareTask<'a> {
    input: Input<'a>,
    product: &'a Product<'a>,
    first_row: usize,
    places: &'a Disjoint<'a, u8>,
}

impl PrepareTask<'_> {
    fn run<P: Panels>(&self, cpu: &Cpu, _: &P, terms: &mut [RowTerms]) {
        NORMALIZED.with_borrow_mut(|spare| {
            let spare = spare.take(self.input.rows.width());
            dispatch_for!(P, cpu.kernels, |simd| self.run_with::<_, P>(simd, spare, terms));
        });
    }

    #[inline(always)]
    fn run_with<S: Simd, P: Panels>(&self, simd: S, spare: &mut [f32], terms: &mut [RowTerms]) {
        let (Product { rows, bytes, .. }, size) = (self.product, size_of::<P::Segment>());
        for (row, terms) in (self.first_row..).zip(terms) {
            let mut values = self.input.row(row);
            // A later row is prefetched, because it may be in another core's cache.
            let ahead = self.input.row((row + 2).min(rows.end - 1)).as_ptr();
            if let Some(norm) = self.input.norm {
                normalize(simd, values, norm, Output::Replace, spare);
                values = spare;
            }
            let (first, stride) = (bytes.start + (row - rows.start) * size, rows.len() * size);
            *terms = P::prepare(simd, values, ahead, |segment, inputs| {
                let place = first + segment * stride;
                // SAFETY: no other task has this row.
                #[allow(unsafe_code)]
                let out = unsafe { self.places.part(place..place + size) };
                out.copy_from_slice(bytemuck::bytes_of(&inputs));
            });
        }
    }
}

fn multiply_all(
    cpu: &Cpu,
    products: &[Product<'_>],
    bytes: &[u8],
    terms: &[RowTerms],
    updates: Option<&Reduced<'_>>,
    mode: Output,
    out: &Disjoint<'_, f32>,
) {
    let share = |index: usize, parts: usize, total: usize| index * total / parts..(index + 1) * total / parts;
    let bands = Vec::from_iter(products.iter().flat_map(|product| {
        let count = product.rows.len().div_ceil(BAND_ROWS);
        (0..count).map(move |band| (product, share(band, count, product.rows.len())))
    }));
    let sets = products[0].matrix.sets;
    let stripes = sets.min((cpu.pool.threads() * TASKS_PER_THREAD).div_ceil(bands.len().max(1)));
    cpu.pool.run(bands.len() * stripes, |task| {
        let ((product, rows), stripe) = (&bands[task / stripes], share(task % stripes, stripes, sets));
        let task = MultiplyTask {
            target: Target { matrix: product.matrix, updates, mode, out },
            product,
            bytes: &bytes[product.bytes.clone()],
            first_row: rows.start,
            terms: &terms[product.rows.clone()][rows.clone()],
        };
        with_panels!(product.matrix, |panels| task.run(cpu, panels, stripe));
    });
}

/// One band of a product's rows.
struct MultiplyTask<'a> {
    target: Target<'a>,
    product: &'a Product<'a>,
    bytes: &'a [u8],
    /// This counts from the product's first row.
    first_row: usize,
    terms: &'a [RowTerms],
}

impl MultiplyTask<'_> {
    fn run<P: Panels>(&self, cpu: &Cpu, panels: &P, sets: Range<usize>) {
        let (&Self { first_row, terms, .. }, rows) = (self, &self.product.rows);
        let band = Band { segments: bytemuck::cast_slice(self.bytes), all_rows: rows.len(), first_row, terms };
        let own_rows = rows.start + first_row..rows.start + first_row + terms.len();
        TASK.with_borrow_mut(|(scratch, wanted)| {
            for set in sets {
                wanted.clear();
                if let Some(updates) = self.target.updates {
                    updates.want(set, &own_rows, wanted);
                }
                let finish = |row, sums: &mut [Sums]| self.target.finish(cpu, set, own_rows.start + row, sums);
                dispatch_for!(P, cpu.kernels, |simd| panels.multiply(simd, set, &band, scratch, wanted, &finish));
            }
        });
    }
}

struct Target<'a> {
    matrix: &'a Matrix,
    updates: Option<&'a Reduced<'a>>,
    mode: Output,
    out: &'a Disjoint<'a, f32>,
}

impl Target<'_> {
    /// This is separate from the kernels, so that it is compiled once rather than for each format.
    fn finish(&self, cpu: &Cpu, set: usize, first_row: usize, sums: &mut [Sums]) {
        self.updates.into_iter().for_each(|updates| updates.add_to(cpu, set, first_row, sums));
        dispatch!(cpu.kernels, |simd| self.finish_with(simd, set, first_row, sums));
    }

    #[inline(always)]
    fn finish_with<S: Simd>(&self, simd: S, set: usize, first_row: usize, sums: &mut [Sums]) {
        let Matrix { outputs, ref bias, activation, gated, .. } = *self.matrix;
        let panels = if gated { SET_PANELS / 2 } else { SET_PANELS };
        if let Some(bias) = bias {
            for sums in sums.iter_mut() {
                add(simd, &bias[set * SET_ROWS..][..SET_ROWS], sums.as_flattened_mut());
            }
        }
        if let Some(activation) = activation {
            activate(simd, activation, sums, panels);
        }
        let start = first_row * outputs + set * panels * LANES;
        match (outputs - set * panels * LANES, gated) {
            (SET_ROWS.., false) => self.put::<S, SET_PANELS>(simd, start, SET_ROWS, sums),
            (GATED_ROWS.., true) => self.put::<S, { SET_PANELS / 2 }>(simd, start, GATED_ROWS, sums),
            (last_few, false) => self.put::<S, SET_PANELS>(simd, start, last_few, sums),
            (last_few, true) => self.put::<S, { SET_PANELS / 2 }>(simd, start, last_few, sums),
        }
    }

    /// Writes `width` outputs of each row. If `PANELS` is half a set, the layer is gated, and the two halves are
    /// multiplied.
    #[inline(always)]
    fn put<S: Simd, const PANELS: usize>(&self, simd: S, start: usize, width: usize, sums: &[Sums]) {
        let (outputs, adds) = (self.matrix.outputs, self.mode == Output::Add);
        let next_tile = sums.len() * outputs;
        for (row, sums) in sums.iter().enumerate() {
            let start = start + row * outputs;
            // SAFETY: no other task has both this row and this set.
            #[allow(unsafe_code)]
            let out = unsafe { self.out.part(start..start + width) };
            for (panel, out) in out.chunks_mut(LANES).enumerate().take(PANELS) {
                simd.prefetch(self.out.address(start + next_tile + panel * LANES));
                let mut value = simd.load(&sums[panel]);
                if PANELS < SET_PANELS {
                    value = simd.mul(value, simd.load(&sums[panel + PANELS]));
                }
                simd.write(if adds { simd.add(simd.read(out), value) } else { value }, out);
            }
        }
    }
}

#[inline(always)]
fn add<S: Simd>(simd: S, values: &[f32], out: &mut [f32]) {
    for (out, values) in out.chunks_mut(LANES).zip(values.as_chunks().0) {
        simd.write(simd.add(simd.read(out), simd.load(values)), out);
    }
}
