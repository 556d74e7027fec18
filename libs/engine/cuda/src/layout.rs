//! The layout of a matrix on the device, which `formats.cuh` reads.

use gauntlet_checkpoint::quantization::Quantized;
use gauntlet_checkpoint::{self as checkpoint, Coding, Dense, Format};
use gauntlet_engine::WeightParts;
use half::bf16;
use half::slice::HalfFloatSliceExt;
use rayon::prelude::*;

use crate::params::{FORMAT_BF16, FORMAT_FP8, FORMAT_INT4, FORMAT_INT8, PRODUCT_ROWS};

const STEP_BYTES: usize = 64;
const INT4_GROUP: usize = Format::Int4.least_group();

#[derive(Clone, Copy)]
pub struct MatrixLayout {
    /// This is `None` for bf16.
    pub format: Option<Format>,
    pub outputs: usize,
    /// This is 2 for a gated matrix and 1 otherwise. The gate and the up projection are padded separately.
    pub sides: usize,
    pub inputs: usize,
}

/// A matrix packed for upload. A field that its format does not use is empty.
pub struct PackedMatrix {
    pub codes: Vec<u32>,
    pub group_scales: Vec<bf16>,
    pub row_scales: Vec<f32>,
}

/// The rows that one side of a matrix takes on the device.
pub fn padded_side(outputs: usize) -> usize {
    outputs.next_multiple_of(PRODUCT_ROWS)
}

impl MatrixLayout {
    pub fn of(stack: &[&Dense], codings: Option<&[Coding]>, gated: bool) -> Self {
        let (sides, rows) = (1 + usize::from(gated), stack.iter().map(|dense| dense.rows).sum::<usize>());
        Self {
            format: codings.map(|codings| codings[0].format),
            outputs: rows / sides,
            sides,
            inputs: stack[0].columns,
        }
    }

    pub fn format_number(self) -> usize {
        match self.format {
            None => FORMAT_BF16,
            Some(Format::Fp8) => FORMAT_FP8,
            Some(Format::Int8) => FORMAT_INT8,
            Some(Format::Int4) => FORMAT_INT4,
        }
    }

    pub fn rows(self) -> usize {
        self.sides * padded_side(self.outputs)
    }

    pub fn steps(self) -> usize {
        self.inputs.div_ceil(self.step_columns())
    }

    pub fn columns(self) -> usize {
        self.steps() * self.step_columns()
    }

    pub fn words(self) -> usize {
        self.rows() * self.steps() * STEP_BYTES / 4
    }

    pub fn group_scales(self) -> usize {
        self.rows() * self.steps() * self.step_groups()
    }

    pub fn row_scales(self) -> usize {
        if self.format == Some(Format::Fp8) { self.rows() } else { 0 }
    }

    pub fn bytes(self) -> usize {
        4 * self.words() + 2 * self.group_scales() + 4 * self.row_scales()
    }

    fn step_columns(self) -> usize {
        8 * STEP_BYTES / self.format.map_or(16, Format::bits)
    }

    fn step_groups(self) -> usize {
        self.format.map_or(0, |format| self.step_columns() / format.least_group())
    }

    /// Spreads one item for each of the stack's rows over the device's rows, with `None` for padding.
    pub fn arrange<T: Copy>(self, items: &[T]) -> impl Iterator<Item = Option<T>> {
        let padded = self.rows() / self.sides;
        items.chunks(self.outputs).flat_map(move |side| (0..padded).map(|row| side.get(row).copied()))
    }

    pub fn pack(self, parts: &WeightParts) -> PackedMatrix {
        match parts {
            WeightParts::Float(parts) => {
                let codes = self.pack_rows(&self.sources(parts, checkpoint::MappedMatrix::rows), pack_floats);
                PackedMatrix { codes, group_scales: Vec::new(), row_scales: Vec::new() }
            }
            WeightParts::Quantized(parts) => {
                let sources = self.sources(parts, |part| part.rows);
                let row_scales = sources[..self.row_scales()].iter().map(|&source| scale_at(source, 0)).collect();
                PackedMatrix {
                    codes: self.pack_rows(&sources, pack_codes),
                    group_scales: self.pack_scales(&sources),
                    row_scales,
                }
            }
        }
    }

    fn sources<T>(self, parts: &[T], rows: impl Fn(&T) -> usize) -> Vec<Option<(&T, usize)>> {
        let stacked: Vec<_> = parts.iter().flat_map(|part| (0..rows(part)).map(move |row| (part, row))).collect();
        self.arrange(&stacked).collect()
    }

    fn pack_rows<T: Sync>(self, sources: &[Option<(&T, usize)>], pack: fn(&T, usize, &mut [u32])) -> Vec<u32> {
        let mut words = vec![0; self.words()];
        let rows = words.par_chunks_mut(self.words() / self.rows()).zip(sources);
        rows.for_each(|(out, source)| source.iter().for_each(|&(part, row)| pack(part, row, out)));
        words
    }

    /// The scale of a group larger than the kernel's is repeated. Padding gets a scale of zero, so its codes do not
    /// matter.
    fn pack_scales(self, sources: &[Option<(&Quantized, usize)>]) -> Vec<bf16> {
        let (groups, mut scales) = (self.step_groups(), vec![bf16::ZERO; self.group_scales()]);
        scales.par_chunks_mut((self.rows() * groups).max(1)).enumerate().for_each(|(step, scales)| {
            for (at, scale) in scales.iter_mut().enumerate() {
                let column = (step * groups + at % groups) * self.step_columns() / groups;
                *scale = bf16::from_f32(scale_at(sources[at / groups], column));
            }
        });
        scales
    }
}

fn scale_at(source: Option<(&Quantized, usize)>, column: usize) -> f32 {
    let source = source.filter(|(part, _)| column < part.columns);
    source.map_or(0.0, |(part, row)| part.scales[row * part.groups() + column / part.coding.group])
}

fn pack_floats(part: &checkpoint::MappedMatrix, row: usize, out: &mut [u32]) {
    let mut floats = vec![0.0; part.columns()];
    part.read_row(row, &mut floats);
    bytemuck::cast_slice_mut::<_, bf16>(out)[..floats.len()].convert_from_f32_slice(&floats);
}

fn pack_codes(part: &Quantized, row: usize, out: &mut [u32]) {
    let codes = &part.codes[row * part.columns..][..part.columns];
    if part.coding.format != Format::Int4 {
        let offset = if part.coding.format == Format::Int8 { 0x80 } else { 0 };
        return bytemuck::cast_slice_mut::<_, u8>(out)
            .iter_mut()
            .zip(codes)
            .for_each(|(out, &code)| *out = code as u8 ^ offset);
    }
    for (out, step) in out.chunks_mut(STEP_BYTES / 4).zip(codes.chunks(4 * INT4_GROUP)) {
        for (index, piece) in step.chunks(8).enumerate() {
            let nibble = |(column, &code): (usize, &i8)| ((code + 8) as u32) << (column % 2 * 16 + column / 2 * 4);
            out[index % 4 * 4 + index / 4] = piece.iter().enumerate().map(nibble).sum();
        }
    }
}
