//! A linear layer's weights, packed in panels of 16 outputs, one to a lane, so that no sum crosses lanes.

use gauntlet_checkpoint::{Activation, Dtype, Format, Storage};
use gauntlet_engine::{LinearWeights, Output, WeightParts};
use half::{bf16, f16};

use crate::Cpu;
use crate::float_gemm::FloatPanels;
use crate::integer::{Int4Panels, Int8Panels};
use crate::panels::{Panels, SET_ROWS};

pub struct Matrix {
    pub(crate) outputs: usize,
    pub(crate) columns: usize,
    pub(crate) sets: usize,
    pub(crate) packed: PackedPanels,
    /// The bias is stored in the same order as the panels' rows.
    pub(crate) bias: Option<Vec<f32>>,
    pub(crate) activation: Option<Activation>,
    /// If set, the first half of each set holds gates, and the second half the values that they multiply.
    pub(crate) gated: bool,
}

pub(crate) enum PackedPanels {
    Int8(Int8Panels),
    Int4(Int4Panels),
    Fp8(FloatPanels<i8>),
    Bf16(FloatPanels<bf16>),
    F16(FloatPanels<f16>),
    F32(FloatPanels<f32>),
}

macro_rules! with_panels {
    ($matrix:expr, |$panels:ident| $body:expr) => {
        match &$matrix.packed {
            PackedPanels::Int8($panels) => $body,
            PackedPanels::Int4($panels) => $body,
            PackedPanels::Fp8($panels) => $body,
            PackedPanels::Bf16($panels) => $body,
            PackedPanels::F16($panels) => $body,
            PackedPanels::F32($panels) => $body,
        }
    };
}
pub(crate) use with_panels;

/// Reorders rows as the panels hold them, with `None` as padding up to whole sets.
pub fn arrange<T: Copy>(rows: &[T], gated: bool) -> Vec<Option<T>> {
    let sides = if gated { 2 } else { 1 };
    let (outputs, per_set) = (rows.len() / sides, SET_ROWS / sides);
    let row = |index: usize| {
        let (side, output) = (index % SET_ROWS / per_set, index / SET_ROWS * per_set + index % per_set);
        (output < outputs).then(|| rows[side * outputs + output])
    };
    (0..outputs.div_ceil(per_set) * SET_ROWS).map(row).collect()
}

fn stacked<T>(parts: &[T], rows: impl Fn(&T) -> usize) -> Vec<(&T, usize)> {
    parts.iter().flat_map(|part| (0..rows(part)).map(move |row| (part, row))).collect()
}

impl Matrix {
    pub(crate) fn pack(cpu: &Cpu, LinearWeights { parts, bias, activation, gated }: LinearWeights) -> Self {
        let (rows, columns, packed) = match &parts {
            WeightParts::Quantized(parts) => {
                let (rows, columns) = (stacked(parts, |part| part.rows), parts[0].columns);
                let arranged = arrange(&rows, gated);
                let packed = match parts[0].coding.format {
                    Format::Int8 => PackedPanels::Int8(Int8Panels::pack(cpu, &arranged, columns)),
                    Format::Int4 => PackedPanels::Int4(Int4Panels::pack(cpu, &arranged, columns)),
                    Format::Fp8 => PackedPanels::Fp8(FloatPanels::pack_fp8(cpu, &arranged, columns)),
                };
                (rows.len(), columns, packed)
            }
            WeightParts::Float(parts) => {
                let (rows, columns) = (stacked(parts, |part| part.rows()), parts[0].columns());
                let arranged = arrange(&rows, gated);
                let all = |dtype| parts.iter().all(|part| part.storage() == Storage::Float(dtype));
                let packed = if all(Dtype::BF16) {
                    // They are bf16 already, so there is nothing to round.
                    let narrow = |weight: f32| bf16::from_bits((weight.to_bits() >> 16) as u16);
                    PackedPanels::Bf16(FloatPanels::pack(cpu, &arranged, columns, narrow))
                } else if all(Dtype::F16) {
                    PackedPanels::F16(FloatPanels::pack(cpu, &arranged, columns, f16::from_f32))
                } else {
                    PackedPanels::F32(FloatPanels::pack(cpu, &arranged, columns, |weight| weight))
                };
                (rows.len(), columns, packed)
            }
        };
        let bias = bias.map(|bias| arrange(&bias, gated).into_iter().map(Option::unwrap_or_default).collect());
        let outputs = if gated { rows / 2 } else { rows };
        Self { outputs, columns, sets: rows.div_ceil(SET_ROWS), packed, bias, activation, gated }
    }

    pub(crate) fn read_row(&self, row: usize, scale: f32, mode: Output, out: &mut [f32]) {
        if mode == Output::Replace {
            out.fill(0.0);
        }
        with_panels!(self, |panels| panels.add_row(row, scale, out));
    }
}
