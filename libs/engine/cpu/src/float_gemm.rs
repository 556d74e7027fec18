//! Float weights, and the float kernel that attention uses too.

use gauntlet_checkpoint::MappedMatrix;
use gauntlet_checkpoint::quantization::Quantized;

use crate::Cpu;
use crate::arena::Array;
use crate::buffer::AlignedBuffer;
use crate::panels::{Band, EpilogueFn, Panels, RowTerms, SET_PANELS, SET_ROWS, Sums};
use crate::prefetch::PrefetchQueue;
use crate::simd::portable::Portable;
use crate::simd::{Element, FP8_DIVISOR, LANES, Simd, tiles, with_rows};

pub type Square<E> = [[E; LANES]; LANES];

/// Sums in registers. Only as many vectors of a row are used as the tile has panels.
pub type FloatTile<S, const R: usize> = [[<S as Simd>::Floats; 2]; R];

/// tile\[r\]\[p\] += Σₖ scalars(r)\[k\] × squares\[p\]\[k\], for each k below `steps` in order.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant indexes keep the sums in registers")]
pub fn accumulate<'a, S: Simd, E: Element, const R: usize>(
    simd: S,
    tile: &mut FloatTile<S, R>,
    scalars: impl Fn(usize) -> &'a [f32; LANES],
    squares: [&Square<E>; 2],
    steps: usize,
) {
    for step in 0..steps.min(LANES) {
        let vectors = [E::load(simd, &squares[0][step]), E::load(simd, &squares[1][step])];
        for row in 0..R {
            for panel in 0..S::FLOAT_TILE.panels {
                tile[row][panel] = simd.mul_add(simd.splat(scalars(row)[step]), vectors[panel], tile[row][panel]);
            }
        }
    }
}

/// Returns the indexes for a tile's two panels, starting at `first`. If there is no second item, or the tile has only
/// one panel, both are `first`. That repeats some work, but saves the kernel a special case.
#[inline(always)]
pub fn pair<S: Simd>(first: usize, end: usize) -> [usize; 2] {
    [first, (first + S::FLOAT_TILE.panels).min(end) - 1]
}

/// Float weights, stored as one square for each panel and each 16 columns. A square has one vector for each column.
pub struct FloatPanels<E> {
    squares: Array<Square<E>>,
    segments: usize,
    /// One scale for each row. They are all 1 unless the weights are fp8.
    scales: Vec<f32>,
}

impl FloatPanels<i8> {
    pub fn pack_fp8(cpu: &Cpu, rows: &[Option<(&Quantized, usize)>], columns: usize) -> Self {
        let scale =
            |row: &Option<(&Quantized, usize)>| row.map_or(0.0, |(matrix, row)| matrix.scales[row] * FP8_DIVISOR);
        let read = |(matrix, row): (&Quantized, usize), out: &mut [i8]| {
            out.copy_from_slice(&matrix.codes[row * columns..][..columns]);
        };
        Self { scales: rows.iter().map(scale).collect(), ..Self::fill(cpu, rows, columns, read, |code| code) }
    }
}

impl<E: Element> FloatPanels<E> {
    pub fn pack(
        cpu: &Cpu,
        rows: &[Option<(&MappedMatrix, usize)>],
        columns: usize,
        convert: impl Fn(f32) -> E + Sync,
    ) -> Self {
        Self::fill(cpu, rows, columns, |(matrix, row), out| matrix.read_row(row, out), convert)
    }

    fn fill<Row: Copy + Sync, T: Copy + Default>(
        cpu: &Cpu,
        rows: &[Option<Row>],
        columns: usize,
        read: impl Fn(Row, &mut [T]) + Sync,
        convert: impl Fn(T) -> E + Sync,
    ) -> Self {
        let segments = columns.div_ceil(LANES);
        let mut squares = cpu.arena.zeros::<Square<E>>(rows.len() / LANES * segments);
        cpu.pool.each_chunk(&mut squares, segments, |panel, squares| {
            let mut weights = vec![T::default(); columns];
            for (lane, row) in rows[panel * LANES..][..LANES].iter().enumerate() {
                let Some(row) = row else { continue };
                read(*row, &mut weights);
                let vectors = squares.as_flattened_mut().iter_mut();
                vectors.zip(&weights).for_each(|(vector, &weight)| vector[lane] = convert(weight));
            }
        });
        Self { squares, segments, scales: vec![1.0; rows.len()] }
    }

    #[inline(always)]
    fn panel(&self, panel: usize) -> &[Square<E>] {
        &self.squares[panel * self.segments..][..self.segments]
    }
}

impl<E: Element> Panels for FloatPanels<E> {
    type Segment = [f32; LANES];
    const SEGMENT: usize = LANES;

    #[inline(always)]
    fn prepare<S: Simd>(simd: S, row: &[f32], _: *const f32, put: impl Fn(usize, Self::Segment)) -> RowTerms {
        for (segment, inputs) in row.chunks(LANES).enumerate() {
            put(segment, simd.to_array(simd.read(inputs)));
        }
        RowTerms::default()
    }

    #[inline(always)]
    fn multiply<S: Simd>(
        &self,
        simd: S,
        set: usize,
        band: &Band<'_, Self::Segment>,
        scratch: &mut AlignedBuffer<u8>,
        wanted: &mut PrefetchQueue,
        finish: EpilogueFn<'_>,
    ) {
        let sums: &mut [Sums] = bytemuck::cast_slice_mut(scratch.take(band.rows() * size_of::<Sums>()));
        let scales = &self.scales[set * SET_ROWS..].as_chunks().0[..SET_PANELS];
        wanted.spread_over(SET_PANELS / S::FLOAT_TILE.panels * sums.len().div_ceil(S::FLOAT_TILE.rows));
        for first in (0..SET_PANELS).step_by(S::FLOAT_TILE.panels) {
            let [left, right] = pair::<S>(first, SET_PANELS).map(|panel| self.panel(set * SET_PANELS + panel));
            for rows in tiles(sums.len(), S::FLOAT_TILE.rows) {
                wanted.issue(simd);
                with_rows!(S::FLOAT_TILE.rows, rows.len(), |R| {
                    let mut tile = [[simd.splat(0.0); 2]; R];
                    for (segment, (left, right)) in left.iter().zip(right).enumerate() {
                        let inputs = band.tile::<R>(segment, rows.start);
                        accumulate(simd, &mut tile, |row| &inputs[row], [left, right], LANES);
                    }
                    for (sums, vectors) in sums[rows.start..][..R].iter_mut().zip(tile) {
                        for panel in 0..S::FLOAT_TILE.panels {
                            sums[first + panel] =
                                simd.to_array(simd.mul(vectors[panel], simd.load(&scales[first + panel])));
                        }
                    }
                });
            }
        }
        finish(0, sums);
    }

    fn add_row(&self, row: usize, factor: f32, out: &mut [f32]) {
        for (square, out) in self.panel(row / LANES).iter().zip(out.chunks_mut(LANES)) {
            let weights = E::load(Portable, &square.each_ref().map(|column| column[row % LANES]));
            out.iter_mut().zip(weights).for_each(|(out, weight)| *out += weight * self.scales[row] * factor);
        }
    }
}
