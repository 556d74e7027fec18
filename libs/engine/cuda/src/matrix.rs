//! A linear layer on the device.

use bytemuck::Pod;
use gauntlet_checkpoint::{Activation, Format};
use gauntlet_engine::{Fault, Linear, LinearWeights};
use half::bf16;

use crate::driver::DeviceBuffer;
use crate::layout::MatrixLayout;
use crate::params::{FillRandomly, MOST_THREADS, PackedWeights};
use crate::step::Step;

/// It may hold several matrices of one layout end to end, as it does for a layer's experts.
pub struct Matrix {
    pub(crate) layout: MatrixLayout,
    pub(crate) activation: Option<Activation>,
    pub(crate) bias: DeviceBuffer,
    codes: DeviceBuffer,
    group_scales: DeviceBuffer,
    row_scales: DeviceBuffer,
}

fn layout_of(linear: &Linear) -> MatrixLayout {
    MatrixLayout::of(&Vec::from_iter(&linear.stack), linear.codings.as_deref(), linear.gated)
}

impl Matrix {
    /// Makes room for `count` matrices like `linear`, which [`Self::upload`] fills.
    pub(crate) fn allocate(step: &Step, linear: &Linear, count: usize) -> Result<Self, Fault> {
        let (layout, has_bias) = (layout_of(linear), linear.stack.iter().any(|dense| dense.bias));
        let room = |bytes: usize| {
            let mut buffer = DeviceBuffer::default();
            buffer.take::<u8>(&step.context, count * bytes).map(|_| buffer)
        };
        Ok(Self {
            layout,
            activation: linear.activation,
            bias: room(if has_bias { size_of::<f32>() * layout.rows() } else { 0 })?,
            codes: room(size_of::<u32>() * layout.words())?,
            group_scales: room(size_of::<bf16>() * layout.group_scales())?,
            row_scales: room(size_of::<f32>() * layout.row_scales())?,
        })
    }

    pub(crate) fn upload(&self, step: &mut Step, index: usize, weights: &LinearWeights) -> Result<(), Fault> {
        let packed = self.layout.pack(&weights.parts);
        let bias = self.layout.arrange(weights.bias.as_deref().unwrap_or_default()).map(Option::unwrap_or_default);
        send(step, &Vec::from_iter(bias), &self.bias, index)?;
        send(step, &packed.codes, &self.codes, index)?;
        send(step, &packed.group_scales, &self.group_scales, index)?;
        send(step, &packed.row_scales, &self.row_scales, index)
    }

    /// Generates random weights on the device, scaled so that outputs are about as large as inputs.
    pub(crate) fn random(step: &mut Step, linear: &Linear, count: usize) -> Result<Self, Fault> {
        let (layout, activation) = (layout_of(linear), linear.activation);
        let size = |usual_code: f32| 1.0 / (usual_code * (layout.inputs as f32).sqrt());
        let twice = |value: f32| u32::from(bf16::from_f32(value).to_bits()) * 0x1_0001;
        let (random_bits, set_bits, scale) = match layout.format {
            None => (0x807f_807f, twice(size(1.0)) & 0x7f80_7f80, 0.0),
            // With the exponent's highest bit clear, no code is NaN.
            Some(Format::Fp8) => (0xbfbf_bfbf, 0, size(0.6)),
            Some(Format::Int8) => (u32::MAX, 0, size(74.0)),
            // Only odd codes are used, because their mean is zero.
            Some(Format::Int4) => (u32::MAX, 0x1111_1111, size(4.6)),
        };
        let matrix = Self {
            layout,
            activation,
            bias: DeviceBuffer::default(),
            codes: filled(step, count * layout.words(), random_bits, set_bits)?,
            group_scales: filled(step, count * layout.group_scales() / 2, 0, twice(scale))?,
            row_scales: filled(step, count * layout.row_scales(), 0, scale.to_bits())?,
        };
        step.start().map(|()| matrix)
    }

    pub(crate) fn weights(&self) -> PackedWeights {
        PackedWeights {
            codes: self.codes.start(),
            group_scales: self.group_scales.start(),
            row_scales: self.row_scales.start(),
            format: self.layout.format_number(),
            rows: self.layout.rows(),
            columns: self.layout.columns(),
        }
    }
}

/// Sends `items` to the `index`-th place of that size in `buffer`.
fn send<T: Pod>(step: &mut Step, items: &[T], buffer: &DeviceBuffer, index: usize) -> Result<(), Fault> {
    step.transfers.send(bytemuck::cast_slice(items), buffer.start::<T>().plus(index * items.len()).cast())
}

pub fn filled(step: &mut Step, count: usize, random_bits: u32, set_bits: u32) -> Result<DeviceBuffer, Fault> {
    let mut buffer = DeviceBuffer::default();
    let words = buffer.take(&step.context, count)?;
    if count > 0 {
        let fill = FillRandomly { words, count: count as u64, seed: step.number as u32, random_bits, set_bits };
        step.kernel(
            "fill_randomly",
            [count.div_ceil(MOST_THREADS).min(step.multiprocessors), 1, 1],
            MOST_THREADS,
            &fill,
        );
    }
    Ok(buffer)
}
