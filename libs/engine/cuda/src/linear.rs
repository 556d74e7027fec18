//! A linear layer takes three launches: round the inputs, multiply, and apply the epilogue to the sums. The first and
//! the last are fused with neighbouring row operations. This table shows which kernel multiplies:
//!
//! | Weights | Few tokens | Many |
//! |---|---|---|
//! | bf16 | cuBLASLt | cuBLASLt |
//! | fp8, from `sm_89` | cuBLASLt, with fp8 inputs | The same |
//! | int4, int8, and fp8 below `sm_89` | Ours, which decodes in registers | Decoded to bf16 for cuBLASLt |

use gauntlet_checkpoint::{Activation, Format};
use gauntlet_engine::{Fault, Output};
use half::bf16;

use crate::driver::{BlasCall, BlasShape, DeviceBuffer};
use crate::encoding::Ptr;
use crate::fusion::RowOp;
use crate::launcher::Launch;
use crate::params::{self, Encode, Epilogue, Expand, PRODUCT_ROWS, PRODUCT_THREADS, Product, WARP};
use crate::step::Step;
use crate::{FastPath, Matrix, Rows};

/// Up to this many tokens, our kernel is used. It reads the weights once for every 32 tokens, whereas decoding them for
/// cuBLASLt moves 5 to 8 times their bytes.
const FEW_TOKENS: usize = 128;
/// The kernels' names, by format and then for 8, 16 and 32 tokens at a time.
const PRODUCTS: [[&str; 3]; 4] = [
    ["product_bf16_8", "product_bf16_16", "product_bf16_32"],
    ["product_fp8_8", "product_fp8_16", "product_fp8_32"],
    ["product_int8_8", "product_int8_16", "product_int8_32"],
    ["product_int4_8", "product_int4_16", "product_int4_32"],
];
pub const PRODUCT_WARPS: usize = PRODUCT_THREADS / WARP;
/// Columns are split until there are this many blocks for each multiprocessor, or a warp has only two steps.
const BLOCKS_WANTED: usize = 4;
const EXPAND_THREADS: usize = 256;

/// Scratch buffers that all linear layers share. Each layer is done with them before the next begins.
#[derive(Default)]
pub struct Products {
    inputs: DeviceBuffer,
    input_scales: DeviceBuffer,
    expanded: DeviceBuffer,
    sums: DeviceBuffer,
}

impl Products {
    /// `updates` is null unless adapters change the product.
    pub fn apply(
        &mut self,
        step: &mut Step,
        input: &Rows,
        matrix: &Matrix,
        updates: Ptr<f32>,
        mode: Output,
        out: &mut Rows,
    ) -> Result<(), Fault> {
        assert_eq!(input.values().width, matrix.layout.inputs);
        let (weights, tokens, for_blas) = (matrix.weights(), input.padded(), blas_shape(step, matrix, input.padded())?);
        let in_fp8 = for_blas.is_some_and(|shape| shape.fp8);
        let inputs = self.inputs.take::<bf16>(&step.context, tokens * weights.columns)?;
        let input_scales = if in_fp8 { self.input_scales.take(&step.context, tokens)? } else { Ptr::default() };
        let encode =
            Encode { input: input.values(), columns: weights.columns, out: inputs.cast(), scales: input_scales };
        step.row_op(tokens, RowOp::Encode(encode));

        let sums = match for_blas {
            Some(shape) => self.by_blas(step, matrix, shape)?,
            None => self.by_our_kernel(step, matrix, tokens)?,
        };
        let (activation, cap) = matrix.activation.map_or((0, 0.0), activation_number);
        let epilogue = Epilogue {
            stride: weights.rows,
            weight_scales: weights.row_scales,
            input_scales,
            updates,
            bias: matrix.bias.start(),
            activation,
            cap,
            gated: matrix.layout.sides == 2,
            add: mode == Output::Add,
            out: out.reshape(step, input.count(), matrix.layout.outputs)?,
            ..sums
        };
        step.row_op(tokens, RowOp::Epilogue(epilogue));
        Ok(())
    }

    /// Returns an epilogue with only the location of the sums filled in.
    fn by_blas(&mut self, step: &mut Step, matrix: &Matrix, shape: BlasShape) -> Result<Epilogue, Fault> {
        let mut weights = matrix.weights().codes.cast();
        if matrix.layout.format.is_some() && !shape.fp8 {
            let out = self.expanded.take(&step.context, shape.rows * shape.columns)?;
            let threads = (shape.columns / 8).next_multiple_of(WARP).min(EXPAND_THREADS);
            step.kernel("expand", [shape.rows, 1, 1], threads, &Expand { weights: matrix.weights(), out });
            weights = out.cast();
        }
        let sums =
            self.sums.take::<f32>(&step.context, shape.tokens * shape.rows / if shape.narrow_sums { 2 } else { 1 })?;
        step.push(Launch::Blas(BlasCall { shape, weights, inputs: self.inputs.start(), sums: sums.cast() }));
        Ok(match shape.narrow_sums {
            true => Epilogue { narrow_sums: sums.cast(), ..Epilogue::default() },
            false => Epilogue { sums, splits: 1, ..Epilogue::default() },
        })
    }

    fn by_our_kernel(&mut self, step: &mut Step, matrix: &Matrix, tokens: usize) -> Result<Epilogue, Fault> {
        let weights = matrix.weights();
        let (name, blocks) = if step.paths.contains(&FastPath::TensorProducts) {
            let size = tokens.next_power_of_two().clamp(8, 32);
            let (groups, bands) = (tokens.div_ceil(size), weights.rows / PRODUCT_ROWS);
            let most_splits = (matrix.layout.steps() / (2 * PRODUCT_WARPS)).max(1);
            let splits = (BLOCKS_WANTED * step.multiprocessors).div_ceil(groups * bands).min(most_splits);
            (PRODUCTS[weights.format][(size / 8).ilog2() as usize], [groups, bands, splits])
        } else {
            ("product_plain", [tokens, weights.rows / PRODUCT_WARPS, 1])
        };
        let sums = self.sums.take(&step.context, blocks[2] * tokens * weights.rows)?;
        step.kernel(name, blocks, PRODUCT_THREADS, &Product { weights, inputs: self.inputs.start(), tokens, sums });
        Ok(Epilogue { sums, splits: blocks[2], ..Epilogue::default() })
    }
}

/// Returns the shape to give cuBLASLt, or `None` if our own kernel should multiply.
fn blas_shape(step: &mut Step, Matrix { layout, .. }: &Matrix, tokens: usize) -> Result<Option<BlasShape>, Fault> {
    let has = |path| step.paths.contains(&path);
    let fp8 = layout.format == Some(Format::Fp8) && has(FastPath::CublasFp8);
    let is_ours = layout.format.is_some() && tokens <= FEW_TOKENS && has(FastPath::TensorProducts);
    let is_wanted = fp8 || (has(FastPath::CublasBf16) && !is_ours);
    let Some(blas) = step.launcher.blas.as_mut().filter(|_| is_wanted) else { return Ok(None) };
    // Gated layers have by far the widest sums, and feed no logit or residual directly, so their sums can be bf16.
    let shape =
        BlasShape { fp8, narrow_sums: layout.sides == 2, rows: layout.rows(), columns: layout.columns(), tokens };
    Ok(blas.supports(shape)?.then_some(shape))
}

/// Returns the kernel's code for an activation, and its cap.
pub fn activation_number(activation: Activation) -> (usize, f32) {
    match activation {
        Activation::Silu => (params::SILU, 0.0),
        Activation::Gelu => (params::GELU, 0.0),
        Activation::GeluTanh => (params::GELU_TANH, 0.0),
        Activation::Relu => (params::RELU, 0.0),
        Activation::Tanh => (params::SOFT_CAP, 1.0),
        Activation::SoftCap(cap) => (params::SOFT_CAP, cap),
    }
}
